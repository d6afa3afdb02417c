"""Replays a policy on sampled uncertainty."""

from functools import cached_property

import numpy as np

from drmpc._shared.jit import jit_bare
from drmpc._shared.types import Array, Indices, Mask
from drmpc.modeling.adaptive import AdaptiveIntegrator
from drmpc.modeling.dead_time import NO_TRANSIT
from drmpc.modeling.draws import Draws
from drmpc.modeling.error_budget import error_bounds, is_affordable
from drmpc.modeling.integrators import misfit
from drmpc.modeling.model import LENIENCE
from drmpc.modeling.policy import FunctionPolicy, Policy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.read_only import read_only
from drmpc.modeling.rollout_steps import SteppedRun, Stepper
from drmpc.modeling.rollout_tape import PolicyScan

_PROBES = 8  # Besides the extreme samples, so many are checked for discretisation error.
_BLOCK = 32  # Samples that are searched for a new extreme at once, in vectors. Few blocks hold one.
_REFINEMENTS = (1, 2, 4, 8)  # Multiples of a plan's substeps. Beyond them, going step by step is cheaper.


class Rollout:
    """A policy's run on each sample. `plan.rollout(draws)` makes one.

    A sample that diverged or gave NaN is lost: its margins, states and inputs are +inf from that step on.

    Args:
        problem: The model, costs and constraints.
        x: The state that the controller was given, (nx,). Each sample adds its own error.
        policy: Chooses the inputs, and sets the number of steps.
        draws: The samples, over at least that many steps.
        known: The known parameters, (step + 1, np) or longer.
        last_input: The input before the first step, (nu,).
        substeps: The integrator's substeps that a `Policy` was planned with. If they are too coarse for
            these draws, more are taken, even if the model fixes them.
        in_transit: As `Plan.in_transit`. A model with dead time needs it.

    Attributes:
        margins: Left side minus right side of each row, (row, step, sample). Above 0 is a violation.
        errors: Bounds on the integration error of `margins`, which a certificate adds to them:
            (row, step, sample), or (row, step, 1) if one bound holds for all samples.
        problem: As given, like `x`, `policy`, `draws`, `known`, `last_input`, `substeps` and `in_transit`.

    Raises:
        TypeError: If `draws` is no `Draws`.
        ValueError: If the draws are too short, or were made for another model, or `in_transit` does not fit.

    Example:
        >>> model = dr.Model.linear(A=1, B=1, E=1)
        >>> problem = dr.ControlProblem(model, 2, state_bounds={"x": (None, 1)})
        >>> draws = dr.Uncertainty(constant={"w": [0.0, 0.5]}).draw(model, count=2, steps=2)
        >>> rollout = dr.Plan.create(problem, [0.0], [0.25, 0.25]).rollout(draws)
        >>> rollout.states[-1]
        array([[0.5, 1.5]])
        >>> rollout.margins[:, -1]
        array([[-0.5,  0.5]])
    """

    def __init__(
        self,
        problem: ControlProblem,
        x: Array,
        policy: Policy | FunctionPolicy,
        draws: Draws,
        known: Array,
        last_input: Array,
        substeps: int = 1,
        in_transit: Array | None = None,
    ) -> None:
        _check_fit(problem, draws, policy.steps)
        self.problem = problem
        self.x = x
        self.policy = policy
        self.draws = draws
        self.known = known
        self.last_input = last_input
        self.substeps = substeps
        self.in_transit = NO_TRANSIT if in_transit is None else in_transit
        if len(self.in_transit) != problem.model.dead_time.size:
            raise ValueError(
                f"the model has {problem.model.dead_time.size} inputs in transit, but in_transit has "
                f"{len(self.in_transit)}; pass the plan's in_transit"
            )
        self.errors = np.zeros((len(problem.rows), policy.steps, 1))
        if not isinstance(policy, Policy):
            self._take(self.stepped)
            return
        self._scan = PolicyScan(problem, x, policy, known, last_input, self.in_transit)
        if self._scan_accurately():
            return
        self._take(self.stepped)
        # No tolerance helps a sample that slides along a jump.
        if not problem.model.dynamics.has_jumps and not is_affordable(problem, self.margins, self.errors):
            self.stepped = self._run(Stepper(problem.model, finest=True))
            self._take(self.stepped)

    @cached_property
    def stepped(self) -> SteppedRun:
        """The same run with a less accurate twin for each sample, from which errors between the instants follow."""
        return self._run(Stepper(self.problem.model, self.substeps))

    @cached_property
    def states(self) -> Array:
        """The true states, (step + 1, nx, sample)."""
        later = self._results[: self.problem.model.nx].transpose(1, 0, 2)
        return np.ascontiguousarray(np.concatenate([self._start(self.draws)[None], later]))

    @cached_property
    def inputs(self) -> Array:
        """The inputs that were commanded, feedback included, (step, nu, sample)."""
        model = self.problem.model
        return np.ascontiguousarray(self._results[model.nx : model.nx + model.nu].transpose(1, 0, 2))

    @cached_property
    def acting_inputs(self) -> Array:
        """The inputs that acted, (step, nu, sample). Without dead time they are `inputs`."""
        commands = self.inputs.swapaxes(0, 1)
        return self.problem.model.dead_time.acting_along(self.in_transit, commands).swapaxes(0, 1)

    @cached_property
    def costs(self) -> Array:
        """The stage costs and the terminal cost together, (sample,), without the penalties of soft rows."""
        steps = self.policy.steps
        p_last = self.draws.parameters(self.known[steps], steps - 1)
        in_transit = self.in_transit
        for u in self.inputs:
            in_transit = self.problem.model.dead_time.following(in_transit, u)
        total = self.problem.terminal_cost(self.states[-1], p_last, in_transit)
        previous = self.last_input
        with np.errstate(all="ignore"):
            for step, u in enumerate(self.inputs):
                p = self.draws.parameters(self.known[step], step)
                total = total + self.problem.stage_cost(
                    self.states[step], u, p, previous, self.acting_inputs[step]
                )
                previous = u
        return np.where(np.isfinite(total), total, np.inf)

    @cached_property
    def _results(self) -> Array:
        """The next state, the input and the margins in one array, (entry, step, sample)."""
        return self._scan.run(self.draws, self._result_size, self._scanned_substeps)[0]

    @property
    def _result_size(self) -> int:
        model = self.problem.model
        return model.nx + model.nu + len(self.problem.rows)

    def _start(self, draws: Draws) -> Array:
        return self.x[:, None] + draws.initial_state

    def _run(self, stepper: Stepper) -> SteppedRun:
        return SteppedRun(
            self.problem,
            self.x,
            self.policy,
            self.draws,
            self.known,
            self.last_input,
            self.in_transit,
            stepper,
        )

    def _take(self, run: SteppedRun) -> None:
        model = self.problem.model
        self._results = run.results
        self.margins = run.results[model.nx + model.nu :]
        self.errors = run.errors

    def _scan_accurately(self) -> bool:
        """Set the margins and errors by the fast path, and tell whether some number of substeps suits all samples."""
        problem = self.problem
        for factor in _REFINEMENTS:
            self._scanned_substeps = factor * self.substeps
            # Most callers want the margins alone, so the scan stores no more until it is asked.
            self.margins, final = self._scan.run(self.draws, len(problem.rows), self._scanned_substeps)
            if problem.model.integrator is None:
                return True
            # Each sample's roughness is finite, unless it was lost or may have passed over growth.
            if not np.isfinite(final).all():
                return False
            # A small jump need not make a sample rough, so with jumps none is beyond doubt.
            has_jumps = problem.model.dynamics.has_jumps
            probes = self.draws if has_jumps else self.draws.select(self._doubtful_samples(final))
            if self._probe(problem.model.integrator, probes):
                return True
        return False

    def _probe(self, integrator: AdaptiveIntegrator, probes: Draws) -> bool:
        """Set each entry's error from a whole run of `probes` with twice the substeps, and tell whether it will do."""
        model = self.problem.model
        coarse, _ = self._scan.run(probes, self._result_size, self._scanned_substeps)
        fine, _ = self._scan.run(probes, self._result_size, 2 * self._scanned_substeps)
        rows = slice(model.nx + model.nu, None)
        self.errors = error_bounds(coarse[rows], fine[rows]).max(axis=2, keepdims=True)
        if not is_affordable(self.problem, self.margins, self.errors):
            return False
        # A state that chatters is accurate in no scale of its own.
        if model.dynamics.has_jumps and not model.refines:
            return True

        paths = (self._start(probes)[:, None], coarse[: model.nx], fine[: model.nx])
        accuracy = LENIENCE * model.accuracy
        if misfit(*paths, along=1, noise=0.0).max() <= accuracy:
            return True
        noise = integrator.step_noise(self._points(probes, coarse)).reshape(model.nx, self.policy.steps, -1)
        return bool(misfit(*paths, along=1, noise=noise.cumsum(axis=1)).max() <= accuracy)

    def _points(self, draws: Draws, results: Array) -> Array:
        """(x, acting input, p) at the start of each step of a scan's `results`, (entry, step × sample)."""
        model = self.problem.model
        inputs = slice(model.nx, model.nx + model.nu)
        points = np.empty((inputs.stop + model.np, self.policy.steps, draws.count))
        points[: model.nx, 0] = self._start(draws)
        points[: model.nx, 1:] = results[: model.nx, :-1]
        points[inputs] = model.dead_time.acting_along(self.in_transit, results[inputs])
        fill_parameters(points[inputs.stop :], self.known[: self.policy.steps], draws)
        return points.reshape(len(points), -1)

    def _doubtful_samples(self, final: Array) -> Indices:
        """The samples with the roughest steps, the most extreme draws and ends, and a few others."""
        draws = self.draws
        is_doubtful = np.arange(draws.count) < _PROBES
        for values in (final, draws.initial_state, draws.per_step[: self.policy.steps]):
            _mark_extremes(
                read_only(np.ascontiguousarray(values, float).reshape(-1, draws.count)), is_doubtful
            )
        return np.flatnonzero(is_doubtful)


