"""What a controller returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count, finite_array
from drmpc._shared.types import Array, Parameters, Values
from drmpc.control.account import Account
from drmpc.control.planning_data import PlanningData
from drmpc.control.verdict import Verdict
from drmpc.modeling import ControlProblem, Draws, Policy, Rollout, Uncertainty
from drmpc.modeling.dead_time import NO_TRANSIT
from drmpc.modeling.peaks import peak_margins
from drmpc.modeling.state_error import StateError
from drmpc.risk.certificates.certificate import Certificate

# (plans, steps) -> what a reader of a certificate should know of their first `steps` steps, or of all if None
Annotator = Callable[[Sequence["Plan"], int | None], Sequence[str]]
# (plan, draws, steps) -> the run of a policy that is no fixed sequence of inputs
Replayer = Callable[["Plan", Draws, int], Rollout]


class Status(Enum):
    """How a solve ended. Only SOLVED, FEASIBLE and RECOVERY plans have inputs.

    Attributes:
        SOLVED: The plan meets every constraint that an input can move, and is optimal.
        FEASIBLE: The plan meets every constraint, but the solver stopped short of the optimum.
        INFEASIBLE: No inputs meet every constraint.
        OUT_OF_BUDGET: Time or iterations ran out before any plan met the constraints.
        FAILED: The solver broke down, as on a NaN.
        RECOVERY: The plan stands in for a failed one, as its `recovery`. It may violate constraints.
    """

    SOLVED = "solved"
    FEASIBLE = "feasible"
    INFEASIBLE = "infeasible"
    OUT_OF_BUDGET = "out of budget"
    FAILED = "failed"
    RECOVERY = "recovery"


_WITH_INPUTS = (Status.SOLVED, Status.FEASIBLE, Status.RECOVERY)


class SolverError(RuntimeError):
    """The inputs of a failed plan were asked for. Check `plan.solved` first."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One step of a controller, with all that it rests on. Controllers of other tools use `Plan.create`.

    Below, H is the horizon.

    Attributes:
        problem: The problem that was solved.
        x: The state that it starts from, (nx,).
        status: How the solve ended.
        policy: The inputs with their feedback. None if the solve failed.
        step: The clock: 0 without `previous`, else `previous.step + 1`.
        last_input: The input that was applied before this step, (nu,).
        parameters: The known values that were used, (H + 1, np).
        backoff: By row name, what was added to its margins, (H,).
        states: The mean prediction, (H + 1, nx). NaN if the solve failed.
        cost: The cost that the controller expects.
        message: Why the solve failed or stopped early.
        margins: The worst margins over the controller's scenarios, without back-off, (row, H).
        scope: "plan", or "first_step" if the later inputs are none that a real controller could apply.
        substeps: The integrator's substeps in each step.
        support: The scenarios that hold a constraint active. They index `draws`.
        discarded: The scenarios whose constraints were dropped.
        iterations: The solver's iterations.
        solver: The name of the solver that made it.
        certificate: The bounds on its risk, if a certified controller made it.
        verdict: Whether that risk is allowed, and if not, why.
        recovery: If the solve failed, the plan that violates least. Apply its `u`, and pass it as `previous`.
        state_error: The error of `x`, and of constants estimated with it, if it was made with `covariance=`.
        planning_data: The samples that had a say in it. Certificates hold these recorded rows out.
        certificate_depth: How many layers of certificates a user's wrappers saw while they chose it. A further
            certificate draws other samples than those did.
        draws: The controller's own scenarios, if it has any.
        annotate: Writes `notes`, when they are asked for.
        memory: What a wrapper hands to its own next step.
        warm_start: What the solver hands to its own next step.
        applied_input: The input that was applied in place of `u`; see `applied`.
        replay: Takes the place of `rollout` for a policy that is no fixed sequence of inputs.
        in_transit: Under dead time, the earlier commands that have not acted yet: for each delayed input in turn,
            as many as its delay, oldest first.
        account: The misses and violations so far, if an `AdaptiveMPC` made it.

    Example:
        >>> model = dr.Model.discrete(
        ...     lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0}
        ... )
        >>> problem = dr.ControlProblem(
        ...     model, horizon=3, stage_cost=lambda v: (v.x - 2) ** 2, state_bounds={"x": (None, 1)}
        ... )
        >>> mpc = dr.ScenarioMPC(problem)
        >>> plan = mpc.plan([0.0])
        >>> print(plan.solved, plan.u.round(3))
        True [1.]
        >>> mpc.plan(model.step(plan.x, plan.u), previous=plan).step
        1
    """

    problem: ControlProblem
    x: Array
    status: Status
    policy: Policy | None
    step: int
    last_input: Array
    parameters: Array
    backoff: Mapping[str, Array]
    states: Array
    cost: float = np.nan
    message: str = ""
    margins: Array | None = None
    scope: str = "plan"
    substeps: int = 1
    support: tuple[int, ...] = ()
    discarded: tuple[int, ...] = ()
    iterations: int = 0
    solver: str = ""
    certificate: Certificate | None = None
    verdict: Verdict | None = None
    recovery: "Plan | None" = None
    state_error: StateError | None = None
    planning_data: PlanningData = ()
    certificate_depth: int = 0
    draws: Draws | None = None
    annotate: Annotator | None = None
    memory: object = None
    warm_start: object = None
    applied_input: Array | None = None
    replay: Replayer | None = None
    in_transit: Array = field(default_factory=lambda: NO_TRANSIT)
    account: Account | None = None

    @classmethod
    def create(
        cls,
        problem: ControlProblem,
        x: Values,
        inputs: ArrayLike | None,
        status: Status = Status.SOLVED,
        *,
        previous: "Plan | None" = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
        known: Array | None = None,
        **fields: Any,
    ) -> "Plan":
        """A plan from inputs that were found elsewhere.

        Args:
            problem: The problem that the inputs are for.
            x: The state that they start from.
            inputs: (H, nu), or None for a failed solve.
            status: How the solve ended.
            previous: As in `Controller.plan`.
            parameters: As in `Controller.plan`.
            backoff: As in `Controller.plan`.
            known: All known parameters, (H + 1, np), in place of `parameters`.
            **fields: Any other field. Unless given, `states` and `cost` come from a nominal rollout.

        Raises:
            ValueError: If `inputs` has another shape, is not finite, or has a fraction for an integer input.
        """
        model = problem.model
        step, last_input = clock(problem, previous)
        step = fields.get("step", step)
        has_inputs = status in _WITH_INPUTS
        policy = None
        if has_inputs:
            policy = Policy(problem.whole_inputs("inputs", input_sequence("inputs", problem, inputs)))
        defaults = {
            "step": step,
            "last_input": last_input,
            "in_transit": transit_after(problem, previous),
            "parameters": problem.parameters_at(step, overrides=parameters) if known is None else known,
            "backoff": dict(zip(problem.rows, problem.backoff_array(backoff), strict=True)),
            "states": np.full((problem.horizon + 1, model.nx), np.nan),
            "substeps": model.substeps,
        }
        plan = cls(problem, model.states.flatten("x", x), status, policy, **defaults | fields)
        if policy is None or "states" in fields:
            return plan
        nominal = plan.rollout(_nominal_draws(problem))
        cost = fields["cost"] if "cost" in fields else float(nominal.costs[0])
        return replace(plan, states=nominal.states[:, :, 0], cost=cost)

    @property
    def solved(self) -> bool:
        """Whether the plan has inputs that may be applied."""
        return self.policy is not None and self.status in _WITH_INPUTS

    @property
    def is_recovery(self) -> bool:
        """Whether the plan stands in for a failed one, and so may violate constraints."""
        return self.status is Status.RECOVERY

    def _policy(self) -> Policy:
        if self.policy is None or not self.solved:
            hint = "" if self.recovery is None else ". plan.recovery is the plan that violates least"
            raise SolverError(f"no plan at step {self.step} ({self.status.value}): {self.message}{hint}")
        return self.policy

    @property
    def inputs(self) -> Array:
        """The planned inputs, (H, nu). A failed plan raises `SolverError`."""
        return self._policy().inputs

    @property
    def u(self) -> Array:
        """The input to apply now, (nu,). A failed plan raises `SolverError`."""
        return self.inputs[0].copy()

    @property
    def acting_input(self) -> Array:
        """The input that moves the plant in this step, (nu,), for `model.step`. Without dead time it is `u`.

        An input that was `applied` takes the place of `u`. Without one, a failed plan raises `SolverError`.
        """
        commanded = self.u if self.applied_input is None else self.applied_input.copy()
        return self.problem.model.dead_time.acting(self.in_transit, commanded)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of this plan's certificate should know."""
        return () if self.annotate is None else tuple(self.annotate([self], None))

    def applied(self, u: Values) -> "Plan":
        """A copy that records that another input was applied. Pass it as `previous`.

        The certificate was of the planned input, so it is dropped. `CertifiedMPC.certify` gives that of this one.

        Args:
            u: That input, as a flat array or a mapping by name.

        Raises:
            ValueError: If it has a fraction for an integer input.
        """
        u = self._read_input(u)
        if not self.solved or np.array_equal(u, self.u):
            return replace(self, applied_input=u)
        return replace(self, applied_input=u, certificate=None, verdict=None)

    def with_first_input(self, u: Values) -> "Plan":
        """A copy that plans another first input. What was predicted or certified of the old one is dropped.

        Args:
            u: That input, as a flat array or a mapping by name.

        Raises:
            SolverError: If the solve failed.
        """
        u = self._read_input(u)
        if np.array_equal(u, self.u):
            return self
        policy = replace(self._policy(), inputs=np.vstack([u, self.inputs[1:]]))
        return replace(self, policy=policy, margins=None, certificate=None, verdict=None)

    def _read_input(self, u: Values) -> Array:
        return self.problem.whole_inputs("u", self.problem.model.inputs.flatten("u", u))

    def rollout(self, draws: Draws, *, steps: int | None = None) -> Rollout:
        """Replay the plan's policy on each sample. An input that was `applied` takes the first one's place.

        Args:
            draws: The samples, from `uncertainty.draw(model, count, steps)`.
            steps: How many steps to replay. By default the whole horizon.

        Raises:
            SolverError: If the solve failed.
        """
        plan = self if self.applied_input is None else self.with_first_input(self.applied_input)
        policy = plan._policy()
        horizon = self.problem.horizon
        steps = horizon if steps is None else count("steps", steps, most=horizon)
        if self.replay is not None:
            return self.replay(plan, draws, steps)
        if steps < horizon:
            policy = replace(policy, inputs=policy.inputs[:steps])
        return Rollout(
            self.problem,
            self.x,
            policy,
            draws,
            self.parameters,
            self.last_input,
            self.substeps,
            self.in_transit,
        )

    def peaks(self, draws: Draws | None = None, *, points: int = 10) -> Array:
        """The largest margins when instants inside each step count too, (row, H, sample).

        Args:
            draws: The samples to replay the plan on. Without them it follows the nominal plant.
            points: How many instants inside each step are looked at.
        """
        return peak_margins(self.rollout(_nominal_draws(self.problem) if draws is None else draws), points)

    def __repr__(self) -> str:
        outcome = f"u={self.u}, cost={self.cost:.6g}" if self.solved else f"message={self.message!r}"
        verdict = "" if self.verdict is None else f", verdict={self.verdict}"
        return f"Plan(step={self.step}, status={self.status.value!r}, {outcome}{verdict})"


