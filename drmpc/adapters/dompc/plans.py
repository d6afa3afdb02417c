"""A solution of a design's nonlinear program as a `Plan`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.following import History
from drmpc.adapters.dompc.notes import NO_RECOVERY, Notes
from drmpc.adapters.dompc.prediction import accurate_margins, predicted_margins, transitions
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.solution import NlpSolution
from drmpc.control import Plan, Status
from drmpc.modeling import ControlProblem
from drmpc.modeling.integer import rounded

# Loose, because do-mpc's first algebraic value stands at a collocation point just after the instant.
_SAME_ROOT = 1e-2


class AnotherRoot(ValueError):
    """The design and the rollouts solve the algebraic equations differently."""


@dataclass(frozen=True, eq=False)
class Solve:
    """What one solve of a design is asked.

    Attributes:
        design: The design.
        problem: What its plans are about.
        given: The nonlinear program's parameter vector.
        known: The model's parameters, (H + 1, np).
        step: The clock.
        backoff: (row, H).
        history: The episode so far, if the design's functions read the running controller.
    """

    design: DesignReader
    problem: ControlProblem
    given: Array
    known: Array
    step: int
    backoff: Array
    history: History | None = None

    def plan(self, inputs: Array | None, status: Status, **fields: Any) -> Plan:
        """`Plan.create` with all that follows from these."""
        nlp = self.design.nlp
        return Plan.create(
            self.problem,
            self.given[nlp.start],
            inputs,
            status,
            known=self.known,
            backoff=self.backoff,
            step=self.step,
            last_input=self.given[nlp.before],
            solver="do-mpc",
            memory=self.history,
            scope="first_step" if nlp.has_recourse else "plan",
            **fields,
        )


def as_plan(solve: Solve, solution: NlpSolution, *, is_recovery: bool = False) -> Plan:
    """The plan, with its notes. Its inputs are those of the first path through the scenario tree."""
    design = solve.design
    nlp = design.nlp
    iterations = solution.outcome.iterations
    if solution.status is not Status.SOLVED:
        cause = _broken_limit(design, solution, solve.known)
        message = f"do-mpc's solver ended with {solution.outcome.return_status}"
        return failed_plan(solve, solution.status, f"{message}: {cause}" if cause else message, iterations)
    paths = nlp.paths(solution)
    _check_root(design, solution, paths.inputs[0, 0], solve.known[0])
    predicted = transitions(design, solution, solve.known)
    replayed = slice(nlp.leaves) if nlp.has_recourse else slice(None)
    points = (values[:, replayed] for values in (predicted.x, predicted.u, predicted.p))
    plan = solve.plan(
        rounded(paths.inputs[:, 0], solve.problem.model.integer_mask),
        Status.SOLVED,
        states=paths.states.mean(axis=1),
        cost=solution.cost,
        margins=predicted_margins(design, predicted).max(axis=2),
        substeps=solve.problem.model.substeps_for(*points),
        iterations=iterations,
        warm_start=solution,
    )
    return replace(plan, annotate=Notes(design, plan, (NO_RECOVERY,) if is_recovery else ()))


def failed_plan(solve: Solve, status: Status, message: str, iterations: int = 0) -> Plan:
    """A plan without inputs."""
    plan = solve.plan(None, status, message=message, iterations=iterations)
    return replace(plan, annotate=Notes(solve.design, plan))


def unpredicted_plan(solve: Solve, inputs: Array, message: str) -> Plan:
    """A recovery from inputs that no solution predicts. Its states and margins are those of a nominal rollout."""
    plan = solve.plan(inputs, Status.RECOVERY, message=message)
    reached = np.isfinite(plan.states[:-1]).all(axis=1)
    points = (values[reached].T for values in (plan.states[:-1], inputs, solve.known[:-1]))
    plan = replace(plan, substeps=solve.problem.model.substeps_for(*points))
    plan = replace(plan, margins=accurate_margins(plan, solve.problem.horizon))
    return replace(plan, annotate=Notes(solve.design, plan, (f"do-mpc's solve failed, and {message}.",)))


def _check_root(design: DesignReader, solution: NlpSolution, u: Array, p: Array) -> None:
    """Rollouts on another root of the algebraic equations would certify another plant."""
    places = design.nlp.z[0, 0, 0]
    if not len(places):
        return
    model = design.problem.model
    scale = design.nlp.scaling[places]
    ours = model.observe(solution.given[design.nlp.start], u, p)
    theirs = solution.variables[places] * scale
    for name, place in model.algebraic.items():
        if not np.allclose(ours[name], theirs[place], rtol=_SAME_ROOT, atol=_SAME_ROOT * scale[place]):
            raise AnotherRoot(
                f"do-mpc has {name} = {theirs[place]}, but Newton's method reaches {ours[name]} from its "
                f"guess. Pass algebraic={{{name!r}: {theirs[place].round(6).tolist()}}}"
            )


def _broken_limit(design: DesignReader, solution: NlpSolution, known: Array) -> str:
    """The hard limit that the state breaks now, or else that the last iterate presses against."""
    problem = design.problem
    x = solution.given[design.nlp.start]
    inputs = rounded(design.nlp.paths(solution).inputs[:, 0], problem.model.integer_mask)
    hard = {row: limit for row, limit in enumerate(design.limits) if limit.penalty is None and limit.enforced}

    def is_broken(row: int, margin: float) -> bool:
        return problem.tolerances[row] < margin < np.inf

    now = problem.margins(x, inputs[0], x, known[0])
    for row, limit in hard.items():
        if limit.offset and limit.kind in ("bound", "nl_cons") and is_broken(row, now[row]):
            return f"the state already breaks {limit.name!r} by {now[row]:.3g} at step 0"
    if solution.status is not Status.INFEASIBLE or not np.isfinite(solution.variables).all():
        return ""
    # IPOPT keeps to bounds and gives up the dynamics, so the cause shows when its inputs are replayed.
    margins = accurate_margins(Plan.create(problem, x, inputs, known=known), problem.horizon)
    for index in range(problem.horizon):
        for row, limit in hard.items():
            step = index + limit.offset
            if step in limit.enforced and is_broken(row, margins[row, index]):
                return f"its last inputs break {limit.name!r} by {margins[row, index]:.3g} at step {step}"
    return ""
