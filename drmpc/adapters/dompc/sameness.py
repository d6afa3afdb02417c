"""Establishes that a design's `ControlProblem` is do-mpc's own program, by comparing the two at random points.

A point has independent values at every step and node, so a term that reads another step or branch shows. On the
path to each of the L leaves, the problem's cost is

    J = Σ_k stage(x_k, u_k, u_k-1) + terminal(x_H) + Σ_k Σ_soft L × penalty × margin_k,

and their mean must be do-mpc's objective, up to a constant. The margins enter with their sign, and each slack is
set to the largest margin that it covers, so soft limits count at any point. The two must also have the same
margins at each step. A problem has no limits between the sampling instants, so at collocation points the program may
only repeat the limit of the instant, or have a looser one.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.limits import Limit
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.control.solvers.locks import IPOPT_LOCK

_SAME = 1e-9  # Relative. The two differ only in the order of their sums, and by scaling.
# The ranges of the scaled values. Roots and logarithms are defined in the first. The others reach the kinks of
# penalties that are zero near the origin.
_RANGES = ((0.5, 1.0), (-1.0, 1.0), (0.0, 30.0), (-1e3, 1e3))
_WAY_FORWARD = "from_do_mpc certifies the design as it is"


class _Reading(NamedTuple):
    """Both sides at one point."""

    their_cost: float
    our_cost: float
    their_margins: Array  # At each place: above the upper bound, and below the lower one, (2, place)
    our_margins: Array  # (row, step 0..H, leaf)
    has_slack: Mask  # At each place


def check_same_program(design: DesignReader) -> None:
    """Refuse a design whose program has another cost or other constraints than its problem."""
    nlp = design.nlp
    if nlp.lower[nlp.equations].any() or nlp.upper[nlp.equations].any() or nlp.lower[nlp.slacks].any():
        raise ValueError(
            f"a ControlProblem cannot hold equations or slacks that were relaxed by hand; {_WAY_FORWARD}"
        )
    _check_collocation_points(design)
    rng = np.random.default_rng(0)
    is_compared = False
    for lower, upper in _boxes(design):
        start = rng.uniform(lower, upper)
        given = _given(design, start, rng)
        with np.errstate(all="ignore"):
            readings = [
                _read(design, _point(design, rng.uniform(lower, upper), given), given) for _ in range(2)
            ]
            _check_limits(design, readings[0])
            is_compared |= _check_cost(design, *readings)
    if not is_compared:
        raise ValueError(
            "the design's cost is not finite at any point that was tried, so it cannot be compared. Give its "
            f"states and inputs bounds inside which it is defined; {_WAY_FORWARD}"
        )


def _check_collocation_points(design: DesignReader) -> None:
    nlp = design.nlp
    for step, count in enumerate(nlp.node_counts[1:]):
        # Each is (node, point, entry), with the point that stands for the sampling instant.
        quantities = {
            "a state": (nlp.x[step + 1, :count], -1),
            "an algebraic variable": (nlp.z[step, :count], 0),
            "an nl_cons": (nlp.rows[step], -1),
        }
        for kind, (places, instant) in quantities.items():
            if not places.size:
                continue
            own = places[:, [instant]]
            if (nlp.upper[places] < nlp.upper[own]).any() or (nlp.lower[places] > nlp.lower[own]).any():
                raise ValueError(
                    f"in step {step}, do-mpc's program limits {kind} more tightly at a collocation point than at "
                    f"the sampling instant, which a ControlProblem cannot; {_WAY_FORWARD}"
                )


def _boxes(design: DesignReader) -> Iterator[tuple[Array, Array]]:
    """Where the scaled variables are drawn: in each of the ranges, and inside the design's bounds."""
    nlp = design.nlp
    size = len(nlp.scaling)
    for lower, upper in _RANGES:
        yield np.full(size, lower), np.full(size, upper)
    least = nlp.lower[:size].copy()
    most = nlp.upper[:size].copy()
    least[nlp.x] = least[nlp.x[1, 0, -1]]
    most[nlp.x] = most[nlp.x[1, 0, -1]]
    is_free = np.isinf(least) & np.isinf(most)
    least[is_free], most[is_free] = _RANGES[0]
    width = np.minimum(np.abs(least), np.abs(most)) / 2 + 1
    yield np.where(np.isinf(least), most - width, least), np.where(np.isinf(most), least + width, most)


