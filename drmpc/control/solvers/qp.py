"""A dense QP whose many rows are screened: only the worst scenario of each step and constraint goes to DAQP.

Rows are added until none is violated, so the result is exact. A group is one constraint at one step, and a
key is group × count + scenario.
"""

from dataclasses import dataclass
from typing import Protocol

import daqp
import numpy as np

from drmpc._checks import Array
from drmpc.control.solvers.stages import Stages
from drmpc.modeling._interpreter import Integers

INSIDE = 1e-12  # Rows are met with this relative room, so that round-off does not show as a violation.
UNBOUNDED = 1e30
MAX_GROWTH = 1e5  # Of a deviation over the horizon. Condensing squares it, and loses that many digits.
_PRIMAL_TOLERANCE = 1e-11
_IMMOVABLE = 1e-12
_NEAR = 0.01
_INFEASIBLE, _MAX_ROUNDS = -1, 200


class QPFailure(Exception):
    """The QP solver broke down."""


class Rows(Protocol):
    """The linearised rows, as functions of the decision d."""

    stages: Stages
    count: int
    scale: Array  # (row,)

    def worst(self, d: Array) -> tuple[Array, Integers]:
        """Each group's largest value at `d`, and its key."""
        ...

    def gather(self, keys: Integers) -> tuple[Array, Array]:
        """The gradients of these rows, and their values at d = 0."""
        ...


