"""Integrates each sample with its own step sizes, to a tolerance far under a controller's."""

import copy

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.modeling.dynamics import Dynamics
from drmpc.modeling.expressions.compiled import Compiled
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.extrapolation import attempt_tape
from drmpc.modeling.integrators import MAX_SUBSTEPS

_TOLERANCE = 1e-9
_ACCURACY_SHARE = 1e-3  # Keeps the tolerance far under a model's accuracy, however small that is.
FINEST_TOLERANCE = 1e-13  # Below this, round-off hides the error of an attempt.

# Rounds of (is implicit, attempts), between which the samples that have arrived drop out. Explicit attempts come
# first: they cannot mistake growth for decay, and a fast transient needs short steps under either method.
_OPENING = [(False, attempts) for attempts in (1, 2, 3, 6, 12, 24)]
_LONG_ROUND = 128  # Enough attempts to locate a jump and leave it behind
_CYCLE = [(True, 8), (True, 16), (True, 32), (False, _LONG_ROUND), (True, _LONG_ROUND)]
_ROUNDS = _OPENING + 100 * _CYCLE

# Shares of the step. A sample that gains less in a long round slides along a jump, or is stuck at a pole.
_SLIDING = 1e-4
_STUCK = 1e-11
# Of how far its rates could take a state: fixed substeps that differ by more have failed.
_SLIDING_MISFIT = 0.02
_POLE_PACE = 1e4  # A state that has become this many times faster has stalled at a pole, and not on a jump.
_ROUGH_SUBSTEPS = MAX_SUBSTEPS // 4

# A sample has crossed a pole if its debt is above this share of its movement, plus this multiple of its round-off.
_MOST_DEBT = 1e-8
_NOISE_SLACK = 100.0

_NOISE_GROWTH = 10.0  # By how much the round-off of a rate may exceed that at the start of the step

_LEFT = 0  # The rows of `extrapolation.Progress` before the states
_CLOCKS = 2


