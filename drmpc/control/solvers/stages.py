"""A control problem as identical nodes, one for each step 0..H and scenario.

A node's variables are w = (ξ, u), where ξ is the whole state, followed by the previous input if the problem uses
it. The whole state is the model's, followed by the inputs that a dead time holds in transit.
Arrays are (entry, node), and node k × count + s is step k of scenario s.
"""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.per_thread import PerThread
from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.blocking import Blocking
from drmpc.control.solvers.derivatives import (
    Derivatives,
    Expressions,
    Matrices,
    Patterns,
    differentiate,
    linear_quadratic,
)
from drmpc.control.solvers.epigraph import epigraph
from drmpc.control.solvers.locks import symbolic_property
from drmpc.control.solvers.policies import RECOURSE, PolicyKind
from drmpc.control.solvers.secants import fill_with_secants
from drmpc.control.solvers.smoothness import KINKS, ROOTS, applies
from drmpc.modeling import ControlProblem
from drmpc.modeling.dynamics import has_no_jumps
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.tape import Program, Tape

NO_LIMIT = 1e19  # From here on a bound stands for infinity, as it does in IPOPT.
_EIGENVALUE_ROUND_OFF = 1e-14  # Relative to the largest.
_BOUND_TOLERANCE = 1e-9  # Relative to the bound.
_BOUND_SOFTNESS = 1e-4  # In a conflict, input bounds give way last.
INPUT_FLOOR = 1e-6  # A share of an input's range. A smaller value counts as rest.
_INPUT_REACH = 1e5  # In floors. An input that is near 0 now may still have to move by this much.


class _Bound(NamedTuple):
    """The row sign × (u[entry] - limit) <= 0."""

    sign: float
    entry: int
    limit: float
    name: str


