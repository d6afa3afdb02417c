"""The one way in which inner loops are compiled."""

import contextlib
import gc
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from drmpc._shared._pipelines import Entry, LinkOnly

Function = TypeVar("Function", bound=Callable[..., object])


class _Announcer(event.Listener):
    """Says once why the first call after an install is slow. Loading from the cache raises no event."""

    announced = False

    def on_start(self, started: event.Event) -> None:
        if not self.announced and _is_ours(started):
            self.announced = True
            print("drmpc: compiling its solvers, which takes some seconds and is done once.", file=sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        return


class _CollectorPause(event.Listener):
    """Garbage is collected only as each function is done. At Python's own pace it takes a fifth of the time."""

    paused_for: object = None

    def on_start(self, started: event.Event) -> None:
        if gc.isenabled() and _is_ours(started):
            self.paused_for = started.data
            gc.disable()

    def on_end(self, ended: event.Event) -> None:
        if ended.data is self.paused_for:
            self.paused_for = None
            gc.enable()
        elif self.paused_for is not None:
            gc.collect(0)


def _is_ours(compiling: event.Event) -> bool:
    return compiling.data["dispatcher"].py_func.__module__.startswith("drmpc.")


event.register("numba:compile", _Announcer())
event.register("numba:compile", _CollectorPause())


def _compile(function: Function, **options: object) -> Function:
    if numba.config.DISABLE_JIT:
        return function
    compiled = numba.njit(
        function, pipeline_class=Entry, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options
    )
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


def jit_bare(function: Function) -> Function:
    """As `jit`, for code that allocates nothing. It counts no references, and so compiles and runs faster.

    Its arithmetic is done as written, so every compiled copy of it gives the same bits.
    """
    return _compile(function, _nrt=False)


def helper(function: Function) -> Function:
    """A function for `jit_bare` code to call. It is optimised and turned into machine code only as part of that."""
    return _as_helper(function, forceinline=False)


def helper_inline(function: Function) -> Function:
    """As `helper`, for a short one in an inner loop."""
    return _as_helper(function, forceinline=True)


def helper_allocating(function: Function) -> Function:
    """As `helper`, for one that makes or returns arrays. Only `jit` code and others of its kind can call it."""
    return _as_helper(function, forceinline=False, allocates=True)


def _as_helper(function: Any, *, forceinline: bool, allocates: bool = False) -> Any:
    """Python goes on seeing the plain function."""
    if numba.config.DISABLE_JIT:
        return function
    compiled = numba.njit(
        function,
        pipeline_class=LinkOnly,
        forceinline=forceinline,
        error_model="numpy",
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=allocates,
    )
    # Else Numba would compile a copy for each constant that a caller passes.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda given, named: resolve([*map(numba.types.unliteral, given)], named)
    function.compiled = compiled
    function._numba_type_ = numba.typeof(compiled)
    return function
