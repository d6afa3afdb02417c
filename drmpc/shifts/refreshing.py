"""An uncertainty or a set that covers the latest residuals."""

from drmpc._shared.types import Array
from drmpc.modeling import Uncertainty
from drmpc.modeling.recorded import is_stationary
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.radius import covering_radius
from drmpc.shifts.reference import trajectories

_COVERED_SAMPLES = 20_000  # Beyond so many, the residuals alone set the error of a covering radius.
_COVERING_CONFIDENCE = 0.95


def check_refreshable(uncertainty: Uncertainty) -> None:
    """Refuse to pool residuals whose source changes with the clock: the worst hours would get the mean's risk."""
    for name, data in trajectories(uncertainty).items():
        if not is_stationary(data):
            raise ValueError(
                f"the trajectories of {name!r} change with the clock, so pooled residuals cannot stand for them; "
                "record new ones, and watch controller.replace(uncertainty=...)"
            )


def renewed_uncertainty(old: Uncertainty, residuals: Array) -> Uncertainty:
    """The uncertainty with (n, d) residuals in place of its per-step sources."""
    if len(old.per_step) != residuals.shape[1]:
        raise ValueError("independent records exist for scalar disturbances only; refresh the radius instead")
    if type(old) is not Uncertainty and (old.constant or old.initial_state):
        raise ValueError(
            "new records would drop the shift of the constants and state errors; watch "
            "controller.replace(uncertainty=...) with one that is built on monitor.recent"
        )
    per_step = dict(zip(old.per_step, residuals.T, strict=True))
    return Uncertainty(
        constant=old.constant, per_step=per_step, initial_state=old.initial_state, fit_error=old.fit_error
    )


def widened_set(ambiguity: AmbiguitySet, samples: Array, residuals: Array) -> AmbiguitySet:
    """The set around the samples, grown until it holds the residuals' source."""
    radius = covering_radius(
        samples[:_COVERED_SAMPLES], residuals, ambiguity, confidence=_COVERING_CONFIDENCE
    )
    return ambiguity.with_radius(max(radius, ambiguity.radius or 0.0))
