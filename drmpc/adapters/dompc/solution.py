"""What a solve of do-mpc's nonlinear program gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.foreign import flat
from drmpc.control import Status
from drmpc.control.solvers.nlp_calls import raise_if_interrupted

if TYPE_CHECKING:
    from do_mpc.controller import MPC

_USUAL_TOLERANCE = 1e-8  # IPOPT's default for ipopt.tol
_RESIDUALS = ("inf_pr", "inf_du", "mu")  # Primal and dual infeasibility, and the barrier parameter
_BUDGETS = ("Maximum_", "LIMIT_EXCEEDED")  # How IPOPT and Bonmin say that time or iterations ran out


class SolverStats(TypedDict, total=False):
    """The part of a CasADi solver's `stats()` that is read. Not every solver gives every entry."""

    success: bool
    return_status: str
    iter_count: int
    iterations: Mapping[str, list[float]]


class Outcome(NamedTuple):
    """How a solve ended."""

    success: bool
    return_status: str
    iterations: int
    at_precision: bool  # Under a tolerance below round-off, IPOPT reports failure at the optimum itself.


@dataclass(frozen=True, eq=False)
class NlpSolution:
    """The scaled variables, the multipliers under the solver's names for them, and the program's parameters."""

    variables: Array
    multipliers: Mapping[str, Array]
    given: Array
    cost: float
    outcome: Outcome

    @property
    def status(self) -> Status:
        outcome = self.outcome
        if (outcome.success or outcome.at_precision) and np.isfinite(self.variables).all():
            return Status.SOLVED
        if "infeasible" in outcome.return_status.lower():
            return Status.INFEASIBLE
        return Status.OUT_OF_BUDGET if outcome.return_status.startswith(_BUDGETS) else Status.FAILED


def read_outcome(stats: SolverStats) -> Outcome:
    return_status = str(stats.get("return_status"))
    stalled = return_status == "Search_Direction_Becomes_Too_Small"
    at_precision = stalled and all(stats["iterations"][key][-1] <= _USUAL_TOLERANCE for key in _RESIDUALS)
    return Outcome(stats["success"], return_status, max(stats.get("iter_count", 0), 0), at_precision)


def own_outcome(stats: SolverStats) -> Outcome:
    """The outcome of a solve that drmpc started. Ctrl-C during it is raised again."""
    raise_if_interrupted(stats)
    return read_outcome(stats)


def last_solution(mpc: "MPC") -> NlpSolution:
    """What the user's own `make_step` has just computed."""
    if not mpc.flags["initial_run"]:
        raise ValueError("the MPC has made no plan yet: call mpc.make_step(x) first")
    stats = mpc.solver_stats
    objectives = stats.get("iterations", {}).get("obj") or [np.nan]
    return NlpSolution(flat(mpc.opt_x_num), {}, flat(mpc.opt_p_num), objectives[-1], read_outcome(stats))
