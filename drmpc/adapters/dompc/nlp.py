"""do-mpc's nonlinear program as a pure function, which leaves the user's object alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.adapters.dompc.model import flat, is_do_mpc
from drmpc.control import Status

_USUAL_TOLERANCE = 1e-8
_BUDGETS = ("Maximum_", "LIMIT_EXCEEDED")


@dataclass(frozen=True, eq=False)
class NlpSolution:
    """The scaled variables, the multipliers and the program's parameters."""

    variables: Array
    multipliers: dict[str, Array]
    given: Array
    cost: float
    stats: dict[str, Any]

    @property
    def status(self) -> Status:
        outcome = str(self.stats.get("return_status"))
        if (self.stats["success"] or self.stats["at_precision"]) and np.isfinite(self.variables).all():
            return Status.SOLVED
        if "infeasible" in outcome.lower():
            return Status.INFEASIBLE
        return Status.OUT_OF_BUDGET if outcome.startswith(_BUDGETS) else Status.FAILED


def check_supported(mpc: Any) -> None:
    """Refuse by name what is no finished MPC, or cannot be certified."""
    if is_do_mpc(mpc, "LQR") or is_do_mpc(mpc, "ApproxMPC"):
        raise TypeError(f"do-mpc's {type(mpc).__name__} has no constraints or plan; wrap it with from_policy")
    if not is_do_mpc(mpc, "MPC"):
        raise TypeError(f"mpc must be a do-mpc MPC or a function that builds one, got {type(mpc).__name__}")
    if not mpc.flags["setup"]:
        raise ValueError("the MPC is not set up: call mpc.setup() first")
    if (flat(mpc._p_scaling) != 1).any():
        raise ValueError(
            "scaling['_p', ...] is not supported: do-mpc applies it in the dynamics but not in the costs or "
            "constraints, so the parameter has no single value. Remove it"
        )


def bounds(mpc: Any) -> tuple[Array, Array]:
    """The lower and upper bounds of the scaled variables, followed by those of the constraint rows."""
    pairs = (mpc._lb_opt_x, mpc.nlp_cons_lb), (mpc._ub_opt_x, mpc.nlp_cons_ub)
    lower, upper = (np.concatenate([flat(part) for part in pair]) for pair in pairs)
    return lower, upper


