"""The linearised constraints of the epigraph program, on all nodes at once.

Its variables are the steps of the states, the inputs and the heights, each divided by its unit:

    δξ_(k+1) = the gap + the dynamics' Jacobian × δw_k
    inputs that stay within their bounds, and follow the policy and the blocks
    piece + its slopes × (δw, δt) <= height + δt
    row + its slopes × (δw, δt) <= 0, in each scenario or mixture in which it is held

The caller gives the rows their slacks, and adds a cost.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.nonlinear.kinks.node import LiftedNode, Linearisation
from drmpc.control.solvers.nonlinear.kinks.sparse_qp import SparseQP, SparseSolution
from drmpc.control.solvers.nonlinear.kinks.units import Units
from drmpc.control.solvers.stages import NO_LIMIT
from drmpc.modeling.step_gains import step_gains


class Member(NamedTuple):
    """The rows in all scenarios, or in one mixture of them."""

    of_nodes: Indices  # (row, node): the QP's row that each is a term of
    weights: Array  # (node,), of those terms
    placed: Indices  # The QP's rows, each once: (row, H + 1, scenario), or (row, H + 1, 1) for a mixture


class LiftedProgram:
    """The constraints at one iterate, with the rows tightened by `room`, (row,).

    Attributes:
        qp: Holds them.
        columns: (variable, node), the QP's variable for each of a node's.
        members: The problem's rows, in units of `Units.outputs`.
    """

    def __init__(
        self, iterate: Iterate, node: LiftedNode, here: Linearisation, units: Units, room: Array
    ) -> None:
        self._iterate = iterate
        self._task = iterate.task
        self._stages = iterate.task.stages
        self._node = node
        self._here = here
        self._units = units
        self._blocking = self._stages.blocking
        self._has_own_height = self._own_heights()
        self.qp = SparseQP()
        self.columns = self._add_variables()
        self._dynamics = self._add_dynamics()
        self._add_policy()
        self._pieces = self._add_pieces()
        self.members = self._add_rows(room)

    def _by_step(self, array: np.ndarray) -> np.ndarray:
        """(entry, node) as (entry, step, scenario)."""
        return array.reshape(len(array), array.shape[1] // self._task.count, self._task.count)

    def _own_heights(self) -> Mask:
        """(height, step, scenario). A kink in inputs that all scenarios share needs a height only in the first."""
        task = self._task
        is_own = self._by_step(self._here.in_use[self._node.pieces][::2]).copy()
        if not (task.policy.inputs_differ or task.discarded or self._here.is_pinned.any()):
            is_own[self._node.of_inputs, :, 1:] = False
        return is_own

    def _add_variables(self) -> Indices:
        """Inputs that the policy and the blocks make equal share one variable."""
        stages = self._stages
        task = self._task
        blocking = self._blocking
        is_free = np.ones((stages.m, stages.horizon + 1, task.count), dtype=bool)
        is_free[: stages.n, 0] = False
        is_free[stages.n :] = False
        columns = self.qp.add_variables(is_free)

        is_own = np.zeros((stages.nu, stages.horizon, task.count), dtype=bool)
        steps = np.arange(stages.horizon) if task.gain is not None else blocking.starts[blocking.of_step]
        scenarios = np.zeros(is_own.shape[1:], dtype=int)
        if task.policy.inputs_differ:
            scenarios[steps > 0] = np.arange(task.count)
        is_own[:, steps[:, None], scenarios] = True
        columns[stages.n :, :-1] = self.qp.add_variables(is_own)[:, steps[:, None], scenarios]
        heights = self.qp.add_variables(self._has_own_height)
        heights = np.where(self._has_own_height, heights, heights[:, :, :1])
        return np.vstack([columns, heights]).reshape(-1, self._here.values.shape[1])

    def _add_dynamics(self) -> Indices:
        stages = self._stages
        count = self._task.count
        unit = self._units.variables[:, None]
        index = self.qp.add_rows(True, -self._iterate.gaps() / unit[: stages.n], is_equation=True)
        entry, row, column = stages.patterns.dynamics.T
        slopes = self._iterate.values[entry, :-count] * unit[column] / unit[row]
        self.qp.matrix.put(index[row], self.columns[column, :-count], slopes)
        self.qp.matrix.put(index, self.columns[: stages.n, count:], -1.0)
        return index

    def _add_policy(self) -> None:
        stages = self._stages
        unit = self._units.variables[stages.n : stages.m, None]
        inputs = self._by_step(self.columns[stages.n : stages.m])[:, :-1]
        if self._task.gain is not None:
            self._add_feedback(self._task.gain, inputs)
        if stages.bound_rows:
            return
        starts = self._blocking.starts
        present = self._iterate.w[stages.n :, starts, 0]
        for sign, limits in ((-1.0, stages.problem.input_lower), (1.0, stages.problem.input_upper)):
            is_bounded = (sign * limits < NO_LIMIT)[:, None]
            index = self.qp.add_rows(is_bounded, sign * (limits[:, None] - present) / unit)
            self.qp.matrix.put(index, inputs[:, starts, 0], sign)

    def _add_feedback(self, gain: Array, inputs: Indices) -> None:
        """δu - gain × δx is the same in all scenarios, and the mean δu in all steps of a block."""
        stages = self._stages
        matrix = self.qp.matrix
        unit = self._units.variables
        gains = step_gains(gain, stages.horizon)[1:] * unit[: stages.nx] / unit[stages.n : stages.m, None]
        factors = gains.transpose(2, 1, 0)[..., None]
        states = self._by_step(self.columns[: stages.nx])[:, None, 1:-1]
        index = self.qp.add_rows(True, np.zeros(inputs[:, 1:, 1:].shape), is_equation=True)
        for sign, scenarios in ((1.0, np.s_[1:]), (-1.0, np.s_[:1])):
            matrix.put(index, inputs[:, 1:, scenarios], sign)
            matrix.put(index, states[..., scenarios], -sign * factors)

        held = np.flatnonzero(self._blocking.continues)
        index = self.qp.add_rows(True, np.zeros((stages.nu, len(held), 1)), is_equation=True)
        matrix.put(index, inputs[:, held], self._task.weights)
        matrix.put(index, inputs[:, held - 1], -self._task.weights)

    def _add_pieces(self) -> Indices:
        pieces = self._node.pieces
        values = self._here.values[pieces]
        is_first = values[::2] >= values[1::2]
        is_larger = np.stack([is_first, ~is_first], axis=1).reshape(values.shape)
        is_pinned = self._here.is_pinned.repeat(2, axis=0)
        where = self._has_own_height.repeat(2, axis=0).reshape(values.shape) & (is_larger | ~is_pinned)
        index = self.qp.add_rows(where, -values / self._units.outputs[pieces, None], is_equation=is_pinned)
        self._put_outputs(pieces, index, 1 / self._units.outputs[pieces, None])
        return index

    def _add_rows(self, room: Array) -> list[Member]:
        rows = self._node.rows
        mixtures = self._task.mixtures
        count = self._task.count
        holds = self._here.in_use[rows]
        values = (self._here.values[rows] + room[:, None]) / self._units.outputs[rows, None]
        in_scenarios = self._by_step(holds)
        if mixtures is not None:
            in_scenarios = in_scenarios & (mixtures.applies[:, None, :count] == 0)
        placed = self.qp.add_rows(in_scenarios, -self._by_step(values))
        members = [Member(placed.reshape(holds.shape), np.ones(holds.shape[1]), placed)]
        if mixtures is not None:
            for tail, applies in zip(mixtures.tails, mixtures.applies.T[count:], strict=True):
                where: Mask = holds[:, ::count] & (applies[:, None] == 0)
                index = self.qp.add_rows(where, -self._by_step(values) @ tail)
                weights = np.tile(tail, self._stages.horizon + 1)
                members.append(Member(index.repeat(count, axis=1), weights, index[:, :, None]))
        for member in members:
            self._put_outputs(rows, member.of_nodes, member.weights / self._units.outputs[rows, None])
        return members

    def _put_outputs(self, outputs: slice, index: Indices, weights: Array) -> None:
        """Add the changes of these outputs, times their `weights`, to the QP's rows `index`, (output, node)."""
        output, variable = self._node.slopes.T
        chosen = (output >= outputs.start) & (output < outputs.stop)
        output = output[chosen] - outputs.start
        variable = variable[chosen]
        slopes = self._here.slopes[chosen] * self._units.variables[variable, None]
        self.qp.matrix.put(index[output], self.columns[variable], slopes * weights[output])

    def change(self, found: SparseSolution) -> Array:
        """The step of w, (m, node)."""
        m = self._stages.m
        return found.x[self.columns[:m]] * self._units.variables[:m, None]

    def multipliers(self, found: SparseSolution) -> Array:
        """Those of the outputs, (output, node), per unit of the QP's cost. Rows that are not active have none."""
        node = self._node
        multipliers = np.zeros(self._here.values.shape)
        active = np.where(found.multipliers > found.slacks, found.multipliers, 0.0)
        multipliers[node.rows] = sum(active[member.of_nodes] * member.weights for member in self.members)
        multipliers[node.pieces] = found.multipliers[self._pieces]
        return multipliers / self._units.outputs[:, None]

    def costate(self, found: SparseSolution) -> Array:
        """The multipliers of the dynamics, (m, node), per unit of the QP's cost."""
        n = self._stages.n
        costate = np.zeros((self._stages.m, self.columns.shape[1]))
        costate[:n, self._task.count :] = found.multipliers[self._dynamics] / self._units.variables[:n, None]
        return costate
