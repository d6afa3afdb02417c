"""The derivatives of one node's expressions."""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.smoothness import KINKS, applies
from drmpc.modeling.dynamics import has_no_jumps
from drmpc.modeling.expressions.tape import Program, Tape, nonzeros


class Expressions(NamedTuple):
    """One node in symbols."""

    program: Program
    w: ca.SX
    data: ca.SX  # The parameters of the step that starts here, of the one that ends here, and the weight.
    following: ca.SX  # The next ξ.
    rows: ca.SX
    costs: tuple[ca.SX, ca.SX]  # Stage and terminal.


class Patterns(NamedTuple):
    """Sparse matrices as rows of (entry of the evaluated array, matrix row, matrix column). `_t` is transposed."""

    dynamics: Indices
    dynamics_t: Indices
    rows: Indices
    rows_t: Indices
    hessian: Indices


class Derivatives(NamedTuple):
    """The tape gives: next ξ, rows, `stage`, the nonzeros of both Jacobians, `terminal`."""

    tape: Tape
    patterns: Patterns
    stage: slice  # The cost, its gradient, and the nonzeros of its Hessian.
    terminal: slice  # The same, with the same nonzeros.

    def slopes(self, n: int, m: int) -> Indices:
        """Every first derivative, as a row of (entry, the entry that it is a derivative of, variable)."""
        parts = [self.patterns.dynamics, self.patterns.rows + np.array([0, n, 0])]
        variables = np.arange(m)
        for cost in (self.stage.start, self.tape.size + self.terminal.start):
            parts.append(np.column_stack([cost + 1 + variables, np.full(m, cost), variables]))
        return np.concatenate(parts)


class Matrices(NamedTuple):
    """The two Jacobians and the two Hessians of a linear-quadratic problem."""

    dynamics: Array
    rows: Array
    stage: Array
    terminal: Array


def differentiate(node: Expressions, moving: list[int]) -> Derivatives:
    """The derivatives by w. Only its `moving` entries enter the model's equations, and so the integrator's loops."""
    w = node.w
    dynamics = node.program.jacobian(node.following, w[moving]) @ ca.jacobian(w[moving], w)
    others = w[sorted(set(range(w.numel())) - set(moving)), :]
    dynamics += ca.jacobian(node.following, others) @ ca.jacobian(others, w)
    slopes = ca.jacobian(node.rows, w)
    gradients = [ca.densify(ca.gradient(cost, w)) for cost in node.costs]
    hessians = [ca.jacobian(gradient, w) for gradient in gradients]
    both = hessians[0].sparsity() + hessians[1].sparsity()
    stage, terminal = (
        ca.vertcat(cost, gradient, nonzeros(ca.project(hessian, both)))
        for cost, gradient, hessian in zip(node.costs, gradients, hessians, strict=True)
    )
    outputs = ca.vertcat(node.following, node.rows, stage, nonzeros(dynamics), nonzeros(slopes), terminal)

    cost_at = node.following.numel() + node.rows.numel()
    dynamics_at = cost_at + stage.numel()
    in_dynamics = pattern_of(dynamics.sparsity(), dynamics_at)
    in_rows = pattern_of(slopes.sparsity(), dynamics_at + dynamics.nnz())
    in_hessian = pattern_of(both, cost_at + 1 + w.numel())
    return Derivatives(
        tape=Tape([w, node.data], outputs, node.program),
        patterns=Patterns(in_dynamics, _transposed(in_dynamics), in_rows, _transposed(in_rows), in_hessian),
        stage=slice(cost_at, dynamics_at),
        terminal=slice(-terminal.numel(), None),
    )


def linear_quadratic(node: Expressions, entries: list[int]) -> Matrices | None:
    """The derivatives by w and these entries of the data, at weight 1, or None unless they are constant."""
    variables = ca.vertcat(node.w, *(node.data[entry] for entry in entries))
    weight = node.data[-1]
    matrices = [ca.jacobian(node.following, variables), ca.jacobian(node.rows, variables)]
    matrices += [ca.substitute(ca.hessian(cost, variables)[0], weight, ca.SX(1)) for cost in node.costs]
    whole = ca.Function("whole", [node.w, node.data], [node.following, node.rows, *node.costs])
    if any(ca.symvar(matrix) for matrix in matrices) or not has_no_jumps(whole):
        return None
    if applies(KINKS, ca.vertcat(*node.costs), variables):
        return None
    return Matrices(*(ca.evalf(matrix).full() for matrix in matrices))


def pattern_of(sparsity: ca.Sparsity, first: int) -> Indices:
    return np.column_stack([first + np.arange(sparsity.nnz()), *sparsity.get_triplet()]).astype(np.int64)


def dense_matrices(entries: Array, pattern: Indices, rows: int, columns: int) -> Array:
    """The matrix at each node, (node, rows, columns), from the `entries` (entry, node) of a pattern.

    The `entries` of a single node, (entry,), give one matrix.
    """
    entry, row, column = pattern.T
    matrices = np.zeros((*entries.shape[1:], rows, columns))
    matrices[..., row, column] = entries[entry].T
    return matrices


def _transposed(pattern: Indices) -> Indices:
    return np.ascontiguousarray(pattern[:, [0, 2, 1]])
