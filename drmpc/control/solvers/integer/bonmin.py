"""Any smooth plant, by Bonmin's branch and bound on IPOPT's program.

Its optimum is global if the program with fractional inputs is convex. Otherwise a branch may be cut off on a local
optimum, so that a search which finds no plan proves nothing.
"""

import casadi as ca
import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.default import AutoSolver
from drmpc.control.solvers.gains import finite, first_scenario, input_gains
from drmpc.control.solvers.integer.containment import contained_bonmin
from drmpc.control.solvers.integer.sequences import checked, mean_moves, moves_near, replayed
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.control.solvers.nlp_calls import QUIET_BONMIN, QUIET_CASADI
from drmpc.control.solvers.nonlinear.ipopt_program import (
    IpoptProgram,
    build_program,
    program_arguments,
    program_key,
)
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task
from drmpc.modeling.dynamics import has_no_jumps
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

_NAME = "bonmin"
_KEPT_PROGRAMS = 2
_COST_TOLERANCE = 1e-6  # Relative, on how far the user's own cost may lie above the program's.
_NO_PLAN = 1e50  # Bonmin's cost where it found none.
_OPTIONS = QUIET_BONMIN | {
    "algorithm": "B-BB",
    "tol": 1e-9,
    "constr_viol_tol": 1e-10,
    "bound_relax_factor": 1e-10,  # A row that a fixed integer meets exactly would leave IPOPT no interior.
    "max_iter": 500,
    "integer_tolerance": 1e-7,
    "cutoff_decr": 1e-8,  # By default a plan must be cheaper by 1e-5 to count.
}


class BonminSearch:
    """Builds each program on first use."""

    def __init__(self, structure: Structure) -> None:
        problem = structure.stages.problem
        dynamics = problem.model.dynamics
        functions = (
            dynamics.f,
            dynamics.g,
            problem.row_function,
            problem.stage_function,
            problem.terminal_function,
        )
        self._is_continuous = all(map(has_no_jumps, functions))
        self._relaxed = AutoSolver(structure)
        self._programs: Cache[tuple[object, ...], IpoptProgram] = Cache(_KEPT_PROGRAMS)

    def solve(self, first: Iterate, budget: Budget) -> Solution:
        solution = self._solve(first, budget)
        if self._is_continuous or solution.status not in (Status.SOLVED, Status.INFEASIBLE):
            return solution
        status = Status.FEASIBLE if solution.usable else Status.FAILED
        return solution._replace(status=status, message="derivatives do not see a jump", conclusive=False)

    def _solve(self, first: Iterate, budget: Budget) -> Solution:
        """The optimum with fractional inputs gives the start and the units. Without one there is no plan."""
        task = first.task
        relaxed = self._relaxed.solve(task, Start(_stirred(first).w, first.substeps, conforms=True), budget)
        if relaxed.status is Status.INFEASIBLE and relaxed.conclusive:
            return relaxed
        start = first
        if relaxed.usable:
            start = replayed(first, mean_moves(task, relaxed.w))
        nearest = checked(replayed(first, moves_near(task, start.w)), Status.FEASIBLE, relaxed.solver)
        if relaxed.status is Status.SOLVED and nearest.cost <= relaxed.cost + ROUND_OFF * abs(relaxed.cost):
            return nearest._replace(status=Status.SOLVED)
        if not budget.allows() or not start.is_finite:
            return nearest
        budget.used += 1
        found = self._search(start, budget)
        if nearest.usable and not found.usable:
            return nearest._replace(message=relaxed.message or found.message)
        return found

    def _search(self, start: Iterate, budget: Budget) -> Solution:
        task = start.task
        stages = task.stages
        with IPOPT_LOCK:
            program = self._programs.get(
                program_key(task, start.substeps),
                lambda: build_program(task, start.substeps, {}, lifts=stages.has_epigraph),
            )
            units, _ = program.scaled_at(_stirred(start))
            _, heights = program.scaled_at(start)
            units.w[stages.n :][stages.problem.model.integer_mask] = 1.0
            arguments = program_arguments(start, units, heights)
            places = _bound_integers(task, arguments)
            solver = _bonmin(program, places, budget)
            try:
                with contained_bonmin():
                    found = solver(**arguments)
            except RuntimeError:  # It throws where IPOPT breaks down on a branch.
                return start.solution(Status.FAILED, _NAME, message="Bonmin broke down")
            reason = solver.stats()["return_status"]
            w = program.expand(found["x"], arguments["p"]).full().reshape(start.w.shape)

        claimed = float(found["f"])
        if reason == "INFEASIBLE":
            message = (
                "Bonmin found no whole inputs that meet every constraint, which is no proof on this plant"
            )
            return start.solution(Status.FAILED, _NAME, message=message)
        if reason not in ("SUCCESS", "LIMIT_EXCEEDED") or not claimed < _NO_PLAN:
            status = Status.OUT_OF_BUDGET if reason == "LIMIT_EXCEEDED" else Status.FAILED
            return start.solution(status, _NAME, message=f"Bonmin ended with {reason}")
        end = replayed(start, moves_near(task, w))
        prices = float((stages.penalties * units.rows)[~stages.hard].sum())
        allowed = _COST_TOLERANCE * (units.cost + abs(end.cost)) + ROUND_OFF * prices
        is_tight = end.cost <= claimed * units.cost + allowed
        return checked(end, Status.SOLVED if reason == "SUCCESS" and is_tight else Status.FEASIBLE, _NAME)


def _stirred(start: Iterate) -> Iterate:
    """A point to take units from, since `start` may be at rest, where an input is only round-off.

    In every other block, each integer moves by 1, and each continuous input by what moves the states as much.
    """
    task = start.task
    problem = task.stages.problem
    integer = problem.model.integer_mask
    gains = input_gains(first_scenario(task, start.w, start.substeps))[1][: task.stages.nx]
    amounts = gains[:, integer].sum(axis=1, keepdims=True) / gains
    least = np.min(amounts, axis=0, initial=np.inf, where=amounts > 0)
    change = np.where(integer, 1.0, finite(least))
    moves = mean_moves(task, start.w)
    moves[::2] += np.where(moves[::2] + change <= problem.input_upper, change, -change)
    stirred = replayed(start, np.clip(moves, problem.input_lower, problem.input_upper))
    return stirred if stirred.is_finite else start


def _bound_integers(task: Task, arguments: dict[str, Array]) -> Indices:
    """Bound the integers among the variables, as feedback does only by rows, and return their places."""
    stages = task.stages
    problem = stages.problem
    blocks = len(problem.blocks)
    entries = np.flatnonzero(np.tile(problem.model.integer_mask, blocks))
    places = stages.n * stages.horizon * task.count + entries  # The states come first.
    arguments["lbx"][places] = problem.input_lower[entries % stages.nu]
    arguments["ubx"][places] = problem.input_upper[entries % stages.nu]
    return places


def _bonmin(program: IpoptProgram, places: Indices, budget: Budget) -> ca.Function:
    """CasADi fixes the options, and so the time that is left, when it builds."""
    discrete = np.isin(np.arange(program.solver.numel_in("x0")), places)
    options = {"discrete": discrete.tolist(), "bonmin": _OPTIONS | {"time_limit": budget.seconds_left()}}
    with SYMBOLIC_LOCK:
        return ca.nlpsol("mixed", "bonmin", program.solver.oracle(), QUIET_CASADI | options)
