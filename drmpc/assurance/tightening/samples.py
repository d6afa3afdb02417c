"""The samples of one tightened step, and the account of those that had a say in its plan."""

from dataclasses import replace

import numpy as np

from drmpc.assurance.certifying.certifier import Certifier
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.control import Plan
from drmpc.control.planning_data import PlanningData, merged
from drmpc.modeling import Rollout
from drmpc.risk.certificates.margin_table import MarginTable


class StepSamples:
    """Gives each trial plan of a step its tuning samples, and the final one samples that none of them has seen.

    Args:
        certifier: Draws the samples.
        on_scenarios: Whether a plan that has scenarios of its own is tuned on those.
        earlier_data: What the plans of earlier steps rest on.

    Attributes:
        planning_data: All that has had a say so far.
    """

    def __init__(self, certifier: Certifier, on_scenarios: bool, earlier_data: PlanningData) -> None:
        self._certifier = certifier
        self._on_scenarios = on_scenarios
        self.planning_data = earlier_data

    def add(self, plan: Plan) -> None:
        """Enter a trial plan. Even a failed one steers the search."""
        self.planning_data = merged(plan.planning_data, self.planning_data)

    def observe(self, plan: Plan) -> tuple[MarginTable, Rollout]:
        """The margins of a trial plan on its tuning samples, and their rollout."""
        holdout = self._certifier.holdout(plan.planning_data, plan.scope, tuning=self._needs_tuning(plan))
        self.planning_data = merged((*plan.planning_data, holdout.tuning_data), self.planning_data)
        if plan.draws is None or not self._on_scenarios:
            return self._certifier.observe(plan, holdout.tuning)
        draws = replace(plan.draws, per_step=plan.draws.per_step[: holdout.steps])
        scenarios = SampleSet(holdout.uncertainty, draws, strides=np.ones(holdout.steps, np.int64))
        return self._certifier.observe(plan, scenarios)

    def holdout(self, plan: Plan) -> Holdout:
        """The samples that may certify the final plan."""
        return self._certifier.holdout(
            plan.planning_data, plan.scope, tuning=self._needs_tuning(plan), also_used=self.planning_data
        )

    def _needs_tuning(self, plan: Plan) -> bool:
        return plan.draws is None or not self._on_scenarios
