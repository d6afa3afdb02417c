"""The error e = x − z between the plant and its nominal state, and the region in which the tube goes on.

    e⁺ = A e + B sat(K e) + w,    where sat clips each input to ± its reserve.

The tube goes on at e if e is within the width, and if the feedback there is not saturated or, with no further
disturbance, would cease to be. That depends on e alone, so it can be sampled without solving a single QP.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.assurance.tube.linear_plant import LinearPlant
from drmpc.modeling import Draws

_UNSATURATED_SHARE = 0.995  # Of the feedback at each step, which the reserve is sized to cover
_MOST_RESERVE = 0.3  # Of an input's range, on each side
_LOOK_AHEAD = 300  # A feedback that stays saturated for so many undisturbed steps has lost the error.
_WIDTH = 1.5  # Times the largest sampled error. Of n other runs, fewer than one passes even that error.
UNREACHED = 1e-12  # An error under this share of the largest is no effect of any draw.
_ROUND_OFF = 1e-6  # Of the largest width: what a state that no draw reaches may still be off by


class ErrorRuns(NamedTuple):
    """Sampled runs of the error from e = 0.

    Attributes:
        margins: What it adds to each margin, (row, step, sample). It is infinite once the tube has started anew.
        peaks: The largest size of each state's error, over the runs in which the tube never does, (nx,).
    """

    margins: Array
    peaks: Array


class ErrorPath(NamedTuple):
    """An error's course with no further disturbance.

    Attributes:
        errors: (H + 1, nx).
        feedback: (H, nu).
        margins: What it adds to each margin, (row, H).
    """

    errors: Array
    feedback: Array
    margins: Array


@dataclass(frozen=True, eq=False)
class ErrorLoop:
    """The feedback that holds the error. Errors have a column for each sample.

    Attributes:
        plant: Gives A and B.
        gain: K, (nu, nx).
        reserve: (nu,). It is infinite for an input without bounds.
        width: The largest size of each state's error at which the tube goes on, (nx,).
    """

    plant: LinearPlant
    gain: Array
    reserve: Array
    width: Array

    @classmethod
    def fit(cls, plant: LinearPlant, gain: Array, draws: Draws) -> tuple["ErrorLoop", ErrorRuns]:
        """A loop whose reserve and width suit `draws`, and its runs on them.

        Raises:
            ValueError: If `gain` does not make the plant stable.
        """
        model = plant.problem.model
        loop = cls(plant, gain, np.full(model.nu, np.inf), np.full(model.nx, np.inf))
        largest = np.abs(np.linalg.eigvals(loop.closed_loop)).max()
        if largest >= 1:
            raise ValueError(
                f"gain must make the plant stable, but A + B gain has an eigenvalue of size {largest:.4g}"
            )
        loop = replace(loop, reserve=loop._needed_reserve(draws))
        runs = loop.sample(draws)
        width = _WIDTH * np.maximum(runs.peaks, _ROUND_OFF * runs.peaks.max())
        return replace(loop, width=width), runs

    @property
    def closed_loop(self) -> Array:
        """A + B K."""
        return self.plant.step.on_state + self.plant.step.on_input @ self.gain

    def goes_on(self, error: Array) -> bool:
        """Whether the tube goes on at one error, (nx,)."""
        errors = error[:, None]
        return not self._is_too_wide(errors)[0] and not self._is_lost(errors)[0]

    def path(self, error: Array) -> ErrorPath:
        """The course of one error, (nx,), over the horizon."""
        problem = self.plant.problem
        errors = np.empty((len(error), problem.horizon + 1))
        errors[:, 0] = error
        for step in range(problem.horizon):
            errors[:, step + 1 : step + 2] = self._undisturbed(errors[:, step : step + 1])
        feedback = self._feedback(errors[:, :-1])
        return ErrorPath(errors.T, feedback.T, self._margins(errors[:, :-1], feedback, errors[:, 1:]))

    @np.errstate(over="ignore", invalid="ignore")  # An error that runs away ends its tube.
    def sample(self, draws: Draws) -> ErrorRuns:
        """One run for each sample of `draws`."""
        problem = self.plant.problem
        errors = np.zeros((problem.model.nx, draws.count))
        peaks = np.zeros_like(errors)
        margins = np.empty((len(problem.rows), draws.steps, draws.count))
        restarts = np.empty((draws.steps, draws.count), bool)
        saturated: list[Indices] = []
        saturated_errors = []
        for step in range(draws.steps):
            restarts[step] = self._is_too_wide(errors)
            saturated.append(np.flatnonzero(self._saturates(errors)))
            saturated_errors.append(errors[:, saturated[step]])

            feedback = self._feedback(errors)
            following = self._disturbed(errors, feedback, draws, step)
            margins[:, step] = self._margins(errors, feedback, following)
            errors = following
            np.maximum(peaks, np.abs(errors), out=peaks)

        # The few saturated errors of all steps look ahead together, which is far quicker than step by step.
        places = np.concatenate([step * draws.count + runs for step, runs in enumerate(saturated)])
        restarts.flat[places[self._is_lost(np.hstack(saturated_errors))]] = True
        has_restarted = np.logical_or.accumulate(restarts, axis=0)
        margins[has_restarted | ~np.isfinite(margins)] = np.inf
        is_held = ~has_restarted[-1] & np.isfinite(peaks).all(axis=0)
        return ErrorRuns(margins, peaks.max(axis=1, where=is_held, initial=0.0))

    def _needed_reserve(self, draws: Draws) -> Array:
        """The size that this loop's feedback seldom exceeds, as far as the inputs can spare it."""
        problem = self.plant.problem
        errors = np.zeros((problem.model.nx, draws.count))
        effort = np.zeros(problem.model.nu)
        largest_error = 0.0
        rank = int(_UNSATURATED_SHARE * draws.count)
        for step in range(draws.steps):
            feedback = self.gain @ errors
            effort = np.maximum(effort, np.partition(np.abs(feedback), rank, axis=1)[:, rank])
            errors = self._disturbed(errors, feedback, draws, step)
            largest_error = max(largest_error, np.abs(errors).max())
        # An input that no draw calls on still meets round-off, which must not saturate it.
        on_largest = np.abs(self.gain).sum(axis=1) * largest_error
        effort = np.where(effort > UNREACHED * on_largest, effort, _ROUND_OFF * on_largest)
        is_free = np.isinf(problem.input_lower) & np.isinf(problem.input_upper)
        spare = _MOST_RESERVE * (problem.input_upper - problem.input_lower)
        return np.where(is_free, np.inf, np.minimum(effort, spare))

    def _feedback(self, errors: Array) -> Array:
        reserve = self.reserve[:, None]
        return np.minimum(np.maximum(self.gain @ errors, -reserve), reserve)

    def _saturates(self, errors: Array) -> Mask:
        """An error that has run away to NaN counts too."""
        return np.asarray(~(np.abs(self.gain @ errors) <= self.reserve[:, None]).all(axis=0))

    def _is_too_wide(self, errors: Array) -> Mask:
        return np.asarray((np.abs(errors) > self.width[:, None]).any(axis=0))

    @np.errstate(over="ignore", invalid="ignore")
    def _is_lost(self, errors: Array) -> Mask:
        """Whether the feedback is saturated, and stays so with no further disturbance."""
        is_lost = np.ones(errors.shape[1], bool)
        for _ in range(_LOOK_AHEAD):
            saturates = self._saturates(errors)
            is_lost[is_lost.copy()] = saturates
            if not saturates.any():
                break
            errors = self._undisturbed(errors[:, saturates])
        return is_lost

    def _undisturbed(self, errors: Array) -> Array:
        return self.plant.step.linear(errors, self._feedback(errors))

    def _disturbed(self, errors: Array, feedback: Array, draws: Draws, step: int) -> Array:
        model = self.plant.problem.model
        following = model.step(errors, feedback, draws.parameters(model.nominal, step))
        return following - self.plant.step.offset[:, None]

    def _margins(self, errors: Array, feedback: Array, following: Array) -> Array:
        """A row on states alone is read at the end of a step, and any other at its start."""
        rows = self.plant.margins
        margins = rows.on_state @ following
        at_start = self.plant.problem.offsets == 0
        margins[at_start] = rows.on_state[at_start] @ errors + rows.on_input[at_start] @ feedback
        return margins
