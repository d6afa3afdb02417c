"""The locks around CasADi's work."""

from collections.abc import Callable
from threading import RLock
from typing import Generic, TypeVar

from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

Owner = TypeVar("Owner")
Built = TypeVar("Built")

# IPOPT and MUMPS keep state of their own, and a CasADi solver's `stats()` are those of its latest call. Hold this
# from the call until its statistics are read. It belongs to the process, so no pickled object may store it.
# Whoever needs `SYMBOLIC_LOCK` as well takes this one first, so never run IPOPT inside `problem.compiled`.
IPOPT_LOCK = RLock()


class symbolic_property(Generic[Owner, Built]):
    """Built once under `SYMBOLIC_LOCK`, and from then on as quick to read as any attribute.

    Python 3.11's `cached_property` has a lock of its own, and two threads could take the two in opposite order.
    """

    def __init__(self, build: Callable[[Owner], Built]) -> None:
        self._build = build

    def __get__(self, instance: Owner | None, owner: type | None = None) -> Built:
        if instance is None:  # `help` and `inspect` look it up on the class.
            raise AttributeError(self._build.__name__)
        name = self._build.__name__
        with SYMBOLIC_LOCK:
            if name not in vars(instance):
                vars(instance)[name] = self._build(instance)
            return vars(instance)[name]