class AdaptiveIntegrator:
    """Extrapolated midpoint rules of order 8, and 7 for stiff samples. No sample's result depends on another.

    Args:
        dynamics: The equations, and the length of a step.
        accuracy: That of the model's own discretisation.

    Attributes:
        tolerance: The error that an attempt may have by default, as a share of each state's movement.
    """

    def __init__(self, dynamics: Dynamics, accuracy: float) -> None:
        self.tolerance = max(min(_TOLERANCE, _ACCURACY_SHARE * accuracy), FINEST_TOLERANCE)
        self._dynamics = dynamics
        self._compiled = Compiled()
        self._nx = dynamics.f.numel_in(0)
        self._x = slice(_CLOCKS, _CLOCKS + self._nx)
        self._movement = slice(self._x.stop, self._x.stop + self._nx)
        self._debt = slice(self._movement.stop, self._movement.stop + self._nx)
        self._z = slice(self._debt.stop, self._debt.stop + len(dynamics.guess))
        self._point = slice(self._z.stop, -3)

    def resampled(self, dynamics: Dynamics) -> "AdaptiveIntegrator":
        """The integrator of the same equations with another length of step. It shares what has been compiled."""
        integrator = copy.copy(self)
        integrator._dynamics = dynamics
        return integrator

    def step(self, points: Array, *, tolerance: float | None = None, rough: Mask | bool = False) -> Array:
        """The next states, (nx, n). They are NaN for a sample that runs away or cannot be followed.

        Args:
            points: (x, u, p) in one array, (entry, n).
            tolerance: In place of the integrator's own.
            rough: The samples that get a result of lower order. Its distance from the usual one bounds the error.
        """
        ends = self._flow(points, tolerance or self.tolerance, rough)
        return ends if self._dynamics.increment is None else ends + self._increments(points)

    def _increments(self, points: Array) -> Array:
        return self._compiled.get("increment", self._build_increment).evaluate(points)

    def _flow(self, points: Array, tolerance: float, rough: Mask | bool) -> Array:
        """Where the rates alone take the states."""
        work = self._start(points, (self._dynamics.dt, tolerance, rough))
        result = np.empty((self._nx, points.shape[1]))
        pending = np.arange(points.shape[1])
        may_slide = np.ones(points.shape[1], dtype=bool)
        for number, (implicit, attempts) in enumerate(_ROUNDS):
            left_before = work[_LEFT].copy()
            self._attempt_tape(implicit).iterate(work, attempts)
            if attempts == _LONG_ROUND:
                gain = left_before - work[_LEFT]
                is_slow = (gain < _SLIDING) & (work[_LEFT] > 0)
                if not implicit and self._dynamics.has_jumps:
                    self._slide(work, is_slow & may_slide[pending])
                    may_slide[pending[is_slow]] = False
                work[self._x, (gain < _STUCK) & (work[_LEFT] > 0) & implicit] = np.nan
            if number:  # A single attempt that was accepted has crossed no pole.
                self._lose_debtors(work)
            is_finite = np.isfinite(work[self._x]).all(axis=0)
            states = work[self._x] if is_finite.all() else np.where(is_finite, work[self._x], np.nan)
            goes_on = is_finite & (work[_LEFT] > 0)
            if not number and not goes_on.any():
                return states
            result[:, pending] = states
            pending = pending[goes_on]
            if not len(pending):
                break
            work = work.compress(goes_on, axis=1)
        result[:, pending] = np.nan
        return result

    def with_substeps(self, points: Array, substeps: int) -> tuple[Array, Array]:
        """The next states by the model's own method, and their roughness as from `Dynamics.integrate`."""
        dynamics = self._dynamics
        key = ("substeps", dynamics.dt, dynamics.increment is None)
        both = self._compiled.get(key, dynamics.checked_tape).evaluate(points, substeps)
        return both[: self._nx], both[self._nx :]

    def step_noise(self, points: Array) -> Array:
        """The round-off that each state gathers from its rate in a step from `points`, (nx, n)."""
        return _NOISE_GROWTH * self._dynamics.dt * self._inspect(points)[self._nx : 2 * self._nx]

    def _start(self, points: Array, settings: tuple[float, float, Mask | bool]) -> Array:
        """The inputs of the first attempt, which tries the whole step."""
        work = np.zeros((self._z.stop + len(points) + len(settings), points.shape[1]))
        work[:_CLOCKS] = 1.0
        work[self._x] = points[: self._nx]
        if len(self._dynamics.guess):
            work[self._z] = self._inspect(points)[2 * self._nx :]
        work[self._point] = points
        for row, setting in enumerate(settings, start=self._point.stop):
            work[row] = setting
        return work

    def _lose_debtors(self, work: Array) -> None:
        """Lose the samples that arrived with more error than jumps and round-off explain."""
        excess = work[self._debt] - _MOST_DEBT * work[self._movement]
        chosen = np.flatnonzero((excess > 0).any(axis=0) & (work[_LEFT] == 0))
        if not len(chosen):
            return
        points = work[self._point].take(chosen, axis=1)
        noise = self.step_noise(points)
        points[: self._nx] = work[self._x, chosen]
        noise = np.maximum(noise, self.step_noise(points))
        has_crossed = (excess[:, chosen] > _NOISE_SLACK * noise).any(axis=0)
        work[self._x, chosen[has_crossed]] = np.nan

    def _slide(self, work: Array, is_chosen: Mask) -> None:
        """Finish samples with fixed substeps, where two numbers of them agree.

        On a jump that the rates point to from both sides, as with dry friction, error control makes no headway.
        Fixed substeps chatter about it, with an error of the order of their length.
        """
        chosen = np.flatnonzero(is_chosen)
        if not len(chosen):
            return
        nx = self._nx
        points = work[self._point].take(chosen, axis=1)
        duration = self._dynamics.dt
        coarse, _ = self.with_substeps(points, _ROUGH_SUBSTEPS)
        fine, roughness = self.with_substeps(points, MAX_SUBSTEPS)
        if self._dynamics.increment is not None:
            coarse = coarse - self._increments(points)
            fine = fine - self._increments(points)
        stalled = points.copy()
        stalled[:nx] = work[self._x, chosen]
        with np.errstate(all="ignore"):
            gap = np.abs(coarse - fine)
            reach = work[self._movement, chosen] + np.abs(fine - points[:nx])
            reach += duration * np.abs(self._inspect(points)[:nx])
            pace = duration * np.abs(self._inspect(stalled)[:nx])
            # A state that only the chatter moves has no reach to speak of, but is slower than the gap.
            agrees = (gap <= _SLIDING_MISFIT * reach) | (pace <= gap)
            is_bounded = (pace <= _POLE_PACE * reach) & np.isfinite(gap + roughness)
        done = (agrees & is_bounded).all(axis=0)
        is_rough = work[-1, chosen] != 0
        work[self._x, chosen[done]] = np.where(is_rough, coarse, fine)[:, done]
        work[self._debt, chosen[done]] = 0.0
        work[_LEFT, chosen[done]] = 0.0

    def _attempt_tape(self, implicit: bool) -> Tape:
        return self._compiled.get(
            ("attempt", implicit), lambda: attempt_tape(self._dynamics, implicit=implicit)
        )

    def _inspect(self, points: Array) -> Array:
        """The rates, their round-off and the algebraic variables, in one array."""
        return self._compiled.get("inspect", self._build_inspect).evaluate(points)

    def _build_increment(self) -> Tape:
        increment = self._dynamics.increment
        assert increment is not None
        symbols = increment.sx_in()
        return Tape(symbols, increment(*symbols))

    def _build_inspect(self) -> Tape:
        dynamics = self._dynamics
        program = Program()
        x, u, p, _ = dynamics.f.sx_in()
        z = dynamics.algebraic(program, x, u, p)
        return Tape(
            [x, u, p], ca.vertcat(dynamics.f(x, u, p, z), dynamics.rate_noise(x, u, p, z), z), program
        )
