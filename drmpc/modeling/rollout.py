"""Replays planned inputs on sampled uncertainty."""

from dataclasses import dataclass
from functools import cached_property

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions._interpreter import PER_BOTH, PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.integrators import misfit
from drmpc.modeling.model import LENIENCE
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.uncertainty import Draws

_PROBES = np.arange(8)  # Besides the extreme samples, these are checked for discretisation error.


@dataclass(frozen=True, eq=False)
class Policy:
    """u_k = inputs[k], or with feedback clip(inputs[k] + gain (x_k - reference[k])) from step 1 on.

    The first input has no feedback: the controller does not know the error of its initial state.
    """

    inputs: Array  # (steps, nu)
    gain: Array | None = None  # (nu, nx)
    reference: Array | None = None  # (steps, nx) or longer


class Rollout:
    """`margins` is (row, step, sample). A sample that diverged or gave NaN has +inf from then on.

    `states` (step + 1, nx, sample), `inputs` (step, nu, sample) and `costs` (sample,) are computed on first
    use. `known` is (step + 1, np). `checked=False` skips the test of the discretisation on these draws.
    """

    def __init__(
        self,
        problem: ControlProblem,
        x: Array,
        policy: Policy,
        draws: Draws,
        known: Array,
        last_input: Array,
        substeps: int = 1,
        *,
        checked: bool = True,
    ) -> None:
        model, steps = problem.model, len(policy.inputs)
        _check_fit(problem, draws, steps)
        self.problem, self.policy, self.draws, self.known = problem, policy, draws, known
        self.x, self.last_input, self.substeps = x, last_input, substeps
        columns = [policy.inputs, known[:steps], known[1 : steps + 1]]
        if policy.gain is not None and policy.reference is not None:
            gains = np.tile(policy.gain.ravel(order="F"), (steps, 1))
            gains[0] = 0.0
            columns += [gains, policy.reference[:steps]]
        self._per_step = np.concatenate(columns, axis=1)
        self.margins, final = self._scan(draws, len(problem.rows))
        if checked and model.refines and not self._is_accurate(final):
            self.__dict__["_everything"] = self._step_by_step()
            self.margins = self._everything[model.nx + model.nu :]

    def _scan(self, draws: Draws, stored: int) -> tuple[Array, Array]:
        """The last `stored` of (next state, input, margins) at each step, and the per-sample values at the
        end.
        """
        model = self.problem.model
        carried = model.nx + model.nu
        tape, sources = _bind(self.problem, self.policy.gain is not None, draws)
        per_sample = np.empty((carried + len(draws.constant), draws.count))
        np.add(self.x[:, None], draws.initial_state, out=per_sample[: model.nx])
        per_sample[model.nx : carried] = self.last_input[:, None]
        per_sample[carried:] = draws.constant
        out = np.empty((stored, len(self._per_step), draws.count))
        per_both = np.require(draws.per_step, float, ["C", "W"])
        tape.scan(
            sources,
            self._per_step,
            per_sample,
            per_both,
            out,
            substeps=self.substeps,
            carried=carried,
            guarded=True,
        )
        return out, per_sample

    def _is_accurate(self, final: Array) -> bool:
        """Whether the substeps suit the samples with the most extreme draws and ends, and a few others."""
        model, steps = self.problem.model, len(self._per_step)
        watched = (final, self.draws.initial_state, self.draws.per_step[:steps].reshape(-1, self.draws.count))
        extremes = [
            end for values in watched if len(values) for end in (values.argmin(axis=1), values.argmax(axis=1))
        ]
        picked = np.concatenate([*extremes, _PROBES[: self.draws.count]])
        draws = self.draws.select(picked)
        path, _ = self._scan(draws, model.nx + model.nu + len(self.margins))
        points = np.empty((model.nx + model.nu + model.np, steps, len(picked)))
        points[: model.nx, 0] = self.x[:, None] + draws.initial_state
        points[: model.nx, 1:] = path[: model.nx, :-1]
        points[model.nx : model.nx + model.nu] = path[model.nx : model.nx + model.nu]
        fill_parameters(points[model.nx + model.nu :], self.known[:steps], draws)
        fine = model.step_tape.evaluate(points.reshape(len(points), -1), 2 * self.substeps)
        error = misfit(points[: model.nx], path[: model.nx], fine.reshape(model.nx, steps, -1), along=1)
        return bool(error.max() <= LENIENCE * model.accuracy)

    def _step_by_step(self) -> Array:
        """The slow path, on which each sample gets the substeps that it needs."""
        problem, policy, draws, model = self.problem, self.policy, self.draws, self.problem.model
        out = np.empty((model.nx + model.nu + len(problem.rows), len(policy.inputs), draws.count))
        x, before = self.x[:, None] + draws.initial_state, self.last_input
        lost = np.zeros(draws.count, dtype=bool)
        for step, planned in enumerate(policy.inputs):
            u = np.repeat(planned[:, None], draws.count, axis=1)
            if step and policy.gain is not None and policy.reference is not None:
                with np.errstate(all="ignore"):
                    u = u + policy.gain @ (x - policy.reference[step, :, None])
                u = np.clip(u, problem.input_lower[:, None], problem.input_upper[:, None])
            p, p_next = (draws.parameters(self.known[at], step) for at in (step, step + 1))
            x_next = model.step(x, u, p, substeps=self.substeps)
            out[:, step] = np.concatenate([x_next, u, problem.margins(x, u, x_next, p, p_next, before)])
            lost |= ~np.isfinite(out[:, step]).all(axis=0)
            out[:, step, lost] = np.inf
            x, before = out[: model.nx, step], u
        return out

    @cached_property
    def _everything(self) -> Array:
        return self._scan(self.draws, self.problem.model.nx + self.problem.model.nu + len(self.margins))[0]

    @cached_property
    def states(self) -> Array:
        later = self._everything[: self.problem.model.nx].transpose(1, 0, 2)
        return np.ascontiguousarray(
            np.concatenate([(self.x[:, None] + self.draws.initial_state)[None], later])
        )

    @cached_property
    def inputs(self) -> Array:
        model = self.problem.model
        return np.ascontiguousarray(self._everything[model.nx : model.nx + model.nu].transpose(1, 0, 2))

    @cached_property
    def costs(self) -> Array:
        steps = len(self.inputs)
        total = self.problem.terminal_cost(
            self.states[-1], self.draws.parameters(self.known[steps], steps - 1)
        )
        with np.errstate(all="ignore"):
            for step, before in enumerate([self.last_input, *self.inputs[:-1]]):
                p = self.draws.parameters(self.known[step], step)
                total = total + self.problem.stage_cost(self.states[step], self.inputs[step], p, before)
        return np.where(np.isfinite(total), total, np.inf)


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


