"""Watches a running plant for a shift that its certificates do not cover."""

from collections import deque

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count, finite_array, known_names, probability
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Values
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Plan
from drmpc.modeling import Uncertainty
from drmpc.risk.losses.samples import read_points
from drmpc.risk.sets.base import AmbiguitySet, as_ambiguity
from drmpc.risk.worst_case.radius import covering_radius
from drmpc.shifts.detectors import detector_for
from drmpc.shifts.disturbance import revealed_disturbance

LEAST_SAMPLES = 50
_DRAWN_SAMPLES = 200_000  # From a distribution; so many leave a blind spot of under 0.01.
_COVERED_SAMPLES = 20_000  # Beyond so many, the residuals alone set the error of a covering radius.
_COVERING_CONFIDENCE = 0.95


class ShiftMonitor(Frozen):
    """Raises `alarm` once a stream of residuals has left an ambiguity set.

    While each residual's distribution, given the past, stays inside the set, the chance that the alarm ever
    goes off is at most `false_alarm`, however long the stream is watched.

    Args:
        samples: (n,) or (n, d) independent residuals, at least 50. The set is centred on their source.
        ambiguity: The shifts that raise no alarm.
        false_alarm: That chance.
        window: How many of the latest residuals are kept for `refresh`.
        seed: Of the order in which the samples are used.

    Attributes:
        ambiguity: As given, like `false_alarm`, `window` and `seed`.

    Raises:
        ValueError: If there are too few samples, or the set's kernel is unbounded.
        TypeError: If the set is a `MomentSet`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> monitor = dr.ShiftMonitor(rng.normal(size=1000), dr.MMDBall(0.01))
        >>> monitor.observe(rng.normal(size=200))
        False
        >>> monitor.observe(rng.normal(2, 1, size=200))
        True
    """

    def __init__(
        self,
        samples: ArrayLike,
        ambiguity: AmbiguitySet,
        *,
        false_alarm: float = 0.05,
        window: int = 2000,
        seed: int = 0,
    ) -> None:
        self._samples = read_points("samples", samples).copy()
        if len(self._samples) < LEAST_SAMPLES:
            raise ValueError(f"samples must have at least {LEAST_SAMPLES} rows, got {len(self._samples)}")
        self.ambiguity = as_ambiguity(ambiguity)
        self.false_alarm = probability("false_alarm", false_alarm)
        self.window = count("window", window, least=LEAST_SAMPLES)
        self.seed = seed
        self._freeze()

        shuffled = np.random.default_rng(seed).permutation(self._samples)
        self._detector = detector_for(ambiguity, shuffled, self.false_alarm)
        self._controller: CertifiedMPC | None = None
        self._recent: deque[Array] = deque(maxlen=self.window)
        self._seen = 0
        self._evidence = 0.0
        self._alarm_at: int | None = None

    @classmethod
    def of(
        cls, controller: CertifiedMPC, *, false_alarm: float = 0.05, window: int = 2000, seed: int = 0
    ) -> "ShiftMonitor":
        """Watch the per-step disturbances of a controller, against its own samples and ambiguity set.

        Args:
            controller: A `CertifiedMPC` with a `per_step` uncertainty.
            false_alarm: As in `ShiftMonitor`.
            window: As in `ShiftMonitor`.
            seed: As in `ShiftMonitor`.

        Raises:
            TypeError: If the controller is of another kind.
            ValueError: If it has no per-step uncertainty.
        """
        if not isinstance(controller, CertifiedMPC):
            raise TypeError(f"controller must be a CertifiedMPC, got {type(controller).__name__}")
        samples = _disturbance_samples(controller)
        monitor = cls(samples, controller.ambiguity, false_alarm=false_alarm, window=window, seed=seed)
        monitor._controller = controller
        return monitor

    @property
    def samples(self) -> Array:
        """A copy of the samples, (n, d)."""
        return self._samples.copy()

    @property
    def controller(self) -> CertifiedMPC | None:
        """The controller that is watched, if the monitor comes from `of`."""
        return self._controller

    @property
    def alarm(self) -> bool:
        """Whether the alarm has gone off. It stays on."""
        return self._alarm_at is not None

    @property
    def alarm_at(self) -> int | None:
        """The number of residuals that had been seen at the alarm."""
        return self._alarm_at

    @property
    def evidence(self) -> float:
        """For a shift, after the latest residual; 0 before the first. The alarm goes off when it reaches 1."""
        return self._evidence

    @property
    def blind_spot(self) -> float:
        """The MMD beyond the radius that cannot be told from the sampling error of `samples`.

        It is 0 until about as many residuals have been seen as there are samples, and NaN for a set that has
        no `enclosing_ball`.
        """
        return self._detector.blind_spot

    @property
    def recent(self) -> Array:
        """The latest residuals, (n, d)."""
        return np.array(self._recent).reshape(-1, self._samples.shape[1])

    def __repr__(self) -> str:
        state = f"no alarm, evidence {self.evidence:.2g} of 1"
        if self.alarm:
            state = f"alarm at residual {self.alarm_at}"
        return f"ShiftMonitor({self.ambiguity!r}, {self._seen} residuals, {state})"

    def observe(self, residuals: ArrayLike) -> bool:
        """Take one residual or several, and return `alarm`.

        Args:
            residuals: (d,), or (n, d) with the oldest first. Scalar ones may be a number or (n,).

        Raises:
            ValueError: If they have another shape, or are not finite.
        """
        points = _read_residuals(residuals, self._samples.shape[1])
        if not len(points):
            return self.alarm
        evidence = self._detector.update(points)
        if not self.alarm and evidence.max() >= 1:
            self._alarm_at = self._seen + int(np.argmax(evidence >= 1)) + 1
        self._evidence = float(evidence[-1])
        self._seen += len(points)
        self._recent.extend(row.copy() for row in points[-self.window :])
        return self.alarm

    def observe_step(self, plan: Plan, x_next: Values) -> bool:
        """Take the disturbance that explains one step of the plant, and return `alarm`.

        Args:
            plan: The plan whose first input was applied.
            x_next: The state that was measured one step later.

        Raises:
            ValueError: If the monitor has no controller, or the step does not reveal the disturbance.
        """
        if self._controller is None:
            raise ValueError("observe_step needs a monitor from ShiftMonitor.of(controller)")
        state = plan.problem.model.states.flatten("x_next", x_next)
        return self.observe(revealed_disturbance(plan, state, self._controller.uncertainty, self._samples))

    def refresh(self, what: str = "samples", *, last: int | None = None) -> "ShiftMonitor":
        """A new monitor that covers the latest residuals, with a new `controller` if this has one.

        Args:
            what: "samples" puts the residuals in place of the old samples. "radius" keeps those, and widens
                the set.
            last: How many residuals to cover. By default those since the alarm, which played no part in
                raising it.

        Raises:
            ValueError: If there are fewer than 50 of them, or the set has no radius that covers them.
        """
        known_names("what", [what], ("samples", "radius"))
        latest = self._latest(last)
        return self._with_samples(latest) if what == "samples" else self._widened(latest)

    def _latest(self, last: int | None) -> Array:
        wanted = self._seen - (self._alarm_at or 0) if last is None else count("last", last)
        latest = self.recent[max(len(self._recent) - wanted, 0) :]
        if len(latest) < LEAST_SAMPLES:
            raise ValueError(
                f"refreshing takes {LEAST_SAMPLES} residuals, got {len(latest)}; wait, or raise last="
            )
        return latest

    def _with_samples(self, residuals: Array) -> "ShiftMonitor":
        monitor = self._restarted(residuals, self.ambiguity)
        if self._controller is not None:
            uncertainty = _with_records(self._controller.uncertainty, residuals)
            monitor._controller = self._controller.replace(uncertainty=uncertainty)
        return monitor

    def _widened(self, residuals: Array) -> "ShiftMonitor":
        reference = self._samples[:_COVERED_SAMPLES]
        radius = covering_radius(reference, residuals, self.ambiguity, confidence=_COVERING_CONFIDENCE)
        ambiguity = self.ambiguity.with_radius(max(radius, self.ambiguity.radius or 0.0))
        monitor = self._restarted(self._samples, ambiguity)
        if self._controller is not None:
            monitor._controller = self._controller.replace(ambiguity=ambiguity)
        return monitor

    def _restarted(self, samples: Array, ambiguity: AmbiguitySet) -> "ShiftMonitor":
        return ShiftMonitor(
            samples, ambiguity, false_alarm=self.false_alarm, window=self.window, seed=self.seed
        )