def _given(design: DesignReader, start: Array, rng: np.random.Generator) -> Array:
    """Parameters near their nominal values, and different at each step and in each combination."""
    nlp = design.nlp
    nominal = design.problem.model.nominal
    sizes = np.where(nominal == 0, 1.0, nominal)
    tvp = sizes[design.tvp] * rng.uniform(*_RANGES[0], nlp.tvp.shape)
    p = sizes[design.p] * rng.uniform(*_RANGES[0], nlp.p.shape)
    values = start * nlp.scaling
    return nlp.given(values[nlp.x[0, 0, -1]], values[nlp.u[0, 0]], tvp, p)


def _point(design: DesignReader, drawn: Array, given: Array) -> Array:
    """Unscaled variables that start at the given state, and solve the algebraic equations where that succeeds."""
    nlp = design.nlp
    model = design.problem.model
    values = drawn * nlp.scaling
    values[nlp.slacks] = 0.0
    values[nlp.x[0, 0, -1]] = given[nlp.start]
    if nlp.x.shape[2] > 1:  # An interval's last collocation state is the state that ends it.
        values[nlp.x[1:, :, -2]] = values[nlp.x[1:, :, -1]]
    if not model.algebraic:
        return values
    for step, leaf in np.ndindex(nlp.horizon, nlp.leaves):
        x, u, p, _, _ = _arguments(design, values, given, step, leaf)
        node = nlp.nodes[step + 1, leaf]
        places = nlp.z[step, node]
        states = np.vstack([x, values[nlp.x[step + 1, node, : len(places) - 1]]])
        observed = model.observe(states.T, u, p)
        solved = np.vstack([np.reshape(observed[name], (-1, len(places))) for name in model.algebraic]).T
        values[places] = solved if np.isfinite(solved).all() else np.nan
    return values


def _arguments(design: DesignReader, values: Array, given: Array, step: int, leaf: int) -> list[Array]:
    """x, u, p, z and the input before, on the path to a leaf. Step H keeps the input, and has no z."""
    nlp = design.nlp
    stage = min(step, nlp.horizon - 1)
    deciding = nlp.nodes[:, leaf] * nlp.has_recourse
    branch = nlp.nodes[stage + 1, leaf]
    p = design.known(given)[step]
    p[design.p] = given[nlp.p[branch % nlp.combinations]]
    x = values[nlp.x[step, nlp.nodes[step, leaf], -1]]
    u = values[nlp.u[stage, deciding[stage]]]
    before = values[nlp.u[step - 1, deciding[step - 1]]] if step else given[nlp.before]
    z = values[nlp.z[stage, branch, 0]]
    return [x, u, p, z if step == stage else np.full_like(z, np.nan), before]


def _read(design: DesignReader, values: Array, given: Array) -> _Reading:
    nlp = design.nlp
    problem = design.problem
    margins = np.empty((len(problem.rows), nlp.horizon + 1, nlp.leaves))
    cost = 0.0
    for step, leaf in np.ndindex(nlp.horizon + 1, nlp.leaves):
        arguments = _arguments(design, values, given, step, leaf)
        function = problem.stage_function if step < nlp.horizon else problem.terminal_function
        cost += float(function(*arguments)) / nlp.leaves
        margins[:, step, leaf] = flat(problem.row_function(*arguments))
    for row, limit in enumerate(design.limits):
        if limit.penalty is not None:
            cost += limit.penalty * margins[row, list(limit.judged)].sum()

    variables = values / nlp.scaling
    _, at_places = _program(design, variables, given)
    theirs = np.array([at_places - nlp.upper, nlp.lower - at_places])
    owners = _slack_owners(design)
    for slack in nlp.slacks:
        covered = theirs[0, owners == slack]
        covered = covered[covered != -np.inf]
        variables[slack] = covered.max() if len(covered) else 0.0
    return _Reading(_program(design, variables, given)[0], cost, theirs, margins, owners >= 0)


