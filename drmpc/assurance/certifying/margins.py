"""Replays a plan on samples and hands its margins to the risk layer."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from drmpc._shared.types import Mask
from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.control import Plan
from drmpc.modeling import ControlProblem, Rollout
from drmpc.modeling.influence import Influence
from drmpc.modeling.round_off import is_negligible, is_round_off, round_off_tolerances
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement


class MarginSampler:
    """Samples the margins of a problem's plans.

    Args:
        problem: What the plans are about.
        requirement: Gives the support of each margin.
    """

    def __init__(self, problem: ControlProblem, requirement: Requirement) -> None:
        self.problem = problem
        self.requirement = requirement

    def sample(self, plan: Plan, samples: SampleSet) -> tuple[MarginTable, Rollout]:
        """One entry for each row of the problem and each step of the samples, row by row; and the rollout."""
        problem = plan.problem
        draws = samples.draws
        rollout = plan.rollout(draws, steps=draws.steps)
        values = np.ascontiguousarray(rollout.margins).reshape(-1, draws.count)
        if problem.tolerance_given.any():
            values = values - np.repeat(problem.tolerances * problem.tolerance_given, draws.steps)[:, None]
        entries = MarginTable(
            values,
            ends=self.requirement.ends(dict.fromkeys(problem.rows, draws.steps)),
            strides=np.tile(samples.strides, len(problem.rows)),
            certain=np.zeros(len(values), bool),
        )
        # Rollouts outside a stated support refute it. A wider one keeps the bound true.
        summary = entries.summary
        entries.ends[summary.bottom < entries.ends[:, 0], 0] = -np.inf
        entries.ends[(summary.top > entries.ends[:, 1]) | (summary.diverged > 0), 1] = np.inf
        return self._without_round_off(entries, plan, samples), rollout

    def _without_round_off(self, entries: MarginTable, plan: Plan, samples: SampleSet) -> MarginTable:
        """Sets round-off at a limit to 0, and marks the entries that nothing uncertain can move."""
        problem = plan.problem
        summary = entries.summary
        steps = samples.draws.steps
        tolerances = np.repeat(round_off_tolerances(problem), steps)
        at_limit = is_round_off(summary.top, summary.spread, tolerances)
        constant = is_negligible(summary.spread, np.repeat(problem.tolerances, steps)) & (
            summary.diverged == 0
        )
        if at_limit.any():
            values = entries.values.copy()
            values[is_round_off(values, summary.spread[:, None], tolerances[:, None])] = 0.0
            entries = replace(entries, values=values)
        if constant.any():
            entries = replace(entries, certain=constant & ~self._uncertain(plan, samples).ravel())
        return entries

    @cached_property
    def _influence(self) -> Influence:
        return Influence(self.problem)

    def _uncertain(self, plan: Plan, samples: SampleSet) -> Mask:
        """(row, step): whether anything uncertain can reach the margin, by the structure of the equations."""
        model = plan.problem.model
        draws = samples.draws
        parameters = np.isin(np.arange(model.np), draws.constant_index + draws.per_step_index)
        states = np.asarray(draws.initial_state.any(axis=1))
        for name in samples.uncertainty.initial_state:
            states[model.states[name]] = True
        has_gain = plan.policy is not None and plan.policy.gain is not None
        influence = self._influence if plan.problem is self.problem else Influence(plan.problem)
        return influence.reached(
            states, parameters, draws.steps, feedback=has_gain or plan.replay is not None
        )
