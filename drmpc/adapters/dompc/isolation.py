"""Copies of a user's `tvp_fun` or `p_fun`, and random generators of their own, so that calls leave no trace."""

import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FunctionType
from typing import TYPE_CHECKING

import cloudpickle
import numpy as np

from drmpc.adapters.dompc.foreign import is_do_mpc

if TYPE_CHECKING:
    from casadi.tools.structure import DMStruct
    from do_mpc.controller import MPC, MPCSettings

TimeFunction = Callable[[float], object]


class _Pickler(cloudpickle.Pickler):
    """Users' functions often ask the MPC for its settings or a template, and an MPC cannot be pickled."""

    def reducer_override(self, value: object) -> object:
        if is_do_mpc(value, "MPC"):
            return _Description, (value.settings, *_repeated(value))  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _repeated(mpc: "MPC") -> "tuple[DMStruct, DMStruct]":
    """The model's tvp and p, which the templates repeat."""
    return mpc.model._tvp(0), mpc.model._p(0)


class _Description:
    """What a copied function can still ask of the MPC."""

    def __init__(self, settings: "MPCSettings", tvp: "DMStruct", p: "DMStruct") -> None:
        self.settings = settings
        self._tvp = tvp
        self._p = p

    def get_tvp_template(self) -> "DMStruct":
        return _template("_tvp", self.settings.n_horizon + 1, self._tvp)

    def get_p_template(self, n_combinations: int) -> "DMStruct":
        return _template("_p", n_combinations, self._p)


def _template(key: str, repeats: int, structure: "DMStruct") -> "DMStruct":
    from casadi import tools  # do-mpc has imported it by now, and `import drmpc` need not.

    return tools.struct([tools.entry(key, repeat=repeats, struct=structure)])(0)


def twin(function: FunctionType) -> FunctionType:
    """A function that can be imported is pickled by name. Its twin is pickled with the globals that it uses."""
    copied = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copied.__kwdefaults__ = function.__kwdefaults__
    copied.__dict__ = function.__dict__
    return copied


def pickled(function: TimeFunction) -> bytes:
    """The function with all that it refers to."""
    if isinstance(function, FunctionType):
        function = twin(function)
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
