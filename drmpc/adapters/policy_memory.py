"""The state of a policy with a memory, which each plan hands to the next."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from threading import Lock
from typing import NamedTuple

from drmpc._shared.types import Array
from drmpc.adapters.policy_copies import Snapshot

UserPolicy = Callable[..., object]
Factory = Callable[[], UserPolicy]


class Call(NamedTuple):
    """The arguments that a policy has had at one step."""

    x: Array
    extras: Mapping[str, object]


class Memory:
    """The calls that a policy has had, which fix its state.

    It also keeps the policy itself, until the first step that follows takes it. Any other step from the same
    plan gets a new policy that is given the same calls.

    Args:
        calls: Later steps append to this list, so only the entries that it has now belong to this memory.
        policy: The policy after these calls.
        factory: What built it.
    """

    def __init__(self, calls: list[Call], policy: UserPolicy | None, factory: Factory | None) -> None:
        self._calls = calls
        self._length = len(calls)
        self._policy = policy
        self._factory = factory
        self._lock = Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Memory, (self._calls[: self._length], None, None)

    def resume(self, factory: Factory) -> tuple[UserPolicy, list[Call]]:
        """A policy of this factory after the calls, and their list. The caller alone goes on with both."""
        with self._lock:
            policy = self._policy
            if policy is not None and factory is self._factory:
                self._policy = None
                return policy, self._calls
        return self._rebuilt(factory), self._calls[: self._length]

    def copies(self, factory: Factory, count: int, salt: int) -> list[UserPolicy]:
        """`count` policies after the calls, which share no memory. `salt` seeds their random numbers."""
        with self._lock:
            is_kept = self._policy is not None and factory is self._factory
            saved = _snapshot(self._policy, salt) if is_kept else None
        if not is_kept:
            saved = _snapshot(self._rebuilt(factory), salt)
        if saved is None:
            return [self._rebuilt(factory) for _ in range(count)]
        return [saved.copy() for _ in range(count)]

    def _rebuilt(self, factory: Factory) -> UserPolicy:
        policy = factory()
        for call in self._calls[: self._length]:
            policy(call.x.copy(), **deepcopy(call.extras))
        return policy


def _snapshot(policy: UserPolicy | None, salt: int) -> Snapshot | None:
    try:
        return Snapshot(policy, salt)
    except Exception:  # Any object may refuse, each in its own way.
        return None
