"""What a solver is given: one scenario program.

With w = (ξ, u) at each step k and scenario s, as `stages` lays it out:

    minimise    Σ_s weight_s (Σ_k stage(w_ks) + terminal(w_Hs)) + soft penalties
    subject to  ξ_0s = the state + the scenario's error in it
                ξ_(k+1)s = following(w_ks)
                row(w_ks) + back-off <= 0, from the row's reach on, unless it is soft or the scenario discarded
                inputs that lie within their bounds, follow the policy, and are held over each block
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from drmpc._shared.frozen import unchecked
from drmpc._shared.per_thread import PerThread
from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.compiled.trajectories import Scenarios, conform, fill_means, simulate
from drmpc.control.solvers.mixtures import Mixtures
from drmpc.control.solvers.policies import PolicyKind
from drmpc.control.solvers.stages import Stages
from drmpc.modeling import Draws, Policy
from drmpc.modeling.expressions.native.runner import Runner
from drmpc.modeling.integer import rounded
from drmpc.modeling.integrators import misfit
from drmpc.modeling.rollout import fill_parameters
from drmpc.modeling.step_gains import step_gains

_OFF_CENTRE = 0.55  # A share of a bounded input's range.
_NUDGE = 0.01  # Added to an input without bounds or any other scale.


@dataclass(eq=False)
class Task:
    """The data of one scenario program. It is never changed: `dataclasses.replace` gives another.

    Attributes:
        stages: The problem as nodes.
        policy: How inputs may differ by scenario.
        x: The whole state, (nx,). Like every nx here, that counts the inputs in transit.
        last_input: The input that was applied before, (nu,).
        known: The known parameters, (H + 1, np).
        draws: The scenarios.
        weights: Their weights in the cost, (count,). They add up to 1.
        backoff: What is added to the margins, (row, H).
        gain: The policy's gain if it has one, (nu, nx), or one for each step, (H, nu, nx).
        discarded: The scenarios that keep only their input bounds.
        mixtures: These take the place of `weights` and of the scenarios' rows in a robust program.
    """

    stages: Stages
    policy: PolicyKind
    x: Array
    last_input: Array
    known: Array
    draws: Draws
    weights: Array
    backoff: Array
    gain: Array | None
    discarded: tuple[int, ...] = ()
    mixtures: Mixtures | None = None

    @property
    def count(self) -> int:
        """The number of scenarios."""
        return len(self.weights)

    @cached_property
    def node_data(self) -> Array:
        """`Expressions.data` at every node, (entry, H + 1, count). With mixtures the nodes are unweighted."""
        steps, size = self.known.shape
        data = np.empty((2 * size + 1, steps, self.count))
        leaving = data[:size]
        arriving = data[size:-1]
        fill_parameters(leaving[:, :-1], self.known[:-1], self.draws)
        fill_parameters(arriving[:, 1:], self.known[1:], self.draws)
        leaving[:, -1] = arriving[:, -1]
        arriving[:, 0] = leaving[:, 0]
        data[-1] = self.weights if self.mixtures is None else 1.0
        return data

    def compiled(self) -> Scenarios:
        """The scenarios as compiled code takes them. They are this thread's, and valid until another task's call."""
        own: PerThread[ScenarioLoader] = self.stages.problem.compiled("scenarios", PerThread)
        key = (len(self.weights), self.policy.has_recourse)
        loader = own.kept.get(key) or own.keep(key, ScenarioLoader(self))
        return loader.load(self)

    def kept(self) -> Indices:
        """The scenarios that are not discarded."""
        is_kept = np.ones(self.count, dtype=bool)
        is_kept[list(self.discarded)] = False
        return np.flatnonzero(is_kept)

    def new_outcome(self) -> tuple[Array, Array, Array]:
        """Arrays for the `w`, `margins` and `multiplier_sums` of a `Solution`. The last one is 0."""
        stages = self.stages
        count = len(self.weights)
        return np.empty((stages.m, stages.horizon + 1, count)), np.empty(self.backoff.shape), np.zeros(count)

    def step_shift(self) -> Array:
        """What is added to the rows, (row, H + 1): the back-off, or -inf where a row does not hold."""
        shift = self.stages.shift.copy()
        if np.count_nonzero(self.backoff):  # Most steps have none, and the indexing is slow.
            shift.ravel()[self.stages.entries] += self.backoff
        return shift

    def node_shift(self) -> Array:
        """`step_shift` at every node, (row, node)."""
        shift = self.step_shift().repeat(self.count, axis=1)
        for scenario in self.discarded:
            shift[: self.stages.own_rows, scenario :: self.count] = -np.inf
        return shift

    def mean_policy(self, w: Array) -> tuple[Array, Policy]:
        """The mean states of a `Solution.w`, (H + 1, nx), and its policy, whose inputs lie within their bounds."""
        stages = self.stages
        states = np.empty((stages.horizon + 1, stages.nx))
        inputs = np.empty((stages.horizon, stages.nu))
        problem = stages.problem
        first_of_step = stages.blocking.first_of_step
        w = np.ascontiguousarray(w)
        fill_means(w, self.weights, first_of_step, problem.input_lower, problem.input_upper, states, inputs)
        if problem.model.integer:  # A mean of equal numbers has round-off.
            inputs = rounded(inputs, problem.model.integer_mask)
        if self.gain is None:
            return states, unchecked(Policy, {"inputs": inputs})
        return states, unchecked(Policy, {"inputs": inputs, "gain": self.gain.copy(), "reference": states})

    def first_states(self) -> Array:
        """Each scenario's whole state at step 0, (nx, count). The inputs in transit are known exactly."""
        errors = self.draws.initial_state
        states = self.x[:, None].repeat(errors.shape[1], axis=1)
        states[: len(errors)] += errors
        return states

    def model_arguments(self, w: Array) -> tuple[Array, Array]:
        """The model's own state and the input that acts on it, from variables `w`, (m, ...)."""
        stages = self.stages
        model = stages.problem.model
        return w[: model.nx], model.dead_time.acting(w[model.nx : stages.nx], w[stages.n : stages.m])

    def conform(self, w: Array) -> Array:
        """Make a guess (m, H + 1, count) start at the state and follow the policy and the blocks. It uses `w` up."""
        w = np.ascontiguousarray(w)
        conform(self.compiled(), self.x, self.last_input, w.reshape(len(w), -1))
        return w

    def constant_guess(self, u: Array | None = None) -> Array:
        """The present state and the input `u` at every node. By default that is the last input."""
        stages = self.stages
        w = np.empty((stages.m, stages.horizon + 1, self.count))
        w[: stages.nx] = self.first_states()[:, None]
        w[stages.n :] = (self.last_input if u is None else u)[:, None, None]
        return self.conform(w)

    def following(self, inputs: Array, substeps: int) -> Array:
        """The trajectories under one sequence of inputs, (H, nu), which is first brought within its bounds."""
        open_loop = self if self.gain is None else replace(self, gain=None)
        w = open_loop.constant_guess()
        w[self.stages.n :, :-1] = inputs.T[:, :, None]
        return open_loop.simulated(open_loop.conform(w), substeps)

    def off_centre(self, substeps: int) -> Array:
        """A start that gives a symmetric problem, such as an obstacle straight ahead, a side to choose."""
        stages = self.stages
        problem = stages.problem
        with np.errstate(invalid="ignore"):
            inside = problem.input_lower + _OFF_CENTRE * stages.input_range
        nudge = np.where(stages.input_reach > 0, stages.input_reach, _NUDGE)
        inputs = np.where(np.isfinite(inside), inside, self.last_input + nudge)
        w = self.simulated(self.constant_guess(inputs), substeps)
        # No step moves the input of the last node, so the nudge would stay there and pass for the inputs' size.
        w[stages.n :, -1] = self.last_input[:, None]
        return w

    def simulated(self, w: Array, substeps: int) -> Array:
        """The trajectories that the policy in `w` really gives."""
        true = np.empty(w.shape)
        simulate(
            self.compiled(), np.ascontiguousarray(w).reshape(len(w), -1), substeps, true.reshape(len(w), -1)
        )
        return true

    def discretisation_error(self, w: Array, substeps: int) -> float:
        """The largest relative change of any step of `w` when the substeps are doubled."""
        model = self.stages.problem.model
        nodes = np.concatenate([*self.model_arguments(w[:, :-1]), self.node_data[: model.np, :-1]])
        nodes = nodes.reshape(len(nodes), -1)
        coarse = model.step_tape.evaluate(nodes, substeps)
        fine = model.step_tape.evaluate(nodes, 2 * substeps)
        noise = 0.0 if model.integrator is None else model.integrator.step_noise(nodes)
        return float(misfit(nodes[: model.nx], coarse, fine, along=1, noise=noise).max())


