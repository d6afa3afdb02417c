"""The values of a design's `tvp_fun` and `p_fun` by step, read without disturbing functions with a memory."""

import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.adapters.dompc.model import flat, is_do_mpc


class Forecast:
    """One of the two functions.

    A function of time alone is called when needed, so it sees forecasts that the user updates. One with a
    memory is copied, and the copy is called once per step and in order, as `make_step` would. One that cannot
    be copied is called itself in that way. `first` is the value at step 0, or `fallback` if finding that out
    would disturb the function.
    """

    def __init__(self, mpc: Any, name: str, fallback: Array) -> None:
        self.name, self.function = name, getattr(mpc, name)
        self.first, self.copyable, self.has_memory = fallback, True, False
        self._dt, self._times = mpc.settings.t_step, [float(flat(mpc.t0)[0])]
        self._values: list[Array] = []
        self._random = _random_state()
        self.constant = not fallback.size or is_constant(self.function)
        if self.constant:
            self.first = self._call(self.function, 0) if fallback.size else fallback
            self.function = None
        else:
            self._probe()

    def _probe(self) -> None:
        try:
            saved = _dumps(self.function)
            copy = cloudpickle.loads(saved)
            with _own_random(self._random) as after:
                first, once = self._call(copy, 0), _dumps(copy)
                second, twice = self._call(copy, 0), _dumps(copy)
        except Exception:  # It holds a generator, a connection or more of do-mpc than its settings.
            self.copyable, self.has_memory = False, True
            return
        drew = cloudpickle.dumps(after) != cloudpickle.dumps(list(self._random))
        self.first, self.has_memory = first, drew or once != twice or (first != second).any()
        if self.has_memory:
            self.function = cloudpickle.loads(saved)

    def at(self, step: int) -> Array:
        """The function's value at this step, with one row for each step ahead or each combination."""
        if self.constant:
            return self.first
        if not self.has_memory:
            return self._call(self.function, step)
        while len(self._values) <= step:
            with _own_random(self._random) as after:
                self._values.append(self._call(self.function, len(self._values)))
            self._random = tuple(after)
        return self._values[step]

    def profile(self, place: slice) -> Callable[[float], Array]:
        """Some entries as a function of time: at each step, what the design takes as the present value."""
        seen: dict[int, Array] = {}

        def value(time: float) -> Array:
            if (step := round(time / self._dt)) not in seen:
                seen[step] = self.at(step)[0, place].copy()
            return seen[step]

        return value

    def _call(self, function: Callable[[float], Any], step: int) -> Array:
        # do-mpc sums its time, and users' int(t / t_step) is sensitive to the last bit.
        while len(self._times) <= step:
            self._times.append(self._times[-1] + self._dt)
        values = flat(function(np.float64(self._times[step])))
        return finite_array(f"{self.name} at step {step}", values).reshape(self.first.shape)

    def __getstate__(self) -> dict[str, Any]:
        if not self.copyable:
            raise TypeError(
                f"the design's {self.name} cannot be sent to another process. Give from_do_mpc a function "
                "that builds the MPC"
            )
        return self.__dict__ | {"function": _dumps(self.function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"function": cloudpickle.loads(state["function"])}


def is_constant(function: Callable[..., Any]) -> bool:
    """Whether do-mpc made the function itself, from `set_uncertainty_values`."""
    return (getattr(function, "__module__", None) or "").startswith("do_mpc.")


class _Pickler(cloudpickle.Pickler):
    """Users' functions often look at `mpc.settings`, and an MPC cannot be pickled."""

    def reducer_override(self, value: Any) -> Any:
        if is_do_mpc(value, "MPC"):
            return SimpleNamespace, (), {"settings": value.settings}
        return super().reducer_override(value)


def _dumps(function: Any) -> bytes:
    if isinstance(function, FunctionType):
        # A function that can be imported is pickled by name. Its twin is pickled with the globals it uses.
        twin = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
        function = twin
    with io.BytesIO() as file:
        _Pickler(file).dump(function)
        return file.getvalue()


def _random_state() -> tuple[Any, ...]:
    return np.random.get_state(), random.getstate()  # noqa: NPY002


@contextmanager
def _own_random(state: tuple[Any, ...]) -> Iterator[list[Any]]:
    """Run with the global generators at `state`, then put the user's back. Yields where they end."""
    outer = _random_state()
    after: list[Any] = []

    def restore(numpy_state: Any, python_state: Any) -> None:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)

    restore(*state)
    try:
        yield after
    finally:
        after += _random_state()
        restore(*outer)
