"""Starts the compiled SQP of `compiled.sqp`, gives it the subproblems that are in Python, and reads its outcome."""

import time
from collections.abc import Callable

import numpy as np

from drmpc._shared.structs import bound
from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import RAN_OUT, Budget
from drmpc.control.solvers.compiled import run as ends
from drmpc.control.solvers.compiled import sqp as loop
from drmpc.control.solvers.compiled.curvature import differentiate, differentiate_mean
from drmpc.control.solvers.compiled.line_search import LineSearch, search_line
from drmpc.control.solvers.compiled.nodes import COST_HESSIAN, EXACT_HESSIAN
from drmpc.control.solvers.compiled.outcomes import CAUSES, FAILED_IN_PYTHON, NO_ROOM, PROPOSED, QPFailure
from drmpc.control.solvers.compiled.run import RECENT, Run
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.iterate import Hessian, Iterate, Step, outcome_arrays
from drmpc.control.solvers.nonlinear.adjoint_hessian import LEAST_VARIABLES, adjoint_hessian
from drmpc.control.solvers.nonlinear.condensed import CondensedSteps
from drmpc.control.solvers.nonlinear.kinks.lifted import Lifted
from drmpc.control.solvers.nonlinear.kinks.node import LiftedNode
from drmpc.control.solvers.nonlinear.minimax import Minimax
from drmpc.control.solvers.nonlinear.recourse import Recourse
from drmpc.control.solvers.nonlinear.workspace import Workspace
from drmpc.control.solvers.refinement import ROUGH
from drmpc.control.solvers.solution import USABLE, Solution
from drmpc.control.solvers.task import Task

NO_BOTTOM = "the cost falls without end; bound the inputs or give them a cost"
_NAME = "sqp"
_NANOSECONDS = 1e9
_NEAR_ITERATIONS = 10  # After a longer run, the next tries the mean scenario's curvature again.
_FORESEEN_STEPS = 4  # The first elastic step foresaw the end if it came within so many steps, and this share.
_FORESEEN_SHARE = 0.5
_OUTCOMES = {
    ends.SOLVED: (Status.SOLVED, ""),
    ends.AT_KINK: (Status.FEASIBLE, "steps stalled, as they do at a kink such as fabs or fmax"),
    ends.FEASIBLE_IN_BUDGET: (Status.FEASIBLE, RAN_OUT),
    ends.OUT_OF_BUDGET: (Status.OUT_OF_BUDGET, "the budget ran out before any plan met the constraints"),
    ends.START_NOT_FINITE: (
        Status.FAILED,
        "the model, a cost or a constraint is not finite at the start; check the units of x",
    ),
    ends.TOO_COARSE: (Status.FAILED, "the discretisation is too coarse"),
    ends.NO_CONVERGENCE: (Status.FAILED, f"no convergence in {loop.MAX_ITERATIONS} iterations"),
    ends.STALLED: (Status.FAILED, "the line search stalled"),
    ends.NO_BOTTOM: (Status.FAILED, NO_BOTTOM),
}


