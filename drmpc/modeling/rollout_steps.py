"""The slow path of a rollout: one step at a time, and each sample as finely as it needs.

Each sample has a twin that is integrated less accurately from start to end. The gap between the two grows and
shrinks as an error does, so it measures the global error.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.modeling.adaptive import FINEST_TOLERANCE, AdaptiveIntegrator
from drmpc.modeling.doubling import is_too_coarse
from drmpc.modeling.draws import Draws
from drmpc.modeling.error_budget import error_bounds, leading_spread
from drmpc.modeling.model import Model
from drmpc.modeling.policy import FunctionPolicy, Policy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.round_off import round_off_tolerances

_STEP_SHARE = 2e-3  # Of a state's spread: the error of one step, of which a horizon adds up several.
_FEW_SAMPLES = 32  # So few say little of the spread, and cost little on the adaptive integrator.
_MOST_SUBSTEPS = 64  # From here on the adaptive integrator is cheaper than doubling for all.
_MOST_ADAPTIVE_SHARE = 0.1  # And with no more than this share of the samples too coarse.

_FITTED_SAMPLES = 256
_RESOLVED = 100.0  # A state's gain is fitted if its spread is this many times the twins' gap.
_LEAST_SINGULAR = 1e-3  # Of the largest singular value: thinner directions of the samples show no gain.


class Twins(NamedTuple):
    """A quantity of each sample, and that of its twin. They are the same array where nothing is integrated."""

    best: Array
    rough: Array


class Stepper:
    """Advances samples with their twins. Each step first tries half the substeps that served the last one.

    Args:
        model: The plant.
        substeps: The fewest to try.
        finest: Whether to be as accurate as round-off allows.
    """

    def __init__(self, model: Model, substeps: int = 1, *, finest: bool = False) -> None:
        self._model = model
        self._fewest = substeps
        self._substeps = substeps
        self._finest = finest

    def advance(self, x: Twins, u: Twins, p: Array) -> Twins:
        """The states a step later, each (nx, n)."""
        tape = self._model.step_tape
        integrator = self._model.integrator
        points = tape.stack(x.best, u.best, p)
        if integrator is None:
            following = tape.evaluate(points)
            return Twins(following, following)
        twin_points = tape.stack(x.rough, u.rough, p)
        if self._finest or points.shape[1] <= _FEW_SAMPLES:
            return self._adaptive(integrator, points, twin_points)

        best, is_coarse = self._doubled(integrator, points)
        rough = tape.evaluate(twin_points, self._substeps)
        if is_coarse.any():
            redone = self._adaptive(integrator, points[:, is_coarse], twin_points[:, is_coarse])
            best[:, is_coarse] = redone.best
            rough[:, is_coarse] = redone.rough
        return Twins(best, rough)

    def _doubled(self, integrator: AdaptiveIntegrator, points: Array) -> tuple[Array, Mask]:
        """The next states with twice the substeps that suit most samples, and the samples that they do not suit."""
        model = self._model
        is_alive = np.isfinite(points).all(axis=0)
        self._substeps = max(self._substeps // 2, self._fewest)
        coarse = model.step_tape.evaluate(points, self._substeps)
        while True:
            fine, roughness = integrator.with_substeps(points, 2 * self._substeps)
            is_coarse = is_too_coarse(integrator, points, coarse, fine, model.accuracy)
            allowed = _STEP_SHARE * leading_spread(np.where(is_coarse, np.nan, fine))
            with np.errstate(all="ignore"):
                is_visible = np.abs(coarse - fine) > allowed
            # Without spread there is no scale but the state's own.
            visible = np.where(is_visible, coarse, fine)
            if is_visible.any():
                is_coarse |= is_too_coarse(integrator, points, visible, fine, integrator.tolerance)
            is_coarse |= np.isnan(roughness).any(axis=0)
            is_coarse &= is_alive
            if is_coarse.mean() <= _MOST_ADAPTIVE_SHARE or self._substeps >= _MOST_SUBSTEPS:
                return fine, is_coarse
            self._substeps *= 2
            coarse = fine

    def _adaptive(self, integrator: AdaptiveIntegrator, points: Array, twin_points: Array) -> Twins:
        count = points.shape[1]
        both = integrator.step(
            np.ascontiguousarray(np.concatenate([points, twin_points], axis=1)),
            tolerance=FINEST_TOLERANCE if self._finest else None,
            rough=np.arange(2 * count) >= count,
        )
        return Twins(both[:, :count], both[:, count:])


class SteppedRun:
    """A policy's run on all samples and their twins. The arguments are those of `Rollout`.

    Attributes:
        results: The next state, the input and the margins in one array, (entry, step, sample).
        errors: Bounds on the integration error of those margins, (row, step, sample).
        starts: The states at the start of each step.
        inputs: The inputs that are commanded in each step.
        acting: Those that act in it.
    """

    def __init__(
        self,
        problem: ControlProblem,
        x: Array,
        policy: Policy | FunctionPolicy,
        draws: Draws,
        known: Array,
        last_input: Array,
        in_transit: Array,
        stepper: Stepper,
    ) -> None:
        model = problem.model
        rows = len(problem.rows)
        self.results = np.empty((model.nx + model.nu + rows, policy.steps, draws.count))
        self.errors = np.zeros((rows, policy.steps, draws.count))
        self.starts: list[Twins] = []
        self.inputs: list[Twins] = []
        self.acting: list[Twins] = []
        lost = np.zeros(draws.count, dtype=bool)
        first = x[:, None] + draws.initial_state
        start = Twins(first, first)
        previous = Twins(last_input, last_input)
        waiting = np.repeat(in_transit[:, None], draws.count, axis=1)
        transit = Twins(waiting, waiting)
        for step in range(policy.steps):
            u = _inputs(problem, policy, step, start, transit)
            acting = _each(model.dead_time.acting, transit, u)
            p = draws.parameters(known[step], step)
            p_next = draws.parameters(known[step + 1], step)
            end = stepper.advance(start, acting, p)
            margins, errors = twin_margins(problem, (start, u, end, previous, acting), p, p_next)
            result = np.concatenate([end.best, u.best, margins])
            lost |= ~np.isfinite(result).all(axis=0)
            result[:, lost] = np.inf
            self.results[:, step] = result
            self.errors[:, step] = np.where(lost, 0.0, errors)
            self.starts.append(start)
            self.inputs.append(u)
            self.acting.append(acting)
            following = result[: model.nx]
            start = Twins(following, following if end.rough is end.best else end.rough)
            previous = u
            transit = _each(model.dead_time.following, transit, u)


def _each(function: Callable[[Array, Array], Array], first: Twins, second: Twins) -> Twins:
    best = function(first.best, second.best)
    is_single = first.rough is first.best and second.rough is second.best
    return Twins(best, best if is_single else function(first.rough, second.rough))


def twin_margins(
    problem: ControlProblem, transition: tuple[Twins, Twins, Twins, Twins, Twins], p: Array, p_next: Array
) -> tuple[Array, Array]:
    """The margins (row, n) of (state, input, next state, previous input, acting input), and bounds on their errors."""
    x, u, x_next, previous, acting = transition
    margins = problem.margins(x.best, u.best, x_next.best, p, p_next, previous.best, acting.best)
    if x_next.rough is x_next.best:
        return margins, np.zeros_like(margins)
    rough = problem.margins(x.rough, u.rough, x_next.rough, p, p_next, previous.rough, acting.rough)
    errors = error_bounds(margins, rough)
    # An input that the policy has put right on a limit would be there from a slightly different state too.
    is_saturated = (problem.offsets == 0)[:, None] & (
        np.abs(margins) <= round_off_tolerances(problem)[:, None]
    )
    errors[is_saturated] = 0.0
    return margins, errors


def _inputs(
    problem: ControlProblem, policy: Policy | FunctionPolicy, step: int, x: Twins, in_transit: Twins
) -> Twins:
    bounds = (problem.input_lower, problem.input_upper)
    if isinstance(policy, Policy) and len(in_transit.best):
        x = _each(lambda *parts: np.concatenate(parts), x, in_transit)
    u = policy.input_at(step, x.best, *bounds)
    if x.rough is x.best:
        return Twins(u, u)
    if isinstance(policy, Policy):
        return Twins(u, policy.input_at(step, x.rough, *bounds))
    return Twins(u, _fitted_inputs(x, u))


def _fitted_inputs(x: Twins, u: Array) -> Array:
    """The twins' inputs, by the linear feedback that fits the samples' own.

    A user's function may be slow, random or have a memory, so it is not asked twice. But without its feedback,
    the twins of an unstable plant would drift off, though an error does not.
    """
    with np.errstate(all="ignore"):
        gap = x.rough - x.best
        is_alive = np.isfinite(gap).all(axis=0) & np.isfinite(u).all(axis=0)
        chosen = np.flatnonzero(is_alive)[:_FITTED_SAMPLES]
        if len(chosen) <= _FEW_SAMPLES:
            return u
        states = x.best[:, chosen]
        states = states - states.mean(axis=1, keepdims=True)
        spread = np.sqrt(np.square(states).mean(axis=1))
        used = np.isfinite(spread) & (spread > _RESOLVED * np.abs(gap[:, chosen]).mean(axis=1))
        if not used.any():
            return u
        inputs = u[:, chosen] - u[:, chosen[:1]]
        gain = (
            np.linalg.lstsq(states[used].T / spread[used], inputs.T, rcond=_LEAST_SINGULAR)[0].T
            / spread[used]
        )
        # The plant may not be defined for inputs that the policy never gives.
        lowest = u.min(axis=1, keepdims=True, where=is_alive, initial=np.inf)
        highest = u.max(axis=1, keepdims=True, where=is_alive, initial=-np.inf)
        return np.clip(u + gain @ gap[used], lowest, highest)
