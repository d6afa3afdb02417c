"""Drops the constraints of the costliest scenarios, one scenario at a time."""

from dataclasses import replace

from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.protocol import Solver, Start
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task


def solve_discarding(
    solver: Solver, task: Task, start: Start, budget: Budget, most: int
) -> tuple[Task, Solution]:
    """The task with up to `most` scenarios discarded, and its solution."""
    solution = solver.solve(task, start, budget)
    for _ in range(most):
        costliest = _costliest(solution, task.stages.own_rows)
        if costliest is None or not budget.allows():
            break
        relaxed = replace(task, discarded=(*task.discarded, costliest))
        restart = Start(solution.w, solution.substeps, start.curved, may_restart=False)
        again = solver.solve(relaxed, restart, budget)
        if solution.usable and not again.usable:
            break
        task = relaxed
        solution = again
    return task, solution


def _costliest(solution: Solution, own_rows: int) -> int | None:
    """The scenario whose constraints cost most, or that stands in the way of a plan."""
    if solution.usable:
        return int(solution.multiplier_sums.argmax()) if solution.multiplier_sums.any() else None
    culprit = solution.culprit
    if culprit is None or culprit.row >= own_rows:
        return None
    return culprit.scenario
