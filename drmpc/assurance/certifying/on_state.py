"""Certificates with the ambiguity set on the state itself, as in the kernel moment problem's first paper."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control import Plan
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.kernels.kernels import KernelSum, RadialKernel
from drmpc.risk.losses.losses import FunctionLoss, FunctionRegion, Violation
from drmpc.risk.losses.regions import Box, Ellipsoid, Polytope, Region
from drmpc.risk.losses.samples import DIVERGED, Samples
from drmpc.risk.sets.base import AmbiguitySet, MarginBounds
from drmpc.risk.sets.mmd.ball import MMDBall

_NUMPY: dict[int, Callable[..., Any]] = {
    ca.OP_ADD: operator.add, ca.OP_SUB: operator.sub, ca.OP_MUL: operator.mul, ca.OP_DIV: operator.truediv,
    ca.OP_NEG: operator.neg, ca.OP_POW: operator.pow, ca.OP_CONSTPOW: operator.pow, ca.OP_SQ: np.square,
    ca.OP_TWICE: lambda x: 2 * x, ca.OP_INV: lambda x: 1 / x, ca.OP_SQRT: np.sqrt, ca.OP_EXP: np.exp,
    ca.OP_LOG: np.log, ca.OP_SIN: np.sin, ca.OP_COS: np.cos, ca.OP_TANH: np.tanh, ca.OP_ATAN: np.arctan,
    ca.OP_FABS: np.abs, ca.OP_FMAX: np.maximum, ca.OP_FMIN: np.minimum, ca.OP_HYPOT: np.hypot,
}  # fmt: skip


class StateSpace:
    """Each constraint as a safe set of states."""

    def __init__(self, problem: ControlProblem, uncertainty: Uncertainty, requirement: Requirement) -> None:
        if not all(box.whole for box in requirement.support.values()):
            raise ValueError('support is an interval of margins, so it cannot be combined with space="state"')
        model, (x, u, p, z) = problem.model, problem.model.symbols()
        margins = problem.row_function(x, u, p, z, ca.SX.sym("previous", model.nu))
        drawn = [
            p[model.parameters[name]]
            for name in (*uncertainty.constant, *uncertainty.per_step)
            if name in model.parameters
        ]
        self.rows = []
        for index, name in enumerate(problem.rows):
            if problem.offsets[index] == 0 or ca.depends_on(margins[index], ca.vertcat(z, *drawn)):
                raise ValueError(
                    f'space="state" needs constraints on the states alone, but {name!r} involves an input, an '
                    'algebraic or an uncertain quantity; use space="margin"'
                )
            self.rows.append(
                _Row(margins[index], x, p, problem.tolerances[index] * problem.tolerance_given[index])
            )

    def entries(self, margins: MarginTable, plan: Plan, rollout: Any) -> "StateTable":
        states = np.nan_to_num(rollout.states[1:], nan=DIVERGED, posinf=DIVERGED, neginf=-DIVERGED)
        inherited = {field.name: getattr(margins, field.name) for field in fields(MarginTable)}
        return StateTable(**inherited, states=states, known=plan.parameters[1:], rows=self.rows)


class _Row:
    def __init__(self, margin: ca.SX, x: ca.SX, p: ca.SX, tolerance: float) -> None:
        hessian, gradient = ca.hessian(margin, x)
        self.margin = ca.Function("margin", [x, p], [margin - tolerance])
        self.expansion = ca.Function("expansion", [x, p], [margin - tolerance, gradient, hessian])
        operations = {self.margin.instruction_id(k) for k in range(self.margin.n_instructions())}
        plain = {ca.OP_INPUT, ca.OP_OUTPUT, ca.OP_CONST}
        arithmetic = {ca.OP_ADD, ca.OP_SUB, ca.OP_MUL, ca.OP_DIV, ca.OP_NEG, ca.OP_SQ, ca.OP_TWICE}
        self.quadratic = operations <= plain | arithmetic and not ca.depends_on(hessian, x)
        if not operations <= plain | set(_NUMPY):
            raise ValueError(
                'space="state" cannot prove a bound for a constraint with such operations; use space="margin"'
            )

    def region(self, known: Array, shift: float, points: Array) -> Region:
        """Where the margin is at most `shift`."""
        if self.quadratic:
            centre = np.median(points, axis=0)
            value, gradient, hessian = (part.full() for part in self.expansion(centre, known))
            value, gradient = value.item() - shift, gradient.ravel()
            if not hessian.any() and gradient.any():
                return Polytope(gradient[None], [gradient @ centre - value])
            if np.linalg.eigvalsh(hessian)[0] > 1e-12 * np.abs(hessian).max():
                step = np.linalg.solve(hessian, gradient)
                if (depth := gradient @ step / 2 - value) > 0:
                    return Ellipsoid(
                        centre - step, depth * (np.linalg.inv(hessian) + np.linalg.inv(hessian).T)
                    )
        return FunctionRegion(
            FunctionLoss.checked(lambda x: self._evaluate(x, known) - shift, "a constraint", points)
        )

    def _evaluate(self, points: Any, known: Array) -> Any:
        """The margin in NumPy operations, which the risk layer can follow with intervals."""
        function = self.margin
        work: dict[int, Any] = {}
        for k in range(function.n_instructions()):
            operation, sources = function.instruction_id(k), function.instruction_input(k)
            if operation == ca.OP_OUTPUT:
                return work[sources[0]] + np.zeros(len(points))
            if operation == ca.OP_INPUT:
                value = known[sources[1]] if sources[0] else points[:, sources[1]]
            elif operation == ca.OP_CONST:
                value = function.instruction_constant(k)
            else:
                value = _NUMPY[operation](*(work[source] for source in sources))
            work[function.instruction_output(k)[0]] = value
        return np.zeros(len(points))


@dataclass(frozen=True, eq=False)
class StateTable(MarginTable):
    states: Array  # (step, nx, sample)
    known: Array
    rows: list[_Row]

    def _uncertain_bounds(
        self, ambiguity: AmbiguitySet, chosen: Indices, samples: slice, shifts: Array, delta: float | None
    ) -> MarginBounds:
        ambiguity, space = self.on_outcomes(ambiguity), Box().sized(self.states.shape[1], "support")
        risk = np.empty(len(chosen))
        for place, entry in enumerate(chosen):
            row, step = divmod(entry, len(self.states))
            points = self.outcomes(entry)
            loss = Violation(self.rows[row].region(self.known[step], shifts[place], points).on(space))
            if delta is None:
                risk[place] = ambiguity.solve(Samples.even(points), loss, space).upper
            else:
                risk[place] = ambiguity.confident_bound(points, loss, space, delta)[0]
        return MarginBounds(
            np.minimum(risk + self.summary.diverged[chosen], 1.0), np.full(len(chosen), np.nan)
        )

    def joint_risk(self, ambiguity: AmbiguitySet, chosen: Indices, delta: float | None) -> float:
        on_margins = MMDBall(ambiguity.radius) if isinstance(ambiguity, MMDBall) else ambiguity
        return super().joint_risk(on_margins, chosen, delta)

    def outcomes(self, entry: int) -> Array:
        return np.ascontiguousarray(
            self.states[entry % len(self.states), :, self.independent(self.strides[entry])].T
        )

    def on_outcomes(self, ambiguity: AmbiguitySet) -> AmbiguitySet:
        """States have unlike units, so a median bandwidth is taken for each on its own."""
        if not isinstance(ambiguity, MMDBall):
            return ambiguity
        terms = tuple(
            (
                weight,
                replace(part, bandwidth="per_axis")
                if isinstance(part, RadialKernel) and part.is_open
                else part,
            )
            for weight, part in ambiguity.kernel.parts
        )
        return replace(ambiguity, kernel=KernelSum(terms))
