"""A dense QP whose many rows are screened: only the worst scenario of each step and constraint goes to DAQP.

Rows are added until none is violated, so the result is exact. A group is one constraint at one step, and a
key is group × count + scenario.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import daqp
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers import _screening as kernels
from drmpc.control.solvers._screening import INSIDE

PROXIMAL = 1e-7  # Relative to the gradient. It makes a linear cost definite, and vanishes with the step.
UNBOUNDED = 1e30
MAX_GROWTH = 1e5  # Of a deviation over the horizon. Condensing squares it, and loses that many digits.
_PRIMAL_TOLERANCE = 1e-11
NO_KEYS = np.empty(0, dtype=np.int64)
_NEAR = 0.01
_INFEASIBLE, _MAX_ROUNDS = -1, 200


class QPFailure(Exception):
    """The QP solver broke down."""


class Rows(Protocol):
    """The linearised rows, as functions of the decision d."""

    count: int

    @property
    def stages(self) -> Any:
        """The horizon, and each row's penalty, tolerance and give, as in `Stages`."""

    @property
    def scale(self) -> Array:
        """(row,)"""

    def worst(self, d: Array) -> tuple[Array, Indices]:
        """Each group's largest value at `d`, and its key."""
        ...

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        """New arrays of these rows' gradients and their values at d = 0."""
        ...


@dataclass(eq=False)
class Result:
    d: Array
    keys: Indices  # The active rows.
    multipliers: Array
    bound_multipliers: Array
    slack: float = 0.0  # The relative violation that no d avoids.
    softened: bool = False  # A soft row is violated, before or after the step.


