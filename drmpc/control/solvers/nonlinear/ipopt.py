"""The solver "ipopt", which is also the last resort of "auto"."""

import math

import numpy as np

from drmpc._shared.cache import Cache
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.confirmation import confirmed
from drmpc.control.solvers.iterate import Iterate, Step
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.control.solvers.nlp_calls import QUIET_CASADI, QUIET_IPOPT, raise_if_interrupted
from drmpc.control.solvers.nonlinear.ipopt_program import (
    IpoptProgram,
    Units,
    build_program,
    program_arguments,
    program_key,
)
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.refinement import refined
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task

_NAME = "ipopt"
_KEPT_PROGRAMS = 2  # They are large, and a closed loop seldom moves between more numbers of substeps.
_GAP_TOLERANCE = 1e-7  # Relative, on what IPOPT calls a solution.
_ACTIVE = 1e-6  # An interior point leaves an active row up to this share of its scale inside its limit.
_COST_TOLERANCE = 1e-7  # Relative, on how far the user's own cost may lie above that of the epigraph program.
_MOST_LOG_RESCALING = math.log(100)  # Units that are further off cost the result its digits.
_FALLBACK_SECONDS = 5.0
_FALLBACK_SECONDS_PER_SCENARIO = 0.1
_FALLBACK_SUBSTEPS = 64  # IPOPT's program has every substep written out.
_OPTIONS = QUIET_IPOPT | {
    "tol": 1e-10,
    "constr_viol_tol": 1e-10,
    "acceptable_constr_viol_tol": 1e-10,
    "bound_relax_factor": 0.0,
    "max_iter": 500,
}


class IpoptSolver:
    """Builds each program on first use."""

    @staticmethod
    def refusal(structure: Structure) -> str | None:
        return "it takes neither robust_cost nor robust_cvar" if structure.has_mixtures else None

    def __init__(self, structure: Structure) -> None:
        self._programs: Cache[tuple[object, ...], IpoptProgram] = Cache(_KEPT_PROGRAMS)

    def solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        def attempt(task: Task, start: Start) -> Solution:
            return self.attempt(task, start, budget)

        return confirmed(attempt(task, start), task, budget, attempt)

    def attempt(self, task: Task, start: Start, budget: Budget) -> Solution:
        """The outcome from one start."""
        w = start.guess(task)
        if w is None:
            w = task.constant_guess()
        return refined(task, w, start.substeps, lambda first: self._run(first, budget), cold=True)

    def _run(self, start: Iterate, budget: Budget) -> Solution:
        if start.task.stages.has_epigraph:
            solution = self._run_lifted(start, budget)
            if solution.status is not Status.FAILED:
                return solution
        return self._call(start, budget, lifts=False)

    def _run_lifted(self, start: Iterate, budget: Budget) -> Solution:
        """Solve the epigraph program, and again if the start's units prove unfit for the result."""
        solution = self._call(start, budget, lifts=True)
        if solution.status is Status.INFEASIBLE or not budget.allows():
            return solution
        end = Iterate.at(start.task, solution.w, start.substeps)
        if not end.is_finite:
            return solution
        rescaling = np.abs(np.log(Units.at(end).w / Units.at(start).w)).max()
        if rescaling < _MOST_LOG_RESCALING:
            return solution
        again = self._call(end, budget, lifts=True)
        if solution.usable:
            return again if again.cost < solution.cost else solution
        return solution if again.status is Status.FAILED else again

    def _call(self, start: Iterate, budget: Budget, *, lifts: bool) -> Solution:
        stages = start.task.stages
        with IPOPT_LOCK:
            program = self._program(start, budget, lifts=lifts)
            units, heights = program.scaled_at(start)
            arguments = program_arguments(start, units, heights)
            found = program.solver(**arguments)
            statistics = program.solver.stats()
            w = program.expand(found["x"], arguments["p"]).full()
            duals = found["lam_g"].full().ravel()
        raise_if_interrupted(statistics)
        reason = statistics["return_status"]
        budget.used += statistics.get("iter_count", 0)

        change = w - start.point[: stages.m]
        end = start.moved(change)
        if lifts and statistics["success"] and not end.is_feasible(_GAP_TOLERANCE, ROUND_OFF):
            # At an optimum of 0, as a norm has, the gaps are no smaller than the states.
            end = Iterate.at(start.task, start.task.simulated(end.w, end.substeps), end.substeps)
        claimed = float(found["f"])
        is_tight = not lifts or end.cost / units.cost <= claimed + _COST_TOLERANCE * (1 + abs(claimed))
        if statistics["success"] and is_tight and end.is_feasible(_GAP_TOLERANCE, ROUND_OFF):
            row_duals = duals[len(duals) - start.shift.size :].reshape(start.shift.shape, order="F")
            keys = np.flatnonzero(end.values[stages.rows] + end.shift > -_ACTIVE * units.rows)
            multipliers = np.abs(units.cost * row_duals / units.rows).ravel()[keys]
            return end.solution(Status.SOLVED, _NAME, Step(change, keys, multipliers, 0.0))
        is_infeasible = reason == "Infeasible_Problem_Detected" and not end.is_feasible(ROUND_OFF, ROUND_OFF)
        status = Status.INFEASIBLE if is_infeasible else Status.FAILED
        if not budget.allows():
            status = Status.OUT_OF_BUDGET
        return end.solution(status, _NAME, message=f"IPOPT ended with {reason}")

    def _program(self, start: Iterate, budget: Budget, *, lifts: bool) -> IpoptProgram:
        def build() -> IpoptProgram:
            options = QUIET_CASADI | {"ipopt": self._options(start.task, budget)}
            return build_program(start.task, start.substeps, options, lifts=lifts)

        if budget.limited:  # CasADi fixes the options, and so what is left of the budget, when it builds.
            return build()
        return self._programs.get((*program_key(start.task, start.substeps), lifts), build)

    def _options(self, task: Task, budget: Budget) -> dict[str, object]:
        options: dict[str, object] = dict(_OPTIONS)
        if budget.iterations < math.inf:
            options["max_iter"] = max(int(budget.iterations) - budget.used, 0)
        if budget.deadline < math.inf:
            options["max_wall_time"] = budget.seconds_left()
        return options


class IpoptFallback(IpoptSolver):
    """IPOPT for a user who did not ask for it, and so must not be kept waiting for long."""

    def _call(self, start: Iterate, budget: Budget, *, lifts: bool) -> Solution:
        most_substeps = max(_FALLBACK_SUBSTEPS, start.task.stages.problem.model.substeps)
        if not start.is_finite or start.substeps > most_substeps:
            return start.solution(Status.FAILED, _NAME, message="IPOPT could not start from here")
        return super()._call(start, budget, lifts=lifts)

    def _options(self, task: Task, budget: Budget) -> dict[str, object]:
        seconds = _FALLBACK_SECONDS + _FALLBACK_SECONDS_PER_SCENARIO * task.count
        return super()._options(task, budget) | {"max_cpu_time": seconds}
