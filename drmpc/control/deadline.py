"""The time by which a wrapper needs the plan of the controller inside it.

It travels beside the call and not in it, so it also reaches a controller inside a user's own wrapper.
"""

import math
import time
from contextvars import ContextVar

_DUE: ContextVar[float] = ContextVar("due", default=math.inf)


class Due:
    """Every solve inside its `with` block, in this thread, ends by `deadline`, or by an earlier one around it.

    Args:
        deadline: By `time.perf_counter`.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def __enter__(self) -> None:
        self._token = _DUE.set(min(self._deadline, _DUE.get()))

    def __exit__(self, *error: object) -> None:
        _DUE.reset(self._token)


def deadline_after(time_limit: float | None) -> float:
    """When a call that starts now must end: after its own `time_limit` in seconds, or when it is `Due`."""
    due = _DUE.get()
    return due if time_limit is None else min(time.perf_counter() + time_limit, due)