class ScenarioLoader:
    """`Scenarios`, into which only that is copied which differs from the task before."""

    def __init__(self, task: Task) -> None:
        stages = task.stages
        problem = stages.problem
        model = problem.model
        blocking = stages.blocking
        entries = np.arange(stages.m)
        inputs = entries[stages.n :]
        in_transit = entries[model.nx : stages.nx]
        self.scenarios = Scenarios(
            count=task.count,
            horizon=stages.horizon,
            nx=stages.nx,
            n=stages.n,
            weights=np.zeros(task.count),
            errors=np.zeros((model.nx, task.count)),
            lower=problem.input_lower,
            upper=problem.input_upper,
            block_of_step=blocking.of_step,
            block_starts=np.append(blocking.starts, stages.horizon),
            has_recourse=task.policy.has_recourse,
            arguments=np.concatenate([entries[: model.nx], model.dead_time.acting(in_transit, inputs)]),
            passed_on=np.concatenate([model.dead_time.following(in_transit, inputs), inputs]),
            step=Runner(model.step_tape),
            spans=np.zeros((3, model.nx)),
        )
        self._data: tuple[object, ...] = ()
        self._gain: object = ()

    def load(self, task: Task) -> Scenarios:
        """The `scenarios`, with the data of a task of the first one's shape."""
        scenarios = self.scenarios
        # Draws are equal only if they are the same object.
        data = (task.draws, task.known.tobytes(), task.weights.tobytes(), task.mixtures is None)
        if data != self._data:
            scenarios.data = task.node_data.reshape(len(task.node_data), -1)
            scenarios.weights[:] = task.weights
            scenarios.errors[:] = task.draws.initial_state
            self._data = data
        gain = None if task.gain is None else task.gain.tobytes()
        if gain != self._gain:
            matrix = np.empty((task.stages.nu, 0)) if task.gain is None else task.gain
            scenarios.gains = step_gains(matrix, task.stages.horizon)
            self._gain = gain
        return scenarios
