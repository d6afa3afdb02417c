"""A QP on scenarios that share only their first input, and two starts for an interior-point method.

Each row is elastic: value + slack - excess = 0, and multiplier + spare is the price of a unit of excess. On the
central path, slack × multiplier = excess × spare = target. A state stacks these four, (4, row, node).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.iterate import Hessian
from drmpc.control.solvers.stages import Stages

_LEAST_PIVOT = 1e-12  # Relative to the cost.
# A row this share of the expected distance from its limit starts with a full multiplier.
_NEARLY_ACTIVE = 0.1


@dataclass(frozen=True, eq=False)
class TreeQP:
    """min ½ dᵀ H d + gᵀ d + price × max(rows + C d, 0), subject to the linearised dynamics. All is (entry, node)."""

    stages: Stages
    count: int
    values: Array  # Holds the Jacobians.
    hessian: Hessian
    gradient: Array
    gaps: Array
    rows: Array
    price: Array
    row_scale: Array  # (row, 1)
    size: Array  # (m,): the scale of each variable
    unit: float  # The scale of one node's cost.
    damping: float

    @cached_property
    def _unit_curvature(self) -> Array:
        """(m,): the curvature at which a move of each variable over its reach costs about one unit."""
        n = self.stages.n
        reach = np.concatenate([self.size[:n], np.maximum(self.size[n:], self.stages.input_reach)])
        return self.unit / reach**2

    @cached_property
    def least_pivots(self) -> Array:
        """(m,), of which the inputs' are added to their pivots."""
        return _LEAST_PIVOT * self._unit_curvature

    @cached_property
    def input_damping(self) -> Array:
        """(nu, 1): what `damping` adds to the Hessian's diagonal."""
        return self.damping * self._unit_curvature[self.stages.n :, None]

    def near_start(self, distance: float, multipliers: Array | None) -> Array:
        """A state for a solution at about this relative `distance`, with the last QP's multipliers if given."""
        target = self.unit * distance**2
        guess = self.unit * distance / self.row_scale
        if multipliers is not None:
            guess = np.maximum(guess, multipliers)
        state = np.empty((4, *self.rows.shape))
        slack, multiplier, excess, spare = state
        np.maximum(np.abs(self.rows), target / guess, out=slack)
        is_near = self.rows > -_NEARLY_ACTIVE * distance * self.row_scale
        np.minimum(np.where(is_near, guess, target / slack), self.price / 2, out=multiplier)
        np.subtract(self.price, multiplier, out=spare)
        np.divide(target, spare, out=excess)
        return state

    def safe_start(self) -> Array:
        """A state on the central path of the rows, as far out as their prices make necessary."""
        price = np.broadcast_to(self.price, self.rows.shape)
        violation = np.maximum(self.rows, 0.0)
        dearest = np.max(price * violation, initial=0.0)
        cheapest = np.min(price * self.row_scale) if price.size else 0
        target = max(self.unit, dearest, cheapest)
        # The smaller of slack and excess solves a quadratic. This form of its root does not cancel.
        middle = target / price
        half = np.abs(self.rows) / 2
        smaller = middle + middle**2 / (np.hypot(middle, half) + half)
        slack = smaller + np.maximum(-self.rows, 0.0)
        excess = smaller + violation
        return np.stack([slack, target / slack, excess, target / excess])
