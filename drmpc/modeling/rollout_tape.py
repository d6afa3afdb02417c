"""The fast path of a rollout: all steps and samples in one call of its tape.

Only feedback makes the inputs in transit differ by sample. Without it they are not carried from step to step, and
the one that arrives is a value of its step, so a long dead time costs nothing.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.draws import Draws
from drmpc.modeling.expressions.native.scan import PER_BOTH, PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.model import Model
from drmpc.modeling.policy import Policy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.step_gains import by_column, step_gains


class BoundTape(NamedTuple):
    """The tape of one step, and (kind, row) for each of its inputs: where the scan finds it."""

    tape: Tape
    sources: Indices


class PolicyScan:
    """Runs one policy from one state, on any draws.

    The arguments are those of `Rollout`. With `instants`, the margins at a step's end are followed by those at so
    many instants inside it.

    Attributes:
        per_step: The values that all samples share, with a row for each step.
        carried: The rows of `start` that a step passes to the next, less the roughness.
        states: Those of the state.
    """

    def __init__(
        self,
        problem: ControlProblem,
        x: Array,
        policy: Policy,
        known: Array,
        last_input: Array,
        in_transit: Array,
        instants: int = 0,
    ) -> None:
        self._problem = problem
        self._x = x
        self._last_input = last_input
        self._feedback = policy.gain is not None
        self._instants = instants
        self.per_step = _per_step_values(problem.model, policy, known, in_transit)
        self._carried_transit = in_transit if self._feedback else in_transit[:0]
        model = problem.model
        first_state = _roughness_size(model) + len(self._carried_transit)
        self.states = slice(first_state, first_state + model.nx)
        self.carried = slice(_roughness_size(model), self.states.stop + model.nu)

    def bound(self, draws: Draws) -> BoundTape:
        """The tape of one step, which is the same object for all draws of the same quantities."""
        problem = self._problem
        key = ("rollout", self._feedback, draws.constant_index, draws.per_step_index, self._instants)
        return problem.compiled(key, lambda: _bind(problem, self._feedback, draws, self._instants))

    def start(self, draws: Draws) -> Array:
        """Each sample's first (roughness, in transit, state, input, constant draws)."""
        states = self.states
        carried = self.carried
        per_sample = np.empty((carried.stop + len(draws.constant), draws.count))
        per_sample[: carried.start] = 0.0
        per_sample[carried.start : states.start] = self._carried_transit[:, None]
        np.add(self._x[:, None], draws.initial_state, out=per_sample[states])
        per_sample[states.stop : carried.stop] = self._last_input[:, None]
        per_sample[carried.stop :] = draws.constant
        return per_sample

    def run(self, draws: Draws, stored: int, substeps: int) -> tuple[Array, Array]:
        """The last `stored` entries of each step's results, which are (next state, input, margins).

        Returns:
            Those entries, (stored, step, sample), and each sample's final (roughness, in transit, state, input,
            constant draws). Only a model with substeps has a roughness.
        """
        tape, sources = self.bound(draws)
        per_sample = self.start(draws)
        out = np.empty((stored, len(self.per_step), draws.count))
        tape.scan(
            sources,
            self.per_step,
            per_sample,
            np.ascontiguousarray(draws.per_step, float),
            out,
            substeps=substeps,
            carried=self.carried.stop,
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


def _bind(problem: ControlProblem, feedback: bool, draws: Draws, instants: int) -> BoundTape:
    model = problem.model
    tape = _step_tape(problem, feedback, instants)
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
    return BoundTape(tape, np.array(sources, dtype=np.int64))


def _step_tape(problem: ControlProblem, feedback: bool, instants: int) -> Tape:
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
    inner = _inner_margins(problem, program, start, acting, instants)
    outputs = ca.vertcat(roughness, transit_next, x_next, u, margins, *inner)
    # Each stage of an integrator waits for the one before.
    return Tape(inputs, outputs, program, registers=1 if model.integrator is None else 2)


def _inner_margins(
    problem: ControlProblem, program: Program, start: list[ca.SX], acting: ca.SX, instants: int
) -> list[ca.SX]:
    """The margins at evenly spaced instants inside a step, as `peaks_and_errors` reads them."""
    x, u, p, z, earlier = start
    dynamics = problem.model.dynamics.resampled(problem.model.dt / (instants + 1))
    margins = []
    for _ in range(instants):
        x = dynamics.advance(program, x, acting, p, z)
        z = dynamics.algebraic(program, x, acting, p)
        margins.append(problem.row_function(x, u, p, z, earlier))
    return margins
