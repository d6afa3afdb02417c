"""Starts the compiled SQP of `compiled.sqp`, gives it the subproblems that are in Python, and reads its outcome."""

import time
from collections.abc import Callable

import numpy as np

from drmpc._shared.per_thread import PerThread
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
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.nonlinear.adjoint_hessian import LEAST_VARIABLES, adjoint_hessian
from drmpc.control.solvers.nonlinear.condensed import CondensedSteps
from drmpc.control.solvers.nonlinear.kinks.lifted import Lifted
from drmpc.control.solvers.nonlinear.kinks.node import LiftedNode
from drmpc.control.solvers.nonlinear.minimax import Minimax
from drmpc.control.solvers.nonlinear.recourse import Recourse
from drmpc.control.solvers.nonlinear.workspace import Workspace
from drmpc.control.solvers.protocol import Start
from drmpc.control.solvers.refinement import ROUGH
from drmpc.control.solvers.solution import NO_MULTIPLIERS, Solution, step_multipliers
from drmpc.control.solvers.task import Task

NO_BOTTOM = "the cost falls without end; bound the inputs or give them a cost"
_NAME = "sqp"
# Values. Only the newest workspace with more is kept, so a sweep over scenarios piles none up.
_LARGE = 2_000_000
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
        self.workspace = workspace
        self._is_large = workspace.size * stages.width >= _LARGE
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
        own: PerThread[SQP] = task.stages.working_memory
        key = (len(task.weights), task.policy, task.mixtures is None)
        sqp = own.kept.get(key)
        if sqp is None:
            own.kept = {key: other for key, other in own.kept.items() if not other._is_large}
            sqp = own.keep(key, SQP(Workspace(task)))
        sqp.workspace.load(task)
        sqp._lifted = None
        if sqp._condensed is None:
            sqp._recourse = Recourse(task)
        else:
            sqp._condensed.begin()
        return sqp

    def run(self, start: Start, budget: Budget) -> Solution:
        """The outcome from a `start` that has a w."""
        task = self.workspace.task
        w, margins, sums = task.new_outcome()
        guess = start.w
        assert guess is not None
        if guess.shape != w.shape:
            guess = guess.repeat(task.count, axis=2)
        outcome, iterations, cost, error, curved = loop.solve(
            self._run,
            np.ascontiguousarray(guess).reshape(len(w), -1),
            start.conforms,
            task.x,
            task.last_input,
            start.substeps,
            start.curved,
            budget.deadline,
            float(budget.iterations - budget.used),
            w,
            margins,
            sums,
        )
        budget.used += iterations
        if outcome > ends.FEASIBLE_IN_BUDGET:
            return self._failure(outcome)._replace(curved=curved)
        status, message = _OUTCOMES[outcome]
        conclusive = outcome == ends.SOLVED and self._lifted is not None and self._lifted.is_convex
        by_step = self._step_multipliers() if task.stages.bound_rows else NO_MULTIPLIERS
        progress = self._progress() if outcome == ends.FEASIBLE_IN_BUDGET else None
        found = (w, start.substeps, cost, margins, sums)
        return Solution(status, _NAME, *found, None, message, conclusive, error, curved, by_step, progress)

    def step_from(self, iterate: Iterate, room: Array, damping: float) -> Step:
        """One step of the QP that takes each kink for its present piece, with the cost's Hessian."""
        step = self._step
        step.origin = self._run.iterate
        self.workspace.put_iterate(iterate, step.origin)
        step.room[:] = room
        step.damping = damping
        failure = self._run.propose(COST_HESSIAN)
        if failure != PROPOSED:
            raise QPFailure(CAUSES.get(failure) or self._cause)
        return self.workspace.step(step)

    def _step_multipliers(self) -> Array:
        task = self.workspace.task
        step = self._step
        actives = step.actives if self._run.has_step else 0
        return step_multipliers(task.stages, step.keys[:actives], task.count, step.multipliers[:actives])

    def _progress(self) -> Array | None:
        """The latest iterate, if the run went back to an earlier one."""
        run = self._run
        if not run.went_back:
            return None
        latest = run.recent[(run.kept - 1) % RECENT]
        return latest.reshape(len(latest), -1, self.workspace.task.count).copy()

    def _failure(self, outcome: int) -> Solution:
        if outcome == ends.LEAST_VIOLATION:
            return self._infeasible()
        if outcome == ends.NO_STEP:
            return self._end(Status.FAILED, CAUSES.get(self._run.failure) or self._cause)
        return self._end(*_OUTCOMES[outcome])

    def _end(self, status: Status, message: str = "") -> Solution:
        """The last iterate, which is no plan."""
        run = self._run
        step = self.workspace.step(self._step) if run.has_step else None
        return self.workspace.iterate(run.iterate).solution(status, _NAME, step, message)

    def _infeasible(self) -> Solution:
        task = self.workspace.task
        stages = task.stages
        run = self._run
        if self.workspace.iterate(run.iterate).is_feasible(ROUND_OFF, ROUND_OFF):
            return self._end(Status.FAILED, NO_ROOM)
        # Where the first linearisation foresaw the outcome, the problem is as good as linear and so convex.
        is_close = abs(run.first_shortfall - run.violation) < _FORESEEN_SHARE * run.violation
        was_foreseen = is_close and run.elastic_steps <= _FORESEEN_STEPS
        # So it is where only the first step is in conflict, whatever the plant does later.
        steps = self.workspace.step(self._step).keys % self.workspace.size // task.count
        is_immediate = bool((steps <= 1).all())
        is_convex = stages.is_linear_quadratic or (self._lifted is not None and self._lifted.is_convex)
        conclusive = is_convex or ((was_foreseen or is_immediate) and stages.rows_are_linear)
        return self._end(Status.INFEASIBLE)._replace(conclusive=conclusive)

    # The hooks

    def _answer(self, find: Callable[[Iterate, Array | None], Step]) -> int:
        """Propose the step that a subproblem in Python finds from the origin, with the rows' room."""
        step = self._step
        try:
            found = find(self.workspace.iterate(step.origin), step.room if step.room.any() else None)
        except (QPFailure, np.linalg.LinAlgError) as failure:
            self._cause = str(failure)
            return FAILED_IN_PYTHON
        self.workspace.put_step(found, step)
        return PROPOSED

    def _propose_on_tree(self, kind: int) -> int:
        step = self._step
        hessian = Hessian(step.origin.values, self.workspace.task.stages.patterns.hessian)
        if kind == EXACT_HESSIAN:
            hessian = Hessian(step.exact_entries, step.exact_pattern.pattern())
        return self._answer(lambda origin, room: self._recourse.step(origin, hessian, room, step.damping))

    def _propose_lifted(self, is_curved: int) -> int:
        lifted = self._lifted = self._lifted or Lifted(self.workspace)
        # Differences across a kink of the model would pass for curvature.
        last = self.workspace.step(self._step) if is_curved and lifted.node.has_smooth_dynamics else None
        return self._answer(lambda origin, room: lifted.step(origin, last, room, self._step.damping))

    def _differentiate_first(self, argument: int) -> int:
        """The exact Hessian takes much memory, which most problems never need."""
        self._run.differentiate = bound(differentiate, self.workspace.new_curvature(self._step))
        return self._run.differentiate(argument)

    def _differentiate_in_reverse(self, _: int) -> int:
        workspace = self.workspace
        hessian = adjoint_hessian(workspace.iterate(self._step.origin), workspace.step(self._step))
        workspace.put_hessian(hessian, self._step)
        return 0

    def _crosses_kink(self, _: int) -> int:
        origin = self.workspace.iterate(self._step.origin)
        return LiftedNode.of(origin.task.stages).crosses_kink(origin, self._step.change)

    def _straddles_kink(self, _: int) -> int:
        workspace = self.workspace
        return workspace.straddles_kink(workspace.iterate(self._step.origin), workspace.step(self._step))

    def _is_rough(self, _: int) -> int:
        iterate = self.workspace.iterate(self._run.iterate)
        error = iterate.task.discretisation_error(iterate.w, iterate.substeps)
        return error > ROUGH * iterate.task.stages.problem.model.accuracy
