"""Linear plants whose costs and rows are linear-quadratic apart from convex kinks: a proven optimum."""

from dataclasses import replace

import numpy as np

from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.integer.condensing import Condensed, condensed
from drmpc.control.solvers.integer.highs import solve_linear
from drmpc.control.solvers.integer.linear_node import linear_node
from drmpc.control.solvers.integer.miqp import solve_quadratic
from drmpc.control.solvers.integer.mixed_program import Found, MixedProgram
from drmpc.control.solvers.integer.sequences import checked, moves_near, replayed
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.stages import Stages

_LEAST_VIOLATION = 1e-7  # Relative. A smaller one may be the round-off of HiGHS.
_COST_TOLERANCE = 1e-6  # Relative, on how far the user's own cost may lie above the program's.


def linear_search(first: Iterate, budget: Budget) -> Solution | None:
    """None if the task is not of this kind. The inputs of `first` are the plan to beat."""
    stages = first.task.stages
    key = ("linear node", stages.bound_rows, stages.has_cost, first.substeps)
    node = stages.problem.compiled(key, lambda: linear_node(stages, first.substeps))
    if node is None:
        return None
    whole = condensed(node, first.task, moves_near(first.task, first.w), first.substeps)
    if whole is None:
        return None
    budget.used += 1
    found = _solve(whole.program, budget)
    if found.status not in (Status.INFEASIBLE, Status.FAILED):
        return _verified(first, whole, found)

    least = solve_linear(whole.program.least_violation(), budget)
    if least.z is not None and least.z[-1] < _LEAST_VIOLATION:
        # A plant that rides a limit may end a round-off beyond it.
        return _verified(first, whole, _solve(whole.program.with_room(), budget))
    if least.z is None or least.status is not Status.SOLVED:
        return first.solution(
            Status.FAILED, found.solver, message="a second search did not confirm the first"
        )
    end = replayed(first, whole.moves(least.z[:-1]))
    if end.is_feasible(ROUND_OFF, ROUND_OFF):
        return checked(end, Status.FEASIBLE, least.solver)
    return end.solution(Status.INFEASIBLE, least.solver)._replace(conclusive=True)


def linear_feasibility(first: Iterate, budget: Budget) -> Solution | None:
    """Whether there is a plan, for a task of which only the cost is not of this kind. The plan is just FEASIBLE."""
    task = first.task
    stages = task.stages
    costless = Stages.of(stages.problem, task.policy, has_cost=False)
    bare = replace(task, stages=costless.priced(stages.penalties, stages.shift, stages.input_floor))
    solution = linear_search(Iterate.at(bare, first.w, first.substeps), budget)
    if solution is None or solution.status is Status.INFEASIBLE:
        return solution
    if not solution.usable:
        return None
    return checked(Iterate.at(task, solution.w, first.substeps), Status.FEASIBLE, solution.solver)


def _solve(program: MixedProgram, budget: Budget) -> Found:
    return solve_quadratic(program, budget) if np.any(program.hessian) else solve_linear(program, budget)


def _verified(first: Iterate, whole: Condensed, found: Found) -> Solution:
    """The outcome on the user's own functions. Heights only relax a kink that is not convex after all."""
    if found.z is None:
        status = Status.OUT_OF_BUDGET if found.status is Status.OUT_OF_BUDGET else Status.FAILED
        return first.solution(status, found.solver, message=f"{found.solver} found no plan")
    end = replayed(first, whole.moves(found.z))
    claimed = whole.base_cost + whole.cost_unit * whole.program.cost(found.z)
    is_tight = end.cost <= claimed + _COST_TOLERANCE * (whole.cost_unit + abs(claimed))
    return checked(end, found.status if is_tight else Status.FEASIBLE, found.solver)
