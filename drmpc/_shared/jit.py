"""The one way in which inner loops are compiled."""

import contextlib
import sys
from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., object])


class _Announcer(event.Listener):
    """Says once why the first call after an install is slow. Loading from the cache raises no event."""

    announced = False

    def on_start(self, started: event.Event) -> None:
        module = started.data["dispatcher"].py_func.__module__
        if not self.announced and module.startswith("drmpc."):
            self.announced = True
            print("drmpc: compiling its solvers, which takes some seconds and is done once.", file=sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        return


event.register("numba:compile", _Announcer())


def _compile(function: Function, **options: object) -> Function:
    if numba.config.DISABLE_JIT:
        return function
    compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
    with contextlib.suppress(RuntimeError):  # With no folder to write to, each process compiles for itself.
        compiled.enable_caching()
    return cast(Function, compiled)


def jit(function: Function) -> Function:
    """Compile on first use and cache on disk. NaN and infinity behave as IEEE 754 says."""
    return _compile(function, fastmath={"contract"})


def jit_sums(function: Function) -> Function:
    """As `jit`, and sums may be reordered so that they vectorise.

    Only for functions that Python calls. A compiled caller gets a copy of its own, optimised anew, and which
    copy runs depends on what was loaded from the cache: results would differ between processes in the last bit.
    """
    return _compile(function, fastmath={"contract", "reassoc"})


def jit_inline(function: Function) -> Function:
    """As `jit`, for a scalar helper that must be inlined before the loop around it can vectorise."""
    return _compile(function, fastmath={"contract"}, forceinline=True)