def _program(design: DesignReader, variables: Array, given: Array) -> tuple[float, Array]:
    """do-mpc's objective, and the value at each place."""
    with IPOPT_LOCK:
        cost, rows = design.nlp.solver.oracle()(variables, given)
    return float(cost), np.concatenate([variables, flat(rows)])


def _slack_owners(design: DesignReader) -> Indices:
    """At each place, the slack that relaxes it, or -1."""
    nlp = design.nlp
    owners = np.full(len(nlp.lower), -1)
    if len(nlp.slacks):
        rows, columns = map(np.array, nlp.solver.oracle().jac_sparsity(1, 0).get_triplet())
        is_slack = np.isin(columns, nlp.slacks)
        owners[len(nlp.scaling) + rows[is_slack]] = columns[is_slack]
    return owners


def _check_cost(design: DesignReader, first: _Reading, second: _Reading) -> bool:
    """Whether the costs could be compared. Both points start alike, so a cost of the given state drops out."""
    costs = np.array([first.their_cost, second.their_cost, first.our_cost, second.our_cost])
    if not np.isfinite(costs).all():
        return False
    if abs((costs[0] - costs[1]) - (costs[2] - costs[3])) <= _SAME * np.abs(costs).max():
        return True
    causes = ["terms added to nlp_obj by hand"]
    if design.problem.model.algebraic:
        causes.append("a cost on _z, which do-mpc reads at the end of an interval or on another branch")
    if design.nlp.leaves > 1:
        causes.append("a tree that branches at the last step, or whose branches share a slack")
    raise ValueError(
        f"do-mpc's objective is not the sum of the declared costs. The cause may be {', or '.join(causes)}; "
        f"{_WAY_FORWARD}"
    )


def _check_limits(design: DesignReader, reading: _Reading) -> None:
    """One quantity may have several limits, such as a terminal one. The tightest counts."""
    by_quantity: dict[object, dict[int, Limit]] = defaultdict(dict)
    for row, limit in enumerate(design.limits):
        by_quantity[limit.source, limit.side][row] = limit
    for limits in by_quantity.values():
        limit = next(iter(limits.values()))
        for step in range(limit.offset, design.nlp.horizon + 1):
            rows = [row for row, other in limits.items() if step in other.judged]
            ours = reading.our_margins[rows, step].max(axis=0, initial=-np.inf)
            places = limit.places.get(step, np.empty(0, dtype=np.int64))
            theirs = reading.their_margins[int(limit.side == "lower"), places] * limit.scale
            is_as_soft = (reading.has_slack[places] == (limit.penalty is not None)).all()
            if not is_as_soft or not _are_same_sets(ours, theirs, abs(limit.value)):
                raise ValueError(
                    f"at step {step}, do-mpc's program does not enforce {limit.name!r} as it is declared, at the "
                    f"sampling instant and on every branch; {_WAY_FORWARD}"
                )


def _are_same_sets(ours: Array, theirs: Array, size: float) -> bool:
    """Whether each margin of one side is among the other's. -inf is no limit, and NaN tells nothing."""
    ours = ours[ours != -np.inf]
    theirs = theirs[theirs != -np.inf]
    if not len(ours) or not len(theirs):
        return not len(ours) and not np.isfinite(theirs).any()
    if not np.isfinite(ours).all() or not np.isfinite(theirs).all():
        return True
    is_close = np.isclose(ours[:, None], theirs, rtol=_SAME, atol=_SAME * max(size, np.abs(ours).max()))
    return bool(is_close.any(axis=0).all() and is_close.any(axis=1).all())
