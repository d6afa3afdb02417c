"""A linear plant with additive uncertainty and a quadratic cost, as an affine map of nominal size.

Each scenario is the mean plus a deviation that no input changes, so a row is offset by its worst scenario.
The map takes z = (v, ξ₀, profiles), where v holds the decisions of `blocking`, to the rows, the cost's
gradient and the mean w, each at every step.
"""

from dataclasses import replace
from typing import NamedTuple

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.growth import amplification
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from drmpc.modeling import Draws
from drmpc.modeling.expressions.native.scan import PER_BOTH, PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK
from drmpc.modeling.expressions.tape import Tape
from drmpc.modeling.step_gains import by_column, step_gains

_MAX_CONDITION = 1e12  # A Hessian whose pivots shrink by more than this counts as singular.
_MAX_PROFILE_ENTRIES = 500  # With more, simulating the scenarios anew at each step is the cheaper way.


class Slopes(NamedTuple):
    """The map's linear part."""

    key: bytes  # The gain, which is all that it depends on.
    on_mean: Array | None  # (block, nu, state): the gain by which a block's input is not its v alone.
    matrix: Array  # (rows + gradient + w, z)
    by_decision: Array  # Its columns of v.
    variables: Array  # (variable × (H + 1), z), with the profiles' entries among the variables
    definite: bool  # Whether the Hessian by v is.
    growth: float  # Of a deviation over the horizon.


class Offsets(NamedTuple):
    """The map's value at z = 0."""

    key: tuple[Draws, bytes, bytes, tuple[int, ...]]  # All that it depends on, within one controller.
    vector: Array
    scenario: Indices  # The worst one of each row at each step.
    apart: Array  # How far its value lies from the mean.
    cost: float


