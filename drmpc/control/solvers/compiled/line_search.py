"""A filter line search: a step must lower the cost or the infeasibility, and not return to a worse place."""

import math

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import LANES, fma, load, spread, store, total
from drmpc._shared.structs import Hook, Matrix, Struct, call
from drmpc.control.solvers.compiled.measure import LARGEST, SCALE, TOTAL
from drmpc.control.solvers.compiled.nodes import WHOLE, Nodes, Point, Proposal, evaluate, evaluate_near
from drmpc.control.solvers.compiled.trajectories import mean_at

_SHORTEST = 1e-4
_HALVE_ABOVE = 0.2  # A shorter step that fails is quartered, to give up sooner.
_COST_ROUND_OFF = 1e-14

# Relative infeasibilities.
_FEASIBLE = 1e-11  # Under this, a smaller one is no progress.
_NEAR = 1e-2  # Under this, the Lagrangian may judge a step.
_FAR = 0.1  # Over this, it must fall, whatever the cost does.

# The share of its promise that a step must keep.
_KEPT_OF_COST = 1e-4
_KEPT_OF_LAGRANGIAN = 0.1
_KEPT_OF_INFEASIBILITY = 0.1
_KEPT_WHEN_FAR = 0.01
_KEPT_OF_GAP = 0.2

_ELASTIC_LEEWAY = 0.9  # The share of its promise that an elastic step may miss.
_LEAST_PROMISE = 0.01  # A share of the infeasibility that remains.


class LineSearch(Struct):
    """The search of one SQP run, from the step's origin, with the filter that it has built so far."""

    nodes: Nodes
    step: Proposal
    trial: Point
    length: float  # The share of the step that led to `trial`, or 0 if none was accepted.
    may_end: bool  # The run is likely to end at `trial`, which then gets no derivatives.
    takes_sums: bool  # Whether infeasibility is a sum over the nodes, and else the largest.
    fill_costate: Hook
    entries: int
    filter: Matrix  # Infeasibility and cost, with a row for each iteration.


@helper
def infeasibility(search: LineSearch, point: Point, first: Point, second: Point) -> tuple[float, float]:
    """The gaps and the violations, in the norm that an elastic step reduces, relative to the larger of two scales."""
    nodes = search.nodes
    gap = 0.0
    violation = 0.0
    for i in range(point.summary.shape[1]):
        scale = max(first.summary[SCALE, i], second.summary[SCALE, i])
        if search.takes_sums:
            relative = point.summary[TOTAL, i] / scale / point.values.shape[1]
            gap += relative if i < nodes.n else 0.0
            violation += 0.0 if i < nodes.n else relative
        elif i < nodes.n:
            gap = max(gap, point.summary[LARGEST, i] / scale)
        else:
            softness = nodes.softness[i - nodes.n] if search.step.remaining else 1.0
            violation = max(violation, point.summary[LARGEST, i] / scale / softness)
    return gap, violation


@helper_inline
def ensure_costate(search: LineSearch) -> None:
    if not search.step.has_costate:
        call(search.fill_costate, 0)
        search.step.has_costate = True


@helper
def _lagrangian(nodes: Nodes, step: Proposal, point: Point) -> float:
    """cost + costate × gaps + multipliers × rows"""
    values = point.values
    count = nodes.scenarios.count
    end = values.shape[1] - count
    sums = spread(0.0)
    for i in range(nodes.n):
        for at in range(0, end, LANES):
            gap = load(values, (i, at), end - at) - load(point.point, (i, at + count), end - at)
            sums = fma(load(step.costate, (i, at + count), end - at), gap, sums)
    value = total(sums)
    for at in range(nodes.scenarios.horizon + 1):
        value += mean_at(values, nodes.cost_row, at, step.mixture)
    for index in range(step.actives):
        row, node = divmod(step.keys[index], values.shape[1])
        value += step.multipliers[index] * values[nodes.n + row, node]
    return value


@helper
def _restores(search: LineSearch, length: float) -> bool:
    """Whether an elastic step gives a fair part of what it promised."""
    start = search.step.origin
    remaining = search.step.remaining
    search.entries = 0
    gap, violation = infeasibility(search, start, start, start)
    gap_after, _ = infeasibility(search, search.trial, start, search.trial)
    if remaining > violation and gap_after <= (1 - _KEPT_OF_GAP * length) * gap:
        return True  # The gaps hide a violation, which can only grow as they close.
    _, violation_after = infeasibility(search, search.trial, start, start)
    expected = (1 - length) * (gap + violation) + length * remaining
    promised = max(gap + violation - remaining, gap, _LEAST_PROMISE * remaining)
    return gap_after + violation_after <= expected + _ELASTIC_LEEWAY * length * promised


@helper
def _improves(search: LineSearch, length: float) -> bool:
    """Whether the filter accepts an ordinary step. One that is no cheaper adds its start to the filter."""
    step = search.step
    start = step.origin
    trial = search.trial
    gap, violation = infeasibility(search, start, start, trial)
    before = gap + violation
    gap, violation = infeasibility(search, trial, start, trial)
    after = gap + violation
    if after > max(_FAR, (1 - _KEPT_WHEN_FAR * length) * before):
        return False
    promised = length * abs(step.curvature)
    is_cheaper = trial.cost <= start.cost - _KEPT_OF_COST * promised + _COST_ROUND_OFF * abs(start.cost)
    is_closer = before > _FEASIBLE and after <= (1 - _KEPT_OF_INFEASIBILITY * length) * before
    if not is_cheaper and not is_closer:
        # Near a solution, curvature can make a good step look worse on both counts, but not in the Lagrangian.
        if after > _NEAR:
            return False
        ensure_costate(search)
        gain = _lagrangian(search.nodes, step, start) - _lagrangian(search.nodes, step, trial)
        if not gain >= _KEPT_OF_LAGRANGIAN * promised:
            return False
    for entry in range(search.entries):
        if after > search.filter[entry, 0] and trial.cost > search.filter[entry, 1]:
            return False
    if not is_cheaper:
        search.filter[search.entries, 0] = before
        search.filter[search.entries, 1] = start.cost
        search.entries += 1
    return True


@helper
def move(step: Proposal, length: float, target: Matrix) -> None:
    """Put the origin + `length` × the step's change into the first rows of `target`."""
    end = step.change.shape[1]
    for i in range(len(step.change)):
        for at in range(0, end, LANES):
            moved = fma(
                length, load(step.change, (i, at), end - at), load(step.origin.point, (i, at), end - at)
            )
            store(target, (i, at), moved, end - at)


@jit_bare
def search_line(search: LineSearch, is_trusted: int) -> int:
    """Fill `trial` and `length`. A step that `is_trusted` only has to stay finite."""
    length = 1.0
    while length >= _SHORTEST:
        move(search.step, length, search.trial.point)
        if search.may_end:
            evaluate_near(search.nodes, search.trial, search.step.origin)
        else:
            evaluate(search.nodes, search.trial, WHOLE)
        if abs(search.trial.cost) < math.inf and (
            is_trusted or (_restores(search, length) if search.step.remaining else _improves(search, length))
        ):
            search.length = length
            return 0
        length /= 2 if length > _HALVE_ABOVE else 4
    search.length = 0.0
    return 0
