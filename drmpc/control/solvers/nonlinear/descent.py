"""The last resort for a problem that is not smooth: a plan that meets every constraint, and is as cheap as was found.

Across a jump or a kink of the model, derivatives mislead, so that the SQP never closes its gaps. Here every iterate
is a simulation instead. The SQP's QP still proposes the steps, but one is taken only if the simulated plant then
violates less, or violates nothing and costs less. Nothing shows the end to be optimal, so it is FEASIBLE.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.compiled.outcomes import QPFailure
from drmpc.control.solvers.iterate import Iterate, Step
from drmpc.control.solvers.nonlinear.kinks.lifted import Lifted
from drmpc.control.solvers.nonlinear.sqp import SQP
from drmpc.control.solvers.refinement import enough_substeps
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task

_NAME = "descent"
_MESSAGE = (
    "the solver did not converge, as happens at a jump or a kink; this is the cheapest plan that it found"
)
_MAX_ITERATIONS = 60
# Along a jump no number reaches the model's accuracy. The rows pay for what these miss.
_SUBSTEPS_AT_JUMP = 128
# A first-order method's error is about its change under a doubling, but varies at a jump.
_ERROR_FACTOR = 3.0
_LENGTHS = (1.0, 0.25)  # The shares of each step that are tried.
# The damping falls by its factor after a whole step, rises by it otherwise, and ends the run at the most.
_FIRST_DAMPING = 1e-3
_DAMPING_FACTOR = 4.0
_MOST_DAMPING = 1e4
_LEAST_GAIN = 1e-7  # Relative to the cost.
_ROOM_FACTOR = 1.5  # The next step aims this many times a violation further inside.


class _Trial(NamedTuple):
    iterate: Iterate
    error: Array  # (row,): a bound on the integration error
    excess: Array  # (row,): by how much a hard row is over its tolerance, with that error

    @property
    def is_feasible(self) -> bool:
        return self.iterate.is_finite and not self.excess.any()


def descend(task: Task, starts: list[Array], budget: Budget) -> Solution | None:
    """A FEASIBLE solution from the best of the `starts`, if one is found."""
    starts = [w for w in starts if np.isfinite(w).all()]
    substeps = _substeps_for(task, starts[-1], task.stages.problem.model.substeps) if starts else None
    while substeps is not None:
        best = _Descent(task, starts, substeps).run(budget)
        if not best.is_feasible:
            return None
        starts = [best.iterate.w]
        finer = _substeps_for(task, best.iterate.w, substeps)
        if finer == substeps:
            return best.iterate.solution(Status.FEASIBLE, _NAME, message=_MESSAGE)
        substeps = finer
    return None


def _substeps_for(task: Task, w: Array, fewest: int) -> int | None:
    model = task.stages.problem.model
    if not model.refines:
        return fewest
    enough = enough_substeps(task, w, fewest, model.accuracy)
    return min(enough or _SUBSTEPS_AT_JUMP, _SUBSTEPS_AT_JUMP) if model.dynamics.has_jumps else enough


class _Descent:
    """One run, at one number of substeps."""

    def __init__(self, task: Task, starts: list[Array], substeps: int) -> None:
        self._task = task
        self._substeps = substeps
        self._smooth = SQP.of(task)
        self._lifted = Lifted(self._smooth.workspace) if task.stages.has_epigraph else None
        trials = [self._simulated(w) for w in starts]
        self._scale = trials[-1].iterate.scale[task.stages.n :]
        self._first = min(trials, key=self._rank)

    def run(self, budget: Budget) -> _Trial:
        best = self._first
        damping = _FIRST_DAMPING
        room = np.zeros(len(self._scale))
        for _ in range(_MAX_ITERATIONS):
            if damping > _MOST_DAMPING or not budget.allows() or not best.iterate.is_finite:
                break
            budget.used += 1
            try:
                step = self._propose(best.iterate, room + best.error, damping)
            except (QPFailure, np.linalg.LinAlgError):
                break
            change = step.change.reshape(best.iterate.w.shape)
            trials = [self._simulated(best.iterate.w + length * change) for length in _LENGTHS]
            missed = trials[0].excess
            is_overshot = trials[0].iterate.is_finite and not step.remaining and missed.any()
            room = room + _ROOM_FACTOR * missed if is_overshot else room / 2
            chosen = min(trials, key=self._rank)
            is_better = self._rank(chosen) < self._rank(best)
            damping *= 1 / _DAMPING_FACTOR if is_better and chosen is trials[0] else _DAMPING_FACTOR
            if not is_better:
                continue
            gain = best.iterate.cost - chosen.iterate.cost
            is_settled = best.is_feasible and gain < _LEAST_GAIN * abs(best.iterate.cost)
            best = chosen
            if is_settled:
                break
        return best

    def _propose(self, iterate: Iterate, room: Array, damping: float) -> Step:
        if self._lifted is not None:
            return self._lifted.step(iterate, None, room, damping)
        return self._smooth.step_from(iterate, room, damping)

    def _rank(self, trial: _Trial) -> tuple[float, float]:
        if not trial.iterate.is_finite:
            return np.inf, np.inf
        return float((trial.excess / self._scale).sum()), trial.iterate.cost

    def _simulated(self, w: Array) -> _Trial:
        task = self._task
        stages = task.stages
        w = task.conform(w.copy())
        iterate = Iterate.at(task, task.simulated(w, self._substeps), self._substeps)
        error = np.zeros(len(stages.names))
        paid = iterate
        if stages.problem.model.refines and stages.problem.model.dynamics.has_jumps:
            finer = Iterate.at(task, task.simulated(w, 2 * self._substeps), 1)
            gaps = np.abs(finer.values[stages.rows] - iterate.values[stages.rows])
            error = _ERROR_FACTOR * np.where(iterate.shift > -np.inf, gaps, 0.0).max(axis=1) * stages.hard
            paid = Iterate(task, iterate.point, iterate.shift + error[:, None], 1)
        return _Trial(iterate, error, np.maximum(paid.largest[stages.n :] - stages.tolerances, 0.0))
