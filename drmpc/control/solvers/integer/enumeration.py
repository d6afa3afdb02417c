"""Any plant whose inputs are all integers: every sequence is simulated, one step of all of them at a time.

A sequence ends where it violates a hard row. This takes no derivative and no fractional input, so its optimum is
global and its INFEASIBLE is a proof. Where too many sequences remain, the cheapest so far go on, as in a beam
search, and the result is only FEASIBLE.
"""

import itertools
import time
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.integer.sequences import checked, replayed
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task

_NAME = "enumeration"
_MAX_VALUES = 4_000_000  # In the nodes of one step: 32 MB.
_FEW_VALUES = 1_000_000  # Likewise, where a linear search can take over
_STRICT = 0.1 * ROUND_OFF  # Relative to a row's scale. A violation under this is none.
_UNTIMED = 64  # So few sequences take too little time to foresee that of more.


class _Sequences(NamedTuple):
    """The beginnings that are still in the race. The first axis of each array counts them."""

    moves: Array  # (sequence, block so far, nu)
    states: Array  # ξ at the present step, (sequence, n, scenario)
    cost: Array
    violation: Array  # The largest so far of any hard row, relative to its scale.

    def take(self, chosen: Indices) -> "_Sequences":
        return _Sequences(*(part[chosen] for part in self))

    def branched(self, choices: Array) -> "_Sequences":
        """Each of them, followed by each of the `choices` of inputs."""
        parents = self.take(np.repeat(np.arange(len(self.cost)), len(choices)))
        added = np.tile(choices, (len(self.cost), 1))[:, None]
        return parents._replace(moves=np.concatenate([parents.moves, added], axis=1))

    def best(self, most: int) -> "_Sequences":
        """The cheapest. Those that use up a row's tolerance come after all that do not."""
        return self.take(np.lexsort((self.cost, self.violation > _STRICT))[:most])


def enumerate_sequences(first: Iterate, budget: Budget) -> Solution | None:
    """None if an input is continuous, or one step has too many choices."""
    solution = _enumerated(first, budget, _MAX_VALUES, may_drop=True)
    budget.used += solution is not None
    return solution


def enumerate_few(first: Iterate, budget: Budget) -> Solution | None:
    """The same, but None as soon as too many sequences remain for it to be quick."""
    solution = _enumerated(first, budget, _FEW_VALUES, may_drop=False)
    budget.used += solution is not None
    return solution


def _enumerated(first: Iterate, budget: Budget, values: int, *, may_drop: bool) -> Solution | None:
    task = first.task
    stages = task.stages
    problem = stages.problem
    most = values // (task.count * (len(first.point) + stages.value_tape.size))
    if not problem.model.integer_mask.all() or np.prod(stages.input_range + 1) > most:
        return None
    ranges = map(np.arange, problem.input_lower, problem.input_upper + 1)
    choices = np.array(list(itertools.product(*ranges)))
    starts = stages.blocking.starts.tolist()
    origin = task.constant_guess()[None, : stages.n, 0]
    sequences = _Sequences(np.empty((1, 0, stages.nu)), origin, np.zeros(1), np.zeros(1))
    is_complete = True
    for step in range(stages.horizon + 1):
        began = time.perf_counter()
        if step in starts:
            parents = max(most // len(choices), 1)
            if len(sequences.cost) > parents:
                if not may_drop:
                    return None
                sequences = sequences.best(parents)
                is_complete = False
            sequences = sequences.branched(choices)
        advanced, survivors = _advanced(first, sequences, step)
        if not len(survivors):
            return _without_plan(first, advanced, is_complete)
        if len(sequences.cost) > _UNTIMED:
            seconds_each = (time.perf_counter() - began) / len(sequences.cost)
            affordable = budget.seconds_left() / (seconds_each * (stages.horizon + 1 - step))
            most = int(min(most, max(affordable, _UNTIMED)))
        sequences = advanced.take(survivors)
    end = replayed(first, sequences.best(1).moves[0])
    return checked(end, Status.SOLVED if is_complete else Status.FEASIBLE, _NAME)


def _advanced(first: Iterate, sequences: _Sequences, step: int) -> tuple[_Sequences, Indices]:
    """The sequences after this step's node, and which of them meet its hard rows. NaN has the violation inf."""
    task = first.task
    stages = task.stages
    values = _evaluated(task, sequences, step, first.substeps)
    shift = first.shift[:, None, step * task.count : (step + 1) * task.count]
    excess = np.where(shift > -np.inf, values[stages.rows] + shift, 0.0).max(axis=2, initial=0.0)
    is_last = step == stages.horizon
    cost = sequences.cost + values[-1 if is_last else -2].sum(axis=1)
    cost += stages.penalties[~stages.hard, step] @ excess[~stages.hard]
    states = sequences.states if is_last else values[: stages.n].transpose(1, 0, 2)

    scale = np.nan_to_num(first.scale[stages.n :, None], posinf=0.0)
    is_within = (excess <= stages.tolerances[:, None] + _STRICT * scale)[stages.hard].all(axis=0)
    violation = np.maximum(sequences.violation, (excess / scale)[stages.hard].max(axis=0, initial=0.0))
    is_finite = np.isfinite(cost + excess.sum(axis=0) + states.sum(axis=(1, 2)))
    advanced = _Sequences(sequences.moves, states, cost, np.where(is_finite, violation, np.inf))
    return advanced, np.flatnonzero(is_within & is_finite)


def _evaluated(task: Task, sequences: _Sequences, step: int, substeps: int) -> Array:
    """`Stages.value_tape` at this step, (output, sequence, scenario)."""
    stages = task.stages
    data = task.node_data[:, step]
    point = np.empty((stages.m + len(data), len(sequences.cost), task.count))
    point[: stages.n] = sequences.states.transpose(1, 0, 2)
    point[stages.n : stages.m] = sequences.moves[:, -1].T[:, :, None]
    point[stages.m :] = data[:, None]
    return stages.value_tape.evaluate(point.reshape(len(point), -1), substeps).reshape(-1, *point.shape[1:])


def _without_plan(first: Iterate, last: _Sequences, is_complete: bool) -> Solution:
    """The outcome where the `last` sequences all ended. It shows the one that violates least, held from there."""
    nearest = last.violation.argmin()
    blocks = np.arange(len(first.task.stages.problem.blocks))
    end = replayed(first, last.moves[nearest].take(blocks, axis=0, mode="clip"))
    if not is_complete:
        return end.solution(Status.OUT_OF_BUDGET, _NAME)
    if last.violation[nearest] == np.inf:
        return end.solution(Status.FAILED, _NAME, message="no sequence of inputs stays finite")._replace(
            conclusive=True
        )
    return end.solution(Status.INFEASIBLE, _NAME)._replace(conclusive=True)