class ScreenedQP:
    """min ½ dᵀ H d + gᵀ d + soft penalties, with lower <= d <= upper and rows <= 0. `unit` is the scale of d.

    `start` is `rows.worst(0)`, and `keys` are rows that are likely to be active.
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
        self.rows, self.unit, self.lower, self.upper = rows, unit, lower / unit, upper / unit
        self.steps = rows.stages.horizon + 1
        self.start, worst = start
        self.exactly = np.zeros(len(worst))
        near = self._pick(self.start, worst, self.exactly, -_NEAR, keys)
        self.keys = np.concatenate([keys, near]) if len(keys) else near
        self.matrix, self.bound = self._scaled(self.keys)

    def _pick(self, values: Array, keys: Indices, allowed: Array, margin: float, taken: Indices) -> Indices:
        out = np.empty(len(keys), dtype=np.int64)
        return out[: kernels.pick(values, keys, allowed, margin, self.rows.scale, taken, out)]

    def _scaled(self, keys: Indices) -> tuple[Array, Array]:
        rows = self.rows
        matrix, bound = rows.gather(keys)
        kernels.scale_rows(
            matrix, bound, keys, rows.count * self.steps, rows.scale, rows.stages.tolerances, self.unit
        )
        return matrix, bound

    def _extend(self, d: Array, allowed: Array) -> bool:
        """Add the rows that `d` violates by more than the relative `allowed`.

        Return whether there were any.
        """
        keys = self._pick(*self.rows.worst(d), allowed, _PRIMAL_TOLERANCE, self.keys)
        if not len(keys):
            return False
        matrix, bound = self._scaled(keys)
        self.keys = np.concatenate([self.keys, keys])
        self.matrix, self.bound = np.concatenate([self.matrix, matrix]), np.concatenate([self.bound, bound])
        return True

    def _result(
        self, d: Array, row_duals: Array, bound_duals: Array, cost_unit: float, slack: float = 0.0
    ) -> Result:
        active = row_duals.nonzero()[0]
        keys = self.keys[active]
        multipliers = row_duals[active] * cost_unit / self.rows.scale[keys // (self.rows.count * self.steps)]
        return Result(d, keys, multipliers, bound_duals, slack)

    def solve(self, hessian: Array, gradient: Array) -> Result | None:
        """The minimiser for a positive definite Hessian, or None if the rows cannot be met."""
        stages, size = self.rows.stages, len(gradient)
        cost = np.empty((size + 1, size))
        cost_unit = kernels.scale_cost(hessian, gradient, self.unit, cost)
        allowed, relaxed = self.exactly, False
        for _ in range(_MAX_ROUNDS):
            program: tuple[Array, ...] = (cost[:size], cost[size], self.matrix, self.lower, self.upper)
            if stages.any_soft:
                program, groups = self._with_soft_slacks(program, cost_unit)
            found = _dense(
                program, self.bound + allowed[self.keys // self.rows.count] if relaxed else self.bound
            )
            if found is None and relaxed:
                return None
            if found is None:
                # A plant that rides a limit with saturated inputs may end a round-off beyond it.
                allowed = (0.9 * stages.tolerances / self.rows.scale + INSIDE).repeat(self.steps)
                relaxed = True
                continue
            x, duals = found
            d, room = x[:size] * self.unit, allowed
            if stages.any_soft:
                room = allowed.copy()
                room[groups] += x[size:]
            if not self._extend(d, room):
                result = self._result(d, duals[len(x) :], duals[:size], cost_unit)
                result.softened = stages.any_soft and bool(x[size:].any() or (self.start[groups] > 0).any())
                return result
        raise QPFailure("the active rows did not settle")

    def _with_soft_slacks(
        self, program: tuple[Array, ...], cost_unit: float
    ) -> tuple[tuple[Array, ...], Indices]:
        """One slack for each soft group.

        Its small curvature is centred on its present value, so leaves no bias.
        """
        hessian, gradient, matrix, lower, upper = program
        penalties, group = self.rows.stages.penalties, self.keys // self.rows.count
        soft = np.isfinite(penalties[group // self.steps]).nonzero()[0]
        groups, first, column = np.unique(group[soft], return_index=True, return_inverse=True)
        size, scale = len(gradient), self.rows.scale[groups // self.steps]
        price = penalties[groups // self.steps] * scale / cost_unit
        reach = matrix[soft[first]] ** 2 @ (1 / hessian.diagonal())
        curvature = np.clip(1e-5 / (reach + 1e-300), 1e-8 * price, 1e-3 * price)
        wide_hessian = np.diag(np.concatenate([np.zeros(size), curvature]))
        wide_hessian[:size, :size] = hessian
        wide = np.zeros((len(matrix), size + len(groups)))
        wide[:, :size], wide[soft, size + column] = matrix, -1.0
        pull = price - curvature * np.maximum(self.start[groups] / scale, 0.0)
        ends = (
            np.concatenate([lower, np.zeros(len(groups))]),
            np.concatenate([upper, np.full(len(groups), np.inf)]),
        )
        return (wide_hessian, np.concatenate([gradient, pull]), wide, *ends), groups

    def least_violation(self, damping: float) -> Result:
        """min t² + damping ‖d / unit‖², where every hard row may be violated by t × its give × its scale."""
        size, hard = len(self.unit), self.rows.stages.group_hard
        softness = self.rows.stages.softness.repeat(self.steps)
        hessian = np.diag(np.append(np.full(size, damping), 1.0))
        lower, upper = np.append(self.lower, 0.0), np.append(self.upper, np.inf)
        for _ in range(_MAX_ROUNDS):
            matrix = np.column_stack([self.matrix, -softness[self.keys // self.rows.count]])
            bound = np.where(hard[self.keys // self.rows.count], self.bound, np.inf)
            if (found := _dense((hessian, np.zeros(size + 1), matrix, lower, upper), bound)) is None:
                break
            x, duals = found
            if not self._extend(x[:size] * self.unit, np.where(hard, x[size] * softness, np.inf)):
                return self._result(
                    x[:size] * self.unit, duals[size + 1 :], duals[:size], 1.0, max(x[size], INSIDE)
                )
        raise QPFailure("the least violation was not found")


def _dense(program: tuple[Array, ...], bound: Array) -> tuple[Array, Array] | None:
    """The solution and the multipliers of bounds and rows, or None if there is none."""
    hessian, gradient, matrix, lower, upper = program
    stretched, ends = np.empty(matrix.shape), np.empty((3, len(lower) + len(bound)))
    kernels.pack(matrix, bound, lower, upper, stretched, ends)
    x, cost, flag, info = daqp.solve(
        hessian, gradient, stretched, ends[0], ends[1], primal_tol=_PRIMAL_TOLERANCE, eps_prox=0
    )
    if flag == _INFEASIBLE:
        return None
    if flag < 0 or cost != cost:
        raise QPFailure(f"DAQP ended with flag {flag}")
    duals = info["lam"]
    if kernels.unpack(x, duals, matrix, bound, ends) > INSIDE:
        # A nearly linear cost puts the free minimiser far away, and cancellation then blurs the active rows.
        free, active = duals[: len(x)] == 0, duals[len(x) :] != 0
        x[free] -= np.linalg.lstsq(matrix[active][:, free], matrix[active] @ x - bound[active], rcond=1e-9)[0]
        x = np.minimum(np.maximum(x, lower), upper)
    return x, duals


def amplification(transition: Array) -> float:
    """The spectral radius, which unlike a norm does not depend on the states' units."""
    return float(np.abs(np.linalg.eigvals(transition)).max()) if np.isfinite(transition).all() else np.inf
