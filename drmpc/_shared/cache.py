"""A cache that objects can own."""

from collections.abc import Callable, Hashable
from threading import RLock
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Cache(Generic[Key, Value]):
    """Values that depend on their key alone. Threads can share it, and a pickled copy starts empty.

    Args:
        size: The most values to keep. The oldest one makes room for a new one.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Key, Value] = {}
        self._lock = RLock()

    def get(self, key: Key, build: Callable[[], Value]) -> Value:
        """The value of `key`. `build` makes it if it is missing, in one thread at a time."""
        with self._lock:
            if key in self._values:
                return self._values[key]
            value = self._values[key] = build()
            if len(self._values) > self._size:
                del self._values[next(iter(self._values))]
            return value

    def __contains__(self, key: Key) -> bool:
        return key in self._values

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Cache, (self._size,)
