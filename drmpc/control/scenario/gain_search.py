"""Solves a task whose gains are to be found too, by turns of a Riccati pass and a solve."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.scenario.riccati_gains import LinearisedScenarios
from drmpc.control.scenario.warm_start import Solved
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.protocol import Solver, Start
from drmpc.control.solvers.solution import scenario_mean
from drmpc.control.solvers.task import Task
from drmpc.modeling.step_gains import step_gains

_COLD_TURNS = 4  # Most of what can be gained is gained by then, and later steps go on from there.


class GainSearch:
    """The search of one call of `plan`.

    Args:
        solve: Solves a task as the controller does, with its robust program or its discards.
        solver: The controller's solver.
        budget: What both spend.
    """

    def __init__(self, solve: Callable[[Task, Start], Solved], solver: Solver, budget: Budget) -> None:
        self._solve = solve
        self._solver = solver
        self._budget = budget

    @np.errstate(all="ignore")  # A pass that overflows leaves the gains as they were.
    def run(self, task: Task, start: Start, multipliers: Array | None) -> Solved:
        """One turn along the earlier plan that `start` and `multipliers` are from, and without one, several.

        A result that has no plan comes with the task's own gain, unless the budget ran out first.
        """
        if start.w is not None and multipliers is not None:
            solved = self._solve(_renewed(task, start.w, start.substeps, multipliers), start)
            if solved.solution.usable or not self._budget.allows():
                return solved
        return self._cheapest_turn(task, start)

    def _cheapest_turn(self, task: Task, start: Start) -> Solved:
        """The first turn has the task's own gain, so the result is never dearer than that."""
        best = self._first_turn(task, start)
        guide = best.solution
        if not guide.usable and task.count > 1 and self._budget.allows():
            # Under both gains the scenarios may spread too far. One alone still shows which limits are active.
            alone = replace(task, draws=task.draws.select([0]), weights=np.ones(1))
            guide = self._solver.solve(alone, Start(None, start.substeps), self._budget)
        task = replace(task, gain=best.task.gain)
        for _ in range(_COLD_TURNS):
            if not guide.usable or not self._budget.allows():
                break
            renewed = _renewed(task, guide.w, guide.substeps, guide.multipliers)
            if renewed is task:
                break
            task = renewed
            solved = self._solve(task, Start(guide.w, guide.substeps, guide.curved, may_restart=False))
            guide = solved.solution
            if guide.usable and (not best.solution.usable or guide.cost <= best.solution.cost):
                best = solved
        return best

    def _first_turn(self, task: Task, start: Start) -> Solved:
        """Under the task's own gain. That may need more than an input's range, so failing it, under none."""
        assert task.gain is not None
        solved = self._solve(task, start)
        if solved.solution.usable or task.count == 1 or not self._budget.allows():
            return solved
        no_gains = np.zeros_like(step_gains(task.gain, task.stages.horizon))
        without = self._solve(replace(task, gain=no_gains), start)
        return without if without.solution.usable else solved


def _renewed(task: Task, w: Array, substeps: int, multipliers: Array) -> Task:
    """`task` with the gains along the mean of `w`, or `task` itself if they are its own or not finite."""
    assert task.gain is not None
    if task.stages.problem.model.integer_mask.all():  # No input takes feedback.
        return task
    if multipliers.shape != task.stages.shift.shape:  # They are empty, or of a problem with other rows.
        multipliers = np.zeros(task.stages.shift.shape)
    scenarios = LinearisedScenarios(task, scenario_mean(w, task.weights), substeps)
    gains = scenarios.gains(multipliers, step_gains(task.gain, task.stages.horizon))
    is_new = np.isfinite(gains).all() and not np.array_equal(gains, task.gain)
    return replace(task, gain=gains) if is_new else task