def _nominal_draws(problem: ControlProblem) -> Draws:
    return Uncertainty().draw(problem.model, 1, problem.horizon, 0)


def input_sequence(argument: str, problem: ControlProblem, inputs: ArrayLike | None) -> Array:
    """The `inputs` that a user gave as this `argument`, as a new (H, nu) array. A single input may come flat."""
    sequence = finite_array(argument, inputs)
    shape = (problem.horizon, problem.model.nu)
    is_flat_single_input = problem.model.nu == 1 and sequence.shape == (problem.horizon,)
    if sequence.shape != shape and not is_flat_single_input:
        raise ValueError(f"{argument} must have shape (horizon, nu) = {shape}, got {sequence.shape}")
    return sequence.reshape(shape).copy()


def clock(problem: ControlProblem, previous: Plan | None) -> tuple[int, Array]:
    """The step that follows `previous`, and the input applied before it. A failed plan holds its last input."""
    if previous is None:
        return 0, problem.initial_input.copy()
    if not isinstance(previous, Plan):
        raise TypeError(f"previous must be the Plan of the step before, got {type(previous).__name__}")
    if len(previous.last_input) != problem.model.nu or len(previous.x) != problem.model.nx:
        raise ValueError("previous is a plan for another model")
    if previous.applied_input is not None:
        return previous.step + 1, previous.applied_input
    if previous.policy is None or previous.status not in _WITH_INPUTS:
        return previous.step + 1, previous.last_input
    return previous.step + 1, previous.policy.inputs[0].copy()


def transit_after(problem: ControlProblem, previous: Plan | None) -> Array:
    """The inputs that are in transit at the step that follows `previous`."""
    dead_time = problem.model.dead_time
    if previous is None or not dead_time.size:
        return problem.initial_transit
    if not np.array_equal(previous.problem.model.dead_time.delays, dead_time.delays):
        raise ValueError(
            f"previous is a plan for a model with the delays {dict(previous.problem.model.delay)}, and not "
            f"{dict(problem.model.delay)}. Start this controller with problem.replace(past_inputs=...)"
        )
    _, last_input = clock(problem, previous)
    return dead_time.following(previous.in_transit, last_input)


def episode_notes(plans: Sequence[Plan]) -> list[str]:
    """What a reader should know of the steps that were applied in one closed-loop episode of `plans`."""
    annotators = dict.fromkeys(plan.annotate for plan in plans if plan.annotate is not None)
    notes: list[str] = []
    for annotate in annotators:
        notes += annotate([plan for plan in plans if plan.annotate == annotate], 1)
    return notes
