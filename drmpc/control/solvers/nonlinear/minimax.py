"""The SQP subproblem for a program on mixtures of scenarios.

With q₀ the costliest mixture now, the cost is q₀ᵀJ + max(0, (q - q₀)ᵀJ over the others). The second term is
one more soft row, of price 1, so the screened QP solves this program too. Only that row's first group is used, and
its members are the mixtures of costs. Those of the other groups are the scenarios and the tails.
"""

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.compiled import condensed
from drmpc.control.solvers.compiled.nodes import EXACT_HESSIAN, Proposal
from drmpc.control.solvers.compiled.outcomes import PROPOSED
from drmpc.control.solvers.compiled.passes import backward
from drmpc.control.solvers.mixtures import Mixtures
from drmpc.control.solvers.nonlinear.condensed import CondensedSteps
from drmpc.control.solvers.nonlinear.workspace import Workspace


class Minimax(CondensedSteps):
    """Proposes steps from the condensed QP on mixed rows, and hands them back in terms of nodes."""

    # Of the run
    mixtures: Mixtures
    blend: Array | None  # The mixtures of the last step, weighted by their multipliers.
    # Of the step that is being found
    costs: Array  # Each scenario's
    costliest: int
    differences: Array  # q - q₀, (mixture, scenario)
    excess_at_zero: Array  # Of each mixture's cost over the costliest one's.

    def __init__(self, workspace: Workspace, step: Proposal) -> None:
        super().__init__(workspace, step, extra_rows=1)
        stages = workspace.task.stages
        self.cost_group = len(stages.names) * self.qp.steps
        self.qp.tolerances = np.append(stages.tolerances, 0.0)
        self.qp.softness = np.append(stages.softness, 1.0)
        self.qp.worst = self._fill_worst
        self.qp.gather = self._gather
        self.propose = self._propose

    def begin(self) -> None:
        task = self.workspace.task
        assert task.mixtures is not None
        self.mixtures = task.mixtures
        self.blend = None
        self.compiled.has_last = False
        self.qp.members = max(task.mixtures.applies.shape[1], len(task.mixtures.costs))
        self.qp.penalties = np.append(task.stages.penalties, np.ones(self.qp.steps))

    def _propose(self, kind: int) -> int:
        qp = self.qp
        step = self.step
        self.costs = self.workspace.iterate(step.origin).scenario_costs
        self.costliest = int((self.mixtures.costs @ self.costs).argmax())
        costliest = self.mixtures.costs[self.costliest]
        self.differences = self.mixtures.costs - costliest
        step.mixture[:] = costliest
        weights = costliest if self.blend is None else self.blend
        # The exact Hessian is weighted already.
        self.condensing.weights[:] = 1.0 if kind == EXACT_HESSIAN else weights
        qp.scale[-1] = np.abs(self.costs).max() or 1.0
        outcome = condensed.propose(self.compiled, kind)
        if outcome != PROPOSED:
            return outcome

        active = qp.active_keys[: qp.actives]
        multipliers = qp.multipliers[: qp.actives]
        of_rows = active // qp.members < self.cost_group
        self.blend = costliest + multipliers[~of_rows] @ self.differences[active[~of_rows] % qp.members]
        step.mixture[:] = self.blend
        by_node = np.zeros((self.cost_group, len(costliest)))
        np.add.at(
            by_node,
            active[of_rows] // qp.members,
            self._weights(active[of_rows]) * multipliers[of_rows, None],
        )
        keys = np.flatnonzero(by_node)
        step.actives = len(keys)
        step.keys[: len(keys)] = keys
        step.multipliers[: len(keys)] = by_node.ravel()[keys]
        return PROPOSED

    def _weights(self, keys: Indices) -> Array:
        return self.mixtures.weights(keys % self.qp.members)

    def _fill_worst(self, is_zero: int) -> int:
        qp = self.qp
        stages = self.workspace.task.stages
        condensed.fill_worst(self.compiled, is_zero)
        rows = self.compiled.rows_at_zero if is_zero else self.compiled.rows
        extended = self.mixtures.extend(rows, stages.shift > -np.inf)
        extended = extended.reshape(self.cost_group, self.mixtures.applies.shape[1])
        moves = self.step.origin.values[stages.gradient] * self.step.change
        excess = self.differences @ (self.costs + moves.reshape(-1, len(self.costs)).sum(axis=0))
        excess[self.costliest] = -np.inf
        if is_zero:
            self.excess_at_zero = excess
        qp.worst_values[:] = np.concatenate(
            [extended.max(axis=1), [excess.max()], np.full(qp.steps - 1, -np.inf)]
        )
        members = np.concatenate([extended.argmax(axis=1), np.full(qp.steps, excess.argmax())])
        qp.worst_keys[:] = np.arange(len(members)) * qp.members + members
        return 0

    def _gather(self, first: int) -> int:
        """One backward pass through all scenarios gives a mixture's gradient."""
        qp = self.qp
        stages = self.workspace.task.stages
        count = len(self.costs)
        values = self.step.origin.values
        by_step = values.reshape(len(values), qp.steps, count)
        seed = self.compiled.seed.reshape(stages.m, qp.steps, count)
        for index, key in enumerate(qp.keys[first : qp.taken].tolist(), start=first):
            group, member = divmod(key, qp.members)
            if group == self.cost_group:
                np.multiply(by_step[stages.gradient], self.differences[member], out=seed)
                qp.bound[index] = self.excess_at_zero[member]
            else:
                row, step = divmod(group, qp.steps)
                weights = self.mixtures.weights(np.array([member]))[0]
                used = np.flatnonzero(weights)
                entries, _, columns = stages.patterns.rows[stages.patterns.rows[:, 1] == row].T
                seed[:] = 0.0
                seed[columns[:, None], step, used] = by_step[entries[:, None], step, used] * weights[used]
                qp.bound[index] = self.compiled.rows_at_zero[row, step * count + used] @ weights[used]
            qp.dense.matrix[index] = 0.0
            backward(self.workspace.nodes, values, 0, self.compiled.seed, qp.dense.matrix[index])
        return 0