class AffineMap:
    """Keeps its latest slopes and offsets. Each carries its key and is replaced whole, so threads can share it.

    Attributes:
        profiled: The parameters that are entries of z, at each step.
        decisions: The size of v.
        rows: Where the rows lie in the map's value, and likewise `gradient` and its part `decision_gradient`.
    """

    def __init__(self, stages: Stages) -> None:
        steps = stages.horizon + 1
        self.stages = stages
        self.blocking = stages.blocking
        with SYMBOLIC_LOCK:
            self.profiled = _profiled(stages)
            entries = stages.data_entries(self.profiled.tolist())
            matrices = stages.constant_matrices(entries) if len(self.profiled) else None
            if matrices is None:
                self.profiled = self.profiled[:0]
                matrices = stages.matrices
            assert matrices is not None
            self.matrices = matrices
            self._tape = self._closed_loop_tape()
        sizes = zip((PER_SAMPLE, PER_STEP, PER_BOTH), self._tape.sizes, strict=True)
        self._sources = np.array([(kind, row) for kind, size in sizes for row in range(size)])
        self.decisions = self.blocking.decisions
        self._size = self.decisions + stages.n + len(self.profiled) * steps
        groups = len(stages.names) * steps
        self.rows = slice(0, groups)
        self.gradient = slice(groups, groups + self._size)
        self.decision_gradient = slice(groups, groups + self.decisions)
        self._slopes: Slopes | None = None
        self._offsets: Offsets | None = None

    def _closed_loop_tape(self) -> Tape:
        """(ξ, gain and reference, data) -> next ξ, w, rows, and each cost with its gradient, where v = 0."""
        stages = self.stages
        node = stages.expressions()
        gain = ca.SX.sym("gain", stages.nu, stages.nx)
        reference = ca.SX.sym("reference", stages.nx)
        profiles = (node.data[entry] for entry in stages.data_entries(self.profiled.tolist()))
        variables = ca.vertcat(node.w, *profiles)
        costs = [ca.vertcat(cost, ca.gradient(cost, variables)) for cost in node.costs]
        outputs = ca.vertcat(node.following, node.w, node.rows, *costs)
        inputs = gain @ (node.w[: stages.nx] - reference) if stages.bound_rows else ca.SX.zeros(stages.nu)
        closed = ca.substitute(outputs, node.w[stages.n :], inputs)
        return Tape([node.w[: stages.n], ca.veccat(gain, reference), node.data], closed, node.program)

    def slopes(self, gain: Array | None) -> Slopes:
        key = b"" if gain is None else gain.tobytes()
        kept = self._slopes
        if kept is not None and kept.key == key:
            return kept
        n = self.stages.n
        decisions = self.decisions
        gains = None if gain is None else self.blocking.on_mean(step_gains(gain, self.stages.horizon))
        nodes = self._sensitivities(gains)
        weighted = np.concatenate([self.matrices.stage @ nodes[:-1], self.matrices.terminal @ nodes[-1:]])
        hessian = nodes.reshape(-1, self._size).T @ weighted.reshape(-1, self._size)
        variables = nodes.transpose(1, 0, 2).reshape(-1, self._size)
        rows = (self.matrices.rows @ nodes).transpose(1, 0, 2).reshape(-1, self._size)
        matrix = np.concatenate([rows, hessian, variables[: self.stages.m * len(nodes)]])
        slopes = Slopes(
            key=key,
            on_mean=None if gains is None else gains[self.blocking.starts],
            matrix=matrix,
            by_decision=matrix[:, :decisions].copy(),
            variables=variables,
            definite=_is_definite(hessian[:decisions, :decisions]),
            growth=amplification(nodes[-1, :n, decisions : decisions + n]),
        )
        self._slopes = slopes
        return slopes

    def _sensitivities(self, gains: Array | None) -> Array:
        """The derivative of each step's mean w and profiles by z, (H + 1, variable, z)."""
        stages = self.stages
        n = stages.n
        m = stages.m
        nu = stages.nu
        profiles = len(self.profiled)
        nodes = np.zeros((stages.horizon + 1, len(self.matrices.stage), self._size))
        nodes[0, :n, self.decisions : self.decisions + n] = np.eye(n)
        for step, node in enumerate(nodes):
            first = self.decisions + n + step * profiles
            node[m:, first : first + profiles] = np.tile(np.eye(profiles), (2, 1))
            if step < stages.horizon:
                decision = self.blocking.of_step[step] * nu
                node[n:m, decision : decision + nu] = np.eye(nu)
                if gains is not None:
                    node[n:m] += gains[step] @ node[: stages.nx]
                nodes[step + 1, :n] = self.matrices.dynamics @ node
        return nodes

    def offsets(self, task: Task, slopes: Slopes) -> Offsets:
        known = task.known
        if len(self.profiled):
            known = known.copy()
            known[:, self.profiled] = 0.0
        key = (task.draws, known.tobytes(), slopes.key, task.discarded)
        kept = self._offsets
        if kept is not None and kept.key == key:
            return kept
        stages = self.stages
        simulated = self._simulate(task, known)
        costs_at = stages.m + len(stages.names)
        w = simulated[: stages.m]
        rows = simulated[stages.m : costs_at]
        costs = simulated[costs_at:]
        mean = rows @ task.weights
        rows[: stages.own_rows, :, list(task.discarded)] = -np.inf
        worst = rows.max(axis=2)
        stage, terminal = np.split(costs.sum(axis=2), 2)
        stage[:, -1] = terminal[:, -1]
        gradient = stage[1:].ravel() @ slopes.variables
        offsets = Offsets(
            key=key,
            vector=np.concatenate([worst.ravel(), gradient, (w @ task.weights).ravel()]),
            scenario=rows.argmax(axis=2).ravel(),
            apart=(worst - mean).ravel(),
            cost=float(stage[0].sum()),
        )
        self._offsets = offsets
        return offsets

    def _simulate(self, task: Task, known: Array) -> Array:
        """Every scenario at z = 0: the closed-loop tape's outputs after the next ξ, (entry, H + 1, count)."""
        stages = self.stages
        data = replace(task, known=known).node_data.transpose(1, 0, 2).copy()
        gains = step_gains(
            np.zeros((stages.nu, stages.nx)) if task.gain is None else task.gain, stages.horizon
        )
        references = np.zeros((stages.horizon, stages.nx))
        if task.gain is not None and self.blocking.holds:
            # A held step feeds back the distance from the mean, so the mean is found first.
            states = self._scan(task, data, self.blocking.on_mean(gains), references)[: stages.nx, :-1]
            references = (states @ task.weights * self.blocking.is_held).T
        return self._scan(task, data, gains, references)

    def _scan(self, task: Task, data: Array, gains: Array, references: Array) -> Array:
        """`_simulate` under u = gain (x - reference), with one of each for every step."""
        stages = self.stages
        steps = stages.horizon + 1
        per_step = np.zeros((steps, (stages.nu + 1) * stages.nx))
        per_step[:-1] = np.hstack([by_column(gains), references])
        first = np.zeros((stages.n, task.count))
        first[: stages.problem.model.nx] = task.draws.initial_state
        out = np.empty((self._tape.size - stages.n, steps, task.count))
        self._tape.scan(self._sources, per_step, first, data, out, carried=stages.n)
        return out


def _profiled(stages: Stages) -> Indices:
    """The parameters that have a profile, or none if they would make z too long."""
    model = stages.problem.model
    entries = model.parameters.entries(stages.problem.profiles)
    fits = len(entries) * (stages.horizon + 1) <= _MAX_PROFILE_ENTRIES
    return np.array(entries if fits else [], dtype=int)


def _is_definite(hessian: Array) -> bool:
    factor, failed = scipy.linalg.lapack.dpotrf(hessian, lower=True)
    return not failed and bool((factor.diagonal() ** 2 * _MAX_CONDITION > hessian.diagonal()).all())
