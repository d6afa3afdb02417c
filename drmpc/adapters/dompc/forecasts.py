"""The values of a design's `tvp_fun` and `p_fun` by step, read without disturbing functions with a memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from functools import partial
from threading import RLock
from typing import TYPE_CHECKING

import cloudpickle
import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.isolation import Builder, Copy, Generators, Original, TimeFunction, pickled

if TYPE_CHECKING:
    from do_mpc.controller import MPC

# One for the process: a function refills a template that all controllers of its MPC share, and the random
# generators are global.
CALLING = RLock()
_NUDGE = 1e-7  # Of a step. It is far above the rounding error of a summed clock.
_KEPT_STEPS = 10_000  # Of a snapshot. An episode of up to this length calls its function once for each step.


class Clock:
    """The time of each step. do-mpc sums it, and users' int(t / t_step) is sensitive to the last bit."""

    def __init__(self, start: float, dt: float) -> None:
        self.dt = dt
        self._times = [start]

    def time(self, step: int) -> float:
        with CALLING:
            while len(self._times) <= step:
                self._times.append(self._times[-1] + self.dt)
        return np.float64(self._times[step])


class Forecast(ABC):
    """One of the two functions.

    Attributes:
        name: "tvp_fun" or "p_fun".
        first: Its value at step 0, or the MPC's latest one if finding that out would disturb the function.
        varies: Whether its value can depend on the step.
    """

    varies = True

    def __init__(self, name: str, clock: Clock, first: Array) -> None:
        self.name = name
        self.first = first
        self._clock = clock

    def at(self, step: int) -> Array:
        """A new array with one row for each step ahead, or for each combination."""
        return checked(self.name, step, self._values(step), self.first.shape).copy()

    @abstractmethod
    def _values(self, step: int) -> Array:
        """The flat values, unchecked."""

    def snapshot(self) -> "Forecast":
        """A forecast that no later update reaches, so that it may keep its values."""
        return self

    def nudged(self) -> "Forecast":
        """The same function just after each instant, where int(t / t_step) has no rounding error, if it can be had."""
        return self

    def profile(self, place: slice) -> Callable[[float], Array]:
        """Some entries as a function of time: at each step, what the design takes as the present value."""
        return partial(self._present, place)

    def _present(self, place: slice, time: float) -> Array:
        return self.at(round(time / self._clock.dt))[0, place]


class _Constant(Forecast):
    varies = False

    def _values(self, step: int) -> Array:
        return self.first


class _Live(Forecast):
    """A function with no memory. It is called afresh each time, so it sees forecasts that the user updates."""

    def __init__(self, name: str, clock: Clock, first: Array, function: TimeFunction) -> None:
        super().__init__(name, clock, first)
        self._function = function

    def _values(self, step: int) -> Array:
        with CALLING:
            return flat(self._function(self._clock.time(step)))

    def snapshot(self) -> Forecast:
        return _Snapshot(self.name, self._clock, self.first, cloudpickle.loads(self._pickled()))

    def nudged(self) -> Forecast:
        clock = Clock(self._clock.time(0) + _NUDGE * self._clock.dt, self._clock.dt)
        return type(self)(self.name, clock, self.first, self._function)

    def _pickled(self) -> bytes:
        with CALLING:
            return pickled(self._function)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (type(self), self.name, self._clock, self.first, self._pickled())


class _Snapshot(_Live):
    """A private copy of a function with no memory."""

    def __init__(self, name: str, clock: Clock, first: Array, function: TimeFunction) -> None:
        super().__init__(name, clock, first, function)
        self._kept: Cache[int, Array] = Cache(_KEPT_STEPS)

    def _values(self, step: int) -> Array:
        with CALLING:
            return self._kept.get(step, partial(super()._values, step))


def _unpickled(kind: type[_Live], name: str, clock: Clock, first: Array, function: bytes) -> _Live:
    return kind(name, clock, first, cloudpickle.loads(function))


class _Recorded(Forecast):
    """A function with a memory. It is called once for each step and in order, as `make_step` would.

    Args:
        source: Gives the function. A pickled copy asks it again, and starts over from step 0.
        generators: The random generators as they are before step 0.
    """

    def __init__(
        self, name: str, clock: Clock, first: Array, source: Copy | Original, generators: Generators
    ) -> None:
        super().__init__(name, clock, first)
        self._source = source
        self._first_generators = generators
        self._generators = copy(generators)
        self._record: list[Array] = []

    def _values(self, step: int) -> Array:
        with CALLING:
            function = self._source.function
            while len(self._record) <= step:
                with self._generators.in_use():
                    self._record.append(flat(function(self._clock.time(len(self._record)))))
        return self._record[step]

    def __reduce__(self) -> tuple[object, ...]:
        return _Recorded, (self.name, self._clock, self.first, self._source, self._first_generators)


def read_forecast(mpc: "MPC", name: str, latest: Array, builder: Builder | None) -> Forecast:
    """The MPC's function of this name. `latest` has the values that the MPC holds now."""
    clock = Clock(float(flat(mpc.t0)[0]), mpc.settings.t_step)
    if not latest.size:
        return _Constant(name, clock, latest)
    function = getattr(mpc, name)

    def first_value(called: TimeFunction) -> Array:
        return checked(name, 0, flat(called(clock.time(0))), latest.shape)

    with CALLING:
        if is_constant(function):
            return _Constant(name, clock, first_value(function))
        generators = Generators()
        try:
            saved = pickled(function)
            first, has_memory = _probe(cloudpickle.loads(saved), first_value)
        except Exception:  # It holds a generator, a connection or more of do-mpc than its settings.
            return _Recorded(name, clock, latest, Original(name, builder, function), generators)
    if has_memory:
        return _Recorded(name, clock, first, Copy(saved), generators)
    return _Live(name, clock, first, function)


def _probe(function: TimeFunction, first_value: Callable[[TimeFunction], Array]) -> tuple[Array, bool]:
    """The value at step 0, and whether a second call gives another, changes the function or draws at random."""
    generators = Generators()
    unused = cloudpickle.dumps(generators)
    with generators.in_use():
        first = first_value(function)
        after_one = pickled(function)
        second = first_value(function)
        after_two = pickled(function)
    has_drawn = cloudpickle.dumps(generators) != unused
    return first, has_drawn or after_one != after_two or bool((first != second).any())


def is_constant(function: TimeFunction) -> bool:
    """Whether do-mpc made the function itself, from `set_uncertainty_values`."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith("do_mpc.")


def checked(name: str, step: int, values: Array, shape: tuple[int, ...]) -> Array:
    return finite_array(f"{name} at step {step}", values).reshape(shape)
