"""A linear plant with additive uncertainty and a quadratic cost, as an affine map of nominal size.

Each scenario is the mean plus a deviation that no input changes, so a row is offset by its worst scenario.
The map takes z = (v, ξ₀, profiles), where u_k = v_k + gain x_k from step 1 on, to the rows, the cost's
gradient and the mean w, each at every step.
"""

from dataclasses import replace
from typing import NamedTuple

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.screened_qp import amplification
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from drmpc.modeling.expressions._interpreter import PER_BOTH, PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.tape import Tape

_MAX_CONDITION = 1e12
_MAX_PROFILE_ENTRIES = 500  # With more, simulating the scenarios anew at each step is the cheaper way.


class Slopes(NamedTuple):
    key: bytes
    matrix: Array  # (rows + gradient + w, z)
    by_decision: Array  # Its columns of v.
    variables: Array  # (variable × (H + 1), z), with the profiles' entries among the variables
    definite: bool
    growth: float


class Offsets(NamedTuple):
    """The map's value at z = 0."""

    key: tuple
    vector: Array
    scenario: Indices  # The worst one of each row at each step.
    apart: Array  # How far its value lies from the mean.
    cost: float


class AffineMap:
    """Keeps its slopes and offsets for as long as what they depend on stays the same."""

    def __init__(self, stages: Stages) -> None:
        model, steps = stages.problem.model, stages.horizon + 1
        self.stages = stages
        self.profiled = np.array(
            [i for name in stages.problem.profiles for i in range(model.np)[model.parameters[name]]],
            dtype=int,
        )
        entries = [*self.profiled.tolist(), *(self.profiled + model.np).tolist()]
        matrices = (
            stages.constant_matrices(entries)
            if 0 < len(self.profiled) * steps <= _MAX_PROFILE_ENTRIES
            else None
        )
        if matrices is None:
            matrices, entries, self.profiled = stages.matrices, [], self.profiled[:0]
        assert matrices is not None
        self.matrices = matrices
        self.decisions, groups = stages.horizon * stages.nu, len(stages.names) * steps
        self.rows = slice(0, groups)
        self.gradient = slice(groups, groups + self.decisions + stages.n + len(self.profiled) * steps)
        self._slopes: Slopes | None = None
        self._offsets: Offsets | None = None

        program, w, data, following, rows, costs = stages.expressions()
        gain, variables = (
            ca.SX.sym("gain", stages.nu, stages.nx),
            ca.vertcat(w, *(data[entry] for entry in entries)),
        )
        outputs = ca.vertcat(
            following, w, rows, *(ca.vertcat(cost, ca.gradient(cost, variables)) for cost in costs)
        )
        closed = ca.substitute(
            outputs, w[stages.n :], gain @ w[: stages.nx] if stages.bound_rows else ca.SX.zeros(stages.nu)
        )
        self._tape = Tape([w[: stages.n], ca.vec(gain), data], closed, program)
        sizes = zip((PER_SAMPLE, PER_STEP, PER_BOTH), self._tape.sizes, strict=True)
        self._sources = np.array([(kind, row) for kind, size in sizes for row in range(size)])

    def slopes(self, gain: Array | None) -> Slopes:
        key, kept, stages = b"" if gain is None else gain.tobytes(), self._slopes, self.stages
        if kept is not None and kept.key == key:
            return kept
        dynamics, rows, stage, terminal = self.matrices
        n, m, nu, decisions, profiles = stages.n, stages.m, stages.nu, self.decisions, len(self.profiled)
        size = self.gradient.stop - self.gradient.start
        nodes = np.zeros((stages.horizon + 1, len(stage), size))
        nodes[0, :n, decisions : decisions + n] = np.eye(n)
        for step, node in enumerate(nodes):
            first = decisions + n + step * profiles
            node[m:, first : first + profiles] = np.tile(np.eye(profiles), (2, 1))
            if step < stages.horizon:
                node[n:m, step * nu : (step + 1) * nu] = np.eye(nu)
                if step and gain is not None:
                    node[n:m] += gain @ node[: stages.nx]
                nodes[step + 1, :n] = dynamics @ node
        weighted = np.concatenate([stage @ nodes[:-1], terminal @ nodes[-1:]])
        hessian = nodes.reshape(-1, size).T @ weighted.reshape(-1, size)
        factor, failed = scipy.linalg.lapack.dpotrf(hessian[:decisions, :decisions], lower=True)
        definite = (
            not failed and (factor.diagonal() ** 2 * _MAX_CONDITION > hessian.diagonal()[:decisions]).all()
        )
        flat, by_row = (array.transpose(1, 0, 2).reshape(-1, size) for array in (nodes, rows @ nodes))
        matrix = np.concatenate([by_row, hessian, flat[: m * len(nodes)]])
        growth = amplification(nodes[-1, :n, decisions : decisions + n])
        self._slopes = kept = Slopes(key, matrix, matrix[:, :decisions].copy(), flat, bool(definite), growth)
        return kept

    def offsets(self, task: Task, slopes: Slopes) -> Offsets:
        known, kept, stages = task.known.copy(), self._offsets, self.stages
        known[:, self.profiled] = 0.0
        key = (task.draws, known.tobytes(), slopes.key, task.discarded)
        if kept is not None and kept.key == key:
            return kept
        m, steps, rows = stages.m, stages.horizon + 1, len(stages.names)
        gains, first = np.zeros((steps, stages.nu * stages.nx)), np.zeros((stages.n, task.count))
        if task.gain is not None:
            gains[1:] = task.gain.ravel(order="F")
        first[: stages.nx] = task.draws.initial_state
        data = replace(task, known=known).node_data.transpose(1, 0, 2).copy()
        out = np.empty((self._tape.size - stages.n, steps, task.count))
        self._tape.scan(self._sources, gains, first, data, out, carried=stages.n)
        values, (costs, terminal) = out[m : m + rows], np.split(out[m + rows :].sum(axis=2), 2)
        mean = values @ task.weights
        values[: len(task.backoff), :, list(task.discarded)] = -np.inf
        costs[:, -1] = terminal[:, -1]
        parts = values.max(axis=2), costs[1:].ravel() @ slopes.variables, out[:m] @ task.weights
        vector = np.concatenate([part.ravel() for part in parts])
        self._offsets = kept = Offsets(
            key, vector, values.argmax(axis=2).ravel(), (parts[0] - mean).ravel(), float(costs[0].sum())
        )
        return kept
