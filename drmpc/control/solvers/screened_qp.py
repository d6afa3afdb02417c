"""A dense QP whose many rows are screened: only the worst scenario of each step and constraint goes to DAQP.

Rows are added until none is violated, so the result is exact. A group is one constraint at one step, and a
key is group × count + scenario.
"""

from typing import NamedTuple, Protocol

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers._screening import INSIDE, pick, scale_cost, scale_rows
from drmpc.control.solvers.dense_qp import PRIMAL_TOLERANCE, DenseQP, QPFailure
from drmpc.control.solvers.solution import NO_MULTIPLIERS
from drmpc.control.solvers.stages import RowKinds

PROXIMAL = 1e-7  # Relative to the gradient. It makes a linear cost definite, and vanishes with the step.
DIAGONAL_ROUND_OFF = 1e-13  # A Hessian's diagonal grows by this share, so that round-off leaves it definite.
LEAST_DAMPING = 1e-6  # Of the steps that violate least, it picks the shortest.
# Penalties alone have nearly flat edges, along which proximal steps creep. A relative gain under this ends a solve.
FLAT = 1e-8
UNBOUNDED = 1e30
TINY = 1e-300  # Added to a divisor that may be 0.
MAX_GROWTH = 1e5  # Of a deviation over the horizon. Condensing squares it, and loses that many digits.
NO_KEYS = np.empty(0, dtype=np.int64)
NO_ROOM = "the constraints are met to round-off, but leave no room for a step"
_NEAR = 0.01  # Rows within this share of their scale from the limit are in the first QP.
_MAX_ROUNDS = 200
USABLE_TOLERANCE = 0.9  # The share of a row's tolerance that a QP may use up. The rest is for round-off.
# DAQP needs curvature in a slack. It is this share of the cost's own along the row, within these shares of the price.
_SLACK_CURVATURE = 1e-5
_LEAST_SLACK_CURVATURE = 1e-8
_MOST_SLACK_CURVATURE = 1e-3


class Rows(Protocol):
    """The linearised rows, as functions of the decision d."""

    count: int  # The members of each group.
    kinds: RowKinds

    @property
    def scale(self) -> Array:
        """(row,)"""

    def worst(self, d: Array) -> tuple[Array, Indices]:
        """Each group's largest value at `d`, and its key."""

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        """New arrays of these rows' gradients and their values at d = 0."""


class QPSolution(NamedTuple):
    d: Array
    keys: Indices  # The active rows.
    multipliers: Array  # One for each key.
    bound_multipliers: Array  # One for each entry of d, and positive at an upper bound.
    slack: float  # The relative violation that no d avoids.
    softened: bool  # A soft row is violated, before or after the step.


