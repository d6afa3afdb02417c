"""The fast path of a rollout: all steps and samples in one call of the interpreter."""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.draws import Draws
from drmpc.modeling.expressions._interpreter import PER_BOTH, PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.model import Model
from drmpc.modeling.policy import Policy
from drmpc.modeling.problem import ControlProblem


class _BoundTape(NamedTuple):
    """The tape of one step, and (kind, row) for each of its inputs: where the interpreter finds it."""

    tape: Tape
    sources: Indices


class PolicyScan:
    """Runs one policy from one state, on any draws. The arguments are those of `Rollout`."""

    def __init__(
        self,
        problem: ControlProblem,
        x: Array,
        policy: Policy,
        known: Array,
        last_input: Array,
    ) -> None:
        self._problem = problem
        self._x = x
        self._last_input = last_input
        self._feedback = policy.gain is not None
        self._per_step = _per_step_values(policy, known)

    def run(self, draws: Draws, stored: int, substeps: int) -> tuple[Array, Array]:
        """The last `stored` entries of each step's results, which are (next state, input, margins).

        Returns:
            Those entries, (stored, step, sample), and each sample's final (roughness, state, input, constant
            draws). Only a model with substeps has a roughness.
        """
        problem = self._problem
        key = ("rollout", self._feedback, draws.constant_index, draws.per_step_index)
        tape, sources = problem.compiled(key, lambda: _bind(problem, self._feedback, draws))
        model = problem.model
        states = slice(_roughness_size(model), _roughness_size(model) + model.nx)
        carried = states.stop + model.nu
        per_sample = np.empty((carried + len(draws.constant), draws.count))
        per_sample[: states.start] = 0.0
        np.add(self._x[:, None], draws.initial_state, out=per_sample[states])
        per_sample[states.stop : carried] = self._last_input[:, None]
        per_sample[carried:] = draws.constant
        out = np.empty((stored, len(self._per_step), draws.count))
        tape.scan(
            sources,
            self._per_step,
            per_sample,
            np.ascontiguousarray(draws.per_step, float),
            out,
            substeps=substeps,
            carried=carried,
            guarded=True,
        )
        return out, per_sample


def _roughness_size(model: Model) -> int:
    return 0 if model.integrator is None else model.nx


def _per_step_values(policy: Policy, known: Array) -> Array:
    """One row for each step: (planned input, p, next p), and with feedback (gain, reference)."""
    steps = policy.steps
    columns = [policy.inputs, known[:steps], known[1 : steps + 1]]
    if policy.gain is not None and policy.reference is not None:
        gains = np.tile(policy.gain.ravel(order="F"), (steps, 1))
        gains[0] = 0.0
        columns += [gains, policy.reference[:steps]]
    return np.concatenate(columns, axis=1)


def _bind(problem: ControlProblem, feedback: bool, draws: Draws) -> _BoundTape:
    model = problem.model
    tape = _step_tape(problem, feedback)
    carried = _roughness_size(model) + model.nx + model.nu
    sources = [(PER_SAMPLE, row) for row in range(carried)]
    sources += [(PER_STEP, row) for row in range(sum(tape.sizes) - carried)]
    # The draws of a step replace the known values at both of its ends.
    p_start = carried + model.nu
    for start in (p_start, p_start + model.np):
        for row, index in enumerate(draws.constant_index):
            sources[start + index] = (PER_SAMPLE, carried + row)
        for row, index in enumerate(draws.per_step_index):
            sources[start + index] = (PER_BOTH, row)
    return _BoundTape(tape, np.array(sources, dtype=np.int64))


def _step_tape(problem: ControlProblem, feedback: bool) -> Tape:
    """(roughness, x, previous input, a row of `_per_step_values`) -> (roughness, next state, input, margins)."""
    model = problem.model
    program = Program()
    x, planned, p, _ = model.symbols()
    reference, previous, p_next, _ = model.symbols()
    roughness = ca.SX.sym("roughness", _roughness_size(model))
    inputs = [roughness, x, previous, planned, p, p_next]
    u = planned
    if feedback:
        gain = ca.SX.sym("gain", model.nu, model.nx)
        inputs += [ca.vec(gain), reference]
        # `Policy.input_at` in symbols.
        u = ca.fmin(ca.fmax(planned + gain @ (x - reference), problem.input_lower), problem.input_upper)
    z = model.dynamics.algebraic(program, x, u, p)
    if roughness.numel():
        x_next, roughness = model.dynamics.integrate(program, [x, u, p, z], roughness)
    else:
        x_next = model.dynamics.advance(program, x, u, p, z)
    margins = problem.transition_margins(program, [x, u, p, z, previous], x_next, p_next)
    return Tape(inputs, ca.vertcat(roughness, x_next, u, margins), program)
