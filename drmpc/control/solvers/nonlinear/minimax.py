"""The SQP subproblem for a program on mixtures of scenarios.

With q₀ the costliest mixture now, the cost is q₀ᵀJ + max(0, (q - q₀)ᵀJ over the others). The second term is
one more soft row, of price 1, so the screened QP solves this program too.
"""

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.mixtures import Mixtures
from drmpc.control.solvers.nonlinear.condensed import Condensed
from drmpc.control.solvers.stages import RowKinds
from drmpc.control.solvers.task import Task


class Minimax(Condensed):
    """Proposes steps from the condensed QP on `_MixedRows`, and hands them back in terms of nodes."""

    # Of the step that is being found.
    costliest: int
    differences: Array  # q - q₀, (mixture, scenario)

    def __init__(self, task: Task, mixtures: Mixtures) -> None:
        super().__init__(task)
        self.mixtures = mixtures
        self.mixed = _MixedRows(self)
        self.blend: Array | None = None  # The mixtures of the last step, weighted by their multipliers.

    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step:
        self.costliest = int((self.mixtures.costs @ iterate.scenario_costs).argmax())
        costliest = self.mixtures.costs[self.costliest]
        self.mixture = costliest
        self.differences = self.mixtures.costs - costliest
        if hessian.entries is iterate.values:  # The cost's own Hessian, which is not weighted yet.
            hessian = self._weighted(hessian, costliest if self.blend is None else self.blend)
        step = self._step(self.mixed, iterate, hessian, room, damping)

        of_rows = step.keys // self.mixed.count < self.mixed.cost_group
        others = self.differences[step.keys[~of_rows] % self.mixed.count]
        self.blend = costliest + step.multipliers[~of_rows] @ others
        index, nodes, weights = self.mixed.terms(step.keys[of_rows])
        keys, places = np.unique(nodes, return_inverse=True)
        multipliers = np.bincount(places, step.multipliers[of_rows][index] * weights).astype(float)
        return step._replace(keys=keys, multipliers=multipliers, mixture=self.blend)

    def _weighted(self, hessian: Hessian, mixture: Array) -> Hessian:
        entries, pattern = hessian
        weighted = entries[pattern[:, 0]] * np.tile(mixture, self.kinds.steps)
        return Hessian(weighted, np.column_stack([np.arange(len(pattern)), pattern[:, 1:]]))


class _MixedRows:
    """The linearised rows of `owner`, with scenarios and tails as the members of each group.

    The cost's row comes last. Only its first group is used, and its members are the mixtures of costs.
    """

    excess_at_zero: Array  # Of each mixture's cost over the costliest one's.

    def __init__(self, owner: Minimax) -> None:
        stages = owner.stages
        steps = owner.kinds.steps
        self.owner = owner
        self.mixtures = owner.mixtures
        self.members = self.mixtures.applies.shape[1]
        self.count = max(self.members, len(self.mixtures.costs))
        self.cost_group = len(stages.names) * steps
        self.holds = stages.shift > -np.inf
        self.kinds = RowKinds(
            steps=steps,
            penalties=np.append(stages.penalties, np.ones(steps)),
            tolerances=np.append(stages.tolerances, 0.0),
            softness=np.append(stages.softness, 1.0),
            group_hard=np.append(stages.hard, False).repeat(steps),
            any_soft=owner.kinds.any_soft or len(self.mixtures.costs) > 1,
        )

    @property
    def scale(self) -> Array:
        return np.append(self.owner.scale, np.abs(self.owner.iterate.scenario_costs).max() or 1.0)

    def worst(self, d: Array) -> tuple[Array, Indices]:
        owner = self.owner
        iterate = owner.iterate
        owner.worst(d)
        extended = self.mixtures.extend(owner.rows, self.holds).reshape(self.cost_group, self.members)
        moves = (iterate.values[owner.stages.gradient] * owner.change).reshape(-1, owner.count).sum(axis=0)
        excess = owner.differences @ (iterate.scenario_costs + moves)
        excess[owner.costliest] = -np.inf
        if not d.any():
            self.excess_at_zero = excess
        unused = np.full(self.kinds.steps - 1, -np.inf)
        values = np.concatenate([extended.max(axis=1), [excess.max()], unused])
        members = np.concatenate([extended.argmax(axis=1), np.full(self.kinds.steps, excess.argmax())])
        return values, np.arange(len(values)) * self.count + members

    def terms(self, keys: Indices) -> tuple[Indices, Indices, Array]:
        """For keys of rows, their terms: which key each belongs to, its key by node, and its weight."""
        weights = self.mixtures.weights(keys % self.count)
        index, scenario = weights.nonzero()
        nodes = keys[index] // self.count * self.owner.count + scenario
        return index, nodes, weights[index, scenario]

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        owner = self.owner
        of_rows = keys // self.count < self.cost_group
        index, nodes, weights = self.terms(keys[of_rows])
        node_gradients, node_values = owner.gather(nodes)
        mixing = np.zeros((len(keys), len(nodes)))
        mixing[of_rows.nonzero()[0][index], np.arange(len(nodes))] = weights
        gradients = mixing @ node_gradients
        values = mixing @ node_values
        evaluated = owner.iterate.values
        for place in (~of_rows).nonzero()[0]:
            mixture = keys[place] % self.count
            seed = owner.iterate.cost_gradient(evaluated, owner.differences[mixture])
            gradients[place] = owner.gradient(evaluated, seed)
            values[place] = self.excess_at_zero[mixture]
        return gradients, values
