"""A `MixedProgram` with a linear cost, by the HiGHS that comes with CasADi."""

import casadi as ca
import scipy

from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.integer.mixed_program import Found, MixedProgram
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

_NAME = "highs"
_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-8,
    "mip_feasibility_tolerance": 1e-9,
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
}


def solve_linear(program: MixedProgram, budget: Budget) -> Found:
    """Its `hessian` is not read."""
    with IPOPT_LOCK:  # All calls of HiGHS in a process share one scheduler.
        options = {
            "discrete": program.integer.tolist(),
            "error_on_fail": False,
            "highs": _OPTIONS | {"time_limit": budget.seconds_left()},
        }
        with SYMBOLIC_LOCK:
            matrix = ca.DM(scipy.sparse.csc_matrix(program.matrix))
            solver = ca.conic("mixed", "highs", {"a": matrix.sparsity()}, options)
        found = solver(g=program.gradient, a=matrix, uba=program.bound, lbx=program.lower, ubx=program.upper)
        statistics = solver.stats()
    z = found["x"].full().ravel()
    reason = statistics["return_status"]
    if reason == "Optimal":
        return Found(Status.SOLVED, _NAME, z)
    if reason == "Infeasible":
        return Found(Status.INFEASIBLE, _NAME)
    if reason != "Time limit reached":
        return Found(Status.FAILED, _NAME)
    if statistics["primal_solution_status"] == "Feasible":
        return Found(Status.FEASIBLE, _NAME, z)
    return Found(Status.OUT_OF_BUDGET, _NAME)
