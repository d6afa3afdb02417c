"""Any function from the state to the input as a controller."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from drmpc._shared.checks import as_array, known_names
from drmpc._shared.types import Array, Json
from drmpc.control import BaseController, Plan, Status
from drmpc.control.plan import clock
from drmpc.modeling import ControlProblem, Draws, Rollout, Uncertainty
from drmpc.modeling.closed_loop import close_loop

_EXTRAS = ("t", "parameters", "backoff")
Call = tuple[Array, dict[str, Any]]


def from_policy(
    function: Callable[..., Any],
    problem: ControlProblem,
    *,
    factory: bool = False,
    batched: bool = False,
    scope: str = "plan",
) -> "PolicyController":
    """A controller from any `x -> u`, whose input saturates at the problem's bounds.

    The function also gets the time `t`, the known `parameters` and the `backoff` if it has arguments of these
    names. For a policy with a memory, such as a PID, pass a function that builds one and `factory=True`.
    `batched=True` says that it maps (nx, n) states to (nu, n) inputs, which is much faster to certify.
    `scope="first_step"` suits a slow policy: it is not replayed, and only that step is certified.
    """
    return PolicyController(function, problem, factory=factory, batched=batched, scope=scope)


class _Memory:
    """The calls that a policy with a memory has had, and the object itself until the next step takes it."""

    def __init__(self, calls: list[Call], policy: Callable[..., Any] | None) -> None:
        self.calls, self.length, self.policy = calls, len(calls), policy

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, (self.calls[: self.length], None)


class PolicyController(BaseController):
    """See `from_policy`."""

    def __init__(
        self,
        function: Callable[..., Any],
        problem: ControlProblem,
        *,
        factory: bool,
        batched: bool,
        scope: str,
    ) -> None:
        if not isinstance(problem, ControlProblem):
            raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(problem).__name__}")
        known_names("scope", [scope], ("plan", "first_step"))
        if factory and batched:
            raise ValueError("a policy with a memory is built once for each sample, so it cannot be batched")
        policy = function() if factory and callable(function) else function
        if not callable(policy):
            wanted = "a factory must return" if factory else "function must be"
            raise TypeError(f"{wanted} a function from the state to the input, got {type(policy).__name__}")
        if factory and policy is function():
            raise ValueError(
                "the factory returned the same object twice; it must build a new policy each time"
            )
        self.function, self.problem = function, problem
        self.factory, self.batched, self.scope = factory, batched, scope
        self._extras = _extra_arguments(policy)
        self.follows_backoff = "backoff" in self._extras

    def plan(
        self,
        x: Any,
        *,
        previous: Plan | None = None,
        parameters: Mapping[str, Any] | None = None,
        backoff: Any = None,
    ) -> Plan:
        """The policy's input, followed by its inputs along the undisturbed closed loop."""
        problem = self.problem
        x, (step, _) = problem.model.states.flatten("x", x), clock(problem, previous)
        known = problem.parameters_at(step, overrides=parameters)
        shared: dict[str, Any] = {
            "previous": previous,
            "known": known,
            "backoff": backoff,
            "solver": "policy",
            "annotate": _annotate,
        }
        extras = self._arguments(step, known[0], problem.backoff_array(backoff))
        policy, calls = self._resume(previous.warm_start if previous else None)
        u = self._act([policy], x[:, None], extras)[:, 0]
        if self.factory:
            calls.append((x, extras))
            shared["warm_start"] = _Memory(calls, policy)
        if not np.isfinite(u).all():
            return Plan.create(problem, x, None, Status.FAILED, message=f"the policy returned {u}", **shared)
        held = np.tile(u, (problem.horizon, 1))
        unknown = np.full((problem.horizon + 1, len(x)), np.nan)
        plan = Plan.create(problem, x, held, states=unknown, scope=self.scope, replay=self._replay, **shared)
        steps = problem.horizon if self.scope == "plan" else 1
        nominal = self._replay(plan, Uncertainty().draw(problem.model, 1, steps, 0), steps)
        self._check_no_memory(x[:, None], u[:, None], extras)
        unknown[: steps + 1] = nominal.states[..., 0]
        held[:steps] = np.where(np.isfinite(nominal.inputs[..., 0]), nominal.inputs[..., 0], u)
        assert plan.policy is not None
        plan = replace(plan, policy=replace(plan.policy, inputs=held))
        if self.scope != "plan":
            return plan
        return replace(plan, cost=float(nominal.costs[0]), margins=nominal.margins[..., 0])

    def start_episodes(self, count: int) -> Callable[[Array, int], Array]:
        """`count` runs side by side, without plans: (x (nx, count), step) -> u (nu, count)."""
        policies = [self._resume(None)[0] for _ in range(count)]
        backoff = self.problem.backoff_array(None)

        def act(x: Array, step: int) -> Array:
            extras = self._extras and self._arguments(step, self.problem.parameters_at(step, 1)[0], backoff)
            u = self._act(policies, x, extras or {})
            self._check_no_memory(x[:, :1], u[:, :1], extras or {})
            return u

        return act

    def settings(self) -> dict[str, Json]:
        return super().settings() | {"scope": self.scope}

    def _check_no_memory(self, x: Array, u: Array, extras: dict[str, Any]) -> None:
        """One integrator shared by all samples would give a certificate for no real controller."""
        if self.factory:
            return
        again = self._act([self.function], x, extras)
        if (np.abs(again - u) > 1e-7 + 1e-5 * np.abs(u)).any():
            raise ValueError(
                f"the policy gave {u[:, 0]} and then {again[:, 0]} for the same state, so it has a memory. "
                "Pass a function that builds it, and factory=True"
            )

    def _arguments(self, step: int, known: Array, backoff: Array) -> dict[str, Any]:
        if not self._extras:
            return {}
        model = self.problem.model
        named = {name: known[place].squeeze()[()] for name, place in model.parameters.items()}
        values = step * model.dt, named, dict(zip(self.problem.rows, backoff, strict=True))
        return {name: value for name, value in zip(_EXTRAS, values, strict=True) if name in self._extras}

    def _resume(self, memory: object) -> tuple[Callable[..., Any], list[Call]]:
        """The policy in the state that these calls left it in, and the calls."""
        if not self.factory:
            return self.function, []
        if not isinstance(memory, _Memory):
            return self.function(), []
        policy, memory.policy = memory.policy, None
        if policy is not None:
            return policy, memory.calls
        return self._rebuilt(memory), memory.calls[: memory.length]

    def _rebuilt(self, memory: _Memory) -> Callable[..., Any]:
        policy = self.function()
        for x, extras in memory.calls[: memory.length]:
            policy(x.copy(), **extras)
        return policy

    def _copies(self, start: object, count: int) -> Iterator[Callable[..., Any]]:
        memory = start if isinstance(start, _Memory) else None
        saved = None
        if memory is not None:
            with suppress(Exception):  # What cannot be copied is built afresh and given the same calls.
                saved = cloudpickle.dumps(memory.policy or self._rebuilt(memory))
        for _ in range(count):
            yield cloudpickle.loads(saved) if saved else self._rebuilt(memory) if memory else self.function

    def _act(self, policies: Sequence[Callable[..., Any]], x: Array, extras: dict[str, Any]) -> Array:
        """The saturated inputs, (nu, n). A state or a result that is not finite gives NaN."""
        size, alive = self.problem.model.nu, np.flatnonzero(np.isfinite(x).all(axis=0))
        u = np.full((size, x.shape[1]), np.nan)
        if not len(alive):
            return u
        if self.batched:
            values = as_array("the policy's result", self.function(x[:, alive], **extras))
            if values.shape != (size, len(alive)) and (size > 1 or values.shape != (len(alive),)):
                raise ValueError(f"a batched policy must return shape {size, len(alive)}, got {values.shape}")
        else:
            values = np.empty((size, len(alive)))
            for column, (index, state) in enumerate(zip(alive.tolist(), x.T[alive], strict=True)):
                result = policies[index](state, **extras)
                plain = (isinstance(result, float) and size == 1) or getattr(result, "shape", 0) == (size,)
                values[:, column] = result if plain else self._flattened(result)
        u[:, alive] = np.where(np.isfinite(values), values, np.nan)
        return np.clip(u, self.problem.input_lower[:, None], self.problem.input_upper[:, None])

    def _flattened(self, result: Any) -> Array:
        inputs = self.problem.model.inputs
        if isinstance(result, Mapping):
            return inputs.flatten("the policy's result", result)
        if result is None or (values := as_array("the policy's result", result)).size != inputs.size:
            raise ValueError(f"the policy must return a value for {', '.join(inputs.labels)}, got {result!r}")
        return values.ravel()

    def _replay(self, plan: Plan, draws: Draws, steps: int) -> Rollout:
        policies = list(self._copies(plan.warm_start, draws.count)) if steps > 1 else []
        backoff = plan.problem.backoff_array(plan.backoff)

        def act(x: Array, step: int) -> Array:
            return self._act(policies, x, self._arguments(plan.step + step, plan.parameters[step], backoff))

        return close_loop(plan.problem, plan.x, plan.u, act, draws, plan.parameters, plan.last_input, steps)


def _annotate(plans: Sequence[Plan], steps: int | None) -> list[str]:
    replayed = "After the first step the policy is replayed on each sample's true state, without noise."
    return [replayed] if steps is None and plans[0].scope == "plan" else []


def _extra_arguments(policy: Callable[..., Any]) -> set[str]:
    try:
        names = list(inspect.signature(policy).parameters)
    except (TypeError, ValueError):  # Compiled functions have no signature.
        return set()
    if not names:
        raise TypeError("function takes no state. If it builds the policy, pass factory=True")
    return set(names[1:]) & set(_EXTRAS)
