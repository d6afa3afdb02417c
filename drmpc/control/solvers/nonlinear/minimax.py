"""The SQP subproblem for a program on mixtures of scenarios.

With q₀ the costliest mixture now, the cost is q₀ᵀJ + max(0, (q - q₀)ᵀJ over the others). The second term is
one more soft row, of price 1, so the screened QP solves this program too.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.nonlinear import _condensing as kernels
from drmpc.control.solvers.nonlinear.condensed import Condensed
from drmpc.control.solvers.task import Task


class _Kinds(NamedTuple):
    """What the screened QP reads from `Stages`, with the cost's row added."""

    horizon: int
    penalties: Array
    tolerances: Array
    softness: Array
    hard: np.ndarray
    group_hard: np.ndarray
    any_soft: bool


class _MixedRows:
    """The linearised rows of `owner`, with scenarios and mixtures as the members of each group."""

    def __init__(self, owner: "Minimax") -> None:
        stages, self.mixtures = owner.stages, owner.mixtures
        self.owner, self.steps = owner, stages.horizon + 1
        self.count = max(self.mixtures.applies.shape[1], len(self.mixtures.costs))
        self.cost_group, self.holds = len(stages.names) * self.steps, stages.shift > -np.inf
        hard = np.append(stages.hard, False)
        numbers = (
            np.append(stages.penalties, 1.0),
            np.append(stages.tolerances, 0.0),
            np.append(stages.softness, 1.0),
        )
        soft = stages.any_soft or len(self.mixtures.costs) > 1
        self.stages = _Kinds(stages.horizon, *numbers, hard, hard.repeat(self.steps), soft)

    @property
    def scale(self) -> Array:
        return np.append(self.owner.scale, np.abs(self.owner.iterate.scenario_costs).max() or 1.0)

    def worst(self, d: Array) -> tuple[Array, Indices]:
        owner = self.owner
        owner.worst(d)
        extended = self.mixtures.extend(owner.rows, self.holds).reshape(
            self.cost_group, self.mixtures.applies.shape[1]
        )
        moves = (
            (owner.iterate.values[owner.stages.gradient] * owner.change).reshape(-1, owner.count).sum(axis=0)
        )
        excess = owner.differences @ (owner.iterate.scenario_costs + moves)
        excess[owner.costliest] = -np.inf
        if not d.any():
            self.excess_at_zero = excess
        unused = np.full(self.steps - 1, -np.inf)
        values = np.concatenate([extended.max(axis=1), [excess.max()], unused])
        members = np.concatenate([extended.argmax(axis=1), np.full(self.steps, excess.argmax())])
        return values, np.arange(len(values)) * self.count + members

    def nodes(self, keys: Indices) -> tuple[Indices, Indices, Array]:
        """For keys of rows, their terms: which key each belongs to, its key by node, and its weight."""
        weights = self.mixtures.weights(keys % self.count)
        index, scenario = weights.nonzero()
        return index, keys[index] // self.count * self.owner.count + scenario, weights[index, scenario]

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        owner, of_rows = self.owner, keys // self.count < self.cost_group
        index, nodes, weights = self.nodes(keys[of_rows])
        slopes, values = owner.gather(nodes)
        terms = np.zeros((len(keys), len(nodes)))
        terms[of_rows.nonzero()[0][index], np.arange(len(nodes))] = weights
        gradients, values = terms @ slopes, terms @ values
        for place in (~of_rows).nonzero()[0]:
            mixture = keys[place] % self.count
            seed = owner.iterate.cost_gradient(owner.iterate.values, owner.differences[mixture])
            kernels.backward(
                owner.iterate.values,
                owner.patterns.dynamics_t,
                owner.gain,
                owner.count,
                0,
                seed,
                gradients[place],
            )
            values[place] = self.excess_at_zero[mixture]
        return gradients, values


class Minimax(Condensed):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert task.mixtures is not None
        self.mixtures = task.mixtures
        self.screened = self.mixed = _MixedRows(self)
        self.blend: Array | None = None  # The mixtures of the last step, weighted by their multipliers.

    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step:
        self.costliest = int((self.mixtures.costs @ iterate.scenario_costs).argmax())
        self.mixture = self.mixtures.costs[self.costliest]
        self.differences = self.mixtures.costs - self.mixture
        entries, pattern = hessian
        if entries is iterate.values:
            weights = np.tile(self.mixture if self.blend is None else self.blend, self.stages.horizon + 1)
            hessian = (
                entries[pattern[:, 0]] * weights,
                np.column_stack([np.arange(len(pattern)), pattern[:, 1:]]),
            )
        step = super().step(iterate, hessian, room, damping)

        of_rows = step.keys // self.mixed.count < self.mixed.cost_group
        shares, others = step.multipliers[~of_rows], self.differences[step.keys[~of_rows] % self.mixed.count]
        step.mixture = self.blend = self.mixture + shares @ others
        index, nodes, weights = self.mixed.nodes(step.keys[of_rows])
        step.keys, places = np.unique(nodes, return_inverse=True)
        step.multipliers = np.bincount(places, step.multipliers[of_rows][index] * weights).astype(float)
        return step