@jit_bare
def _mark_extremes(values: Array, is_extreme: Mask) -> None:
    """Mark the columns at which a row of `values` is least or largest."""
    for index in range(len(values)):
        row = values[index]
        least = 0
        largest = 0
        low = row[0]
        high = row[0]
        for start in range(0, len(row), _BLOCK):
            block = row[start : start + _BLOCK]
            outside = 0
            for sample in range(len(block)):
                outside += (block[sample] < low) | (block[sample] > high)
            for sample in range(len(block) if outside else 0):
                if block[sample] < low:
                    least = start + sample
                    low = block[sample]
                elif block[sample] > high:
                    largest = start + sample
                    high = block[sample]
        is_extreme[least] = True
        is_extreme[largest] = True


def fill_parameters(target: Array, known: Array, draws: Draws) -> None:
    """Write all parameters into `target` (np, step, sample), from `known` (step, np) and the draws."""
    target[:] = known.T[:, :, None]
    for row, index in enumerate(draws.constant_index):
        target[index] = draws.constant[row]
    for row, index in enumerate(draws.per_step_index):
        target[index] = draws.per_step[: len(known), row]


def _check_fit(problem: ControlProblem, draws: Draws, steps: int) -> None:
    """Machine code does not check bounds, so shapes are checked here."""
    if not isinstance(draws, Draws):
        raise TypeError(
            f"draws must come from uncertainty.draw(model, count, steps), got {type(draws).__name__}"
        )
    if draws.steps < steps:
        raise ValueError(f"the draws cover {draws.steps} steps, but {steps} are needed")
    if (
        len(draws.initial_state) != problem.model.nx
        or draws.constant.shape != (len(draws.constant_index), draws.count)
        or draws.per_step.shape[1:] != (len(draws.per_step_index), draws.count)
        or max(draws.constant_index + draws.per_step_index, default=-1) >= problem.model.np
    ):
        raise ValueError(
            "the draws do not fit this model; draw them with uncertainty.draw(problem.model, ...)"
        )
