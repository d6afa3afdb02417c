"""The two tightenings of Nemmour, Schölkopf and Zhu (L4DC 2021), on the states ξ_i of the scenarios."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from drmpc._shared.checks import number
from drmpc._shared.types import Array
from drmpc.assurance.tightening.majorant import least_majorant
from drmpc.assurance.tightening.rules import BackoffRule, Trial
from drmpc.risk.kernels.kernels import GaussianKernel, Kernel
from drmpc.risk.losses.samples import Samples

_DIFFERENCE_STEP = 1e-6  # Of a state's size, for central differences
_MOST_SCENARIOS = 200  # The kernel rule solves a program on each entry's cloud, so it takes no more.


def _margins_along(trial: Trial, states: Array) -> Array:
    """Margins (row, step, sample) if the trial's inputs had led through `states`, (step + 1, nx, sample)."""
    plan = trial.plan
    draws = trial.rollout.draws
    inputs = trial.rollout.inputs
    first_input = np.broadcast_to(plan.last_input[None, :, None], inputs[:1].shape)
    last_inputs = np.concatenate([first_input, inputs[:-1]])
    at_start = [draws.parameters(plan.parameters[step], step) for step in range(trial.steps)]
    at_end = [draws.parameters(plan.parameters[step + 1], step) for step in range(trial.steps)]
    by_step = (states[:-1], inputs, states[1:], at_start, at_end, last_inputs, trial.rollout.acting_inputs)
    margins = plan.problem.margins(*(np.concatenate(list(part), axis=1) for part in by_step))
    return margins.reshape(len(margins), trial.steps, -1)


@dataclass(frozen=True)
class GradientBackoff(BackoffRule):
    """Demands max_i c(ξ_i) + radius · max_i ‖∇c(ξ_i)‖ ≤ 0 of each constraint c. It does not aim at `max_risk`.

    Args:
        radius: How far every scenario may move, in the states' own units.
    """

    radius: float
    on_scenarios = True

    def __post_init__(self) -> None:
        number("radius", self.radius, least=0)

    def shifts(self, trial: Trial) -> tuple[Array, object]:
        """See `BackoffRule.shifts`.

        Args:
            trial: The plan with its margins.
        """
        states = trial.rollout.states
        sizes = np.abs(states).max(axis=(0, 2))
        squared_gradients = np.zeros(trial.rollout.margins.shape)
        for axis, size in zip(np.eye(len(sizes)), sizes, strict=True):
            step = _DIFFERENCE_STEP * (size if 0 < size < np.inf else 1.0)
            above = _margins_along(trial, states + step * axis[:, None])
            below = _margins_along(trial, states - step * axis[:, None])
            with np.errstate(invalid="ignore"):
                squared_gradients += np.nan_to_num((above - below) / (2 * step), posinf=0, neginf=0) ** 2
        reach = self.radius * np.sqrt(np.max(squared_gradients, axis=2)).ravel()
        return np.where(trial.within_reach(reach), trial.entries.summary.top + reach, -np.inf), None


@dataclass(frozen=True)
class KernelBackoff(BackoffRule):
    """Demands max_i h(ξ_i) + radius · ‖h‖ ≤ 0 for some h ≥ c of the RKHS. It does not aim at `max_risk`.

    h may have a constant term. It must lie above the constraint c at the scenarios, and at their images when
    their cloud is stretched about its mean.

    Args:
        radius: The MMD by which the scenarios' distribution may move.
        kernel: The kernel on the states. By default Gaussian, with a median bandwidth for each state.
        stretches: The factors by which the cloud is stretched.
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

    def shifts(self, trial: Trial) -> tuple[Array, object]:
        """See `BackoffRule.shifts`.

        Args:
            trial: The plan with its margins.
        """
        states = trial.rollout.states
        top = trial.entries.summary.top
        count = min(states.shape[2], _MOST_SCENARIOS)
        mean = states.mean(axis=2, keepdims=True)
        clouds = [mean + stretch * (states - mean) for stretch in (1.0, *self.stretches)]
        margins = np.stack([_margins_along(trial, cloud) for cloud in clouds], axis=2)
        margins = margins[..., :count].reshape(len(top), -1)  # (entry, cloud and scenario)
        finite = np.all(np.isfinite(margins), axis=1)
        reach = np.where(finite, margins.max(axis=1) - top, 0)

        shifts = np.full(len(top), -np.inf)
        for entry in np.flatnonzero(trial.within_reach(reach)):
            row, step = divmod(entry, trial.steps)
            instant = step + trial.plan.problem.offsets[row]
            points = np.concatenate([cloud[instant, :, :count].T for cloud in clouds])
            shifts[entry] = top[entry]
            if finite[entry] and np.ptp(margins[entry]) > 0 and np.ptp(points, axis=0).any():
                kernel = (self.kernel or GaussianKernel("per_axis")).fit(Samples.even(points[:count]))
                demand = least_majorant(kernel, points, margins[entry], count, self.radius)
                shifts[entry] = max(top[entry], demand)
        return shifts, None
