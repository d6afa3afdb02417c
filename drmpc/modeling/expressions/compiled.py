"""Symbolic work that is done once, in one thread at a time."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

Arguments = ParamSpec("Arguments")
Built = TypeVar("Built")


def symbolic(function: Callable[Arguments, Built]) -> Callable[Arguments, Built]:
    """Decorates a function that builds CasADi expressions, so that it holds `SYMBOLIC_LOCK`."""

    @wraps(function)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Built:
        with SYMBOLIC_LOCK:
            return function(*args, **kwargs)

    return locked


class Compiled:
    """What has been compiled for one frozen object. A hit takes no lock, and nothing is ever dropped.

    It has no lock of its own, because builds nest and two locks could be taken in either order.
    """

    def __init__(self) -> None:
        self._built: dict[Hashable, object] = {}

    def get(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """The value of `key`, which `build` makes if it is missing."""
        if key not in self._built:
            with SYMBOLIC_LOCK:
                if key not in self._built:
                    self._built[key] = build()
        return cast(Built, self._built[key])
