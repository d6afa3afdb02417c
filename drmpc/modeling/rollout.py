"""Replays a policy on sampled uncertainty."""

from functools import cached_property

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.draws import Draws
from drmpc.modeling.integrators import misfit
from drmpc.modeling.model import LENIENCE
from drmpc.modeling.policy import FunctionPolicy, Policy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.rollout_tape import PolicyScan

_PROBES = np.arange(8)  # Besides the extreme samples, these are checked for discretisation error.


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
            these draws, each sample gets as many as it needs.

    Attributes:
        margins: Left side minus right side of each row, (row, step, sample). Above 0 is a violation.
        problem: As given, like `x`, `policy`, `draws`, `known`, `last_input` and `substeps`.

    Raises:
        TypeError: If `draws` is no `Draws`.
        ValueError: If the draws are too short, or were made for another model.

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
    ) -> None:
        _check_fit(problem, draws, policy.steps)
        self.problem = problem
        self.x = x
        self.policy = policy
        self.draws = draws
        self.known = known
        self.last_input = last_input
        self.substeps = substeps
        if not isinstance(policy, Policy):
            self._run_step_by_step(substeps=None)
            return
        # Most callers want the margins alone, so the scan stores no more until it is asked.
        self._scan = PolicyScan(problem, x, policy, known, last_input, substeps)
        self.margins, final = self._scan.run(draws, len(problem.rows))
        if problem.model.refines and not self._is_accurate(final):
            self._run_step_by_step(substeps)

    @cached_property
    def states(self) -> Array:
        """The true states, (step + 1, nx, sample)."""
        later = self._results[: self.problem.model.nx].transpose(1, 0, 2)
        return np.ascontiguousarray(np.concatenate([self._start(self.draws)[None], later]))

    @cached_property
    def inputs(self) -> Array:
        """The inputs that were applied, feedback included, (step, nu, sample)."""
        model = self.problem.model
        return np.ascontiguousarray(self._results[model.nx : model.nx + model.nu].transpose(1, 0, 2))

    @cached_property
    def costs(self) -> Array:
        """The stage costs and the terminal cost together, (sample,), without the penalties of soft rows."""
        steps = self.policy.steps
        p_last = self.draws.parameters(self.known[steps], steps - 1)
        total = self.problem.terminal_cost(self.states[-1], p_last)
        previous = self.last_input
        with np.errstate(all="ignore"):
            for step, u in enumerate(self.inputs):
                p = self.draws.parameters(self.known[step], step)
                total = total + self.problem.stage_cost(self.states[step], u, p, previous)
                previous = u
        return np.where(np.isfinite(total), total, np.inf)

    @cached_property
    def _results(self) -> Array:
        """The next state, the input and the margins in one array, (entry, step, sample)."""
        return self._scan.run(self.draws, self._result_size)[0]

    @property
    def _result_size(self) -> int:
        model = self.problem.model
        return model.nx + model.nu + len(self.problem.rows)

    def _start(self, draws: Draws) -> Array:
        return self.x[:, None] + draws.initial_state

    def _run_step_by_step(self, substeps: int | None) -> None:
        """The slow path, on which each sample gets the substeps that it needs."""
        problem = self.problem
        model = problem.model
        draws = self.draws
        results = np.empty((self._result_size, self.policy.steps, draws.count))
        lost = np.zeros(draws.count, dtype=bool)
        x = self._start(draws)
        previous = self.last_input
        for step in range(self.policy.steps):
            u = self.policy.input_at(step, x, problem.input_lower, problem.input_upper)
            p = draws.parameters(self.known[step], step)
            p_next = draws.parameters(self.known[step + 1], step)
            x_next = model.step(x, u, p, substeps=substeps)
            margins = problem.margins(x, u, x_next, p, p_next, previous)
            result = np.concatenate([x_next, u, margins])
            lost |= ~np.isfinite(result).all(axis=0)
            result[:, lost] = np.inf
            results[:, step] = result
            x = result[: model.nx]
            previous = u
        self._results = results
        self.margins = results[model.nx + model.nu :]

    def _is_accurate(self, final: Array) -> bool:
        """Whether twice the substeps would give nearly the same steps, on the samples most in doubt."""
        model = self.problem.model
        nx = model.nx
        inputs = slice(nx, nx + model.nu)
        steps = self.policy.steps
        draws = self.draws.select(self._doubtful_samples(final))
        results, _ = self._scan.run(draws, self._result_size)

        points = np.empty((nx + model.nu + model.np, steps, draws.count))  # (x, u, p) at each step's start
        points[:nx, 0] = self._start(draws)
        points[:nx, 1:] = results[:nx, :-1]
        points[inputs] = results[inputs]
        fill_parameters(points[inputs.stop :], self.known[:steps], draws)

        fine = model.step_tape.evaluate(points.reshape(len(points), -1), 2 * self.substeps)
        error = misfit(points[:nx], results[:nx], fine.reshape(nx, steps, -1), along=1)
        return bool(error.max() <= LENIENCE * model.accuracy)

    def _doubtful_samples(self, final: Array) -> Indices:
        """The samples with the most extreme draws and ends, and a few others."""
        draws = self.draws
        per_step = draws.per_step[: self.policy.steps].reshape(-1, draws.count)
        picked = []
        for values in (final, draws.initial_state, per_step):
            if len(values):
                # NumPy copies a read-only array for each argmin or argmax, so it is copied once for both.
                values = values if values.flags.writeable else values.copy()
                picked += [values.argmin(axis=1), values.argmax(axis=1)]
        return np.concatenate([*picked, _PROBES[: draws.count]])


def fill_parameters(target: Array, known: Array, draws: Draws) -> None:
    """Write all parameters into `target` (np, step, sample), from `known` (step, np) and the draws."""
    target[:] = known.T[:, :, None]
    for row, index in enumerate(draws.constant_index):
        target[index] = draws.constant[row]
    for row, index in enumerate(draws.per_step_index):
        target[index] = draws.per_step[: len(known), row]


def _check_fit(problem: ControlProblem, draws: Draws, steps: int) -> None:
    """The interpreter does not check bounds, so shapes are checked here."""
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
