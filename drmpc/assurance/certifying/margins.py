"""Replays a plan on samples and hands its margins to the risk layer."""

from dataclasses import replace
from typing import Any

import casadi as ca
import numpy as np

from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.control import Plan
from drmpc.modeling import Draws, Uncertainty
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement


def margin_entries(plan: Plan, samples: SampleSet, requirement: Requirement) -> tuple[MarginTable, Any]:
    """One entry for each row of the problem and each step of the samples, row by row; and the rollout."""
    problem, draws, steps = plan.problem, samples.draws, samples.draws.steps
    rollout = plan.rollout(draws, steps=steps)
    values = np.ascontiguousarray(rollout.margins).reshape(-1, draws.count)
    tolerances, given = np.repeat(problem.tolerances, steps), np.repeat(problem.tolerance_given, steps)
    if given.any():
        values = values - (tolerances * given)[:, None]
    strides = np.tile(samples.strides, len(problem.rows))
    entries = MarginTable(
        values, requirement.ends(dict.fromkeys(problem.rows, steps)), strides, np.zeros(len(values), bool)
    )

    summary = entries.summary
    still = (summary.spread <= 1e-4 * tolerances) & (summary.diverged == 0)
    if still.any():
        # A solver ends a hair over an active limit. Only without any spread can that be told from risk.
        values = values.copy()
        values[still & ~given & (np.abs(summary.top) <= tolerances)] = 0.0
        entries = replace(
            entries, values=values, certain=still & ~_uncertain(plan, draws, samples.uncertainty).ravel()
        )
    # Rollouts outside a stated support refute it. A wider one keeps the bound true.
    entries.ends[summary.bottom < entries.ends[:, 0], 0] = -np.inf
    entries.ends[(summary.top > entries.ends[:, 1]) | (summary.diverged > 0), 1] = np.inf
    return entries, rollout


def _uncertain(plan: Plan, draws: Draws, uncertainty: Uncertainty) -> Any:
    """(row, step): whether anything uncertain can reach the margin, by the structure of the equations."""
    problem, model = plan.problem, plan.problem.model
    if "dependence" not in problem.tapes:
        substeps = (
            model.substeps if model.method == "discrete" else model.nx
        )  # Enough for any path in one step
        problem.tapes["dependence"] = (
            _dependence(model.step_function(substeps)),
            _dependence(problem.row_function),
        )
    (x_on_x, x_on_u, x_on_p), (row_on_x, row_on_u, row_on_p, row_on_z, row_on_before) = problem.tapes[
        "dependence"
    ]
    reacts = plan.replay is not None or (plan.policy is not None and plan.policy.gain is not None)

    p = np.isin(np.arange(model.np), draws.constant_index + draws.per_step_index)
    x, before = np.zeros(model.nx, bool), np.zeros(model.nu, bool)
    x[:] = draws.initial_state.any(axis=1)
    for name in uncertainty.initial_state:
        x[model.states[name]] = True
    reached = np.empty((len(problem.rows), draws.steps), bool)
    for step in range(draws.steps):
        u = np.full(model.nu, reacts and step > 0)
        following = x_on_x @ x | x_on_u @ u | x_on_p @ p
        rest = row_on_p @ p | row_on_z.any(axis=1)
        at_start = row_on_x @ x | row_on_u @ u | row_on_before @ before
        reached[:, step] = rest | np.where(problem.offsets == 1, row_on_x @ following, at_start)
        x, before = following, u
    return reached


def _dependence(function: ca.Function) -> list[Any]:
    return [ca.DM.ones(function.jac_sparsity(0, index)).full() != 0 for index in range(function.n_in())]
