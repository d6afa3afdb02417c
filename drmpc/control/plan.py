"""What a controller returns, and what makes something a controller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Protocol, runtime_checkable

import numpy as np

from drmpc._shared.checks import count, finite_array
from drmpc._shared.types import Array
from drmpc.modeling import ControlProblem, Draws, Policy, Rollout, Uncertainty
from drmpc.modeling.peaks import peak_margins


class Status(Enum):
    """How a solve ended. Only SOLVED and FEASIBLE plans have inputs."""

    SOLVED = "solved"
    FEASIBLE = "feasible"  # The plan meets every constraint, but the solver stopped short of the optimum.
    INFEASIBLE = "infeasible"
    OUT_OF_BUDGET = "out of budget"  # The budget ran out before any plan met the constraints.
    FAILED = "failed"


class SolverError(RuntimeError):
    """The inputs of a failed plan were asked for."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One controller step. Controllers of other tools build one with `Plan.create`."""

    problem: ControlProblem
    x: Array
    status: Status
    policy: Policy | None  # None when the solve failed.
    step: int  # The clock: 0 without `previous`, else previous.step + 1.
    last_input: Array  # The input applied before this step.
    parameters: Array  # (H + 1, np): the known values that were used.
    backoff: Mapping[str, Array]  # Row name -> (H,).
    states: Array  # (H + 1, nx): the mean prediction; NaN when the solve failed.
    cost: float = np.nan
    message: str = ""
    margins: Array | None = None  # (row, H): the worst of the controller's scenarios, without back-off.
    scope: str = "plan"  # "first_step" when later inputs cannot be replayed honestly.
    substeps: int = 1
    support: tuple[int, ...] = ()  # The scenarios that hold a constraint active.
    discarded: tuple[int, ...] = ()
    iterations: int = 0
    solver: str = ""
    certificate: Any = None
    verdict: Any = None
    memory: Any = None  # For wrappers.
    warm_start: Any = None
    applied_input: Array | None = None
    replay: Callable[["Plan", Draws, int], Any] | None = field(default=None)  # Replaces `rollout`.

    @classmethod
    def create(
        cls,
        problem: ControlProblem,
        x: Any,
        inputs: Any,
        status: Status = Status.SOLVED,
        *,
        previous: "Plan | None" = None,
        parameters: Mapping[str, Any] | None = None,
        backoff: Any = None,
        known: Array | None = None,
        **fields: Any,
    ) -> "Plan":
        """A plan from (H, nu) inputs, or None for a failure. `previous`, `parameters` and `backoff` are as in
        `Controller.plan`; `known` gives the (H + 1, np) parameters directly, and `fields` sets any other
        field. Unless given, `states` and `cost` come from a nominal rollout.
        """
        model, shape = problem.model, (problem.horizon, problem.model.nu)
        step, last_input = clock(problem, previous)
        step = fields.get("step", step)
        policy = None
        if status in (Status.SOLVED, Status.FEASIBLE):
            sequence = finite_array("inputs", inputs)
            if sequence.shape != shape and (model.nu > 1 or sequence.shape != shape[:1]):
                raise ValueError(f"inputs must have shape (horizon, nu) = {shape}, got {sequence.shape}")
            policy = Policy(sequence.reshape(shape).copy())
        defaults: dict[str, Any] = {
            "step": step,
            "last_input": last_input,
            "parameters": problem.parameters_at(step, overrides=parameters) if known is None else known,
            "backoff": dict(zip(problem.rows, problem.backoff_array(backoff), strict=True)),
            "states": np.full((problem.horizon + 1, model.nx), np.nan),
            "substeps": model.substeps,
        }
        plan = cls(problem, model.states.flatten("x", x), status, policy, **defaults | fields)
        if policy is None or "states" in fields:
            return plan
        nominal = plan.rollout(Uncertainty().draw(model, 1, problem.horizon, 0))
        cost = fields["cost"] if "cost" in fields else float(nominal.costs[0])
        return replace(plan, states=nominal.states[:, :, 0], cost=cost)

    @property
    def solved(self) -> bool:
        """Whether the plan has inputs that may be applied."""
        return self.policy is not None and self.status in (Status.SOLVED, Status.FEASIBLE)

    def _policy(self) -> Policy:
        if self.policy is None or not self.solved:
            raise SolverError(f"no plan at step {self.step} ({self.status.value}): {self.message}")
        return self.policy

    @property
    def inputs(self) -> Array:
        """The planned inputs, (H, nu)."""
        return self._policy().inputs

    @property
    def u(self) -> Array:
        """The input to apply now, (nu,)."""
        return self.inputs[0].copy()

    def applied(self, u: Any) -> "Plan":
        """A copy that records that `u` was applied instead. Pass it as `previous`."""
        return replace(self, applied_input=self.problem.model.inputs.flatten("u", u))

    def rollout(self, draws: Draws, *, steps: int | None = None) -> Rollout:
        """Replay the plan's policy on each sample, over the horizon or its first `steps` steps."""
        policy, horizon = self._policy(), self.problem.horizon
        steps = horizon if steps is None else count("steps", steps, most=horizon)
        if self.replay is not None:
            return self.replay(self, draws, steps)
        if steps < horizon:
            policy = replace(policy, inputs=policy.inputs[:steps])
        return Rollout(self.problem, self.x, policy, draws, self.parameters, self.last_input, self.substeps)

    def peaks(self, draws: Draws | None = None, *, points: int = 10) -> Array:
        """The largest margins when `points` instants inside each step count too, (row, H, sample).

        Without `draws` it follows the nominal plant.
        """
        if draws is None:
            draws = Uncertainty().draw(self.problem.model, 1, self.problem.horizon, 0)
        rollout = self.rollout(draws)
        if not isinstance(rollout, Rollout):
            raise TypeError("peaks need a plan with a fixed sequence of inputs, with or without a gain")
        return peak_margins(rollout, points)

    def __repr__(self) -> str:
        outcome = f"u={self.u}, cost={self.cost:.6g}" if self.solved else f"message={self.message!r}"
        verdict = "" if self.verdict is None else f", verdict={self.verdict}"
        return f"Plan(step={self.step}, status={self.status.value!r}, {outcome}{verdict})"


def clock(problem: ControlProblem, previous: Plan | None) -> tuple[int, Array]:
    """The step that follows `previous`, and the input applied before it.

    A failed plan holds its last input.
    """
    if previous is None:
        return 0, problem.initial_input
    if not isinstance(previous, Plan):
        raise TypeError(f"previous must be the Plan of the step before, got {type(previous).__name__}")
    if len(previous.last_input) != problem.model.nu or len(previous.x) != problem.model.nx:
        raise ValueError("previous is a plan for another model")
    if previous.applied_input is not None:
        return previous.step + 1, previous.applied_input
    return previous.step + 1, previous.u if previous.solved else previous.last_input


@runtime_checkable
class Controller(Protocol):
    """Anything that plans. The same arguments give the same plan, whatever was called before."""

    @property
    def problem(self) -> ControlProblem: ...

    def plan(
        self,
        x: Any,
        *,
        previous: Plan | None = None,
        parameters: Mapping[str, Any] | None = None,
        backoff: Any = None,
    ) -> Plan:
        """Plan from the state `x`, a flat array or a mapping by name.

        `previous` carries the clock, the last input and the warm start. `parameters` overrides known values
        for this call. `backoff`, a (row, H) array or a mapping by row name, is added to the margins.
        """
        ...
