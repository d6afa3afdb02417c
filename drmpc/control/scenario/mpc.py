"""Scenario MPC."""

import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count, number, unknown_name
from drmpc._shared.types import Array, Json, Parameters, Values
from drmpc.control.controller import BaseController
from drmpc.control.deadline import deadline_after
from drmpc.control.plan import Plan, clock, input_sequence, transit_after
from drmpc.control.planning_data import declare
from drmpc.control.scenario import sizing
from drmpc.control.scenario.discarding import solve_discarding
from drmpc.control.scenario.gain import RICCATI, checked_gain, checked_name, gain_at
from drmpc.control.scenario.gain_search import GainSearch
from drmpc.control.scenario.plans import as_plan, with_recovery
from drmpc.control.scenario.recovery.search import Recovery
from drmpc.control.scenario.robust import Cuts, Robust
from drmpc.control.scenario.scenarios import Sampled, Scenarios, Widened, checked_seed
from drmpc.control.scenario.warm_start import Solved, WarmStart
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.policies import POLICIES
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.registry import solver_type
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from drmpc.modeling import ControlProblem, Draws, Policy, Uncertainty
from drmpc.modeling.description import text
from drmpc.modeling.drawn_names import check_not_drawn
from drmpc.modeling.predictor import on_whole_state
from drmpc.modeling.state_error import EstimatedConstants
from drmpc.modeling.step_gains import step_gains
from drmpc.risk.sets.base import AmbiguitySet


