"""A solver's outcome as the `Plan` that a user gets."""

from dataclasses import replace

import numpy as np

from drmpc._shared.frozen import unchecked
from drmpc.control.plan import Plan, Status
from drmpc.control.planning_data import PlanningData
from drmpc.control.scenario.diagnosis import explain, remark
from drmpc.control.scenario.recovery.search import Recovered
from drmpc.control.scenario.warm_start import WarmStart
from drmpc.control.solvers.solution import Solution, scenario_mean
from drmpc.control.solvers.task import Task


def as_plan(
    task: Task, solution: Solution, step: int, iterations: int, warm: WarmStart, planning_data: PlanningData
) -> Plan:
    """The plan of a `solution`, failed or not. The other arguments are its fields, and `warm` its warm start."""
    problem = task.stages.problem
    if solution.usable:
        states, policy = task.mean_policy(solution.w)
        message = remark(task, solution)
    else:
        states = np.full((problem.horizon + 1, task.stages.nx), np.nan)
        policy = None
        message = explain(task, solution)
    x = task.x
    in_transit = problem.initial_transit
    if len(in_transit):
        x, in_transit = np.split(x, [problem.model.nx])
        states = states[:, : len(x)]
    fields = {
        "problem": problem,
        "x": x,
        "in_transit": in_transit,
        "status": solution.status,
        "policy": policy,
        "step": step,
        "last_input": task.last_input,
        "parameters": task.known,
        "backoff": dict(zip(problem.rows, task.backoff, strict=False)),  # An array's end is slow to find.
        "states": states,
        "cost": solution.cost,
        "message": message,
        "margins": solution.margins,
        "scope": task.policy.scope,
        "substeps": solution.substeps,
        "support": _support(solution),
        "discarded": task.discarded,
        "iterations": iterations,
        "solver": solution.solver,
        "planning_data": planning_data,
        "draws": task.draws,
        "warm_start": warm,
    }
    return unchecked(Plan, fields)


@np.errstate(all="ignore")  # The scenarios may have run away.
def with_recovery(failed: Plan, task: Task, recovered: Recovered, iterations: int, warm: WarmStart) -> Plan:
    """The `failed` plan with its recovery, which took so many `iterations`. `warm` is what the solve began with."""
    solution = recovered.best.solution
    recovery = replace(
        failed,
        status=Status.RECOVERY,
        policy=recovered.best.policy,
        states=scenario_mean(solution.w, task.weights)[: len(failed.x)].T.copy(),
        cost=solution.cost,
        message=recovered.message,
        margins=solution.margins,
        substeps=solution.substeps,
        support=_support(solution),
        iterations=iterations,
        solver=solution.solver,
        warm_start=warm._replace(w=recovered.next_start, substeps=solution.substeps, cuts=None),
    )
    return replace(failed, recovery=recovery)


def _support(solution: Solution) -> tuple[int, ...]:
    return tuple(solution.multiplier_sums.nonzero()[0].tolist())
