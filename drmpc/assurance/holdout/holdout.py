"""Keeps the samples that plan, those that tighten and those that certify apart."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.assurance.holdout.shared_rows import PlanningData, used_rows
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.uncertainty import SCENARIO, STEP

LEAST_SAMPLES = 10
_STRONG_CORRELATION = 0.3
_SPLITTING, _TUNING, _CERTIFYING = range(7_000_001, 7_000_004)  # Streams that no controller's seed shares


@dataclass(frozen=True)
class SampleSet:
    uncertainty: Uncertainty
    draws: Draws
    strides: Indices  # For each step, every so-manyth sample is independent of the others taken.


class Holdout:
    """Samples of `uncertainty` for `steps` steps that had no part in a controller's plans."""

    def __init__(
        self,
        uncertainty: Uncertainty,
        model: Model,
        steps: int,
        samples: int,
        seed: int,
        planning_data: PlanningData,
        tighten: bool,
    ) -> None:
        self.uncertainty, self.model, self.steps, self.samples = uncertainty, model, steps, samples
        # Drawn one by one, correlated rows would add up to far too little.
        if complaint := next(self._dependence(STEP), None):
            raise ValueError(complaint)
        planning_data = tuple(planning_data)
        self._key = [seed, len(planning_data)]
        self.tuning_rows: dict[str, Indices] = {}
        self.certifying_rows: dict[str, Indices] = {}
        for kind, total in uncertainty.row_counts.items():
            free = np.flatnonzero(~used_rows(uncertainty, kind, planning_data))
            free = np.random.default_rng([_SPLITTING, *self._key]).permutation(free)
            needed = LEAST_SAMPLES * (steps if kind == STEP else 1) * (1 + tighten)
            if len(free) < needed:
                raise ValueError(
                    f"the recorded data has {total} rows and the controller plans with {total - len(free)} of them, "
                    f"but certifying needs at least {needed} others, and hundreds to be useful. "
                    "Use fewer scenarios, or record more"
                )
            half = len(free) // 2 if tighten else 0
            self.tuning_rows[kind], self.certifying_rows[kind] = free[:half], free[half:]

    @property
    def renewable(self) -> bool:
        """Whether every certificate can have new samples."""
        return not self.certifying_rows

    @cached_property
    def tuning(self) -> SampleSet:
        """The same at every step, so that back-offs move only when the plan does."""
        return self._draw(self.tuning_rows, [_TUNING])

    @cached_property
    def _recorded(self) -> SampleSet:
        return self._draw(self.certifying_rows, [_CERTIFYING])

    def certifying(self, *key: int) -> SampleSet:
        """New for each `key`. Recorded rows are always the same: no plan depends on them."""
        if not self.renewable:
            return self._recorded
        return self._draw({}, [_CERTIFYING, *key])

    def _draw(self, free: Mapping[str, Indices], key: list[int]) -> SampleSet:
        count, strides, rows = self.samples, np.ones(self.steps, np.int64), {}
        if STEP in free:
            # Overlapping windows of the rows: the early steps, which use few rows each, get many samples.
            total = len(free[STEP])
            spacing = min(max(total // count, 1), self.steps)
            count = total // spacing if spacing < self.steps else min(total // spacing, count)
            strides = np.arange(self.steps) // spacing + 1
        if SCENARIO in free:
            count = min(count, len(free[SCENARIO]))
            rows[SCENARIO] = free[SCENARIO][:count]
            if count < 2 * strides[-1] * LEAST_SAMPLES and STEP in free:
                spacing, strides = self.steps, np.ones(self.steps, np.int64)
                count = min(count, total // spacing)
                rows[SCENARIO] = rows[SCENARIO][:count]
        if STEP in free:
            rows[STEP] = free[STEP][(np.arange(self.steps)[:, None] + spacing * np.arange(count)) % total]
        rng = np.random.default_rng([*key, *self._key])
        return SampleSet(
            self.uncertainty, self.uncertainty.draw(self.model, count, self.steps, rng, rows=rows), strides
        )

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """A sentence for each table of scenarios whose neighbouring rows are plainly not independent."""
        return tuple(self._dependence(SCENARIO))

    def _dependence(self, kind: str) -> Iterator[str]:
        for (group, name), data in self.uncertainty.tables.get(kind, {}).items():
            flat = data.reshape(len(data), -1)
            rises = np.diff(flat[:, 0])
            correlation = max((_correlation(flat[:-1, last], flat[1:, 0]) for last in (0, -1)), key=abs)
            is_sorted = (rises >= 0).all() or (rises <= 0).all()
            if abs(correlation) > max(_STRONG_CORRELATION, 4 / math.sqrt(len(data))) and not is_sorted:
                yield (
                    f"Neighbouring rows of {group}[{name!r}] have a correlation of {correlation:.2f}, but the "
                    "bounds assume independent rows. Model the series as a state and pass its innovations, or "
                    "cut it into long trajectories; if the rows are merely grouped, shuffle them."
                )


def _correlation(a: Array, b: Array) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0
