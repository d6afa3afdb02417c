"""Samples that tighten and samples that certify, apart from each other and from those that plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drmpc._shared.types import Indices
from drmpc.assurance.holdout.rows import LEAST_SAMPLES, split_rows
from drmpc.control.planning_data import PlanningData, UsedRows
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.recorded import SCENARIO, STEP

# Random streams that no controller's seed shares
_TUNING_STREAM = 7_000_002
_CERTIFYING_STREAM = 7_000_003


@dataclass(frozen=True)
class SampleSet:
    """Draws on which a plan is replayed.

    Attributes:
        uncertainty: What they were drawn from.
        draws: The samples. Those of a flat recorded series are windows that may overlap.
        strides: For each step, the distance between samples that share no row up to that step.
    """

    uncertainty: Uncertainty
    draws: Draws
    strides: Indices


class Holdout:
    """Samples of an uncertainty that had no part in a controller's plans.

    Args:
        uncertainty: What is sampled.
        model: The model that the samples are for.
        planning_data: What the controller plans with.
        steps: The length of each sample.
        samples: How many to draw; fewer if recorded data runs out.
        seed: Fixes the split of the rows and all draws.
        tuning: Whether half of the recorded rows are set aside for tuning.
        also_used: Further rows that must not certify.

    Raises:
        ValueError: If too few recorded rows are left.
    """

    def __init__(
        self,
        uncertainty: Uncertainty,
        model: Model,
        planning_data: PlanningData,
        *,
        steps: int,
        samples: int,
        seed: int,
        tuning: bool,
        also_used: PlanningData = (),
    ) -> None:
        self.uncertainty = uncertainty
        self.model = model
        self.steps = steps
        self.samples = samples
        self.rows = split_rows(
            uncertainty, planning_data, steps=steps, seed=seed, tuning=tuning, also_used=also_used
        )
        self._stream = [seed, len(planning_data)]

    @property
    def renewable(self) -> bool:
        """Whether every certificate can have new samples, because nothing is recorded."""
        return not self.rows.certifying

    @cached_property
    def tuning_data(self) -> UsedRows:
        """What a plan that was tightened on `tuning` rests on."""
        return UsedRows(self.uncertainty, self.rows.tuning)

    @cached_property
    def tuning(self) -> SampleSet:
        """The same at every step, so that back-offs move only when the plan does."""
        return self._draw(self.rows.tuning, [_TUNING_STREAM])

    def certifying(self, *key: int) -> SampleSet:
        """New samples for each `key`. Recorded rows are always the same: no plan depends on them."""
        if not self.renewable:
            return self._recorded
        return self._draw({}, [_CERTIFYING_STREAM, *key])

    @cached_property
    def _recorded(self) -> SampleSet:
        return self._draw(self.rows.certifying, [_CERTIFYING_STREAM])

    def _draw(self, free: Mapping[str, Indices], key: list[int]) -> SampleSet:
        count, spacing = self._layout(free)
        rows = {}
        if SCENARIO in free:
            rows[SCENARIO] = free[SCENARIO][:count]
        if STEP in free:
            windows = np.arange(self.steps)[:, None] + spacing * np.arange(count)
            rows[STEP] = free[STEP][windows % len(free[STEP])]
        rng = np.random.default_rng([*key, *self._stream])
        draws = self.uncertainty.draw(self.model, count, self.steps, rng, rows=rows)
        return SampleSet(self.uncertainty, draws, self._strides(spacing))

    def _layout(self, free: Mapping[str, Indices]) -> tuple[int, int]:
        """The number of samples, and the distance between their first rows in a flat series.

        Windows of a short series overlap. The early steps, which use few rows each, then get many samples.
        """
        scenario_rows = len(free[SCENARIO]) if SCENARIO in free else None
        if STEP not in free:
            return min(self.samples, scenario_rows or self.samples), self.steps

        total = len(free[STEP])
        spacing = min(max(total // self.samples, 1), self.steps)
        count = total // spacing
        if spacing == self.steps:
            count = min(count, self.samples)
        if scenario_rows is None:
            return count, spacing

        count = min(count, scenario_rows)
        too_few_to_thin = count < 2 * LEAST_SAMPLES * self._strides(spacing)[-1]
        if too_few_to_thin:
            return min(count, total // self.steps), self.steps
        return count, spacing

    def _strides(self, spacing: int) -> Indices:
        return np.arange(self.steps) // spacing + 1