class SQP:
    """The runs in one workspace. Get it with `of`."""

    # Of the present run
    _recourse: Recourse
    _lifted: Lifted | None
    _cause: str  # Of the last failure in Python

    def __init__(self, workspace: Workspace) -> None:
        task = workspace.task
        stages = task.stages
        is_small = len(stages.involved) < LEAST_VARIABLES
        self._workspace = workspace
        self._step = workspace.new_proposal(task.count)
        self._search = LineSearch(
            nodes=workspace.nodes, step=self._step, filter=np.zeros((loop.MAX_ITERATIONS, 2))
        )
        self._run = Run(
            nodes=workspace.nodes,
            step=self._step,
            search=self._search,
            propose_lifted=self._propose_lifted,
            differentiate=self._differentiate_first if is_small else self._differentiate_in_reverse,
            search_line=bound(search_line, self._search),
            crosses_kink=self._crosses_kink,
            straddles_kink=self._straddles_kink,
            is_rough=self._is_rough,
            clock=lambda _: time.perf_counter_ns(),
            is_linear_quadratic=stages.is_linear_quadratic,
            is_smooth=stages.is_smooth,
            has_cost=stages.has_cost,
            has_epigraph=stages.has_epigraph,
            refines=stages.problem.model.refines,
            aim=np.zeros((stages.m, workspace.size)),
            moves=np.zeros(stages.m),
            recent=np.zeros((RECENT + 1, stages.m, workspace.size)),
        )
        self._run.iterate = workspace.new_point(workspace.size)
        self._run.spare = workspace.new_point(workspace.size)
        self._search.trial = workspace.new_point(workspace.size)
        self._condensed: CondensedSteps | None = None
        if task.policy.has_recourse:
            self._run.propose = self._propose_on_tree
        else:
            self._condensed = (CondensedSteps if task.mixtures is None else Minimax)(workspace, self._step)
            self._run.propose = self._condensed.propose
            self._search.fill_costate = self._condensed.fill_costate
            has_curvature = stages.is_smooth and not stages.is_linear_quadratic
            self._run.has_mean = has_curvature and task.count > 1 and task.mixtures is None
            if self._run.has_mean:
                curvature = workspace.new_mean_curvature(self._step)
                self._condensed.condensing.mean = curvature.mean
                self._run.differentiate_mean = bound(differentiate_mean, curvature)

    @staticmethod
    def of(task: Task) -> "SQP":
        """This thread's for the task, ready for a new run."""
        workspace = Workspace.of(task)
        sqp = workspace.users.get(SQP) or workspace.users.setdefault(SQP, SQP(workspace))
        assert isinstance(sqp, SQP)
        sqp._lifted = None
        if sqp._condensed is None:
            sqp._recourse = Recourse(task)
        else:
            sqp._condensed.begin()
        return sqp

    def run(self, w: Array, substeps: int, budget: Budget, expects_curvature: bool) -> Solution:
        """The outcome from the guess `w`. A run `expects_curvature` if the one before needed the exact Hessian."""
        run = self._run
        run.expects_curvature = expects_curvature
        run.deadline = budget.deadline * _NANOSECONDS
        run.most_iterations = budget.iterations - budget.used
        outcome = loop.solve(run, w.reshape(len(w), -1), substeps)
        budget.used += run.iterations
        if outcome == ends.LEAST_VIOLATION:
            return self._infeasible()
        if run.went_back:
            latest = run.recent[(run.kept - 1) % RECENT].reshape(w.shape).copy()
            return self._end(*_OUTCOMES[outcome])._replace(progress=latest)
        if outcome == ends.NO_STEP:
            return self._end(Status.FAILED, CAUSES.get(run.failure) or self._cause)
        return self._end(*_OUTCOMES[outcome], conclusive=outcome == ends.SOLVED and self._is_convex())

    def step_from(self, iterate: Iterate, room: Array, damping: float) -> Step:
        """One step of the QP that takes each kink for its present piece, with the cost's Hessian."""
        step = self._step
        step.origin = self._run.iterate
        self._workspace.put_iterate(iterate, step.origin)
        step.room[:] = room
        step.damping = damping
        failure = self._run.propose(COST_HESSIAN)
        if failure != PROPOSED:
            raise QPFailure(CAUSES.get(failure) or self._cause)
        return self._workspace.step(step)

    def _end(self, status: Status, message: str = "", *, conclusive: bool = False) -> Solution:
        run = self._run
        step = self._step
        workspace = self._workspace
        end = run.iterate
        curved = run.curved and (run.iterations <= _NEAR_ITERATIONS or not run.has_mean)
        if status not in USABLE:
            failed = workspace.iterate(end).solution(
                status, _NAME, workspace.step(step) if run.has_step else None, message
            )
            return failed._replace(curved=curved, conclusive=conclusive)
        actives = step.actives if run.has_step else 0
        w, margins, sums, by_step = outcome_arrays(workspace.task, end, step.keys, step.multipliers, actives)
        found = (w, workspace.nodes.substeps, end.cost, margins, sums)
        return Solution(status, _NAME, *found, None, message, conclusive, run.error, curved, by_step)

    def _is_convex(self) -> bool:
        return self._lifted is not None and self._lifted.is_convex

    def _infeasible(self) -> Solution:
        task = self._workspace.task
        stages = task.stages
        run = self._run
        if self._workspace.iterate(run.iterate).is_feasible(ROUND_OFF, ROUND_OFF):
            return self._end(Status.FAILED, NO_ROOM)
        # Where the first linearisation foresaw the outcome, the problem is as good as linear and so convex.
        is_close = abs(run.first_shortfall - run.violation) < _FORESEEN_SHARE * run.violation
        was_foreseen = is_close and run.elastic_steps <= _FORESEEN_STEPS
        # So it is where only the first step is in conflict, whatever the plant does later.
        steps = self._workspace.step(self._step).keys % self._workspace.size // task.count
        is_immediate = bool((steps <= 1).all())
        is_convex = stages.is_linear_quadratic or self._is_convex()
        conclusive = is_convex or ((was_foreseen or is_immediate) and stages.rows_are_linear)
        return self._end(Status.INFEASIBLE, conclusive=conclusive)

    # The hooks

    def _answer(self, find: Callable[[Iterate, Array | None], Step]) -> int:
        """Propose the step that a subproblem in Python finds from the origin, with the rows' room."""
        step = self._step
        try:
            found = find(self._workspace.iterate(step.origin), step.room if step.room.any() else None)
        except (QPFailure, np.linalg.LinAlgError) as failure:
            self._cause = str(failure)
            return FAILED_IN_PYTHON
        self._workspace.put_step(found, step)
        return PROPOSED

    def _propose_on_tree(self, kind: int) -> int:
        step = self._step
        hessian = Hessian(step.origin.values, self._workspace.task.stages.patterns.hessian)
        if kind == EXACT_HESSIAN:
            hessian = Hessian(step.exact_entries, step.exact_pattern.pattern())
        return self._answer(lambda origin, room: self._recourse.step(origin, hessian, room, step.damping))

    def _propose_lifted(self, is_curved: int) -> int:
        lifted = self._lifted = self._lifted or Lifted(self._workspace.task)
        # Differences across a kink of the model would pass for curvature.
        last = self._workspace.step(self._step) if is_curved and lifted.node.has_smooth_dynamics else None
        return self._answer(lambda origin, room: lifted.step(origin, last, room, self._step.damping))

    def _differentiate_first(self, argument: int) -> int:
        """The exact Hessian takes much memory, which most problems never need."""
        self._run.differentiate = bound(differentiate, self._workspace.new_curvature(self._step))
        return self._run.differentiate(argument)

    def _differentiate_in_reverse(self, _: int) -> int:
        workspace = self._workspace
        hessian = adjoint_hessian(workspace.iterate(self._step.origin), workspace.step(self._step))
        workspace.put_hessian(hessian, self._step)
        return 0

    def _crosses_kink(self, _: int) -> int:
        origin = self._workspace.iterate(self._step.origin)
        return LiftedNode.of(origin.task.stages).crosses_kink(origin, self._step.change)

    def _straddles_kink(self, _: int) -> int:
        workspace = self._workspace
        return workspace.straddles_kink(workspace.iterate(self._step.origin), workspace.step(self._step))

    def _is_rough(self, _: int) -> int:
        iterate = self._workspace.iterate(self._run.iterate)
        error = iterate.task.discretisation_error(iterate.w, iterate.substeps)
        return error > ROUGH * iterate.task.stages.problem.model.accuracy