class ScenarioMPC(BaseController):
    """Minimises the mean cost over sampled scenarios, with every constraint held in each of them.

    The same arguments give the same plan, and threads can share a controller. Each argument is a read-only
    attribute of the same name, where `scenarios` is the number in use and `weights` add up to 1.

    Args:
        problem: The model, costs and constraints.
        uncertainty: What the scenarios are drawn from. Without it this is nominal MPC.
        scenarios: How many. By default 20, or as many as there are weights, or all recorded rows if fewer.
        policy: "shared" for one input sequence, "feedback" for u = v + gain (x - mean x), or "recourse", under
            which the scenarios share only the first input.
        gain: The feedback policy's. "lqr", the default, is the LQR gain at the first state of a run. "riccati" is
            one for each step, renewed along each plan, that minds the constraints. Or give your own, (nu, nx)
            or (H, nu, nx).
        weights: Each scenario's weight in the cost. Constraints hold in all of them, whatever their weight.
        fresh: Whether each step has new scenarios, which `seed` and the clock fix.
        risk: In place of `scenarios`: the violation probability from which the scenario approach chooses them.
        confidence: The confidence that goes with `risk`.
        discard: The most scenarios whose constraints are dropped, costliest first. They stay in the cost.
        robust_cost: Minimise the worst mean cost over this ambiguity set on the scenarios' draws.
        robust_cvar: Hold each row's worst CVaR over this set at or below 0, instead of the row in every scenario.
        cvar_risk: The worst share of the scenarios, whose mean is the CVaR.
        extra_scenarios: Further points to which the worst case may move mass: an uncertainty, such as a wider
            one, or (uncertainty, count). By default there are as many as `scenarios`.
        time_limit: The seconds that one call of `plan` may take, recovery included. It can overrun by about
            one iteration.
        max_iterations: The iterations that one call of `plan` may take, recovery included.
        solver: "auto" for SQP with IPOPT as its fallback, "sqp" or "ipopt". Integer inputs need "auto", which
            searches with DAQP, HiGHS, enumeration or Bonmin, for at most 5 s unless `time_limit` is given.
        seed: Fixes the scenarios. With None, each new controller has others.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an argument is out of range, two cannot be combined, or the problem is too large.

    Example:
        >>> model = dr.Model.linear(1.0, 1.0, 1.0)  # x⁺ = x + u + w
        >>> problem = dr.ControlProblem(
        ...     model, horizon=5, stage_cost=lambda v: (v.x - 2) ** 2 + v.u**2, state_bounds={"x": (None, 1)}
        ... )
        >>> noise = dr.Uncertainty(constant={"w": [-0.1, 0.0, 0.1]})
        >>> mpc = dr.ScenarioMPC(problem, noise)
        >>> plan = mpc.plan([0.0])
        >>> plan.u.round(3)  # The worst scenario reaches the limit.
        array([0.9])
        >>> plan.support
        (2,)
        >>> mpc.plan([0.9], previous=plan).step
        1
        >>> weak = dr.ScenarioMPC(problem.replace(input_bounds={"u": (-1, 1)}), noise)
        >>> failed = weak.plan([3.0])
        >>> print(failed.solved, failed.recovery.u.round(3))
        False [-1.]
    """

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty | None = None,
        *,
        scenarios: int | None = None,
        policy: str = "shared",
        gain: str | ArrayLike | None = None,
        weights: ArrayLike | None = None,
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
        seed: int | np.random.Generator | None = 0,
    ) -> None:
        if not isinstance(problem, ControlProblem):
            raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(problem).__name__}")
        if not isinstance(uncertainty, Uncertainty | None):
            raise TypeError(
                f"uncertainty must be a drmpc.Uncertainty or None, got {type(uncertainty).__name__}"
            )
        if not isinstance(policy, str) or policy not in POLICIES:
            raise ValueError(f"policy: {unknown_name(policy, POLICIES)}")
        _check_horizon(problem)
        self._policy = POLICIES[policy]
        if gain is not None and not self._policy.has_gain:
            raise ValueError("gain is used only with policy='feedback'")
        self._gain: Array | None = None
        self.gain: str | Array | None = None
        if isinstance(gain, str):
            self.gain = checked_name(gain)
        elif gain is not None:
            self._gain = checked_gain(problem, gain, may_vary=True)
            self.gain = _read_only_copy(self._gain)
        self._renews_gain = isinstance(gain, str) and gain == RICCATI

        self.problem = problem
        self.uncertainty = uncertainty
        self.policy = policy
        self.fresh = fresh
        self.risk = risk
        self.confidence = confidence
        self.discard = count("discard", discard, least=0)
        self.robust_cost = robust_cost
        self.robust_cvar = robust_cvar
        self.cvar_risk = cvar_risk
        self.extra_scenarios = extra_scenarios
        self.time_limit = None if time_limit is None else number("time_limit", time_limit, above=0)
        self.max_iterations = None if max_iterations is None else count("max_iterations", max_iterations)
        self.solver = solver
        self.seed = checked_seed(seed)
        self.scenarios = self._scenario_count(scenarios, weights)

        check_not_drawn("the problem's profiles", problem.profiles, uncertainty)
        self._stages = Stages.of(problem, self._policy)
        has_mixtures = robust_cost is not None or robust_cvar is not None
        drawn = sizing.drawn_entries(problem, uncertainty)
        structure = Structure(self._stages, self._policy, has_mixtures, self.scenarios, drawn)
        build_solver = solver_type(solver, structure)
        sizing.check_memory(self._stages, self._policy, self.scenarios)
        samples = Sampled(problem, uncertainty, self.scenarios, weights, fresh, self.seed)
        self._scenarios: Scenarios = samples if extra_scenarios is None else Widened(samples, extra_scenarios)
        self._robust = self._robust_program(structure)
        self._solver = build_solver(structure)
        self._recovery = Recovery(structure, solver, self._robust)
        self.weights = _read_only_copy(samples.weights)
        self.planning_data = self._scenarios.planning_data
        self._freeze()

    def _scenario_count(self, scenarios: int | None, weights: ArrayLike | None) -> int:
        if self.risk is None:
            total = sizing.given_count(self.uncertainty, scenarios, weights)
        elif scenarios is not None or weights is not None or self.uncertainty is None:
            raise ValueError("risk chooses the count: give it an uncertainty, and no scenarios or weights")
        else:
            total = sizing.count_for_risk(
                self.problem, self.uncertainty, self._policy, self.risk, self.confidence, self.discard
            )
        if self.discard >= total:
            raise ValueError(f"discard must be below the {total} scenarios, got {self.discard}")
        return total

    def _robust_program(self, structure: Structure) -> Robust | None:
        if not structure.has_mixtures:
            if self.extra_scenarios is not None:
                raise ValueError("extra_scenarios are used only with robust_cost or robust_cvar")
            return None
        if self.discard:
            raise ValueError("robust_cost and robust_cvar cannot be combined with discard")
        return Robust(self.robust_cost, self.robust_cvar, self.cvar_risk, self._scenarios)

    def __repr__(self) -> str:
        return (
            f"ScenarioMPC(policy={self.policy!r}, scenarios={self.scenarios}, horizon={self.problem.horizon})"
        )

    def settings(self) -> dict[str, Json]:
        """What the record of a study or an audit says of it: type, horizon, scenarios, policy and uncertainty."""
        own: dict[str, Json] = {"scenarios": self.scenarios, "policy": self.policy}
        if self._renews_gain:
            own["gain"] = RICCATI
        if self.uncertainty is not None:
            own["uncertainty"] = text(self.uncertainty)
        return super().settings() | own

    def draws(self, step: int = 0) -> Draws:
        """The scenarios of a plan, followed by any extra ones. `plan.support` and `plan.discarded` index them.

        Args:
            step: The plan's clock. It matters if the scenarios are `fresh`, or recorded trajectories.

        Returns:
            Draws to be read. Copy an array before you change it.

        Raises:
            ValueError: If `step` is negative.
        """
        return self._scenarios.at(count("step", step, least=0))

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
        guess: Plan | ArrayLike | None = None,
    ) -> Plan:
        """Plan from a state.

        Args:
            x: The state, as a flat array or a mapping by name.
            previous: The plan of the step before, failed or not. It carries the clock, the last input and the
                warm start.
            parameters: Known values or profiles that override the problem's for this call. The scenarios of a
                constant follow its estimate in a filter's `update.constants`.
            backoff: What is added to the margins: a (row, horizon) array, or a mapping by row or constraint name.
            guess: Where the solver starts: an earlier plan of this same step, whose gains stay, or inputs,
                (horizon, nu).

        Returns:
            A plan, even if the solve failed. If `plan.solved` is False, `plan.message` says why, and
            `plan.recovery` is the plan that violates least.

        Raises:
            TypeError: If `previous` is no `Plan`, or `guess` is neither a plan nor numbers.
            ValueError: If a value has the wrong name or shape or is not finite, if `parameters` sets one that
                is drawn, or if `gain` has the wrong sign.
        """
        if guess is None or isinstance(guess, Plan):
            return self._plan(x, previous, parameters, backoff, guess, recovers=True)
        inputs = input_sequence("guess", self.problem, guess)
        return self._plan(x, previous, parameters, backoff, None, recovers=True, inputs=inputs)

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        """`plan` with a guess, as a wrapper calls it. A failed plan has no `recovery`.

        Args:
            guess: An earlier plan of this same step.
            x: As in `plan`.
            previous: As in `plan`.
            parameters: As in `plan`.
            backoff: As in `plan`.
        """
        return self._plan(x, previous, parameters, backoff, guess, recovers=False)

    def _plan(
        self,
        x: Values,
        previous: Plan | None,
        parameters: Parameters | None,
        backoff: Values | None,
        guess: Plan | None,
        *,
        recovers: bool,
        inputs: Array | None = None,
    ) -> Plan:
        budget = Budget(deadline_after(self.time_limit), self.max_iterations or math.inf)
        problem = self.problem
        weights = self._scenarios.weights
        x = problem.model.states.flatten("x", x)
        step, last_input = clock(problem, previous)
        in_transit = transit_after(problem, previous)
        if guess is not None and previous is None:
            step = guess.step
            last_input = guess.last_input
            in_transit = guess.in_transit
        known = problem.parameters_at(step, overrides=parameters)

        warm = self._warm_start(guess or previous, x, last_input, known)
        draws = self._scenarios_for(step, parameters)
        backoffs = problem.backoff_array(backoff)
        state = np.concatenate([x, in_transit]) if len(in_transit) else x
        task = Task(self._stages, self._policy, state, last_input, known, draws, weights, backoffs, warm.gain)
        w = warm.shifted(weights) if guess is None else warm.w
        if inputs is not None:
            w = task.following(inputs, warm.substeps)
        start = Start(w, warm.substeps, warm.curved, may_restart=guess is None)
        # After a recovery the solve is likely to fail again, and must then leave some of the budget.
        expects_failure = recovers and previous is not None and previous.is_recovery
        share = budget.half() if expects_failure else budget
        if self._renews_gain and guess is None:
            search = GainSearch(partial(self._solve, budget=share, cuts=warm.cuts), self._solver, share)
            solved = search.run(task, start, warm.shifted_multipliers())
        else:
            solved = self._solve(task, start, share, warm.cuts)
        budget.used = share.used
        task, solution, _ = solved
        plan = as_plan(task, solution, step, budget.used, warm.after(solved, w), declare(self.planning_data))
        if solution.usable or not recovers:
            return plan
        recovered = self._recovery.find(task, solution, w, _kept_policy(guess or previous, step), budget)
        return with_recovery(plan, task, recovered, budget.used - plan.iterations, warm)

    def _scenarios_for(self, step: int, parameters: Parameters | None) -> Draws:
        """The scenarios of a plan. They follow a filter's estimates; any other value would be replaced by them."""
        draws = self._scenarios.at(step)
        if not parameters or self.uncertainty is None:
            return draws
        if not isinstance(parameters, EstimatedConstants):
            check_not_drawn("parameters", parameters, self.uncertainty)
            return draws
        check_not_drawn("parameters", parameters.keys() - self.uncertainty.constant.keys(), self.uncertainty)
        return parameters.into(draws, self._scenarios.weights, self.problem.model)

    def _warm_start(self, earlier: Plan | None, x: Array, last_input: Array, known: Array) -> WarmStart:
        """What `earlier` left, if it fits. It may be another controller's, whose gain and substeps give way."""
        model = self.problem.model
        warm = None if earlier is None else earlier.warm_start
        if isinstance(warm, WarmStart) and warm.fits(
            self._policy, self._stages, len(self._scenarios.weights)
        ):
            if self._gain is not None:
                warm = warm._replace(gain=on_whole_state(model, self._gain, x, last_input, known[0]))
            elif warm.gain is not None and not self._may_keep(warm.gain):
                warm = warm._replace(gain=gain_at(self.problem, None, x, last_input, known[0]))
            if not model.refines and warm.substeps != model.substeps:
                warm = warm._replace(substeps=model.substeps)
            return warm
        gain = gain_at(self.problem, self._gain, x, last_input, known[0]) if self._policy.has_gain else None
        return WarmStart(self._policy, None, model.substeps, False, gain)

    def _may_keep(self, gain: Array) -> bool:
        """Whether an earlier plan's gain is of the kind that this controller finds for itself."""
        model = self.problem.model
        if gain.ndim > 2 and not (self._renews_gain and len(gain) == self.problem.horizon):
            return False
        return not (model.integer and gain[..., model.integer_mask, :].any())

    @np.errstate(all="ignore")  # Overflow and NaN end in a status.
    def _solve(self, task: Task, start: Start, budget: Budget, cuts: Cuts | None) -> Solved:
        if self._robust is not None:
            solution, cuts = self._robust.solve(self._solver, task, start, budget, cuts)
            return Solved(task, solution, cuts)
        task, solution = solve_discarding(self._solver, task, start, budget, self.discard)
        return Solved(task, solution, None)


def _check_horizon(problem: ControlProblem) -> None:
    for name, delay in problem.model.delay.items():
        if delay >= problem.horizon:
            raise ValueError(
                f"{name!r} acts after {delay} steps, so a plan over a horizon of {problem.horizon} never sees its "
                f"effect; use a horizon well above {delay}"
            )


def _kept_policy(earlier: Plan | None, step: int) -> Policy | None:
    """What an `earlier` plan, or its recovery, meant to do from this step on."""
    if earlier is None:
        return None
    earlier = earlier.recovery or earlier
    policy = earlier.policy
    if policy is None:
        return None
    rest = slice(min(max(step - earlier.step, 0), policy.steps - 1), None)
    if policy.gain is None or policy.reference is None:
        return Policy(policy.inputs[rest])
    return Policy(policy.inputs[rest], step_gains(policy.gain, policy.steps)[rest], policy.reference[rest])


def _read_only_copy(array: Array) -> Array:
    copy = array.copy()
    copy.flags.writeable = False
    return copy
