"""Watches a running plant for a shift that its certificates do not cover."""

from collections import deque
from typing import Any

import numpy as np

from drmpc._shared.checks import count, finite_array, known_names, probability
from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Plan
from drmpc.modeling import Uncertainty
from drmpc.risk.kernels.kernels import GaussianKernel, Kernel
from drmpc.risk.losses.samples import Samples, read_points
from drmpc.risk.sets.base import AmbiguitySet, with_radius
from drmpc.risk.sets.divergence import KLBall, TotalVariationBall
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.wasserstein import WassersteinBall
from drmpc.risk.worst_case.radius import covering_radius
from drmpc.shifts.sequential_test import ShiftTest

LEAST_SAMPLES = 50
_DRAWN_SAMPLES = 200_000
_NEWTON_STEPS = 20


class ShiftMonitor:
    """Raises `alarm` once residuals have left `ambiguity` around the source of `samples`, (n,) or (n, d).

    While each residual's distribution, given the past, stays inside, the chance that it ever does so is at most
    `false_alarm`. The latest `window` residuals are kept for `refresh`.
    """

    def __init__(
        self,
        samples: Any,
        ambiguity: AmbiguitySet,
        *,
        false_alarm: float = 0.05,
        window: int = 2000,
        seed: int = 0,
    ) -> None:
        self.samples, self.ambiguity, self.seed = read_points("samples", samples).copy(), ambiguity, seed
        if len(self.samples) < LEAST_SAMPLES:
            raise ValueError(f"samples must have at least {LEAST_SAMPLES} rows, got {len(self.samples)}")
        self.false_alarm = probability("false_alarm", false_alarm)
        self._recent: deque[Array] = deque(maxlen=count("window", window, least=LEAST_SAMPLES))
        shuffled = np.random.default_rng(seed).permutation(self.samples)
        first, reference = np.split(shuffled, [min(len(shuffled) // 4, 2000)])
        kernel, radius = _as_mmd(ambiguity, Samples.even(first))
        self._test = ShiftTest(kernel, radius, first, reference, self.false_alarm)
        self.alarm_at: int | None = None  # The number of residuals that had been seen at the alarm.
        self.evidence = 1 / self._test.threshold  # The alarm goes off when this reaches 1.
        self.controller: Any = None

    @classmethod
    def of(cls, controller: Any, **options: Any) -> "ShiftMonitor":
        """Watch the per-step disturbances of a `CertifiedMPC`, against its own samples and ambiguity set."""
        if not isinstance(controller, CertifiedMPC):
            raise TypeError(f"controller must be a CertifiedMPC, got {type(controller).__name__}")
        uncertainty, model = controller.uncertainty, controller.problem.model
        if not uncertainty.per_step:
            raise ValueError(
                "the controller has no per_step uncertainty; pass samples of a residual to ShiftMonitor"
            )
        # Each recorded row is taken once, so that the samples stay independent.
        recorded = [len(data) for data in uncertainty.per_step.values() if isinstance(data, np.ndarray)]
        samples = uncertainty.draw(model, min(recorded, default=_DRAWN_SAMPLES), 1, 0).per_step[0]
        monitor = cls(samples.T, controller.ambiguity, **options)
        monitor.controller = controller
        return monitor

    @property
    def alarm(self) -> bool:
        return self.alarm_at is not None

    @property
    def blind_spot(self) -> float:
        """The MMD beyond the radius that cannot be told from the sampling error of `samples`.

        It is 0 until about as many residuals have been seen as there are samples.
        """
        return 0.0 if self._test.is_paired else float(self._test.allowance)

    @property
    def recent(self) -> Array:
        """The latest residuals, (n, d)."""
        return np.array(self._recent).reshape(-1, self.samples.shape[1])

    def __repr__(self) -> str:
        state = (
            f"alarm at residual {self.alarm_at}"
            if self.alarm
            else f"no alarm, evidence {self.evidence:.2g} of 1"
        )
        return f"ShiftMonitor({self.ambiguity!r}, {self._test.steps} residuals, {state})"

    def observe(self, residuals: Any) -> bool:
        """Take one residual or several, oldest first. Return `alarm`, which stays on."""
        points, size = finite_array("residuals", residuals), self.samples.shape[1]
        if points.ndim > 2 or (points.shape[-1:] != (size,) and (size > 1 or points.ndim == 2)):
            raise ValueError(f"residuals must have shape ({size},) or (n, {size}), got {points.shape}")
        points, before = points.reshape(-1, size).copy(), self._test.steps
        evidence = self._test.update(points) / self._test.threshold
        self._recent.extend(row.copy() for row in points[-(self._recent.maxlen or 0) :])
        if not self.alarm and (evidence >= 1).any():
            self.alarm_at = before + int((evidence >= 1).argmax()) + 1
        self.evidence = float(evidence[-1]) if len(evidence) else self.evidence
        return self.alarm

    def observe_step(self, plan: Plan, x_next: Any) -> bool:
        """Take the disturbance that explains the step from `plan` to the measured state `x_next`."""
        if self.controller is None:
            raise ValueError("observe_step needs a monitor from ShiftMonitor.of(controller)")
        uncertainty, model = self.controller.uncertainty, plan.problem.model
        if uncertainty.initial_state or uncertainty.constant:
            raise ValueError(
                "with an uncertain state or constant, a step does not reveal its disturbance; estimate it and "
                "call observe"
            )
        entries = [
            entry for name in uncertainty.per_step for entry in range(model.np)[model.parameters[name]]
        ]
        return self.observe(
            _disturbance(plan, model.states.flatten("x_next", x_next), entries, self.samples[:1000])
        )

    def refresh(self, what: str = "samples", *, last: int | None = None) -> "ShiftMonitor":
        """A new monitor, with a new `controller` if this has one, that covers the `last` residuals.

        "samples" puts them in place of the old samples. "radius" keeps those and widens the ball.
        By default they are the residuals since the alarm, which played no part in raising it.
        """
        known_names("what", [what], ("samples", "radius"))
        since = self._test.steps - (self.alarm_at or 0) if last is None else count("last", last)
        recent = self.recent[max(len(self._recent) - since, 0) :]
        if len(recent) < LEAST_SAMPLES:
            raise ValueError(
                f"refreshing takes {LEAST_SAMPLES} residuals, got {len(recent)}; wait, or raise last="
            )
        samples, ambiguity, controller = recent, self.ambiguity, self.controller
        if what == "radius":
            samples, radius = (
                self.samples,
                covering_radius(self.samples[:20_000], recent, ambiguity, confidence=0.95),
            )
            ambiguity = with_radius(ambiguity, max(radius, getattr(ambiguity, "radius", 0.0)))
        options: dict[str, Any] = {
            "false_alarm": self.false_alarm,
            "window": self._recent.maxlen,
            "seed": self.seed,
        }
        monitor = ShiftMonitor(samples, ambiguity, **options)
        if controller is not None:
            change = (
                {"ambiguity": ambiguity}
                if what == "radius"
                else {"uncertainty": _recorded(controller, recent)}
            )
            monitor.controller = controller.replace(**change)
        return monitor


def _as_mmd(ambiguity: AmbiguitySet, samples: Samples) -> tuple[Kernel, float]:
    """A kernel, and the radius of an MMD ball that holds the whole set."""
    if isinstance(ambiguity, MMDBall):
        kernel = ambiguity.kernel.fit(samples)
        if kernel.table(samples.dimension) is None:
            raise ValueError(
                f"the monitor needs a bounded radial kernel, such as the Gaussian, got {kernel!r}"
            )
        return kernel, ambiguity.radius
    gaussian: Any = GaussianKernel("per_axis").fit(samples)
    if isinstance(ambiguity, TotalVariationBall):
        return gaussian, np.sqrt(2) * ambiguity.radius
    if isinstance(ambiguity, KLBall):
        return gaussian, np.sqrt(ambiguity.radius)  # By Pinsker's inequality.
    if isinstance(ambiguity, WassersteinBall):
        return gaussian, ambiguity.fit(samples).radius / np.min(gaussian.bandwidth)  # Features are Lipschitz.
    raise TypeError(f"ambiguity must be an MMD, Wasserstein, KL or total-variation ball, got {ambiguity!r}")


def _disturbance(plan: Plan, x_next: Array, entries: list[int], samples: Array) -> Array:
    """The parameters' `entries` that bring the model closest to `x_next`, by Gauss–Newton."""
    model, u = plan.problem.model, plan.u if plan.applied_input is None else plan.applied_input
    found, nudges = (
        samples.mean(axis=0),
        1e-4 * np.where(np.ptp(samples, axis=0) > 0, samples.std(axis=0), 1.0),
    )
    for _ in range(_NEWTON_STEPS):
        p = np.repeat(plan.parameters[0][:, None], len(entries) + 1, axis=1)
        p[entries] = found[:, None] + np.column_stack([0 * nudges, np.diag(nudges)])
        reached = model.step_tape(plan.x, u, p, substeps=plan.substeps)
        slopes = reached[:, 1:] - reached[:, :1]
        change, _, rank, _ = np.linalg.lstsq(slopes, x_next - reached[:, 0], rcond=1e-9)
        if rank < len(entries):
            raise ValueError(
                "the next state does not tell the disturbances apart; estimate them and call observe"
            )
        found = found + change * nudges
        if np.abs(change).max() < 1e-2:
            break
    return found


def _recorded(controller: Any, residuals: Array) -> Uncertainty:
    old = controller.uncertainty
    if len(old.per_step) != residuals.shape[1]:
        raise ValueError("independent records exist for scalar disturbances only; refresh the radius instead")
    per_step = dict(zip(old.per_step, residuals.T, strict=True))
    return Uncertainty(constant=old.constant, per_step=per_step, initial_state=old.initial_state)