def _bind(problem: ControlProblem, feedback: bool, draws: Draws) -> tuple[Tape, Indices]:
    """The tape of one step, and where each of its inputs comes from."""
    key = ("rollout", feedback, draws.constant_index, draws.per_step_index)
    if key in problem.tapes:
        return problem.tapes[key]
    model, program = problem.model, Program()
    (x, planned, p, _), (reference, before, p_next, _) = model.symbols(), model.symbols()
    inputs, u = [x, before, planned, p, p_next], planned
    if feedback:
        gain = ca.SX.sym("gain", model.nu, model.nx)
        inputs += [ca.vec(gain), reference]
        u = ca.fmin(ca.fmax(planned + gain @ (x - reference), problem.input_lower), problem.input_upper)
    z = model.dynamics.algebraic(program, x, u, p)
    x_next = model.dynamics.advance(program, x, u, p, z)
    margins = problem.transition_margins(program, [x, u, p, z, before], x_next, p_next)
    tape = Tape(inputs, ca.vertcat(x_next, u, margins), program)

    carried = model.nx + model.nu
    sources = [(PER_SAMPLE, row) for row in range(carried)]
    sources += [(PER_STEP, row) for row in range(sum(tape.sizes) - carried)]
    for first in (carried + model.nu, carried + model.nu + model.np):
        for row, index in enumerate(draws.constant_index):
            sources[first + index] = (PER_SAMPLE, carried + row)
        for row, index in enumerate(draws.per_step_index):
            sources[first + index] = (PER_BOTH, row)
    problem.tapes[key] = tape, np.array(sources, dtype=np.int64)
    return problem.tapes[key]
