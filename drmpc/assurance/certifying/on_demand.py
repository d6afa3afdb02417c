"""What a plan's certificate computes only when it is asked."""

from collections.abc import Callable
from dataclasses import dataclass

from drmpc._shared.types import Array, Indices
from drmpc.assurance.certifying.calibration import CalibratedPlan
from drmpc.assurance.certifying.margins import INSTANTS, MarginReader
from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.control import Plan
from drmpc.modeling.peaks import peaks_and_errors
from drmpc.risk.certificates.evidence import RedrawnSamples
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.sets.base import AmbiguitySet


@dataclass(eq=False)
class PartlyCalibrated(RedrawnSamples):
    """A calibration knows its floors, and from more samples."""

    calibrated: CalibratedPlan

    def floors(self, ambiguity: AmbiguitySet, chosen: Indices) -> Array:
        floors = self.calibrated.floors[chosen]
        is_left = ~self.calibrated.covered[chosen]
        if is_left.any():
            floors[is_left] = super().floors(ambiguity, chosen[is_left])
        return floors


@dataclass(frozen=True)
class Peaks:
    """The largest margins within each step. They cost ten rollouts, so they are sampled only when asked for."""

    margins: MarginReader
    plan: Plan
    draw: Callable[[], SampleSet]

    def __call__(self) -> MarginTable:
        samples = self.draw()
        rollout = self.plan.rollout(samples.draws, steps=samples.draws.steps)
        peaks, errors = peaks_and_errors(rollout, INSTANTS)
        limits = self.margins.fit_limits(self.plan, samples.draws.steps)
        rises = self.margins.fit_rises(self.plan, samples, peaks, limits, whole_steps=True)
        return self.margins.read(
            self.plan, samples, peaks, errors, rises=rises, whole_steps=True, may_overwrite=True
        )
