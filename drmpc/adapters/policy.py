"""Any function from the state to the input as a controller."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import cast

import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array, Json, Parameters, Values
from drmpc.adapters.policy_calls import PolicyCaller
from drmpc.adapters.policy_memory import Call, Factory, Memory, UserPolicy
from drmpc.control import BaseController, Plan, Status
from drmpc.control.plan import clock
from drmpc.control.planning_data import Ledger, PlanningData, declare
from drmpc.modeling import ControlProblem, Draws, Policy, Rollout, Uncertainty
from drmpc.modeling.closed_loop import close_loop

_REPLAYED = "After the first step the policy is replayed on each sample's true state, without noise."


def from_policy(
    function: UserPolicy,
    problem: ControlProblem,
    *,
    factory: bool = False,
    batched: bool = False,
    scope: str = "plan",
) -> "PolicyController":
    """A controller from any `x -> u`, whose input saturates at the problem's bounds.

    If the function asks a drmpc controller for plans, the recorded rows that those rest on are held out of
    its certificates too.

    Args:
        function: Maps the state (nx,) to the input, as an array or a mapping by name. NaN is a failed solve.
            It also gets the time `t`, the known `parameters` and the `backoff` if it has arguments of these
            names. Only one that takes `backoff` can be tightened.
        problem: The plant, the limits and the horizon over which risk is judged.
        factory: `function` builds the policy, once for each episode and sample. A policy with a memory, such
            as a PID, needs this.
        batched: The policy maps (nx, n) states to (nu, n) inputs, which is much faster to certify.
        scope: "plan" replays the policy over the horizon. "first_step" suits a slow policy: it is not
            replayed, and only that step is certified.

    Raises:
        TypeError: If `function`, or what it builds, is no function of the state.
        ValueError: If a factory is batched, or returns the same object twice.

    Example:
        >>> problem = dr.ControlProblem(dr.Model.linear(A=1, B=1), 3, input_bounds={"u": (-1, 1)})
        >>> controller = dr.from_policy(lambda x: -0.5 * x, problem)
        >>> controller.plan([3.0]).inputs.ravel()
        array([-1. , -1. , -0.5])
    """
    return PolicyController(function, problem, factory=factory, batched=batched, scope=scope)


class PolicyController(BaseController):
    """A policy as a controller, from `from_policy`. Its arguments are read-only attributes of the same names.

    Threads can share it if they can share `function`. A policy that a factory has built serves one thread.

    Args:
        function: The policy, or with `factory` a function that builds it.
        problem: The plant, the limits and the horizon.
        factory: Whether `function` builds the policy.
        batched: Whether the policy takes many states at once.
        scope: "plan" or "first_step".

    Attributes:
        reads_parameters: Whether the policy takes the known `parameters`.
    """

    def __init__(
        self, function: UserPolicy, problem: ControlProblem, *, factory: bool, batched: bool, scope: str
    ) -> None:
        if not isinstance(problem, ControlProblem):
            raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(problem).__name__}")
        known_names("scope", [scope], ("plan", "first_step"))
        if factory and batched:
            raise ValueError("a policy with a memory is built once for each sample, so it cannot be batched")
        self.function = function
        self.problem = problem
        self.factory = factory
        self.batched = batched
        self.scope = scope
        self._build = cast(Factory, function)
        self._caller = PolicyCaller(_example(function, factory), problem, batched)
        self.follows_backoff = "backoff" in self._caller.wanted
        self.reads_parameters = "parameters" in self._caller.wanted
        self._freeze()

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        """The policy's input, followed by its inputs along the undisturbed closed loop.

        Args:
            x: The state, as a flat array or a mapping by name.
            previous: The plan of the step before. It carries the clock and the policy's memory.
            parameters: Known values that override the problem's for this call.
            backoff: Handed to a policy that takes it: a (row, horizon) array, or a mapping by name.

        Raises:
            ValueError: If the policy's result has the wrong size, or if it has a memory but no factory.
        """
        problem = self.problem
        x = problem.model.states.flatten("x", x)
        step, _ = clock(problem, previous)
        known = problem.parameters_at(step, overrides=parameters)
        extras = self._caller.extras(step, known[0], problem.backoff_array(backoff))
        with Ledger() as ledger:
            u, memory = self._first_input(x, extras, previous)
            has_input = np.isfinite(u).all()
            plan = Plan.create(
                problem,
                x,
                np.tile(u, (problem.horizon, 1)),
                Status.SOLVED if has_input else Status.FAILED,
                previous=previous,
                known=known,
                backoff=backoff,
                states=np.full((problem.horizon + 1, len(x)), np.nan),
                message="" if has_input else f"the policy returned {u}",
                scope=self.scope,
                solver="policy",
                annotate=_annotate,
                warm_start=memory,
                replay=self._replay,
            )
            if not has_input:
                return replace(plan, planning_data=ledger.data)
            steps = problem.horizon if self.scope == "plan" else 1
            nominal = self._replay(plan, Uncertainty().draw(problem.model, 1, steps, 0), steps)
            if not self.factory:
                self._caller.check_no_memory(self.function, x, u, extras)
        return _with_path(plan, nominal, ledger.data)

    def start_episodes(self, count: int, backoff: Values | None = None) -> Callable[[Array, int], Array]:
        """Runs side by side, without plans.

        Args:
            count: How many. Each has its own memory.
            backoff: As in `plan`, for every step.

        Returns:
            A function from the states (nx, count) and the step to the inputs (nu, count). Call it once for
            each step, in order.
        """
        caller = self._caller
        policies = [self._build() if self.factory else self.function for _ in range(count)]
        by_row = self.problem.backoff_array(backoff)

        def act(x: Array, step: int) -> Array:
            extras = {}
            if caller.wanted:
                extras = caller.extras(step, self.problem.parameters_at(step, 1)[0], by_row)
            u = caller.inputs(policies, x, extras)
            if not self.factory:
                caller.check_no_memory(self.function, x[:, 0], u[:, 0], extras)
            return u

        return act

    def settings(self) -> dict[str, Json]:
        """What the record of a study or an audit says of it."""
        return super().settings() | {"scope": self.scope}

    def _first_input(
        self, x: Array, extras: Mapping[str, object], previous: Plan | None
    ) -> tuple[Array, Memory | None]:
        """The input now, and the memory that it leaves."""
        if not self.factory:
            return self._caller.inputs([self.function], x[:, None], extras)[:, 0], None
        if previous is not None and isinstance(previous.warm_start, Memory):
            declare(previous.planning_data)  # The memory may hold what an earlier plan gave.
            policy, calls = previous.warm_start.resume(self._build)
        else:
            policy = self._build()
            calls = []
        call = Call(x, deepcopy(extras))  # The policy may edit its arguments.
        u = self._caller.inputs([policy], x[:, None], extras)[:, 0]
        calls.append(call)
        return u, Memory(calls, policy, self._build)

    def _replay(self, plan: Plan, draws: Draws, steps: int) -> Rollout:
        """The plan's first input, and then the policy's own on each sample."""
        backoff = plan.problem.backoff_array(plan.backoff)
        policies = self._policies_after(plan, draws) if steps > 1 else []

        def act(x: Array, step: int) -> Array:
            extras = self._caller.extras(plan.step + step, plan.parameters[step], backoff)
            return self._caller.inputs(policies, x, extras)

        return close_loop(
            plan.problem, plan.x, plan.u, act, draws, plan.parameters, plan.last_input, steps, plan.in_transit
        )

    def _policies_after(self, plan: Plan, draws: Draws) -> list[UserPolicy]:
        if not self.factory:
            return [self.function] * draws.count
        if not isinstance(plan.warm_start, Memory):
            raise ValueError("this plan has lost its policy's memory; a wrapper must pass on its warm_start")
        # Other draws get other random numbers, so that those which tune have no say in those which certify.
        salt = zlib.crc32(
            b"".join(part.tobytes() for part in (draws.initial_state, draws.constant, draws.per_step))
        )
        return plan.warm_start.copies(self._build, draws.count, salt)


def _example(function: UserPolicy, factory: bool) -> UserPolicy:
    """The policy, or one that the factory builds."""
    policy = function() if factory and callable(function) else function
    if not callable(policy):
        wanted = "a factory must return" if factory else "function must be"
        raise TypeError(f"{wanted} a function from the state to the input, got {type(policy).__name__}")
    if factory and policy is function():
        raise ValueError("the factory returned the same object twice; it must build a new policy each time")
    return policy


def _with_path(plan: Plan, nominal: Rollout, planning_data: PlanningData) -> Plan:
    """The plan with the states and inputs of its undisturbed run. Past its end, the first input is held."""
    path = nominal.states[..., 0]
    applied = nominal.inputs[..., 0]
    states = plan.states.copy()
    states[: len(path)] = np.where(np.isfinite(path), path, np.nan)
    inputs = plan.inputs.copy()
    inputs[: len(applied)] = np.where(np.isfinite(applied), applied, plan.u)
    covers_horizon = plan.scope == "plan"
    return replace(
        plan,
        states=states,
        policy=Policy(inputs),
        cost=float(nominal.costs[0]) if covers_horizon else np.nan,
        margins=nominal.margins[..., 0] if covers_horizon else None,
        planning_data=planning_data,
    )


def _annotate(plans: Sequence[Plan], steps: int | None) -> list[str]:
    return [_REPLAYED] if steps is None and plans[0].scope == "plan" else []
