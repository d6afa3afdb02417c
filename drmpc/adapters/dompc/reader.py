"""Everything that is read from a finished MPC."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import known_names
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Parameters
from drmpc.adapters.dompc.find_limits import find_limits
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.limits import names_of, value_for
from drmpc.adapters.dompc.model import ARGUMENTS, Variables, convert_model, interior
from drmpc.adapters.dompc.nlp import Nlp
from drmpc.modeling import Constraint, ControlProblem, Model
from drmpc.modeling.conversions import scalar_form
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK, Quantities, UserFunction

if TYPE_CHECKING:
    from do_mpc.controller import MPC

ACCURACY = 1e-6  # Fine enough that what is left between prediction and rollout is the design's own error.


@dataclass(frozen=True)
class Additions:
    """What users add to a design. See `from_do_mpc`."""

    noise: tuple[str, ...]
    limits: Mapping[str, ArrayLike]
    constraints: Mapping[str, Constraint | UserFunction]
    tolerances: Mapping[str, ArrayLike]
    profiles: Parameters
    algebraic: Mapping[str, ArrayLike]
    accuracy: float
    units: Mapping[str, str]


def read_additions(
    *,
    noise: Iterable[str] = (),
    limits: Mapping[str, ArrayLike] | None = None,
    constraints: Mapping[str, Constraint | UserFunction] | None = None,
    tolerances: Mapping[str, ArrayLike] | None = None,
    profiles: Parameters | None = None,
    algebraic: Mapping[str, ArrayLike] | None = None,
    accuracy: float = ACCURACY,
    units: Mapping[str, str] | None = None,
) -> Additions:
    """The options in containers of their own, since a watch reads them again when a bound moves."""
    if isinstance(noise, str):
        raise TypeError(f"noise must be a list of states' names, got {noise!r}")
    return Additions(
        noise=tuple(noise),
        limits=by_name("limits", limits),
        constraints=by_name("constraints", constraints),
        tolerances=by_name("tolerances", tolerances),
        profiles=by_name("profiles", profiles),
        algebraic=by_name("algebraic", algebraic),
        accuracy=accuracy,
        units=by_name("units", units),
    )


class DesignReader(Frozen):
    """A finished MPC in drmpc's terms. `nominal` has the first values of its tvp and its p.

    Attributes:
        nlp: Its nonlinear program.
        variables: Its model's variables.
        limits: Its constraints. They are the first rows of `problem`, and those of `constraints=` follow.
        problem: Its model, costs and constraints. It has only the profiles that the user gave.
        tvp: Where its time-varying parameters stand among the model's.
        p: Where its constant parameters stand among the model's.
        in_dynamics: The entries of those two on which the model's equations depend.
    """

    def __init__(self, mpc: "MPC", nlp: Nlp, nominal: Array, additions: Additions) -> None:
        self.nlp = nlp
        self.variables = Variables(mpc.model, additions.noise)
        with SYMBOLIC_LOCK:
            model = convert_model(
                mpc.model,
                self.variables,
                dt=nlp.dt,
                nominal=nominal,
                guess=interior(nlp.first_algebraic, flat(mpc._z_lb), flat(mpc._z_ub)),
                algebraic=additions.algebraic,
                accuracy=additions.accuracy,
                integer=nlp.integer_inputs if nlp.has_plain_integers else (),
                units=additions.units,
            )
            self.limits = tuple(find_limits(mpc, nlp, self.variables, model, additions.limits))
            self.problem = self._problem(mpc, model, additions)
        self.tvp = slice(0, mpc.model.n_tvp)
        self.p = slice(mpc.model.n_tvp, mpc.model.n_tvp + mpc.model.n_p)
        self.in_dynamics = _in_dynamics(mpc)
        self._freeze()

    def _problem(self, mpc: "MPC", model: Model, additions: Additions) -> ControlProblem:
        lower = flat(mpc._u_lb)
        upper = flat(mpc._u_ub)
        problem = ControlProblem(
            model,
            self.nlp.horizon,
            stage_cost=_stage_cost(mpc, self.variables),
            terminal_cost=self.variables.bind(mpc.mterm_fun, ("x", "tvp", "p")),
            constraints=self._constraints(additions),
            input_bounds={name: (lower[place], upper[place]) for name, place in model.inputs.items()},
            profiles=additions.profiles,
            initial_input=self.nlp.first_input,
        )
        return self.watching(problem.with_round_off({limit.name: limit.round_off for limit in self.limits}))

    def watching(self, problem: ControlProblem) -> ControlProblem:
        """A copy of a problem that starts with the design's limits, whose certificates show the watched steps."""
        watched = np.zeros_like(problem.enforced)
        for row, limit in enumerate(self.limits):
            watched[row, [step - limit.offset for step in limit.watched]] = True
        return problem.with_watched(watched)

    def _constraints(self, additions: Additions) -> dict[str, Constraint | UserFunction]:
        known_names("tolerances", additions.tolerances, names_of(self.limits))
        constraints: dict[str, Constraint | UserFunction] = {}
        for limit in self.limits:
            if limit.name in additions.constraints:
                raise ValueError(
                    f"constraints: the design already has {limit.name!r}. To move it, use limits="
                )
            constraints[limit.name] = limit.constraint(value_for(limit, "tolerances", additions.tolerances))
        return constraints | dict(additions.constraints)

    def known(self, given: Array) -> Array:
        """The (H + 1, np) parameters of the first combination, with no noise."""
        known = np.zeros((self.nlp.horizon + 1, self.problem.model.np))
        known[:, self.tvp] = given[self.nlp.tvp]
        known[:, self.p] = given[self.nlp.p[0]]
        return known

    def bounds(self, backoff: Array) -> tuple[Array, Array]:
        """The nonlinear program's lower and upper bounds under a (row, H) back-off."""
        # Where no input can move a limit, a distance from it could only make the program infeasible.
        backoff = np.where(self.problem.controllable, backoff, np.minimum(backoff, 0))
        lower = self.nlp.lower.copy()
        upper = self.nlp.upper.copy()
        for row, limit in enumerate(self.limits):
            limit.move(upper if limit.side == "upper" else lower, backoff[row])
        return lower, upper


def _in_dynamics(mpc: "MPC") -> frozenset[int]:
    model = mpc.model
    entries: set[int] = set()
    for function in (model._rhs_fun, model._alg_fun):
        for kind, first in (("tvp", 0), ("p", model.n_tvp)):
            entries |= {
                first + column for column in function.jac_sparsity(0, ARGUMENTS.index(kind)).get_col()
            }
    return frozenset(entries)


def _stage_cost(mpc: "MPC", variables: Variables) -> UserFunction:
    """lterm + rterm. do-mpc weighs the change of the scaled input, and hands a custom rterm the scaled one before."""
    lterm = variables.bind(mpc.lterm_fun)
    rterm = scalar_form(mpc.rterm_fun) if mpc.flags["rterm_fun"] else None
    scale = flat(mpc._u_scaling)
    weights = ca.DM(flat(mpc.rterm_factor) / scale**2)

    def stage_cost(v: Quantities) -> ca.SX:
        u = variables.stacked(v, "u")
        before = variables.stacked(v.previous, "u")
        if rterm is None:
            return lterm(v) + ca.dot(weights, (u - before) ** 2)
        others = [variables.stacked(v, kind) for kind in ("z", "tvp", "p")]
        return lterm(v) + rterm(variables.stacked(v, "x"), u, before / scale, *others)

    return stage_cost
