"""A control problem as identical nodes, one for each step 0..H and scenario.

A node's variables are w = (ξ, u), where ξ is the state, followed by the previous input if the problem uses
it. Arrays are (entry, node), and node k × count + s is step k of scenario s.
"""

from functools import cached_property
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling import ControlProblem
from drmpc.modeling.dynamics import has_no_jumps
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.expressions.tape import Program, Tape


class Expressions(NamedTuple):
    program: Program
    w: ca.SX
    data: ca.SX  # The parameters of the step that starts here, of the one that ends here, and the weight.
    following: ca.SX
    rows: ca.SX
    costs: tuple[ca.SX, ca.SX]  # Stage and terminal.


class Patterns(NamedTuple):
    """Sparse matrices as rows of (entry of the evaluated array, matrix row, matrix column)."""

    dynamics: Indices
    dynamics_t: Indices
    rows: Indices
    rows_t: Indices
    hessian: Indices


class Stages:
    """Evaluates nodes into: the next ξ, the rows, the cost, its gradient, and the entries of `patterns`.

    With `bound_rows`, the input bounds follow the problem's rows, for policies whose inputs differ by
    scenario.
    """

    def __init__(self, problem: ControlProblem, bound_rows: bool) -> None:
        model = problem.model
        self.problem, self.horizon, self.nx, self.nu = problem, problem.horizon, model.nx, model.nu
        self.bound_rows = bound_rows
        self.n = model.nx + (model.nu if problem.uses_previous else 0)
        self.m = self.n + model.nu
        sides = ((-1.0, problem.input_lower), (1.0, problem.input_upper)) if bound_rows else ()
        self._bounds = [
            (sign, int(i), limit[i]) for sign, limit in sides for i in np.flatnonzero(np.isfinite(limit))
        ]
        extra = len(self._bounds)
        self.names = problem.rows + tuple(_bound_name(model.inputs, i, sign) for sign, i, _ in self._bounds)
        self.offsets = np.concatenate([problem.offsets, np.zeros(extra, dtype=int)])
        self.penalties = np.concatenate([problem.penalties, np.full(extra, np.inf)])
        self.tolerances = np.concatenate([problem.tolerances, [1e-9 * abs(b) for _, _, b in self._bounds]])
        self.hard = np.isinf(self.penalties)
        self.group_hard = self.hard.repeat(self.horizon + 1)
        self.softness = np.append(
            np.ones(len(problem.rows)), np.full(extra, 1e-4)
        )  # Input bounds give way last.
        self.any_soft = not self.hard.all()
        self.rows = slice(self.n, self.n + len(self.names))
        self.cost = self.rows.stop
        self.gradient = slice(self.cost + 1, self.cost + 1 + self.m)
        self.input_range = problem.input_upper - problem.input_lower
        self.input_floor = np.where(np.isfinite(self.input_range), 1e-6 * self.input_range, 0.0)
        # Inputs that are near 0 now may still have to move by this much.
        self.input_reach = 1e5 * self.input_floor
        # Where entry j of each of the problem's rows lies in a flattened (row, H + 1) array.
        firsts = np.arange(len(problem.rows)) * (self.horizon + 1) + problem.offsets
        self.entries = firsts[:, None] + np.arange(self.horizon)

    @staticmethod
    def of(problem: ControlProblem, bound_rows: bool) -> "Stages":
        """The stages of `problem`, shared by all of its controllers."""
        key = ("stages", bound_rows)
        if key not in problem.tapes:
            problem.tapes[key] = Stages(problem, bound_rows)
        return problem.tapes[key]

    def expressions(self) -> Expressions:
        """One node in symbols."""
        problem, dynamics, program = self.problem, self.problem.model.dynamics, Program()
        (x, u, p, _), (_, before, arrival, _) = problem.model.symbols(), problem.model.symbols()
        weight = ca.SX.sym("weight")
        z = dynamics.algebraic(program, x, u, p)
        following = dynamics.advance(program, x, u, p, z)
        w = ca.vertcat(x, before, u) if problem.uses_previous else ca.vertcat(x, u)
        here = (x, u, p, z, before if problem.uses_previous else 0)
        ends = (
            problem.row_function(*here),
            problem.row_function(x, u, arrival, dynamics.algebraic(program, x, u, arrival), 0),
        )
        rows = [ends[offset][row] for row, offset in enumerate(problem.offsets)]
        rows += [sign * (u[index] - limit) for sign, index, limit in self._bounds]
        return Expressions(
            program,
            w,
            ca.vertcat(p, arrival, weight),
            ca.vertcat(following, u) if problem.uses_previous else following,
            ca.vertcat(ca.SX(0, 1), *rows),
            (weight * problem.stage_function(*here), weight * problem.terminal_function(*here)),
        )

    @cached_property
    def value_tape(self) -> Tape:
        """(w, data) -> next ξ, rows, stage cost, terminal cost."""
        program, w, data, following, rows, costs = self.expressions()
        return Tape([w, data], ca.vertcat(following, rows, *costs), program)

    @cached_property
    def _derivatives(self) -> tuple[Tape, Patterns, slice]:
        program, w, data, following, rows, costs = self.expressions()
        moving = [*range(self.nx), *range(self.n, self.m)]
        dynamics = program.jacobian(following, w[moving]) @ ca.jacobian(w[moving], w)
        gradients = [ca.densify(ca.gradient(cost, w)) for cost in costs]
        hessians = [ca.jacobian(gradient, w) for gradient in gradients]
        both = hessians[0].sparsity() + hessians[1].sparsity()
        stage, terminal = (
            ca.vertcat(cost, gradient, _nonzeros(ca.project(hessian, both)))
            for cost, gradient, hessian in zip(costs, gradients, hessians, strict=True)
        )
        slopes = ca.jacobian(rows, w)
        cost_block = slice(self.cost, self.cost + stage.numel())
        in_dynamics = _pattern(dynamics.sparsity(), cost_block.stop)
        in_rows = _pattern(slopes.sparsity(), cost_block.stop + dynamics.nnz())
        transposed = [np.ascontiguousarray(pattern[:, [0, 2, 1]]) for pattern in (in_dynamics, in_rows)]
        patterns = Patterns(
            in_dynamics, transposed[0], in_rows, transposed[1], _pattern(both, self.gradient.stop)
        )
        outputs = ca.vertcat(following, rows, stage, _nonzeros(dynamics), _nonzeros(slopes), terminal)
        return Tape([w, data], outputs, program), patterns, cost_block

    @property
    def patterns(self) -> Patterns:
        return self._derivatives[1]

    @property
    def width(self) -> int:
        """The numbers that one evaluated node takes."""
        return self._derivatives[0].size

    def evaluate(self, point: Array, count: int, substeps: int) -> Array:
        """Values and derivatives at every node.

        The last step has the terminal cost in place of the stage's.
        """
        tape, _, block = self._derivatives
        values = tape.evaluate(point, substeps)
        values[block, -count:] = values[block.start - block.stop :, -count:]
        return values

    def constant_matrices(self, entries: list[int]) -> tuple[Array, ...] | None:
        """The Jacobians of dynamics and rows and both Hessians, by w and these entries of the data, if
        constant.
        """
        model = self.problem.model
        if model.method not in ("discrete", "exact") or model.algebraic.size:
            return None
        _, w, data, following, rows, costs = self.expressions()
        variables = ca.vertcat(w, *(data[entry] for entry in entries))
        matrices = [ca.jacobian(following, variables), ca.jacobian(rows, variables)]
        matrices += [ca.substitute(ca.hessian(cost, variables)[0], data[-1], ca.SX(1)) for cost in costs]
        whole = ca.Function("whole", [w, data], [following, rows, *costs])
        if any(ca.symvar(matrix) for matrix in matrices) or not has_no_jumps(whole):
            return None
        return tuple(ca.evalf(matrix).full() for matrix in matrices)

    @cached_property
    def matrices(self) -> tuple[Array, ...] | None:
        """`constant_matrices` by w alone. They exist if the problem is linear-quadratic."""
        return self.constant_matrices([])

    @cached_property
    def shift(self) -> Array:
        """(row, H + 1): 0 where a row holds, and -inf where it does not."""
        shift = np.full((len(self.names), self.horizon + 1), -np.inf)
        shift.ravel()[self.entries] = np.where(self.problem.enforced, 0.0, -np.inf)
        shift[len(self.problem.rows) :, :-1] = 0.0
        return shift

    @cached_property
    def rows_are_linear(self) -> bool:
        _, w, _, _, rows, _ = self.expressions()
        return not rows.numel() or bool(ca.is_linear(rows, w))


def _bound_name(inputs: Layout, index: int, sign: float) -> str:
    return f"{'upper' if sign > 0 else 'lower'} bound of {inputs.labels[index]}"


def _nonzeros(matrix: ca.SX) -> ca.SX:
    return ca.sparsity_cast(matrix, ca.Sparsity.dense(matrix.nnz(), 1))


def _pattern(sparsity: ca.Sparsity, first: int) -> Indices:
    return np.column_stack([first + np.arange(sparsity.nnz()), *sparsity.get_triplet()]).astype(np.int64)
