"""Scenario MPC."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from drmpc._checks import Array, count, number, unknown_name
from drmpc.control.counts import scenario_count
from drmpc.control.diagnosis import explain
from drmpc.control.feedback import checked_gain, gain_at
from drmpc.control.plan import Plan, clock
from drmpc.control.scenarios import Scenarios
from drmpc.control.solvers.linear import Linear
from drmpc.control.solvers.nonlinear import Nonlinear
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Budget, Solution, Task
from drmpc.control.warm_start import WarmStart
from drmpc.modeling import ControlProblem, Draws, Policy, Uncertainty
from drmpc.modeling._interpreter import Integers

POLICIES = ("shared", "feedback", "recourse")
SOLVERS = ("auto", "sqp", "ipopt")
DEFAULT_SCENARIOS = 20
MAX_DECISIONS = 2_000
MAX_NODE_VALUES = 250_000_000


class ScenarioMPC:
    """Minimises the mean cost over sampled scenarios, with every constraint held in each of them.

    `policy` is "shared" (one input sequence), "feedback" (u = v + gain (x - mean x), by default with the LQR
    gain at the first state) or "recourse" (only the first input is shared). Without `uncertainty` it is
    nominal MPC.

    Give the number of `scenarios`, or a `risk` and `confidence` to choose it from. `weights` weigh their
    costs, `fresh` draws new ones at each step, and `discard` drops the constraints of that many costliest
    ones. `time_limit` in seconds and `max_iterations` bound each call of `plan`. `solver` is "auto" (SQP, and
    IPOPT if that fails), "sqp" or "ipopt".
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
        self.scenarios = self._count(scenarios, weights, risk, confidence)
        if self.discard >= self.scenarios:
            raise ValueError(f"discard must be below the {self.scenarios} scenarios, got {self.discard}")
        self._stages = Stages.of(problem, policy != "shared")
        self._check_size()
        self._scenarios = Scenarios(
            problem, uncertainty or Uncertainty(), self.scenarios, weights, fresh, seed
        )
        self._drawn = set() if uncertainty is None else {*uncertainty.constant, *uncertainty.per_step}
        self._check_known("the problem's profiles", problem.profiles)
        self._nonlinear = Nonlinear(solver)
        is_linear = policy != "recourse" and solver != "ipopt" and self._stages.matrices is not None
        self._linear = Linear(self._stages) if is_linear else None

    def _count(self, scenarios: int | None, weights: Any, risk: float | None, confidence: float) -> int:
        if risk is not None:
            if scenarios is not None or weights is not None or self.uncertainty is None:
                raise ValueError(
                    "risk chooses the number of scenarios: give it an uncertainty, and no scenarios or "
                    "weights"
                )
            if self.policy == "recourse":
                raise ValueError(
                    "risk cannot choose the scenarios under recourse, whose decisions grow with them"
                )
            decisions = self.problem.horizon * self.problem.model.nu
            needed = scenario_count(
                risk=risk, confidence=confidence, decisions=decisions, discard=self.discard
            )
            if (rows := self.uncertainty.row_counts.get("scenario", needed)) < needed:
                raise ValueError(f"risk={risk} takes {needed} scenarios, but only {rows} rows are recorded")
            return needed
        if scenarios is None:
            rows = (self.uncertainty or Uncertainty()).row_counts.get("scenario", DEFAULT_SCENARIOS)
            scenarios = min(rows, DEFAULT_SCENARIOS) if weights is None else np.size(weights)
        total = count("scenarios", scenarios)
        return 1 if self.uncertainty is None else total

    def _check_size(self) -> None:
        stages = self._stages
        if self.policy != "recourse" and stages.horizon * stages.nu > MAX_DECISIONS:
            raise ValueError(
                f"horizon × inputs is limited to {MAX_DECISIONS:,}, got {stages.horizon * stages.nu:,}"
            )
        per_node = stages.m + len(stages.names) + 2 * self.problem.model.np
        if stages.matrices is None or self.policy == "recourse":
            per_node = 3 * stages.width + 2 * stages.m**2
        if (most := MAX_NODE_VALUES // (per_node * (stages.horizon + 1))) < self.scenarios:
            raise ValueError(
                f"scenarios is limited to {most:,} for a problem of this size, got {self.scenarios:,}"
            )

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

    @property
    def planning_data(self) -> tuple[tuple[Uncertainty, dict[str, Integers]], ...]:
        """Every recorded row that can ever influence a plan, so that a certifier can hold the others out."""
        return () if self.uncertainty is None else ((self.uncertainty, dict(self._scenarios.rows)),)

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
        if isinstance(start, WarmStart) and start.fits(self.policy, shape, self.scenarios):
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
        return self._nonlinear.solve(task, guess, start.substeps, start.curved, persist)

    def _as_plan(self, task: Task, solution: Solution, step: int, start: WarmStart) -> Plan:
        problem, stages, model = self.problem, self._stages, self.problem.model
        policy, message = None, solution.message
        support = tuple(solution.pressure.nonzero()[0].tolist())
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
            warm_start=start.after(solution, model.accuracy),
        )


def _costliest(solution: Solution, rows: int) -> int | None:
    """The scenario whose constraints cost most, or that stands in the way of a plan."""
    if solution.usable:
        return int(solution.pressure.argmax()) if solution.pressure.any() else None
    culprit = solution.culprit
    return culprit.scenario if culprit and culprit.row < rows else None
