"""Working memory that is kept between calls."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")
_MOST_KEPT = 16


class PerThread(threading.local, Generic[Value]):
    """A few values by key, of which each thread has its own. A pickled copy starts empty."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Value] = {}

    def keep(self, key: Hashable, value: Value) -> Value:
        """Store `value` and return it. The oldest one makes room."""
        self.kept[key] = value
        if len(self.kept) > _MOST_KEPT:
            del self.kept[next(iter(self.kept))]
        return value

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerThread, ()
