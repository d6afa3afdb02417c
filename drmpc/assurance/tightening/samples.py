"""The samples of one tightened step, and the account of those that had a say in its plan."""

from dataclasses import replace

import numpy as np

from drmpc.assurance.certifying.certifier import Certifier, Observation
from drmpc.assurance.certifying.estimated import with_state_error
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.control import Plan
from drmpc.control.planning_data import PlanningData, merged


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

    def observe(self, plan: Plan) -> Observation:
        """A trial plan on its tuning samples."""
        certifier = self._certifier
        steps = certifier.coverage(plan).steps
        holdout = certifier.holdout(plan.planning_data, tuning=self._needs_tuning(plan))
        self.planning_data = merged((*plan.planning_data, holdout.tuning_data), self.planning_data)
        if plan.draws is None or not self._on_scenarios:
            return certifier.observe(plan, with_state_error(plan, holdout.tuning(plan.step, steps)))
        draws = replace(plan.draws, per_step=plan.draws.per_step[:steps])
        return certifier.observe(
            plan, SampleSet(holdout.uncertainty, draws, strides=np.ones(steps, np.int64))
        )

    def holdout(self, plan: Plan) -> Holdout:
        """The samples that may certify the final plan."""
        tuning = self._needs_tuning(plan)
        return self._certifier.holdout(plan.planning_data, tuning=tuning, also_used=self.planning_data)

    def _needs_tuning(self, plan: Plan) -> bool:
        return plan.draws is None or not self._on_scenarios
