"""do-mpc's nonlinear program as a pure function, which leaves the user's object alone.

    minimise f(w, given)  over the scaled variables w,  subject to  lower <= (w, g(w, given)) <= upper.

`given` holds the state, the input before, and the values of `tvp_fun` and `p_fun`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.solution import NlpSolution, Outcome, own_outcome
from drmpc.control.solvers.integer.containment import contained_bonmin
from drmpc.control.solvers.locks import IPOPT_LOCK

if TYPE_CHECKING:
    from casadi.tools.structure import CasadiStructured
    from do_mpc.controller import MPC

_BONMIN_THREW = "Uncaught error in Bonmin"


class Paths(NamedTuple):
    """A solution along the path to each leaf of the scenario tree."""

    states: Array  # (H + 1, leaf, nx)
    inputs: Array  # (H, leaf, nu)
    p: Array  # (H, leaf, n_p)


def read_bounds(mpc: "MPC") -> tuple[Array, Array]:
    """The lower and upper bounds of the scaled variables, followed by those of the constraint rows."""
    lower = np.concatenate([flat(mpc._lb_opt_x), flat(mpc.nlp_cons_lb)])
    upper = np.concatenate([flat(mpc._ub_opt_x), flat(mpc.nlp_cons_ub)])
    return lower, upper


class Nlp:
    """The solver of a finished MPC, and where each quantity stands in its vectors.

    Attributes:
        x: The states' places among the variables, (step, node, point, entry). The last point is the sampling
            instant, and the others are the collocation points before it.
        z: Likewise for the algebraic variables.
        u: The inputs' places among the variables, (step, node, entry).
        integers: Those of the inputs that are whole numbers.
        slacks: Those of the soft constraints' slacks.
        start: The state's places in `given`.
        before: The places in `given` of the input before.
        tvp: The time-varying parameters' places in `given`, (step, entry).
        p: The constant parameters' places in `given`, (combination, entry).
        node_counts: How many nodes the scenario tree has at each step.
        nodes: The path to each leaf, (step, leaf).
        rows: For each step, the places of its nl_cons among the bounds, (branch, point, entry).
        equations: The places among the bounds of the initial condition and the model's equations.
        partly_checked: For so many steps, the nl_cons miss some branches of the tree. At collocation points,
            do-mpc looks a node up by its parent's number, so it checks only the first ones while the tree grows.
        extra_rows: How many rows were added to `nlp_cons` by hand.
    """

    def __init__(self, mpc: "MPC") -> None:
        settings = mpc.data.meta_data  # As they were at set-up, whereas mpc.settings can be edited later.
        self.solver = mpc.S
        self.dt: float = settings["t_step"]
        self.checks_collocation_points: bool = settings["nl_cons_check_colloc_points"]
        self.single_slack: bool = settings["nl_cons_single_slack"]
        self.integer_inputs: tuple[str, ...] = tuple(mpc.model.integer)
        self.horizon = len(mpc.scenario_tree["n_branches"])
        self.combinations: int = mpc.n_combinations
        self.lower, self.upper = read_bounds(mpc)
        self.scaling = flat(mpc.opt_x_scaling)
        self._find_places(mpc, width=self.combinations ** settings["n_robust"])
        self._read_tree(mpc)
        self.has_recourse: bool = self.leaves > 1 and not settings["open_loop"]
        self._find_rows(mpc)
        is_misread = self.checks_collocation_points and self.leaves > 1
        self.partly_checked: int = settings["n_robust"] if is_misread else 0
        self.first_input = flat(mpc.u0)
        self.first_algebraic = flat(mpc.z0)
        self._own_guess = self._read_own_guess(mpc)

    def _find_places(self, mpc: "MPC", width: int) -> None:
        model = mpc.model
        steps = self.horizon
        self.x = _places(mpc.opt_x, "_x", steps + 1, width, -1, model.n_x)
        self._points = self.x.shape[2] - 1
        self.z = _places(mpc.opt_x, "_z", steps, width, max(self._points, 1), model.n_z)
        self.u = _places(mpc.opt_x, "_u", steps, -1, model.n_u)
        whole = [entry for name in self.integer_inputs for entry in model.u.f[name]]
        self.integers = self.u[..., whole].ravel()
        self.slacks = _places(mpc.opt_x, "_eps", -1)
        self.start = _places(mpc.opt_p, "_x0", model.n_x)
        self.before = _places(mpc.opt_p, "_u_prev", model.n_u)
        self.tvp = _places(mpc.opt_p, "_tvp", steps + 1, model.n_tvp)
        self.p = _places(mpc.opt_p, "_p", self.combinations, model.n_p)

    def _read_tree(self, mpc: "MPC") -> None:
        self.node_counts: tuple[int, ...] = tuple(mpc.scenario_tree["n_scenarios"])
        self.leaves = self.node_counts[-1]
        parents = mpc.scenario_tree["parent_scenario"]
        self.nodes = np.tile(np.arange(self.leaves), (self.horizon + 1, 1))
        for step in reversed(range(self.horizon)):
            self.nodes[step] = parents[step + 1][self.nodes[step + 1]]

    def _find_rows(self, mpc: "MPC") -> None:
        """After the initial condition, each branch of each step has its equations and then its nl_cons."""
        model = mpc.model
        size = mpc._nl_cons.shape[0]
        checked_points = self._points if self.checks_collocation_points else 1
        inner_equations = self._points * (model.n_x + model.n_z) if self._points else model.n_z
        equations = inner_equations + model.n_x
        first = len(self.scaling) + model.n_x
        self.rows: list[Indices] = []
        self.equations = np.arange(len(self.scaling), first)
        for branches in self.node_counts[1:]:
            block = first + np.arange(branches * (equations + checked_points * size)).reshape(branches, -1)
            self.rows.append(block[:, equations:].reshape(branches, checked_points, size))
            self.equations = np.append(self.equations, block[:, :equations])
            first += block.size
        self.extra_rows = len(self.lower) - first
        if self.extra_rows < 0 or any((self.lower[rows] > -np.inf).any() for rows in self.rows):
            raise ValueError("rows of nlp_cons were removed or moved by hand; only appending is supported")

    def _read_own_guess(self, mpc: "MPC") -> Array | None:
        """`set_initial_guess` repeats one point. Anything else in an unused MPC is a guess of the user's own."""
        if mpc.flags["initial_run"]:
            return None
        guess = flat(mpc.opt_x_num)
        for places in (self.x, self.u, self.z):
            first_point = places[(0,) * (places.ndim - 1)]
            if (guess[places] != guess[first_point]).any():
                return guess
        return None

    def given(self, x: Array, before: Array, tvp: Array, p: Array) -> Array:
        """The program's parameter vector."""
        vector = np.empty(self.start.size + self.before.size + self.tvp.size + self.p.size)
        vector[self.start] = x
        vector[self.before] = before
        vector[self.tvp] = tvp
        vector[self.p] = p
        return vector

    def constant(self, x: Array, u: Array, z: Array) -> Array:
        """The scaled variables that have these values at every step."""
        values = np.zeros(len(self.scaling))
        values[self.x] = x
        values[self.u] = u
        values[self.z] = z
        return values / self.scaling

    @property
    def has_plain_integers(self) -> bool:
        """Whether its integer inputs are whole from the start. do-mpc makes the scaled value whole."""
        first = self.first_input[np.isin(self.u[0, 0], self.integers)]
        return bool((self.scaling[self.integers] == 1).all() and (first == np.rint(first)).all())

    def within_bounds(self, inputs: Array) -> Array:
        """The nearest (H, nu) inputs that the program allows on its first path. One input is repeated."""
        places = self.u[:, 0]
        scaled = inputs / self.scaling[places]
        lower = self.lower[places]
        upper = self.upper[places]
        whole = np.clip(np.round(scaled), np.ceil(lower), np.floor(upper))
        return (
            np.where(np.isin(places, self.integers), whole, np.clip(scaled, lower, upper))
            * self.scaling[places]
        )

    def solution_at(self, variables: Array, given: Array, outcome: Outcome) -> NlpSolution:
        """A point that another solver found, in a form from which this one can start."""
        with IPOPT_LOCK:
            cost, rows = self.solver.oracle()(variables, given)
        multipliers = {"lam_x0": np.zeros(len(variables)), "lam_g0": np.zeros(rows.numel())}
        return NlpSolution(variables, multipliers, given, float(cost), outcome)

    def can_start_from(self, solution: NlpSolution) -> bool:
        """Whether it has a multiplier for each bound, which a solution of another design may not."""
        return sum(map(len, solution.multipliers.values())) == len(self.lower)

    def solve(
        self, given: Array, lower: Array, upper: Array, start: NlpSolution | None, z: Array | None = None
    ) -> NlpSolution:
        """What `make_step` computes, after the solve `start` or after `set_initial_guess`, with `z` as z0."""
        guess = self._first_guess(given, z) if start is None else start.variables
        multipliers = {} if start is None else start.multipliers
        size = len(self.scaling)
        bounds = {"lbx": lower[:size], "ubx": upper[:size], "lbg": lower[size:], "ubg": upper[size:]}
        with IPOPT_LOCK, self.contained():
            try:
                result = self.solver(x0=guess, p=given, **bounds, **multipliers)
            except RuntimeError as error:  # With error_on_fail, a failed solve raises.
                if _BONMIN_THREW in str(error):  # It then leaves no statistics.
                    return NlpSolution(guess, {}, given, np.nan, Outcome(False, _BONMIN_THREW, 0, False))
                outcome = own_outcome(self.solver.stats())
                if outcome.success:
                    raise
                return NlpSolution(guess, {}, given, np.nan, outcome)
            outcome = own_outcome(self.solver.stats())
        multipliers = {"lam_x0": flat(result["lam_x"]), "lam_g0": flat(result["lam_g"])}
        return NlpSolution(flat(result["x"]), multipliers, given, float(result["f"]), outcome)

    def contained(self) -> AbstractContextManager[None]:
        """Around a solve of this program, or of one with the same variables."""
        return contained_bonmin() if self.integer_inputs else nullcontext()

    def _first_guess(self, given: Array, z: Array | None) -> Array:
        if self._own_guess is not None:
            return self._own_guess.copy()
        return self.constant(given[self.start], self.first_input, self.first_algebraic if z is None else z)

    def paths(self, solution: NlpSolution) -> Paths:
        values = solution.variables * self.scaling
        steps = np.arange(self.horizon + 1)[:, None]
        deciding = self.nodes[:-1] if self.has_recourse else np.zeros_like(self.nodes[:-1])
        return Paths(
            states=values[self.x[steps, self.nodes, -1]],
            inputs=values[self.u[steps[:-1], deciding]],
            p=solution.given[self.p][self.nodes[1:] % self.combinations],
        )


def _places(structure: "CasadiStructured", key: str, *shape: int) -> Indices:
    return np.array(structure.f[key], dtype=np.int64).reshape(shape)