@dataclass(eq=False)
class Result:
    d: Array
    keys: Integers  # The active rows.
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
        start: tuple[Array, Integers],
        keys: Integers,
    ) -> None:
        self.rows, self.unit, self.lower, self.upper = rows, unit, lower / unit, upper / unit
        self.steps = rows.stages.horizon + 1
        self.group_scale = rows.scale.repeat(self.steps)
        self.start, worst = start
        near = worst[self.start > -_NEAR * self.group_scale]
        self.keys = np.array(list({*keys.tolist(), *near.tolist()}), dtype=np.int64) if len(keys) else near
        self.matrix, self.bound = self._scaled(self.keys)

    def _scaled(self, keys: Integers) -> tuple[Array, Array]:
        gradients, values = self.rows.gather(keys)
        row = keys // (self.rows.count * self.steps)
        scale = self.rows.scale[row]
        matrix = gradients * (self.unit / scale[:, None])
        movable = np.abs(matrix).max(axis=1) > _IMMOVABLE
        if movable.all():
            return matrix, -INSIDE - values / scale
        # What the inputs cannot move need only be within its tolerance.
        room = np.where(movable, -INSIDE, self.rows.stages.tolerances[row] / scale)
        return matrix * movable[:, None], room - values / scale

    def _extend(self, d: Array, allowed: Array | float) -> bool:
        """Add the rows that `d` violates by more than the relative `allowed`.

        Return whether there were any.
        """
        values, keys = self.rows.worst(d)
        violated = keys[values > (allowed + _PRIMAL_TOLERANCE) * self.group_scale]
        if not len(violated) or not (new := set(violated.tolist()).difference(self.keys.tolist())):
            return False
        keys = np.array(sorted(new), dtype=np.int64)
        matrix, bound = self._scaled(keys)
        self.keys = np.concatenate([self.keys, keys])
        self.matrix, self.bound = np.concatenate([self.matrix, matrix]), np.concatenate([self.bound, bound])
        return True

    def _result(self, x: Array, duals: Array, cost_unit: float, slack: float = 0.0) -> Result:
        size, duals = len(self.unit), duals * cost_unit
        active = duals[len(x) :].nonzero()[0]
        keys = self.keys[active]
        multipliers = duals[len(x) + active] / self.group_scale[keys // self.rows.count]
        return Result(x[:size] * self.unit, keys, multipliers, duals[:size], slack)

    def solve(self, hessian: Array, gradient: Array) -> Result | None:
        """The minimiser for a positive definite Hessian, or None if the rows cannot be met."""
        stages = self.rows.stages
        hessian, gradient = hessian * (self.unit * self.unit[:, None]), gradient * self.unit
        diagonal = hessian.diagonal()
        cost_unit = float(np.sqrt(diagonal.min()) * np.sqrt(diagonal.max()))
        hessian, gradient = hessian / cost_unit, gradient / cost_unit
        allowed, relaxed = np.zeros(len(self.start)), False
        for _ in range(_MAX_ROUNDS):
            program: tuple[Array, ...] = (hessian, gradient, self.matrix, self.lower, self.upper)
            if stages.any_soft:
                program, groups = self._with_soft_slacks(program, cost_unit)
            found = _dense(
                program, self.bound + allowed[self.keys // self.rows.count] if relaxed else self.bound
            )
            if found is None and relaxed:
                return None
            if found is None:
                # A plant that rides a limit with saturated inputs may end a round-off beyond it.
                relaxed, allowed = (
                    True,
                    (0.9 * stages.tolerances / self.rows.scale + INSIDE).repeat(self.steps),
                )
                continue
            x, duals = found
            room = allowed
            if stages.any_soft:
                room = allowed.copy()
                room[groups] += x[len(gradient) :]
            if not self._extend(x[: len(gradient)] * self.unit, room):
                result = self._result(x, duals, cost_unit)
                result.softened = stages.any_soft and bool(
                    x[len(gradient) :].any() or (self.start[groups] > 0).any()
                )
                return result
        raise QPFailure("the active rows did not settle")

    def _with_soft_slacks(
        self, program: tuple[Array, ...], cost_unit: float
    ) -> tuple[tuple[Array, ...], Integers]:
        """One slack for each soft group.

        Its small curvature is centred on its present value, so leaves no bias.
        """
        hessian, gradient, matrix, lower, upper = program
        penalties, group = self.rows.stages.penalties, self.keys // self.rows.count
        soft = np.isfinite(penalties[group // self.steps]).nonzero()[0]
        groups, first, column = np.unique(group[soft], return_index=True, return_inverse=True)
        size, scale = len(gradient), self.group_scale[groups]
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
        """min t² + damping ‖d / unit‖², where every hard row may be violated by t times its scale."""
        size, hard = len(self.unit), self.rows.stages.hard.repeat(self.steps)
        hessian = np.diag(np.append(np.full(size, damping), 1.0))
        lower, upper = np.append(self.lower, 0.0), np.append(self.upper, np.inf)
        for _ in range(_MAX_ROUNDS):
            matrix = np.column_stack([self.matrix, np.full(len(self.matrix), -1.0)])
            bound = np.where(hard[self.keys // self.rows.count], self.bound, np.inf)
            if (found := _dense((hessian, np.zeros(size + 1), matrix, lower, upper), bound)) is None:
                break
            x, duals = found
            if not self._extend(x[:size] * self.unit, np.where(hard, x[size], np.inf)):
                return self._result(x, duals, 1.0, max(x[size], INSIDE))
        raise QPFailure("the least violation was not found")


def _dense(program: tuple[Array, ...], bound: Array) -> tuple[Array, Array] | None:
    """The solution and the multipliers of bounds and rows, or None if there is none."""
    hessian, gradient, matrix, lower, upper = program
    # DAQP takes a short row for a zero one.
    stretch = 1 / np.maximum(np.minimum(np.abs(matrix).max(axis=1), 1.0), 1e-4 * _IMMOVABLE)
    stretch[stretch > 1 / _IMMOVABLE] = 1.0
    above = np.concatenate([upper, bound * stretch])
    below = np.full(len(above), -np.inf)
    below[: len(lower)] = lower
    x, cost, flag, info = daqp.solve(
        hessian, gradient, matrix * stretch[:, None], above, below, primal_tol=_PRIMAL_TOLERANCE, eps_prox=0
    )
    if flag == _INFEASIBLE:
        return None
    if flag < 0 or cost != cost:
        raise QPFailure(f"DAQP ended with flag {flag}")
    duals = info["lam"]
    duals[len(x) :] *= stretch
    x = np.minimum(np.maximum(x, lower), upper)
    error = (matrix @ x - bound)[duals[len(x) :] != 0]
    if len(error) and np.abs(error).max() > INSIDE:
        # A nearly linear cost puts the free minimiser far away, and cancellation then blurs the active rows.
        free = duals[: len(x)] == 0
        x = np.where(free, x, np.where(duals[: len(x)] > 0, upper, lower))
        active = duals[len(x) :] != 0
        x[free] -= np.linalg.lstsq(matrix[active][:, free], matrix[active] @ x - bound[active], rcond=1e-9)[0]
        x = np.minimum(np.maximum(x, lower), upper)
    return x, duals


def amplification(transition: Array) -> float:
    """The spectral radius, which unlike a norm does not depend on the states' units."""
    return float(np.abs(np.linalg.eigvals(transition)).max()) if np.isfinite(transition).all() else np.inf
