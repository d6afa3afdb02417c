"""An MPC as `make_step` would have left it after the steps of one episode, for the user's functions to read."""

from copy import copy, deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.foreign import flat, refilled
from drmpc.adapters.dompc.nlp import Nlp
from drmpc.adapters.dompc.solution import NlpSolution
from drmpc.control import Status

if TYPE_CHECKING:
    from do_mpc.controller import MPC
    from do_mpc.data import MPCData

# The structures that make_step refills. A function may hold one of them itself, without the MPC.
STRUCTURES = ("_x0", "_u0", "_z0", "_opt_x_num", "opt_x_num_unscaled", "_opt_p_num", "opt_aux_num")
_FIXED_STRUCTURES = (
    *(f"_{kind}_{part}" for kind in "xuz" for part in ("lb", "ub", "scaling")),
    "opt_x_scaling",
    "rterm_factor",
)
_COPIED = ("_t0", "_settings", "flags", "n_combinations", "scenario_tree")
_OF_LAST_SOLVE = ("solver_stats", "lam_x_num", "lam_g_num")
# The names by which code reads what changes from step to step.
RUNNING_NAMES = frozenset(
    {"x0", "u0", "z0", "t0", "_t0", "data", "flags", "opt_x_num", "opt_p_num", "opt_g_num", "S"}
    | {*STRUCTURES, *_OF_LAST_SOLVE}
)


@dataclass(frozen=True, eq=False)
class Step:
    """One step of an episode.

    Attributes:
        given: The nonlinear program's parameter vector.
        solution: Its solution. A step without one leaves that of the step before in place.
        u: The input that the design returned.
        applied: The input that was applied, as a loop would write it to `mpc.u0`.
        success: Whether the design's own program was solved.
    """

    given: Array
    solution: NlpSolution | None
    u: Array
    applied: Array
    success: bool


@dataclass(frozen=True, eq=False)
class Past:
    """What the steps so far have changed. Later steps share its rows, so nothing here is ever written to.

    Attributes:
        vectors: The values of `STRUCTURES`.
        attributes: The other attributes that have changed.
        rows: For each step, what it added to the fields of `mpc.data`.
    """

    vectors: dict[str, Array]
    attributes: dict[str, object]
    rows: tuple[dict[str, Array], ...] = ()


class Blueprint:
    """Makes stand-ins for one MPC. They have no solver and no bounds of the program, which so cannot be changed.

    Attributes:
        start: The MPC as it was read.
    """

    def __init__(self, mpc: "MPC", nlp: Nlp) -> None:
        own = vars(mpc)
        self.model = mpc.model
        self._kind = type(mpc)
        self._nlp = nlp
        self._aux = mpc.opt_aux_expression_fun
        self._data = _separate(mpc.data)
        self._structures = {
            name: refilled(own[name], flat(own[name])) for name in STRUCTURES + _FIXED_STRUCTURES
        }
        self._attributes = {name: deepcopy(own[name]) for name in _COPIED + _OF_LAST_SOLVE if name in own}
        self.start = Past({name: flat(own[name]) for name in STRUCTURES}, {"_t0": flat(mpc.t0)})

    def stand_in(self, past: Past) -> "MPC":
        """A new object of the MPC's class."""
        mpc = object.__new__(self._kind)
        own = vars(mpc)
        own.update({name: copy(value) for name, value in (self._attributes | past.attributes).items()})
        for name, structure in self._structures.items():
            own[name] = refilled(structure, past.vectors.get(name, structure.cat))
        mpc.model = self.model
        mpc.data = _separate(self._data)
        for field in past.rows[0] if past.rows else ():
            setattr(
                mpc.data, field, np.vstack([getattr(mpc.data, field), *(row[field] for row in past.rows)])
            )
        return mpc

    def after(self, past: Past, step: Step) -> Past:
        """The changes that `make_step` makes."""
        nlp = self._nlp
        variables = past.vectors["_opt_x_num"] if step.solution is None else step.solution.variables
        unscaled = variables * nlp.scaling
        vectors = {
            "_x0": step.given[nlp.start],
            "_u0": step.applied,
            "_z0": unscaled[nlp.z[0, 0, 0]],
            "_opt_x_num": variables,
            "opt_x_num_unscaled": unscaled,
            "_opt_p_num": step.given,
            "opt_aux_num": flat(self._aux(variables, step.given)),
        }
        time = flat(past.attributes["_t0"])
        stats = _stats(step)
        multipliers = {} if step.solution is None else step.solution.multipliers
        lam_g = multipliers.get("lam_g0", np.zeros(len(nlp.lower) - len(variables)))
        attributes = {
            "_t0": time + nlp.dt,
            "flags": self._attributes["flags"] | {"initial_run": True, "set_initial_guess": True},
            "solver_stats": stats,
            "lam_x_num": ca.DM(multipliers.get("lam_x0", np.zeros(len(variables)))),
            "lam_g_num": ca.DM(lam_g),
        }
        logged = {
            "_time": time,
            "_x": vectors["_x0"],
            "_u": step.u,
            "_z": vectors["_z0"],
            "_tvp": step.given[nlp.tvp[0]],
            "_p": step.given[nlp.p[0]],
            "_aux": vectors["opt_aux_num"][: self.model.n_aux],
            "opt_p_num": step.given,
            "_opt_x_num": unscaled,
            "_opt_aux_num": vectors["opt_aux_num"],
            "_lam_g_num": lam_g,
        }
        # Times on the wall clock would make plans differ from run to run, so they are NaN.
        for name in self._attributes["_settings"].store_solver_stats:
            logged[name] = np.array([stats.get(name, np.nan)])
        row = {field: values for field, values in logged.items() if field in self._data.data_fields}
        return Past(vectors, attributes, (*past.rows, row))


def _stats(step: Step) -> dict[str, object]:
    stats: dict[str, object] = {"success": step.success}
    if step.success and step.solution is not None and step.solution.status is Status.SOLVED:
        outcome = step.solution.outcome
        stats |= {"success": outcome.success, "return_status": outcome.return_status}
        stats["iter_count"] = outcome.iterations
    return stats


def _separate(data: "MPCData") -> "MPCData":
    """A copy of a log. Reading one fills its caches of queries, so those are its own too."""
    twin = copy(data)
    for name, value in vars(data).items():
        if isinstance(value, np.ndarray):
            vars(twin)[name] = value.copy()
        elif name.endswith("_queries"):
            vars(twin)[name] = {key: list(entries) for key, entries in value.items()}
    return twin
