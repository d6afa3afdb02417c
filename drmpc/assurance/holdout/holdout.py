"""Samples that tighten and samples that certify, apart from each other and from those that plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Indices
from drmpc.assurance.holdout.bulk_normals import BulkGenerator
from drmpc.assurance.holdout.rows import LEAST_SAMPLES, RowSplit, split_rows
from drmpc.control.planning_data import PlanningData, UsedRows
from drmpc.modeling import ControlProblem, Draws, Uncertainty
from drmpc.modeling.recorded import SCENARIO, STEP
from drmpc.risk.certificates.requirement import MOST_MARGINS

# Random streams that no controller's seed shares
_TUNING_STREAM = 7_000_002
_CERTIFYING_STREAM = 7_000_003
_CALIBRATING_STREAM = 7_000_005
_KEPT_SETS = 4  # Those that tune and those that certify, for this step and the one before


@dataclass(frozen=True)
class SampleSet:
    """Draws on which a plan is replayed.

    Attributes:
        uncertainty: What they were drawn from.
        draws: The samples. Those of a flat recorded series are windows that may overlap.
        strides: For each step, the distance between samples that share no row up to that step.
        most: The most samples that may be asked for in their place.
        seed: Fixes what is drawn along with them. No other set has it.
        estimated: If the state's error is an estimator's, the constants that are drawn jointly with it.
    """

    uncertainty: Uncertainty
    draws: Draws
    strides: Indices
    most: int | None = None
    seed: tuple[int, ...] = ()
    estimated: tuple[str, ...] | None = None


def most_samples(problem: ControlProblem) -> int:
    """The size limit on the samples of one certificate."""
    return MOST_MARGINS // problem.enforced.size


class Holdout:
    """Samples of an uncertainty that had no part in a controller's plans.

    Args:
        uncertainty: What is sampled.
        problem: What the samples are for.
        planning_data: What the controller plans with.
        samples: How many to draw; fewer if recorded data runs out.
        seed: Fixes the split of the rows and all draws.
        tuning: Whether half of the recorded rows are set aside for tuning.
        also_used: Further rows that must not certify.

    Raises:
        ValueError: If too few recorded rows are left, even for one step.
    """

    def __init__(
        self,
        uncertainty: Uncertainty,
        problem: ControlProblem,
        planning_data: PlanningData,
        *,
        samples: int,
        seed: int,
        tuning: bool,
        also_used: PlanningData = (),
    ) -> None:
        self.uncertainty = uncertainty
        self._problem = problem
        self._samples = samples
        self._rows: RowSplit = split_rows(
            uncertainty, planning_data, seed=seed, tuning=tuning, also_used=also_used
        )
        self._stream = [seed, len(planning_data)]
        self._kept: Cache[tuple[int | None, ...], SampleSet] = Cache(_KEPT_SETS)

    @cached_property
    def tuning_data(self) -> UsedRows:
        """What a plan that was tightened on `tuning` rests on."""
        return UsedRows(self.uncertainty, self._rows.tuning)

    @cached_property
    def certifying_data(self) -> UsedRows:
        """What a plan would rest on if it were chosen by its certificate."""
        return UsedRows(self.uncertainty, self._rows.certifying)

    def tuning(self, clock: int, steps: int, count: int | None = None) -> SampleSet:
        """Samples of `steps` steps from `clock` on. They stay the same, so back-offs move only when the plan does."""
        return self._lasting(self._rows.tuning, _TUNING_STREAM, clock, steps, count)

    def certifying(
        self, clock: int, steps: int, key: Sequence[int] = (), count: int | None = None
    ) -> SampleSet:
        """Likewise, new for each `clock` and `key`, and `count` of them if it is given.

        Recorded rows are always the same, and as many: no plan depends on them.
        """
        if self._rows.certifying:
            return self._lasting(self._rows.certifying, _CERTIFYING_STREAM, clock, steps)
        return self._draw({}, [_CERTIFYING_STREAM, clock, *key], clock, steps, count)

    def calibrating(self, steps: int, count: int, key: Sequence[int]) -> SampleSet:
        """One chunk of a calibration, where nothing is recorded. It is new for each `key`."""
        return self._draw({}, [_CALIBRATING_STREAM, *key], 0, steps, count)

    def _lasting(
        self, free: Mapping[str, Indices], stream: int, clock: int, steps: int, count: int | None = None
    ) -> SampleSet:
        key = (stream, self.uncertainty.first_column(clock, steps), steps, count)
        return self._kept.get(key, lambda: self._draw(free, [stream], clock, steps, count))

    def _draw(
        self, free: Mapping[str, Indices], key: list[int], clock: int, steps: int, count: int | None = None
    ) -> SampleSet:
        self._rows.check_enough(steps)
        count, spacing = self._layout(free, steps) if count is None else (count, steps)
        rows = {}
        if SCENARIO in free:
            rows[SCENARIO] = free[SCENARIO][:count]
        if STEP in free:
            windows = np.arange(steps)[:, None] + spacing * np.arange(count)
            rows[STEP] = free[STEP][windows % len(free[STEP])]
        seed = (*key, *self._stream)
        rng = BulkGenerator(np.random.SFC64(seed))
        source = self.uncertainty.from_step(clock, steps)
        draws = source.draw(self._problem.model, count, steps, rng, rows=rows)
        return SampleSet(self.uncertainty, draws, _strides(steps, spacing), most_samples(self._problem), seed)

    def _layout(self, free: Mapping[str, Indices], steps: int) -> tuple[int, int]:
        """The number of samples, and the distance between their first rows in a flat series.

        Windows of a short series overlap. The early steps, which use few rows each, then get many samples.
        """
        scenario_rows = len(free[SCENARIO]) if SCENARIO in free else None
        if STEP not in free:
            return min(self._samples, scenario_rows or self._samples), steps

        total = len(free[STEP])
        spacing = min(max(total // self._samples, 1), steps)
        count = total // spacing
        if spacing == steps:
            count = min(count, self._samples)
        if scenario_rows is None:
            return count, spacing

        count = min(count, scenario_rows)
        too_few_to_thin = count < 2 * LEAST_SAMPLES * _strides(steps, spacing)[-1]
        if too_few_to_thin:
            return min(count, total // steps), steps
        return count, spacing


def _strides(steps: int, spacing: int) -> Indices:
    return np.arange(steps) // spacing + 1