def _read_residuals(residuals: ArrayLike, size: int) -> Array:
    points = finite_array("residuals", residuals)
    are_scalars = size == 1 and points.ndim < 2
    if not are_scalars and (points.ndim > 2 or points.shape[-1:] != (size,)):
        raise ValueError(f"residuals must have shape ({size},) or (n, {size}), got {points.shape}")
    return points.reshape(-1, size).copy()


def _disturbance_samples(controller: CertifiedMPC) -> Array:
    """(n, d). Each recorded row is taken once, so that the samples stay independent."""
    uncertainty = controller.uncertainty
    if not uncertainty.per_step:
        raise ValueError(
            "the controller has no per_step uncertainty; pass samples of a residual to ShiftMonitor"
        )
    recorded = [len(data) for data in uncertainty.per_step.values() if isinstance(data, np.ndarray)]
    draws = uncertainty.draw(controller.problem.model, min(recorded, default=_DRAWN_SAMPLES), 1, 0)
    return draws.per_step[0].T


def _with_records(old: Uncertainty, residuals: Array) -> Uncertainty:
    """The uncertainty with (n, d) residuals in place of its per-step sources."""
    if len(old.per_step) != residuals.shape[1]:
        raise ValueError("independent records exist for scalar disturbances only; refresh the radius instead")
    per_step = dict(zip(old.per_step, residuals.T, strict=True))
    return Uncertainty(constant=old.constant, per_step=per_step, initial_state=old.initial_state)
