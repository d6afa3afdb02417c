"""Copies of a user's `tvp_fun` or `p_fun`, and random generators of their own, so that calls leave no trace."""

import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING

import cloudpickle
import numpy as np

from drmpc.adapters.dompc.foreign import is_do_mpc

if TYPE_CHECKING:
    from do_mpc.controller import MPC

TimeFunction = Callable[[float], object]


class _Pickler(cloudpickle.Pickler):
    """Users' functions often look at `mpc.settings`, and an MPC cannot be pickled."""

    def reducer_override(self, value: object) -> object:
        if is_do_mpc(value, "MPC"):
            return SimpleNamespace, (), {"settings": value.settings}  # type: ignore[attr-defined]
        return super().reducer_override(value)


def pickled(function: TimeFunction) -> bytes:
    """The function with all that it refers to."""
    if isinstance(function, FunctionType):
        # A function that can be imported is pickled by name. Its twin is pickled with the globals it uses.
        twin = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        twin.__dict__ = function.__dict__
        function = twin
    with io.BytesIO() as file:
        _Pickler(file).dump(function)
        return file.getvalue()


class Builder:
    """The user's function that builds the MPC. Another process calls it once, when it first needs to."""

    def __init__(self, build: "Callable[[], MPC]") -> None:
        self._build = build

    @cached_property
    def mpc(self) -> "MPC":
        return self._build()

    def __reduce__(self) -> tuple[object, ...]:
        return Builder, (self._build,)


class Copy:
    """A private copy of a function. It is pickled as it was before its first call."""

    def __init__(self, saved: bytes) -> None:
        self._saved = saved
        self.function: TimeFunction = cloudpickle.loads(saved)

    def __reduce__(self) -> tuple[object, ...]:
        return Copy, (self._saved,)


class Original:
    """A function that cannot be copied. Another process takes it from an MPC that it builds itself."""

    def __init__(self, name: str, builder: Builder | None, function: TimeFunction | None = None) -> None:
        self._name = name
        self._builder = builder
        self._function = function

    @property
    def function(self) -> TimeFunction:
        if self._function is not None:
            return self._function
        assert self._builder is not None
        return getattr(self._builder.mpc, self._name)

    def __reduce__(self) -> tuple[object, ...]:
        if self._builder is None:
            raise TypeError(
                f"the design's {self._name} cannot be sent to another process. Give from_do_mpc a function "
                "that builds the MPC"
            )
        return Original, (self._name, self._builder)


class Generators:
    """A copy of the states of NumPy's and Python's global random generators."""

    def __init__(self) -> None:
        self._save()

    def _save(self) -> None:
        self._numpy = np.random.get_state()  # noqa: NPY002 (users' functions draw from the global one)
        self._python = random.getstate()

    def _install(self) -> None:
        np.random.set_state(self._numpy)  # noqa: NPY002
        random.setstate(self._python)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Draws inside the block advance this copy, and leave the global generators where they were."""
        outer = Generators()
        self._install()
        try:
            yield
        finally:
            self._save()
            outer._install()
