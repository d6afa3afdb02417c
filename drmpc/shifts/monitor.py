"""Watches a running plant for a shift that its certificates do not cover."""

from collections import deque
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count, finite_array, known_names, probability
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Indices, Values
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Plan
from drmpc.risk.losses.samples import read_points
from drmpc.risk.sets.base import AmbiguitySet, as_ambiguity
from drmpc.shifts.disturbance import realised_margins, revealed_disturbance
from drmpc.shifts.reference import Disturbances, GivenSamples, Reference
from drmpc.shifts.refreshing import check_refreshable, renewed_uncertainty, widened_set
from drmpc.shifts.residual_test import ResidualTest, View
from drmpc.shifts.views import controller_views, space_of
from drmpc.shifts.violation_test import RowBets, ViolationTest, applied_plan

LEAST_SAMPLES = 50
_VIOLATIONS_SHARE = 0.5  # Of the false alarms of a controller's monitor. The residuals have the rest.


class _Alarm(NamedTuple):
    at: int
    cause: str
    reason: str


class _Options(TypedDict):
    false_alarm: float
    window: int
    seed: int


class ShiftMonitor(Frozen):
    """Raises `alarm` once residuals have left an ambiguity set, or violations outrun their certified risks.

    While each residual's distribution, given the past, stays inside the set, and the certified risks are true,
    the chance that the alarm ever goes off is at most `false_alarm`, however long the plant is watched.
    Violations are watched by a monitor from `of`, through `observe_step`.

    Args:
        samples: (n,) or (n, d) independent residuals, at least 50. The set is centred on their source.
        ambiguity: The shifts that raise no alarm.
        false_alarm: That chance.
        window: How many of the latest residuals are kept for `refresh`.
        seed: Of the order in which the samples are used.

    Attributes:
        ambiguity: As given, like `false_alarm`, `window` and `seed`.

    Raises:
        ValueError: If the samples are too few or not independent, or the set's kernel is unbounded.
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
        reference = GivenSamples(read_points("samples", samples).copy())
        self._start(reference, ambiguity, false_alarm, window, seed)
        self._watch([View("the residuals", np.eye(self._samples.shape[1]))], self.false_alarm)

    def _start(
        self, reference: Reference, ambiguity: AmbiguitySet, false_alarm: float, window: int, seed: int
    ) -> None:
        self._reference = reference
        self._samples = reference.samples(0)
        if len(self._samples) < LEAST_SAMPLES:
            raise ValueError(f"samples must have at least {LEAST_SAMPLES} rows, got {len(self._samples)}")
        self.ambiguity = as_ambiguity(ambiguity)
        self.false_alarm = probability("false_alarm", false_alarm)
        self.window = count("window", window, least=LEAST_SAMPLES)
        self.seed = seed
        self._freeze()

        self._controller: CertifiedMPC | None = None
        self._residual_tests: list[ResidualTest] = []
        self._why_no_residual_test = ""
        self._violation_test: ViolationTest | None = None
        self._recent: deque[Array] = deque(maxlen=self.window)
        self._seen = 0
        self._clock = 0
        self._residual_evidence = 0.0
        self._alarm: _Alarm | None = None

    def _watch(self, views: list[View], false_alarm: float) -> None:
        self._residual_tests = [
            ResidualTest(view, self._reference, self.ambiguity, false_alarm / len(views), self.seed)
            for view in views
        ]

    @classmethod
    def of(
        cls, controller: CertifiedMPC, *, false_alarm: float = 0.05, window: int = 2000, seed: int = 0
    ) -> "ShiftMonitor":
        """Watch the per-step disturbances of a controller, against its own samples and ambiguity set.

        `observe_step` also watches its violations, against the certified risks. Under a set that no residuals can
        refute, such as a `MomentSet`, it watches those alone, and `observe` is refused.

        Args:
            controller: A `CertifiedMPC` with a `per_step` uncertainty.
            false_alarm: As in `ShiftMonitor`.
            window: As in `ShiftMonitor`.
            seed: As in `ShiftMonitor`.

        Raises:
            TypeError: If the controller is of another kind.
            ValueError: If it has no per-step uncertainty, or recorded trajectories whose steps depend on each
                other.
        """
        if not isinstance(controller, CertifiedMPC):
            raise TypeError(f"controller must be a CertifiedMPC, got {type(controller).__name__}")
        reference = Disturbances(controller.uncertainty, controller.problem.model)
        monitor = cls.__new__(cls)
        monitor._start(reference, controller.ambiguity, false_alarm, window, seed)
        monitor._controller = controller
        for_violations = _VIOLATIONS_SHARE * monitor.false_alarm
        monitor._violation_test = ViolationTest(controller.problem, for_violations)
        try:
            monitor._watch(
                controller_views(controller, monitor._samples), monitor.false_alarm - for_violations
            )
        except (TypeError, ValueError) as refusal:
            monitor._why_no_residual_test = str(refusal)
        return monitor

    @property
    def samples(self) -> Array:
        """A copy of the samples, (n, d). Of recorded trajectories, those of the first step."""
        return self._samples.copy()

    @property
    def controller(self) -> CertifiedMPC | None:
        """The controller that is watched, if the monitor comes from `of`."""
        return self._controller

    @property
    def alarm(self) -> bool:
        """Whether the alarm has gone off. It stays on."""
        return self._alarm is not None

    @property
    def alarm_at(self) -> int | None:
        """The number of residuals that had been seen at the alarm."""
        return None if self._alarm is None else self._alarm.at

    @property
    def cause(self) -> str | None:
        """Which evidence raised the alarm: "residuals" or "violations". None before it."""
        return None if self._alarm is None else self._alarm.cause

    @property
    def reason(self) -> str:
        """What the alarm has shown, in words. Empty before it."""
        return "" if self._alarm is None else self._alarm.reason

    @property
    def evidence(self) -> float:
        """For a shift, after the latest residual; 0 before the first. The alarm goes off when it reaches 1."""
        if self._violation_test is None:
            return self._residual_evidence
        return max(self._residual_evidence, self._violation_test.leader.evidence)

    @property
    def blind_spot(self) -> float:
        """The MMD beyond the radius that cannot be told from the sampling error of `samples`.

        It is 0 until about as many residuals have been seen as there are samples, unless those follow the
        clock. It is NaN for a set that has no `enclosing_ball`.
        """
        return max((test.blind_spot for test in self._residual_tests), default=np.nan)

    @property
    def recent(self) -> Array:
        """The latest residuals, (n, d)."""
        return np.array(self._recent).reshape(-1, self._samples.shape[1])

    def __repr__(self) -> str:
        state = f"no alarm, evidence {self.evidence:.2g} of 1"
        if self.alarm:
            state = f"alarm at residual {self.alarm_at}: {self.reason}"
        return f"ShiftMonitor({self.ambiguity!r}, {self._seen} residuals, {state})"

    def observe(self, residuals: ArrayLike, *, step: int | None = None) -> bool:
        """Take one residual or several, and return `alarm`.

        Args:
            residuals: (d,), or (n, d) with the oldest first. Scalar ones may be a number or (n,).
            step: The clock at the first of them, which recorded trajectories follow. By default it runs on from
                the last residual, and starts at 0.

        Raises:
            ValueError: If they have another shape, are not finite, or lie past the end of recorded trajectories,
                or if residuals cannot refute the controller's set.
        """
        if not self._residual_tests:
            raise ValueError(
                f"observe_step watches this controller's violations, but residuals alone cannot be judged: "
                f"{self._why_no_residual_test}"
            )
        points = _read_residuals(residuals, self._samples.shape[1])
        if len(points):
            self._take(points, self._clock if step is None else count("step", step, least=0))
        return self.alarm

    def observe_step(self, plan: Plan, x_next: Values) -> bool:
        """Take the disturbance that explains one step of the plant and the step's violations, and return `alarm`.

        Args:
            plan: The plan whose first input was applied: a `recovery` if that was, or `plan.applied(u)` for
                another input. An input without a certificate takes no part in the test on violations.
            x_next: The state that was measured one step later.

        Raises:
            ValueError: If the monitor has no controller, the plan has other constraints, or the step does not
                reveal the disturbance.
            SolverError: If the plan failed, and does not say which input was applied.
        """
        if self._controller is None or self._violation_test is None:
            raise ValueError("observe_step needs a monitor from ShiftMonitor.of(controller)")
        if plan.problem.rows != self._controller.problem.rows:
            raise ValueError("the plan has other constraints than the controller that is watched")
        plan = applied_plan(plan)
        uncertainty = self._controller.uncertainty
        state = plan.problem.model.states.flatten("x_next", x_next)
        disturbance = revealed_disturbance(plan, state, uncertainty, self._samples)
        margins = realised_margins(plan, state, uncertainty, disturbance)

        self._take(_read_residuals(disturbance, len(disturbance)), plan.step)
        self._violation_test.update(plan, state, margins)
        leader = self._violation_test.leader
        if not self.alarm and leader.evidence >= 1:
            self._alarm = _Alarm(self._seen, "violations", _too_many_violations(leader))
        return self.alarm

    def _take(self, points: Array, step: int) -> None:
        """Record (n, d) residuals from that step on, and test them."""
        columns = self._reference.columns_at(range(step, step + len(points)))
        if self._residual_tests:
            self._test(points, columns)
        self._clock = step + len(points)
        self._seen += len(points)
        self._recent.extend(row.copy() for row in points[-self.window :])

    def _test(self, points: Array, columns: Indices) -> None:
        evidence = np.array([test.update(points, columns) for test in self._residual_tests])
        self._residual_evidence = float(evidence[:, -1].max())
        if self.alarm or evidence.max() < 1:
            return
        first, test = np.argwhere(evidence.T >= 1)[0].tolist()
        reason = f"{self._residual_tests[test].view.subject} have left the set around their source"
        space = "draws" if self._controller is None else space_of(self._controller)
        if space != "draws":
            reason += f"; the certificates' set sits on the {space}, which may still be inside it"
        self._alarm = _Alarm(self._seen + first + 1, "residuals", reason)

    def refresh(self, what: str = "samples", *, last: int | None = None) -> "ShiftMonitor":
        """A new monitor that covers the latest residuals, with a new `controller` if this has one.

        Args:
            what: "samples" puts the residuals in place of the old samples. "radius" keeps those, and widens
                the set.
            last: How many residuals to cover. By default those since the alarm, which played no part in
                raising it.

        Raises:
            ValueError: If there are fewer than 50 of them, the set has no radius that covers them, or the
                controller's trajectories change with the clock.
        """
        known_names("what", [what], ("samples", "radius"))
        latest = self._latest(last)
        options: _Options = {"false_alarm": self.false_alarm, "window": self.window, "seed": self.seed}
        controller = self._controller
        if controller is None:
            if what == "samples":
                return ShiftMonitor(latest, self.ambiguity, **options)
            return ShiftMonitor(self._samples, widened_set(self.ambiguity, self._samples, latest), **options)

        check_refreshable(controller.uncertainty)
        if what == "samples":
            controller = controller.replace(uncertainty=renewed_uncertainty(controller.uncertainty, latest))
        else:
            views = controller_views(controller, self._samples)
            ambiguity = self.ambiguity
            for view in views:
                ambiguity = widened_set(ambiguity, self._samples @ view.matrix, latest @ view.matrix)
            controller = controller.replace(ambiguity=ambiguity)
        return ShiftMonitor.of(controller, **options)

    def _latest(self, last: int | None) -> Array:
        wanted = self._seen - (self.alarm_at or 0) if last is None else count("last", last)
        latest = self.recent[max(len(self._recent) - wanted, 0) :]
        if len(latest) < LEAST_SAMPLES:
            raise ValueError(
                f"refreshing takes {LEAST_SAMPLES} residuals, got {len(latest)}; wait, or raise last="
            )
        return latest


def _read_residuals(residuals: ArrayLike, size: int) -> Array:
    points = finite_array("residuals", residuals)
    are_scalars = size == 1 and points.ndim < 2
    if not are_scalars and (points.ndim > 2 or points.shape[-1:] != (size,)):
        raise ValueError(f"residuals must have shape ({size},) or (n, {size}), got {points.shape}")
    return points.reshape(-1, size).copy()


def _too_many_violations(bets: RowBets) -> str:
    return (
        f"{bets.row!r} was violated at {bets.violations} of the last {bets.settled} certified steps, "
        f"whose risks add up to {bets.certified:.2g}"
    )