class ScreenedQP:
    """min ½ dᵀ H d + gᵀ d + soft penalties, with lower <= d <= upper and rows <= 0. `unit` is the scale of d.

    `start` is `rows.worst(0)`, and `keys` are rows that are likely to be active. The rows taken in so far are
    `matrix` @ (d / unit) <= `bound`, each relative to its scale.
    """

    def __init__(
        self,
        rows: Rows,
        lower: Array,
        upper: Array,
        unit: Array,
        start: tuple[Array, Indices],
        keys: Indices,
    ) -> None:
        self.rows = rows
        self.unit = unit
        self.lower = lower / unit
        self.upper = upper / unit
        self._keys_per_row = rows.count * rows.kinds.steps
        self._at_zero, worst = start
        self._no_room = np.zeros(len(worst))
        near = self._pick(self._at_zero, worst, self._no_room, -_NEAR, keys)
        self.keys = np.concatenate([keys, near]) if len(keys) else near
        self.matrix, self.bound = self._scaled(self.keys)

    def solve(self, hessian: Array, gradient: Array) -> QPSolution | None:
        """The minimiser for a positive definite Hessian, or None if the rows cannot be met."""
        size = len(gradient)
        cost = np.empty((size + 1, size))
        cost_unit = scale_cost(hessian, gradient, self.unit, cost)
        solution = self._solve_within(cost, cost_unit, None)
        if solution is not None:
            return solution
        # A plant that rides a limit with saturated inputs may end a round-off beyond it.
        kinds = self.rows.kinds
        room = USABLE_TOLERANCE * kinds.tolerances / self.rows.scale + INSIDE
        return self._solve_within(cost, cost_unit, room.repeat(kinds.steps))

    def steepest_penalty(self) -> float:
        """The largest slope, by d / unit, of the penalty of any soft row that has been taken in."""
        kinds = self.rows.kinds
        groups = self.keys // self.rows.count
        prices = kinds.penalties[groups] * self.rows.scale[groups // kinds.steps]
        is_soft = np.isfinite(prices)
        return float(np.abs(prices[is_soft, None] * self.matrix[is_soft]).max(initial=0.0))

    def least_violation(self, damping: float) -> QPSolution:
        """min t² + damping ‖d / unit‖², where every hard row may be violated by t × its softness × its scale."""
        size = len(self.unit)
        hard = self.rows.kinds.group_hard
        softness = self.rows.kinds.softness.repeat(self.rows.kinds.steps)
        hessian = np.diag(np.append(np.full(size, damping), 1.0))
        lower = np.append(self.lower, 0.0)
        upper = np.append(self.upper, np.inf)
        for _ in range(_MAX_ROUNDS):
            groups = self.keys // self.rows.count
            matrix = np.column_stack([self.matrix, -softness[groups]])
            bound = np.where(hard[groups], self.bound, np.inf)
            found = DenseQP(hessian, np.zeros(size + 1), matrix, bound, lower, upper).solve()
            if found is None:
                break
            x, duals = found
            d = x[:size] * self.unit
            slack = x[size]
            if not self._extend(d, np.where(hard, slack * softness, np.inf)):
                keys, multipliers = self._active(duals[len(x) :], 1.0)
                return QPSolution(d, keys, multipliers, duals[:size], max(slack, INSIDE), False)
        raise QPFailure("the least violation was not found")

    def _solve_within(self, cost: Array, cost_unit: float, room: Array | None) -> QPSolution | None:
        """The minimiser when each group may be violated by its relative `room`. `cost` is from `scale_cost`."""
        size = len(self.unit)
        any_soft = self.rows.kinds.any_soft
        for _ in range(_MAX_ROUNDS):
            bound = self.bound if room is None else self.bound + room[self.keys // self.rows.count]
            program = DenseQP(cost[:size], cost[size], self.matrix, bound, self.lower, self.upper)
            if any_soft:
                program, soft_groups = self._with_soft_slacks(program, cost_unit)
            found = program.solve()
            if found is None:
                return None
            x, duals = found
            d = x[:size] * self.unit
            allowed = self._no_room if room is None else room
            if any_soft:
                allowed = allowed.copy()
                allowed[soft_groups] += x[size:]
            if not self._extend(d, allowed):
                softened = any_soft and bool(x[size:].any() or (self._at_zero[soft_groups] > 0).any())
                keys, multipliers = self._active(duals[len(x) :], cost_unit)
                return QPSolution(d, keys, multipliers, duals[:size], 0.0, softened)
        raise QPFailure("the active rows did not settle")

    def _with_soft_slacks(self, program: DenseQP, cost_unit: float) -> tuple[DenseQP, Indices]:
        """The program with one slack for each soft group that it has, and those groups."""
        kinds = self.rows.kinds
        size = len(program.gradient)
        group_of_row = self.keys // self.rows.count
        soft = np.isfinite(kinds.penalties[group_of_row]).nonzero()[0]
        groups, first, column = np.unique(group_of_row[soft], return_index=True, return_inverse=True)
        scale = self.rows.scale[groups // kinds.steps]
        price = kinds.penalties[groups] * scale / cost_unit
        reach = program.matrix[soft[first]] ** 2 @ (1 / program.hessian.diagonal())
        curvature = np.clip(
            _SLACK_CURVATURE / (reach + TINY), _LEAST_SLACK_CURVATURE * price, _MOST_SLACK_CURVATURE * price
        )
        # The curvature is centred on the slack's present value, so leaves no bias.
        slope = price - curvature * np.maximum(self._at_zero[groups] / scale, 0.0)

        hessian = np.diag(np.concatenate([np.zeros(size), curvature]))
        hessian[:size, :size] = program.hessian
        matrix = np.zeros((len(program.matrix), size + len(groups)))
        matrix[:, :size] = program.matrix
        matrix[soft, size + column] = -1.0
        gradient = np.concatenate([program.gradient, slope])
        lower = np.concatenate([program.lower, np.zeros(len(groups))])
        upper = np.concatenate([program.upper, np.full(len(groups), np.inf)])
        return DenseQP(hessian, gradient, matrix, program.bound, lower, upper), groups

    def _extend(self, d: Array, allowed: Array) -> bool:
        """Add the rows that `d` violates by more than the relative `allowed`, and return whether there were any."""
        values, worst = self.rows.worst(d)
        keys = self._pick(values, worst, allowed, PRIMAL_TOLERANCE, self.keys)
        if not len(keys):
            return False
        matrix, bound = self._scaled(keys)
        self.keys = np.concatenate([self.keys, keys])
        self.matrix = np.concatenate([self.matrix, matrix])
        self.bound = np.concatenate([self.bound, bound])
        return True

    def _pick(self, values: Array, keys: Indices, allowed: Array, margin: float, taken: Indices) -> Indices:
        out = np.empty(len(keys), dtype=np.int64)
        return out[: pick(values, keys, allowed, margin, self.rows.scale, taken, out)]

    def _scaled(self, keys: Indices) -> tuple[Array, Array]:
        rows = self.rows
        matrix, bound = rows.gather(keys)
        scale_rows(matrix, bound, keys, self._keys_per_row, rows.scale, rows.kinds.tolerances, self.unit)
        return matrix, bound

    def _active(self, duals: Array, cost_unit: float) -> tuple[Indices, Array]:
        """The keys of the rows with a multiplier, and those multipliers in the problem's own units."""
        active = duals.nonzero()[0]
        if not len(active):
            return NO_KEYS, NO_MULTIPLIERS
        keys = self.keys[active]
        return keys, duals[active] * cost_unit / self.rows.scale[keys // self._keys_per_row]


def amplification(transition: Array) -> float:
    """The spectral radius, which unlike a norm does not depend on the states' units. Infinite if it is unknown."""
    if not np.isfinite(transition).all():
        return np.inf
    return float(np.abs(np.linalg.eigvals(transition)).max())
