"""Scenario MPC."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from drmpc._shared.checks import count, number, unknown_name
from drmpc._shared.types import Array, Json, Parameters, Values
from drmpc.control.controller import BaseController
from drmpc.control.plan import Plan, clock
from drmpc.control.planning_data import PlanningData, UsedRows, declare
from drmpc.control.scenario import sizing
from drmpc.control.scenario.diagnosis import explain
from drmpc.control.scenario.gain import checked_gain, gain_at
from drmpc.control.scenario.robust import Robust
from drmpc.control.scenario.scenarios import Scenarios, Widened
from drmpc.control.scenario.warm_start import WarmStart
from drmpc.control.solvers.linear.solver import Linear
from drmpc.control.solvers.nonlinear.solver import Nonlinear
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Budget, Solution, Task
from drmpc.modeling import ControlProblem, Draws, Policy, Uncertainty
from drmpc.modeling.description import text
from drmpc.risk.sets.base import AmbiguitySet

POLICIES = ("shared", "feedback", "recourse")
SOLVERS = ("auto", "sqp", "ipopt")


class ScenarioMPC(BaseController):
    """Minimises the mean cost over sampled scenarios, with every constraint held in each of them.

    `policy` is "shared" (one input sequence), "feedback" (u = v + gain (x - mean x), by default with the LQR
    gain at the first state) or "recourse" (only the first input is shared). Without `uncertainty` it is
    nominal MPC.

    Give the number of `scenarios`, or a `risk` and `confidence` to choose it from. `weights` weigh their
    costs, `fresh` draws new ones at each step, and `discard` drops the constraints of that many costliest
    ones. `time_limit` in seconds and `max_iterations` bound each call of `plan`. `solver` is "auto" (SQP, and
    IPOPT if that fails), "sqp" or "ipopt".

    `robust_cost` minimises the worst mean over an ambiguity set on the scenarios' draws. `robust_cvar` holds
    each row's worst CVaR at level `cvar_risk` at or below 0, instead of the row in every scenario.
    `extra_scenarios` are further points, such as draws of a wider uncertainty, to which the worst case may
    move mass.
    """

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty | None = None,
        *,
        scenarios: int | None = None,
        policy: str = "shared",
        gain: Any = None,
        weights: Any = None,
        fresh: bool = False,
        risk: float | None = None,
        confidence: float = 0.99,
        discard: int = 0,
        robust_cost: AmbiguitySet | None = None,
        robust_cvar: AmbiguitySet | None = None,
        cvar_risk: float = 0.05,
        extra_scenarios: Uncertainty | tuple[Uncertainty, int] | None = None,
        time_limit: float | None = None,
        max_iterations: int | None = None,
        solver: str = "auto",
        seed: int | None = 0,
    ) -> None:
        if not isinstance(problem, ControlProblem):
            raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(problem).__name__}")
        if not isinstance(uncertainty, Uncertainty | None):
            raise TypeError(
                f"uncertainty must be a drmpc.Uncertainty or None, got {type(uncertainty).__name__}"
            )
        for name, value, known in (("policy", policy, POLICIES), ("solver", solver, SOLVERS)):
            if value not in known:
                raise ValueError(f"{name}: {unknown_name(value, known)}")
        if gain is not None and policy != "feedback":
            raise ValueError("gain is used only with policy='feedback'")
        self.problem, self.uncertainty, self.policy = problem, uncertainty, policy
        self.gain = None if gain is None else checked_gain(problem, gain)
        self.discard = count("discard", discard, least=0)
        self.time_limit = np.inf if time_limit is None else number("time_limit", time_limit, above=0)
        self.max_iterations = np.inf if max_iterations is None else count("max_iterations", max_iterations)
        self.scenarios = sizing.given_count(uncertainty, scenarios, weights)
        if risk is not None:
            if scenarios is not None or weights is not None or uncertainty is None:
                raise ValueError(
                    "risk chooses the count: give it an uncertainty, and no scenarios or weights"
                )
            self.scenarios = sizing.count_for_risk(
                problem, uncertainty, policy, risk, confidence, self.discard
            )
        if self.discard >= self.scenarios:
            raise ValueError(f"discard must be below the {self.scenarios} scenarios, got {self.discard}")
        self._stages = Stages.of(problem, policy != "shared")
        sizing.check_size(self._stages, policy, self.scenarios)
        self._samples = Scenarios(problem, uncertainty or Uncertainty(), self.scenarios, weights, fresh, seed)
        self._scenarios = (
            self._samples if extra_scenarios is None else Widened(self._samples, extra_scenarios)
        )
        self._drawn = set() if uncertainty is None else {*uncertainty.constant, *uncertainty.per_step}
        self._check_known("the problem's profiles", problem.profiles)
        self._robust = None
        if robust_cost is not None or robust_cvar is not None:
            self._robust = Robust(robust_cost, robust_cvar, cvar_risk)
            self._robust.check(policy, solver, self.discard, self._scenarios.at(0), self._scenarios.weights)
        elif extra_scenarios is not None:
            raise ValueError("extra_scenarios are used only with robust_cost or robust_cvar")
        self._nonlinear = Nonlinear("sqp" if self._robust else solver)
        is_linear = policy != "recourse" and solver != "ipopt" and self._stages.matrices is not None
        self._linear = Linear(self._stages) if is_linear and not self._robust else None
        self.planning_data = self._used_rows()

    def _check_known(self, argument: str, names: Mapping[str, Any]) -> None:
        if both := sorted(self._drawn.intersection(names)):
            raise ValueError(
                f"{argument} and the uncertainty both set {both}, and a draw would replace the known value. "
                "Use two parameters, a forecast and its error, and add them in the model"
            )

    def __repr__(self) -> str:
        return (
            f"ScenarioMPC(policy={self.policy!r}, scenarios={self.scenarios}, horizon={self.problem.horizon})"
        )

    def _used_rows(self) -> PlanningData:
        """Every recorded row that can ever influence a plan, so that a certifier can hold the others out."""
        data = () if self.uncertainty is None else (UsedRows(self.uncertainty, self._samples.rows),)
        wide = self._scenarios
        return (*data, UsedRows(wide.source, wide.extra.rows)) if isinstance(wide, Widened) else data

    def settings(self) -> dict[str, Json]:
        own: dict[str, Json] = {"scenarios": self.scenarios, "policy": self.policy}
        if self.uncertainty is not None:
            own["uncertainty"] = text(self.uncertainty)
        return super().settings() | own

    def draws(self, step: int = 0) -> Draws:
        """The scenarios of the plan at `step`. `plan.support` and `plan.discarded` index them."""
        return self._scenarios.at(count("step", step, least=0))

    def plan(
        self,
        x: Any,
        *,
        previous: Plan | None = None,
        parameters: Mapping[str, Any] | None = None,
        backoff: Any = None,
        guess: Plan | None = None,
    ) -> Plan:
        """Plan from the state `x`; see `Controller.plan`. `guess` is an earlier plan of this same step."""
        budget = Budget(time.perf_counter() + self.time_limit, self.max_iterations)
        problem, weights = self.problem, self._scenarios.weights
        x = problem.model.states.flatten("x", x)
        step, last_input = clock(problem, previous)
        if guess is not None and not isinstance(guess, Plan):
            raise TypeError(f"guess must be a Plan of this step, got {type(guess).__name__}")
        if guess is not None and previous is None:
            step, last_input = guess.step, guess.last_input
        known = problem.parameters_at(step, overrides=parameters)
        if parameters:
            self._check_known("parameters", parameters)
        start = self._warm_start(guess or previous, x, last_input, known)
        w = start.shifted(weights) if guess is None else start.w
        draws, backoff = self._scenarios.at(step), problem.backoff_array(backoff)
        task = Task(
            self._stages, self.policy, x, last_input, known, draws, weights, backoff, start.gain, budget
        )
        solution = self._solve(task, w, start, persist=guess is None)
        if self.discard:
            task, solution = self._discard(task, solution, start)
        return self._as_plan(task, solution, step, start if solution.usable else replace(start, w=w))

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        return self.plan(x, previous=previous, parameters=parameters, backoff=backoff, guess=guess)

    def _discard(self, task: Task, solution: Solution, start: WarmStart) -> tuple[Task, Solution]:
        """Drop the costliest scenario's constraints and solve again, one scenario at a time."""
        for _ in range(self.discard):
            costliest = _costliest(solution, len(self.problem.rows))
            if costliest is None or not task.budget.allows():
                break
            relaxed = replace(task, discarded=(*task.discarded, costliest))
            again = self._solve(
                relaxed, solution.w, replace(start, substeps=solution.substeps), persist=False
            )
            if solution.usable and not again.usable:
                break
            task, solution = relaxed, again
        return task, solution

    def _warm_start(self, earlier: Plan | None, x: Array, last_input: Array, known: Array) -> WarmStart:
        start = None if earlier is None else earlier.warm_start
        shape, model = (self._stages.m, self.problem.horizon + 1), self.problem.model
        if isinstance(start, WarmStart) and start.fits(self.policy, shape, len(self._scenarios.weights)):
            if self.gain is None and model.refines:
                return start
            gain = start.gain if self.gain is None else self.gain
            return replace(start, gain=gain, substeps=start.substeps if model.refines else model.substeps)
        gain = (
            gain_at(self.problem, self.gain, x, last_input, known[0]) if self.policy == "feedback" else None
        )
        return WarmStart(self.policy, None, model.substeps, False, gain)

    @np.errstate(all="ignore")  # Overflow and NaN end in a status.
    def _solve(self, task: Task, w: Array | None, start: WarmStart, persist: bool) -> Solution:
        if self._linear is not None and (solution := self._linear.solve(task, w)):
            return solution
        guess = None if w is None else task.conform(np.repeat(w, task.count // w.shape[2], axis=2))

        def solve(task: Task, last: Solution | None) -> Solution:
            if last is None:
                return self._nonlinear.solve(task, guess, start.substeps, start.curved, persist)
            return self._nonlinear.solve(task, last.w, last.substeps, last.curved, persist)

        return solve(task, None) if self._robust is None else self._robust.solve(task, start.cuts, solve)

    def _as_plan(self, task: Task, solution: Solution, step: int, start: WarmStart) -> Plan:
        problem, stages, model = self.problem, self._stages, self.problem.model
        policy, message = None, solution.message
        support = tuple(solution.multiplier_sums.nonzero()[0].tolist())
        if solution.usable:
            w = solution.w
            mean = w @ task.weights if w.shape[2] > 1 else w[:, :, 0]
            states, inputs = mean[: stages.nx].T.copy(), mean[stages.n :, :-1].T.copy()
            inputs = np.minimum(np.maximum(inputs, problem.input_lower), problem.input_upper)
            policy = Policy(inputs, task.gain, None if task.gain is None else states)
        else:
            states, message = np.full((problem.horizon + 1, model.nx), np.nan), explain(task, solution)
        return Plan(
            problem=problem,
            x=task.x,
            status=solution.status,
            policy=policy,
            step=step,
            last_input=task.last_input,
            parameters=task.known,
            backoff=dict(zip(problem.rows, task.backoff, strict=True)),
            states=states,
            cost=solution.cost,
            message=message,
            margins=solution.margins,
            scope="first_step" if self.policy == "recourse" else "plan",
            substeps=solution.substeps,
            support=support,
            discarded=task.discarded,
            iterations=task.budget.used,
            solver=solution.solver,
            planning_data=declare(self.planning_data),
            draws=task.draws,
            warm_start=start.after(solution, model.accuracy),
        )


def _costliest(solution: Solution, rows: int) -> int | None:
    """The scenario whose constraints cost most, or that stands in the way of a plan."""
    if solution.usable:
        return int(solution.multiplier_sums.argmax()) if solution.multiplier_sums.any() else None
    culprit = solution.culprit
    return culprit.scenario if culprit and culprit.row < rows else None