class Nlp:
    """The solver of a finished MPC, and where each quantity stands in its vectors.

    `x` is indexed by (step, node, point, entry), where the last point is the sampling instant and the others
    are the collocation points before it. `z` likewise, and `u` by (step, node, entry). `nodes` (step, leaf)
    has the path to each leaf of the scenario tree.
    """

    def __init__(self, mpc: Any) -> None:
        model, tree = mpc.model, mpc.scenario_tree
        self.settings = dict(mpc.data.meta_data)  # As they were at set-up.
        self.solver, self.integer = mpc.S, tuple(model.integer)
        self.horizon, self.combinations = len(tree["n_branches"]), mpc.n_combinations
        self.lower, self.upper = bounds(mpc)
        self.scaling = flat(mpc.opt_x_scaling)

        def places(structure: Any, key: str, *shape: int) -> Indices:
            return np.array(structure.f[key], dtype=np.int64).reshape(shape)

        steps, width = self.horizon, self.combinations ** self.settings["n_robust"]
        self.x = places(mpc.opt_x, "_x", steps + 1, width, -1, model.n_x)
        self.points = self.x.shape[2] - 1
        self.z = places(mpc.opt_x, "_z", steps, width, max(self.points, 1), model.n_z)
        self.u = places(mpc.opt_x, "_u", steps, -1, model.n_u)
        self.start = places(mpc.opt_p, "_x0", model.n_x)
        self.tvp = places(mpc.opt_p, "_tvp", steps + 1, model.n_tvp)
        self.p = places(mpc.opt_p, "_p", self.combinations, model.n_p)
        self.before = places(mpc.opt_p, "_u_prev", model.n_u)

        self.counts = tree["n_scenarios"]
        self.nodes = np.tile(np.arange(self.counts[-1]), (steps + 1, 1))
        for step in reversed(range(steps)):
            self.nodes[step] = tree["parent_scenario"][step + 1][self.nodes[step + 1]]
        self.has_recourse = self.counts[-1] > 1 and not self.settings["open_loop"]
        self._find_rows(model, mpc._nl_cons.shape[0])
        self._read_guess(mpc)

    def _find_rows(self, model: Any, size: int) -> None:
        """`rows[step]` indexes the nl_cons by (branch, point, entry). `extra_rows` were added by hand."""
        points = self.points if self.settings["nl_cons_check_colloc_points"] else 1
        equations = model.n_x + (self.points * (model.n_x + model.n_z) if self.points else model.n_z)
        first, self.rows = len(self.scaling) + model.n_x, []
        for count in self.counts[1:]:
            block = first + np.arange(count * (equations + points * size)).reshape(count, -1)
            self.rows.append(block[:, equations:].reshape(count, points, size))
            first += block.size
        self.extra_rows = len(self.lower) - first
        if self.extra_rows < 0 or any((self.lower[rows] > -np.inf).any() for rows in self.rows):
            raise ValueError("rows of nlp_cons were removed or moved by hand; only appending is supported")

    def _read_guess(self, mpc: Any) -> None:
        self.first_input, self.first_algebraic = flat(mpc.u0), flat(mpc.z0)
        self._own_guess, guess = None, flat(mpc.opt_x_num)
        # set_initial_guess() repeats one state. Anything else in an unused MPC is a guess of the user's own.
        uniform = all((guess[at] == guess[at[(0,) * (at.ndim - 1)]]).all() for at in (self.x, self.u, self.z))
        if not mpc.flags["initial_run"] and not uniform:
            self._own_guess = guess

    def given(self, x: Array, before: Array, tvp: Array, p: Array) -> Array:
        """The program's parameter vector."""
        vector = np.empty(self.start.size + self.tvp.size + self.p.size + self.before.size)
        vector[self.start], vector[self.before], vector[self.tvp], vector[self.p] = x, before, tvp, p
        return vector

    def constant(self, x: Array, u: Array, z: Array) -> Array:
        """The scaled variables that have these values at every step."""
        values = np.zeros(len(self.scaling))
        values[self.x], values[self.u], values[self.z] = x, u, z
        return values / self.scaling

    def solve(self, given: Array, lower: Array, upper: Array, start: NlpSolution | None) -> NlpSolution:
        """What `make_step` computes, after the solve `start` or after `set_initial_guess`."""
        if start is not None:
            guess = start.variables
        elif self._own_guess is not None:
            guess = self._own_guess
        else:
            guess = self.constant(given[self.start], self.first_input, self.first_algebraic)
        size = len(self.scaling)
        limits = {"lbx": lower[:size], "ubx": upper[:size], "lbg": lower[size:], "ubg": upper[size:]}
        try:
            result = self.solver(x0=guess, p=given, **limits, **(start.multipliers if start else {}))
        except RuntimeError:  # With error_on_fail, a failed solve raises.
            if (stats := self.solver.stats())["success"]:
                raise
            return NlpSolution(guess, {}, given, np.nan, _brief(stats))
        multipliers = {"lam_x0": flat(result["lam_x"]), "lam_g0": flat(result["lam_g"])}
        return NlpSolution(
            flat(result["x"]), multipliers, given, float(result["f"]), _brief(self.solver.stats())
        )

    def paths(self, solution: NlpSolution) -> tuple[Array, Array, Array]:
        """The states (step + 1, leaf, nx), inputs (step, leaf, nu) and p (step, leaf, np) along each path."""
        values, steps = solution.variables * self.scaling, np.arange(self.horizon + 1)[:, None]
        deciding = self.nodes[:-1] if self.has_recourse else 0 * self.nodes[:-1]
        p = solution.given[self.p][self.nodes[1:] % self.combinations]
        return values[self.x[steps, self.nodes, -1]], values[self.u[steps[:-1], deciding]], p


def last_solution(mpc: Any) -> NlpSolution:
    """What the user's own `make_step` has just computed."""
    if not mpc.flags["initial_run"]:
        raise ValueError("the MPC has made no plan yet: call mpc.make_step(x) first")
    objectives = mpc.solver_stats.get("iterations", {}).get("obj") or [np.nan]
    return NlpSolution(flat(mpc.opt_x_num), {}, flat(mpc.opt_p_num), objectives[-1], _brief(mpc.solver_stats))


def _brief(stats: dict[str, Any]) -> dict[str, Any]:
    """Under a tolerance below round-off, IPOPT reports failure at the optimum itself: `at_precision`."""
    brief = {key: stats[key] for key in ("success", "return_status", "iter_count") if key in stats}
    stalled = stats.get("return_status") == "Search_Direction_Becomes_Too_Small"
    residuals = (stats["iterations"][key][-1] for key in ("inf_pr", "inf_du", "mu"))
    return brief | {"at_precision": stalled and all(value <= _USUAL_TOLERANCE for value in residuals)}