class Stages:
    """Evaluates nodes into: the next ξ, the rows, the cost, its gradient, and the entries of `patterns`.

    Attributes:
        nx: The size of the whole state.
        n: The size of ξ.
        m: The size of w.
        involved: Its entries but the inputs in transit that only pass on, which no equation, row or cost reads.
        blocking: The move blocks.
        bound_rows: Whether the input bounds are rows too, as they are where inputs differ by scenario.
        has_cost: False if the problem's costs are left out, so that only the penalties remain.
        working_memory: What the SQP keeps for each shape of task. Priced copies share it.
        own_rows: The number of the problem's own rows, which come before those bounds.
        names: Each row's name. `offsets`, `tolerances`, `softness` and `hard` have the same order.
        penalties: (row, H + 1), the cost of a unit of violation. Infinite for a hard row. A QP takes `flat_penalties`.
        input_scales: (4, nu): the inputs' two bounds unless those are rows, `input_floor` and `input_reach`.
        rows: Where the rows lie in an evaluated node, and likewise `cost` and `gradient`.
        entries: Where entry j of each of the problem's rows lies in a flattened (row, H + 1) array.
        shift: (row, H + 1): 0 where a row holds, and -inf where it does not, as before its reach.
        beyond_control: The enforced entries that no input can move, as indices into a flattened (row, H) array.
    """

    def __init__(self, problem: ControlProblem, bound_rows: bool, has_cost: bool) -> None:
        model = problem.model
        self.problem = problem
        self.horizon = problem.horizon
        self.nx = model.nx + model.dead_time.size
        self.nu = model.nu
        self.n = self.nx + (model.nu if problem.uses_previous else 0)
        self.m = self.n + model.nu
        self.involved = _involved(problem, self.m)
        self.blocking = Blocking(problem)
        self.bound_rows = bound_rows
        self.has_cost = has_cost
        self.working_memory: PerThread[Any] = PerThread()
        self._bounds = _input_bounds(problem) if bound_rows else []
        self._set_rows()
        self.rows = slice(self.n, self.n + len(self.names))
        self.cost = self.rows.stop
        self.gradient = slice(self.cost + 1, self.cost + 1 + self.m)
        width = problem.input_upper - problem.input_lower
        self.input_range = np.where(width < NO_LIMIT, width, np.inf)
        self._set_input_floor(np.where(np.isfinite(self.input_range), INPUT_FLOOR * self.input_range, 0.0))

    def _set_input_floor(self, floor: Array) -> None:
        self.input_floor = floor
        self.input_reach = _INPUT_REACH * floor
        free = np.full(self.nu, np.inf)
        lower = -free if self.bound_rows else self.problem.input_lower
        upper = free if self.bound_rows else self.problem.input_upper
        self.input_scales = np.stack([lower, upper, floor, self.input_reach])

    def _set_rows(self) -> None:
        problem = self.problem
        steps = self.horizon + 1
        extra = len(self._bounds)
        self.own_rows = len(problem.rows)
        self.names = problem.rows + tuple(bound.name for bound in self._bounds)
        self.offsets = np.concatenate([problem.offsets, np.zeros(extra, dtype=int)])
        bound_tolerances = [_BOUND_TOLERANCE * abs(bound.limit) for bound in self._bounds]
        self.tolerances = np.concatenate([problem.tolerances, bound_tolerances])
        # Each row's share of a violation that cannot be avoided.
        self.softness = np.append(np.ones(self.own_rows), np.full(extra, _BOUND_SOFTNESS))
        penalties = np.concatenate([problem.penalties, np.full(extra, np.inf)])
        self._set_penalties(penalties[:, None].repeat(steps, axis=1))
        firsts = np.arange(self.own_rows) * steps + problem.offsets
        self.entries = firsts[:, None] + np.arange(self.horizon)
        self.shift = np.full((len(self.names), steps), -np.inf)
        self.shift.ravel()[self.entries] = np.where(problem.enforced & problem.controllable, 0.0, -np.inf)
        self.shift[self.own_rows :, :-1] = 0.0
        for name, limit in problem.limits.items():
            outward = limit.value if limit.side == "upper" else -limit.value
            if outward >= NO_LIMIT:
                self.shift[problem.rows.index(name)] = -np.inf
        self.beyond_control = np.flatnonzero(problem.enforced & ~problem.controllable)

    def _set_penalties(self, penalties: Array) -> None:
        self.penalties = penalties
        self.flat_penalties = penalties.ravel()
        self.hard = np.isinf(penalties[:, 0])

    @staticmethod
    def of(problem: ControlProblem, policy: PolicyKind, *, has_cost: bool = True) -> "Stages":
        """The stages of `problem`, shared by all of its controllers."""
        bound_rows = policy.inputs_differ
        return problem.compiled(
            ("stages", bound_rows, has_cost), lambda: Stages(problem, bound_rows, has_cost)
        )

    def priced(self, penalties: Array, shift: Array, input_floor: Array) -> "Stages":
        """A copy whose first rows have these `penalties` and this `shift`. It shares the symbolic work."""
        # Else each copy would build its own.
        _ = (self.patterns, self.is_linear_quadratic, self.rows_are_linear)
        _ = (self.has_roots, self.is_smooth, self.has_epigraph)
        given = len(penalties)
        stages = copy.copy(self)
        stages.shift = np.concatenate([shift, self.shift[given:]])
        stages._set_penalties(np.concatenate([penalties, self.penalties[given:]]))
        stages._set_input_floor(input_floor)
        return stages

    def on_tree(self) -> "Stages":
        """The same program as recourse lays it out."""
        tree = Stages.of(self.problem, RECOURSE, has_cost=self.has_cost)
        return tree.priced(self.penalties, self.shift, self.input_floor)

    @symbolic
    def expressions(self) -> Expressions:
        """One node in new symbols. Whoever builds on them holds `SYMBOLIC_LOCK`."""
        problem = self.problem
        dynamics = problem.model.dynamics
        program = Program()
        x, u, p, _ = problem.model.symbols()
        _, before, arrival, _ = problem.model.symbols()
        weight = ca.SX.sym("weight")
        dead_time = problem.model.dead_time
        in_transit = ca.SX.sym("in_transit", dead_time.size)
        state = ca.vertcat(x, in_transit)
        acting = dead_time.acting(in_transit, u)
        z = dynamics.algebraic(program, x, acting, p)
        following = ca.vertcat(dynamics.advance(program, x, acting, p, z), dead_time.following(in_transit, u))
        here = (x, u, p, z, ca.vertcat(before if problem.uses_previous else ca.SX.zeros(self.nu), in_transit))
        ends = (
            problem.row_function(*here),
            problem.row_function(x, u, arrival, dynamics.algebraic(program, x, acting, arrival), 0),
        )
        rows = [ends[offset][row] for row, offset in enumerate(problem.offsets)]
        rows += [bound.sign * (u[bound.entry] - bound.limit) for bound in self._bounds]
        share = weight if self.has_cost else ca.SX(0)
        return Expressions(
            program=program,
            w=ca.vertcat(state, before, u) if problem.uses_previous else ca.vertcat(state, u),
            data=ca.vertcat(p, arrival, weight),
            following=ca.vertcat(following, u) if problem.uses_previous else following,
            rows=ca.vertcat(ca.SX(0, 1), *rows),
            costs=(share * problem.stage_function(*here), share * problem.terminal_function(*here)),
        )

    @symbolic_property
    def value_tape(self) -> Tape:
        """(w, data) -> next ξ, rows, stage cost, terminal cost."""
        node = self.expressions()
        return Tape([node.w, node.data], ca.vertcat(node.following, node.rows, *node.costs), node.program)

    @symbolic_property
    def derivatives(self) -> Derivatives:
        model = self.problem.model
        entries = np.arange(self.m)
        acting = model.dead_time.acting(entries[model.nx : self.nx], entries[self.n :])
        return differentiate(self.expressions(), [*range(model.nx), *acting.tolist()])

    @symbolic_property
    def patterns(self) -> Patterns:
        return self.derivatives.patterns

    @property
    def width(self) -> int:
        """The numbers that one evaluated node takes."""
        return self.derivatives.tape.size

    def evaluate(self, point: Array, count: int, substeps: int) -> Array:
        """Values and derivatives at every node. The last step has the terminal cost in place of the stage's."""
        tape, _, stage, terminal = self.derivatives
        values = tape.evaluate(point, substeps)
        if self.has_roots and not math.isfinite(np.vdot(values, values)):
            self._mend_derivatives(values, point, substeps)
        values[stage, -count:] = values[terminal, -count:]
        return values

    def _mend_derivatives(self, values: Array, point: Array, substeps: int) -> None:
        derivatives = self.derivatives
        fill_with_secants(values, derivatives.tape, point, substeps, derivatives.slopes(self.n, self.m))
        for cost in (derivatives.stage, derivatives.terminal):
            hessian = values[cost][1 + self.m :]
            hessian[~np.isfinite(hessian)] = 0.0

    def data_entries(self, parameters: Iterable[int]) -> list[int]:
        """Where these entries of the parameter vector lie in a node's data, which has the parameters twice."""
        leaving = list(parameters)
        return leaving + [entry + self.problem.model.np for entry in leaving]

    @symbolic
    def constant_matrices(self, entries: list[int]) -> Matrices | None:
        """The derivatives by w and these entries of the data, or None unless they are constant."""
        model = self.problem.model
        if model.method not in ("discrete", "exact") or model.algebraic.size:
            return None
        return linear_quadratic(self.expressions(), entries)

    @symbolic_property
    def matrices(self) -> Matrices | None:
        """`constant_matrices` by w alone."""
        return self.constant_matrices([])

    @symbolic_property
    def is_linear_quadratic(self) -> bool:
        return self.matrices is not None

    @symbolic_property
    def is_convex_quadratic(self) -> bool:
        """Whether it is linear-quadratic, and neither cost curves down in any direction."""
        if self.matrices is None:
            return False
        spectra = np.linalg.eigvalsh([self.matrices.stage, self.matrices.terminal])
        return bool((spectra[:, 0] >= -_EIGENVALUE_ROUND_OFF * spectra[:, -1]).all())

    @symbolic_property
    def rows_are_linear(self) -> bool:
        node = self.expressions()
        if not node.rows.numel():
            return True
        return bool(ca.is_linear(node.rows, node.w)) and has_no_jumps(self.problem.row_function)

    @symbolic_property
    def has_roots(self) -> bool:
        """Whether a derivative may be missing where the value is not."""
        return self._applies(ROOTS)

    @symbolic_property
    def is_smooth(self) -> bool:
        """Whether the model, the costs and the rows are free of kinks and jumps."""
        return not self._applies(KINKS) and all(has_no_jumps(function) for function in self._functions())

    @symbolic_property
    def has_epigraph(self) -> bool:
        """Whether a cost or a row has a kink that smooth inequalities can replace."""
        if self.is_smooth:
            return False
        node = self.expressions()
        return bool(epigraph(ca.vertcat(node.rows, *node.costs), node.data).heights)

    def _functions(self) -> list[ca.Function]:
        """The user's own. Each takes (x, u, p, ...)."""
        problem = self.problem
        costs = [problem.stage_function, problem.terminal_function] if self.has_cost else []
        return [problem.model.dynamics.f, problem.model.dynamics.g, problem.row_function, *costs]

    def _applies(self, operations: frozenset[int]) -> bool:
        for function in self._functions():
            x, u, p, *others = function.sx_in()
            if applies(operations, function(x, u, p, *others), ca.vertcat(x, u, *others)):
                return True
        return False


def _involved(problem: ControlProblem, m: int) -> Indices:
    model = problem.model
    dead_time = model.dead_time
    is_read = np.zeros(dead_time.size, dtype=bool)
    is_read[dead_time.oldest] = True
    earlier = np.array(problem.terminal_function.jac_sparsity(0, 4).get_col(), dtype=int)
    is_read[earlier - model.nu] = True  # By a Riccati cost
    return np.delete(np.arange(m), model.nx + np.flatnonzero(~is_read))


def _input_bounds(problem: ControlProblem) -> list[_Bound]:
    labels = problem.model.inputs.labels
    bounds = []
    for side, sign, limits in (("lower", -1.0, problem.input_lower), ("upper", 1.0, problem.input_upper)):
        for entry in np.flatnonzero(sign * limits < NO_LIMIT).tolist():
            bounds.append(_Bound(sign, entry, limits[entry], f"{side} bound of {labels[entry]}"))
    return bounds
