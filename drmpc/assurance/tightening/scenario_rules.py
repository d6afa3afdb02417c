"""The two tightenings of Nemmour, Schölkopf and Zhu (L4DC 2021), on the states ξ_i of the scenarios."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from drmpc._shared.checks import number
from drmpc._shared.types import Array
from drmpc.assurance.tightening.rules import BackoffRule, Trial
from drmpc.risk.kernels.kernels import GaussianKernel, Kernel
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.mmd.on_points import Ball

_MOST_SCENARIOS = 200
_MOST_SOLVES = 40


def _margins_at(trial: Trial, starts: Array, ends: Array) -> Array:
    """Margins (row, step, sample) if each step went from `starts` to `ends`, both (step, nx, sample)."""
    plan, draws, inputs = trial.plan, trial.rollout.draws, trial.rollout.inputs
    steps = range(trial.steps)
    before = np.concatenate([np.broadcast_to(plan.last_input[None, :, None], inputs[:1].shape), inputs[:-1]])
    now, later = (
        [draws.parameters(plan.parameters[step + ahead], step) for step in steps] for ahead in (0, 1)
    )
    margins = plan.problem.margins(
        *(np.concatenate(list(part), axis=1) for part in (starts, inputs, ends, now, later, before))
    )
    return margins.reshape(len(margins), trial.steps, -1)


@dataclass(frozen=True)
class GradientBackoff(BackoffRule):
    """Demands max_i c(ξ_i) + `radius` · max_i ‖∇c(ξ_i)‖ ≤ 0: every scenario may move that far in the state."""

    radius: float
    on_scenarios = True

    def __post_init__(self) -> None:
        number("radius", self.radius, least=0)

    def shifts(self, trial: Trial) -> tuple[Array, Any]:
        states, squares = trial.rollout.states, np.zeros(trial.rollout.margins.shape)
        for axis, size in zip(np.eye(states.shape[1]), np.abs(states).max(axis=(0, 2)), strict=True):
            step = 1e-6 * (size if 0 < size < np.inf else 1.0)
            up, down = (
                _margins_at(trial, moved[:-1], moved[1:])
                for moved in (states + step * axis[:, None], states - step * axis[:, None])
            )
            with np.errstate(invalid="ignore"):
                squares = squares + np.nan_to_num((up - down) / (2 * step), posinf=0, neginf=0) ** 2
        reach = self.radius * np.sqrt(np.max(squares, axis=2)).ravel()
        return np.where(trial.within_reach(reach), trial.entries.summary.top + reach, -np.inf), None


@dataclass(frozen=True)
class KernelBackoff(BackoffRule):
    """Demands max_i h(ξ_i) + `radius` · ‖h‖ ≤ 0 for some h ≥ c of the RKHS, constants included.

    h must lie above c at the scenarios and at their images when the cloud is stretched about its mean by
    `stretches`. The default kernel is Gaussian, with a median bandwidth for each state.
    """

    radius: float
    _: KW_ONLY
    kernel: Kernel | None = None
    stretches: tuple[float, ...] = (1.25, 1.5, 2.0, 3.0)
    on_scenarios = True

    def __post_init__(self) -> None:
        number("radius", self.radius, above=0)
        for stretch in self.stretches:
            number("each of stretches", stretch, above=0)

    def shifts(self, trial: Trial) -> tuple[Array, Any]:
        states, summary, offsets = trial.rollout.states, trial.entries.summary, trial.plan.problem.offsets
        middle = states.mean(axis=2, keepdims=True)
        clouds = [middle + stretch * (states - middle) for stretch in (1.0, *self.stretches)]
        margins = np.stack([_margins_at(trial, cloud[:-1], cloud[1:]) for cloud in clouds], axis=2)
        margins = margins[..., :_MOST_SCENARIOS].reshape(len(summary.top), -1)
        shifts, count = np.full(len(margins), -np.inf), min(states.shape[2], _MOST_SCENARIOS)
        finite = np.all(np.isfinite(margins), axis=1)
        for entry in np.flatnonzero(
            trial.within_reach(np.where(finite, margins.max(axis=1) - summary.top, 0))
        ):
            row, step = divmod(entry, trial.steps)
            points = np.concatenate([cloud[step + offsets[row], :, :count].T for cloud in clouds])
            shifts[entry] = summary.top[entry]
            if finite[entry] and np.ptp(margins[entry]) > 0 and np.ptp(points, axis=0).any():
                kernel = (self.kernel or GaussianKernel("per_axis")).fit(Samples.even(points[:count]))
                shifts[entry] = max(
                    shifts[entry], least_majorant(kernel, points, margins[entry], count, self.radius)
                )
        return shifts, None


def least_majorant(kernel: Kernel, points: Array, values: Array, count: int, radius: float) -> float:
    """min over h ≥ `values` at `points` of its maximum on the first `count` of them, plus `radius` · ‖h‖.

    By duality that is the worst mean over the balls around all weightings of those points. The weights climb
    by moving mass from the point where the dual function is least to where it is most, and
    each ball's dual function is a valid h.
    """
    gram, weights = kernel.matrix(points, points), np.eye(count)[values[:count].argmax()]
    upper, lower, stride, start, move = values.max(), -np.inf, 0.3, weights, weights
    for _ in range(_MOST_SOLVES):
        embedding = gram[:, :count] @ weights
        ball = Ball(kernel, Samples(points[:count], weights), radius, float(weights @ embedding[:count]))
        atoms = ball.solve(
            points,
            embedding,
            values,
            ball.seeds()._replace(chosen=np.flatnonzero(weights), weights=weights[weights > 0]),
            1e-5,
        )
        dual, value = (
            atoms.gain * (gram[:, atoms.chosen] @ atoms.weights - embedding),
            atoms.weights @ values[atoms.chosen],
        )
        upper = min(upper, (values - dual).max() + dual[:count].max() + radius**2 * atoms.gain)
        if value > lower:
            lower, start, stride = float(value), weights, min(1.5 * stride, 1.0)
            source = np.where(weights > 0, dual[:count], np.inf).argmin()
            move = np.eye(count)[dual[:count].argmax()] - np.eye(count)[source]
        else:
            stride = min(stride, -(start @ np.minimum(move, 0))) / 3
        if upper - lower <= 0.02 * (upper - values[:count].max()) + 1e-4 * np.ptp(values):
            break
        weights = start + min(stride, -(start @ np.minimum(move, 0))) * move
    return float(upper)
