"""The fast path of a rollout: all steps and samples in one call of the interpreter.

Only feedback makes the inputs in transit differ by sample. Without it they are not carried from step to step, and
the one that arrives is a value of its step, so a long dead time costs nothing.
"""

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
from drmpc.modeling.step_gains import by_column, step_gains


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
        in_transit: Array,
    ) -> None:
        self._problem = problem
        self._x = x
        self._last_input = last_input
        self._feedback = policy.gain is not None
        self._per_step = _per_step_values(problem.model, policy, known, in_transit)
        self._carried_transit = in_transit if self._feedback else in_transit[:0]

    def run(self, draws: Draws, stored: int, substeps: int) -> tuple[Array, Array]:
        """The last `stored` entries of each step's results, which are (next state, input, margins).

        Returns:
            Those entries, (stored, step, sample), and each sample's final (roughness, in transit, state, input,
            constant draws). Only a model with substeps has a roughness.
        """
        problem = self._problem
        key = ("rollout", self._feedback, draws.constant_index, draws.per_step_index)
        tape, sources = problem.compiled(key, lambda: _bind(problem, self._feedback, draws))
        model = problem.model
        transit = slice(_roughness_size(model), _roughness_size(model) + len(self._carried_transit))
        states = slice(transit.stop, transit.stop + model.nx)
        carried = states.stop + model.nu
        per_sample = np.empty((carried + len(draws.constant), draws.count))
        per_sample[: transit.start] = 0.0
        per_sample[transit] = self._carried_transit[:, None]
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


def _per_step_values(model: Model, policy: Policy, known: Array, in_transit: Array) -> Array:
    """One row for each step: (planned input, p, next p), and then (gain, reference) or else the arriving inputs."""
    steps = policy.steps
    columns = [policy.inputs, known[:steps], known[1 : steps + 1]]
    if policy.gain is not None and policy.reference is not None:
        columns += [by_column(step_gains(policy.gain, steps)), policy.reference[:steps]]
    elif len(in_transit):
        acting = model.dead_time.acting_along(in_transit, policy.inputs.T[:, :, None])
        columns.append(acting[model.dead_time.delayed, :, 0].T)
    return np.concatenate(columns, axis=1)


def _bind(problem: ControlProblem, feedback: bool, draws: Draws) -> _BoundTape:
    model = problem.model
    tape = _step_tape(problem, feedback)
    carried = _roughness_size(model) + (model.dead_time.size if feedback else 0) + model.nx + model.nu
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
    """(roughness, in transit, x, previous input, a row of `_per_step_values`) -> the first four a step on, margins."""
    model = problem.model
    dead_time = model.dead_time
    program = Program()
    x, planned, p, _ = model.symbols()
    _, previous, p_next, _ = model.symbols()
    roughness = ca.SX.sym("roughness", _roughness_size(model))
    if feedback:
        in_transit = ca.SX.sym("in_transit", dead_time.size)
        state = ca.vertcat(x, in_transit)
        gain = ca.SX.sym("gain", model.nu, state.numel())
        reference = ca.SX.sym("reference", state.numel())
        inputs = [roughness, in_transit, x, previous, planned, p, p_next, ca.vec(gain), reference]
        # `Policy.input_at` in symbols.
        u = ca.fmin(ca.fmax(planned + gain @ (state - reference), problem.input_lower), problem.input_upper)
        transit_next = dead_time.following(in_transit, u)
    else:
        in_transit, arriving = dead_time.arrival_symbols()
        inputs = [roughness, x, previous, planned, p, p_next, arriving]
        u = planned
        transit_next = ca.SX(0, 1)
    acting = dead_time.acting(in_transit, u)
    z = model.dynamics.algebraic(program, x, acting, p)
    if roughness.numel():
        x_next, roughness = model.dynamics.integrate(program, [x, acting, p, z], roughness)
    else:
        x_next = model.dynamics.advance(program, x, acting, p, z)
    start = [x, u, p, z, ca.vertcat(previous, in_transit)]
    margins = problem.transition_margins(program, start, x_next, p_next)
    return Tape(inputs, ca.vertcat(roughness, transit_next, x_next, u, margins), program)
