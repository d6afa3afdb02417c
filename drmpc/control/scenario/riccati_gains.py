"""Feedback gains that mind the constraints: a Riccati pass along a trajectory, as in Riccati-ZORO.

A deviation δ = (δx, δu) from the mean costs ½ δᵀ H δ. It also widens the distance d that the mean must keep from a
limit, at a price of the limit's multiplier μ. Both are lowered by the gains of the linear-quadratic problem

    minimise  Σ_k δ_kᵀ (H_k + Σ_rows η c cᵀ) δ_k    subject to  δx_(k+1) = F_k δ_k,    with  η = κ² τ / d²

where c is a row's gradient. η is the curvature of the barrier -τ log d, so it also weighs the limits that are nearly
active, and the input bounds. If d is κ standard deviations of an active row, τ = μ d gives its true price. Every
row has at least the mean τ of the active ones, so nothing depends on a unit and nothing is left to tune.
"""

from dataclasses import replace

import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.control.solvers.derivatives import dense_matrices
from drmpc.control.solvers.gains import finite
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.task import Task
from drmpc.modeling.lqr import without_negative_curvature

_DEVIATIONS = 2.0  # κ. The worst of some tens of scenarios lies about so far from their mean.
_MOST_SCENARIOS = 50  # More add little to the slopes' mean and to the spread.
_PASSES = 2  # The spread follows from the gains, and the gains from the spread.
_LEAST_DISTANCE = 1e-6  # Relative to a row's scale. An input that is saturated without feedback has none.
# A share of a row's widest spread. Little is left to gain under it, and where no new noise enters, deadbeat gains
# would put every scenario right on the limit.
_LEAST_SPREAD = 0.1
_RIDGE = 1e-10  # Relative to the inputs' own curvature. Two inputs may have the same effect and no cost.
_NO_CURVATURE = 1e-300  # An input that has neither cost nor effect then gets no gain.


class LinearisedScenarios:
    """The scenarios of a task to first order around a mean trajectory, in δ = (δx, δu).

    The previous input is held, since no gain acts on it. A cost or a limit on a rate so counts as one on the input.

    Args:
        task: The scenario program.
        mean: The trajectory, (m, H + 1).
        substeps: The integrator's.
    """

    def __init__(self, task: Task, mean: Array, substeps: int) -> None:
        stages = task.stages
        nx = stages.nx
        here = _at_mean(task, mean, substeps)
        values = finite(here.values).reshape(len(here.values), stages.horizon + 1, -1)
        average = values.mean(axis=2)
        acting = np.r_[:nx, stages.n : stages.m]
        patterns = stages.patterns
        hessians = dense_matrices(values.sum(axis=2), patterns.hessian, stages.m, stages.m)
        self._nx = nx
        self._moving = np.flatnonzero(~stages.problem.model.integer_mask)
        self._dynamics = dense_matrices(average, patterns.dynamics, stages.n, stages.m)[:-1, :nx][..., acting]
        self._slopes = dense_matrices(average, patterns.rows, len(stages.names), stages.m)[..., acting]
        self._hessians = without_negative_curvature(hessians[:, acting][..., acting])

        # What each scenario's draws add to the next state and to the rows, step by step.
        apart = (values - average[:, :, None])[: stages.rows.stop].transpose(1, 0, 2)
        first = here.task.first_states()
        self._first = first - first.mean(axis=1, keepdims=True)
        self._state_noise = apart[:, :nx]
        self._row_noise = apart[:, stages.rows]

        shift = task.step_shift().T
        self._is_imposed = shift > -np.inf
        self._backoff = np.where(self._is_imposed, shift, 0.0)
        self._room = -average[stages.rows].T
        self._least_distance = _LEAST_DISTANCE * here.scale[stages.n :]

    def gains(self, multipliers: Array, gains: Array) -> Array:
        """New gains, (H, nu, nx), from the present `gains` and the rows' `multipliers`, (row, H + 1)."""
        for _ in range(_PASSES):
            distance = self._distance(gains)
            prices = multipliers.T * distance * self._is_imposed
            is_active = prices > 0
            barrier = np.maximum(prices, prices[is_active].mean()) if is_active.any() else 0.0
            curvature = _DEVIATIONS**2 * barrier / np.maximum(distance, self._least_distance) ** 2
            weighted = (curvature * self._is_imposed)[:, :, None] * self._slopes
            gains = self._riccati_pass(self._hessians + self._slopes.transpose(0, 2, 1) @ weighted)
        return gains

    def _distance(self, gains: Array) -> Array:
        """d, (H + 1, row): how far the mean is from each limit, or how far it would have to be under these gains."""
        nx = self._nx
        deviations = np.zeros((len(self._slopes), self._slopes.shape[2], self._first.shape[1]))
        deviations[0, :nx] = self._first
        for step, gain in enumerate(gains):
            here = deviations[step]
            here[nx:] = gain @ here[:nx]
            deviations[step + 1, :nx] = self._dynamics[step] @ here + self._state_noise[step]
        spread = (self._slopes @ deviations + self._row_noise).max(axis=2)
        spread = np.maximum(spread, _LEAST_SPREAD * spread.max(axis=0))
        return np.maximum(self._room, spread + self._backoff)

    def _riccati_pass(self, weights: Array) -> Array:
        """The gains that minimise Σ δ_kᵀ weights_k δ_k. The first step and the integer inputs have none."""
        nx = self._nx
        free = nx + self._moving
        block = np.ix_(free, free)
        gains = np.zeros((len(self._dynamics), self._slopes.shape[2] - nx, nx))
        cost_to_go = weights[-1, :nx, :nx]
        for step in range(len(gains) - 1, 0, -1):
            dynamics = self._dynamics[step]
            total = weights[step] + dynamics.T @ cost_to_go @ dynamics
            of_inputs = total[block]
            of_inputs += np.diag(_RIDGE * of_inputs.diagonal() + _NO_CURVATURE)
            _, solved, failed = scipy.linalg.lapack.dposv(of_inputs, total[free, :nx])
            if not failed:
                gains[step, self._moving] = -solved
            # This form stays positive under round-off.
            closed = np.vstack([np.eye(nx), gains[step]])
            cost_to_go = closed.T @ total @ closed
        return gains


def _at_mean(task: Task, mean: Array, substeps: int) -> Iterate:
    """Each scenario's draws at the nodes of the `mean` trajectory."""
    count = min(task.count, _MOST_SCENARIOS)
    draws = task.draws.select(slice(count))
    some = replace(task, draws=draws, weights=np.full(count, 1 / count), discarded=(), mixtures=None)
    return Iterate.at(some, mean[:, :, None].repeat(count, axis=2), substeps)
