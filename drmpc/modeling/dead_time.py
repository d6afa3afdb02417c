"""Dead time: an input acts a whole number of steps after it was commanded.

The commands that have not acted yet are *in transit*. They form a shift register s, which holds for each delayed
input its last commands, oldest first. With it the plant has the whole state (x, s):

    acting input a = the oldest entry of s, or u itself for an input without delay
    x⁺ = step(x, a)
    s⁺ = s without its oldest entry, followed by u
"""

from collections.abc import Mapping
from typing import TypeVar

import casadi as ca
import numpy as np

from drmpc._shared.checks import count, finite_array, known_names
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Indices, Values
from drmpc.modeling.expressions.layout import Layout, by_name
from drmpc.modeling.read_only import read_only

MAX_DELAY = 999  # A plan must look further ahead than this.
NO_TRANSIT = read_only(np.empty(0))
Vector = TypeVar("Vector", Array, ca.SX)


class DeadTime(Frozen):
    """The delays of a model's inputs. Vectors may be symbols or arrays, and arrays may have a column for each sample.

    Args:
        delays: Each input's, in steps, (nu,).

    Attributes:
        delays: As given.
        size: The number of entries in transit.
        entries: For each of them, the entry of u that it comes from.
        lags: And how many steps ago that was commanded.
        delayed: The entries of u that have a delay.
        oldest: For each of those, the entry in transit that acts now.
    """

    def __init__(self, delays: Indices) -> None:
        ends = np.cumsum(delays)
        self.delays = read_only(delays)
        self.size = int(ends[-1])
        self.entries = read_only(np.repeat(np.arange(len(delays)), delays))
        self.lags = read_only(ends[self.entries] - np.arange(self.size))
        self.delayed = read_only(np.flatnonzero(delays))
        self.oldest = read_only((ends - delays)[self.delayed])
        # Indices into (s, u).
        self._acting = self.size + np.arange(len(delays))
        self._acting[self.delayed] = self.oldest
        self._following = np.where(self.lags == 1, self.size + self.entries, np.arange(self.size) + 1)
        self._freeze()

    def acting(self, in_transit: Vector, u: Vector) -> Vector:
        """The input that acts in the step in which `u` is commanded."""
        return _take(in_transit, u, self._acting) if self.size else u

    def following(self, in_transit: Vector, u: Vector) -> Vector:
        """What is in transit a step later."""
        return _take(in_transit, u, self._following) if self.size else in_transit

    def arrival_symbols(self) -> tuple[ca.SX, ca.SX]:
        """The inputs in transit as a single step sees them, and their only symbols: the `oldest`, which arrive."""
        arriving = ca.SX.sym("arriving", len(self.delayed))
        in_transit = ca.SX.zeros(self.size)
        in_transit[self.oldest.tolist(), :] = arriving
        return in_transit, arriving

    def acting_along(self, in_transit: Array, inputs: Array) -> Array:
        """The inputs that act in each step, from what is in transit first and the commands, (nu, step, n)."""
        if not self.size:
            return inputs
        acting = inputs.copy()
        steps = inputs.shape[1]
        for entry in self.delayed:
            waiting = in_transit[self.entries == entry][:steps]
            acting[entry, : len(waiting)] = waiting[:, None]
            acting[entry, len(waiting) :] = inputs[entry, : steps - len(waiting)]
        return acting

    def transit_along(self, in_transit: Array, inputs: Array) -> Array:
        """What is in transit at each step and after the last, (size, step + 1, n). Arguments as in `acting_along`."""
        _, steps, samples = inputs.shape
        path = np.empty((self.size, steps + 1, samples))
        path[:, 0] = in_transit[:, None]
        for step in range(steps if self.size else 0):
            path[:, step + 1] = self.following(path[:, step], inputs[:, step])
        return path

    def whole_step(self, by_state: Array, by_input: Array) -> tuple[Array, Array]:
        """The Jacobians of the whole state's step by (x, s) and by u, from those of x⁺ by x and the acting input."""
        nx = len(by_state)
        unit = np.eye(self.size + len(self.delays))
        jacobian = np.block(
            [
                [by_state, by_input @ unit[self._acting]],
                [np.zeros((self.size, nx)), unit[self._following]],
            ]
        )
        return jacobian[:, : nx + self.size], jacobian[:, nx + self.size :]


def _take(in_transit: Vector, u: Vector, indices: Indices) -> Vector:
    if isinstance(u, ca.SX):
        return ca.vertcat(in_transit, u)[indices.tolist()]
    if in_transit.ndim < u.ndim:
        in_transit = np.repeat(in_transit[:, None], u.shape[1], axis=1)
    return np.concatenate([in_transit, u])[indices]


def read_delay(delay: Mapping[str, int] | None, inputs: Layout) -> DeadTime:
    """A user's `delay`, by an input's name or an entry's label. A label comes first."""
    given = by_name("delay", delay)
    known_names("delay", given, list(dict.fromkeys([*inputs, *inputs.labels])))
    steps = {name: count(f"delay[{name!r}]", value, least=0, most=MAX_DELAY) for name, value in given.items()}
    delays = np.zeros(inputs.size, dtype=np.int64)
    for name, place in inputs.items():
        delays[place] = [steps.get(label, steps.get(name, 0)) for label in inputs.labels[place]]
    return DeadTime(delays)


def read_past(past_inputs: Values | None, inputs: Layout, earlier: Array, steps: int) -> Array:
    """The last `steps` commands, (step, nu), oldest first. Those that a user's `past_inputs` lack are `earlier`."""
    past = np.tile(earlier, (steps, 1))
    if isinstance(past_inputs, Mapping):
        known_names("past_inputs", past_inputs, inputs)
        for name, values in past_inputs.items():
            _fill_latest(f"past_inputs[{name!r}]", values, past[:, inputs[name]])
    elif past_inputs is not None:
        ordered = inputs.in_order("past_inputs", past_inputs)
        if ordered is not past_inputs:  # A table with named columns, which now has one row for each input
            ordered = finite_array("past_inputs", ordered).T
        _fill_latest("past_inputs", ordered, past)
    return read_only(past)


def _fill_latest(argument: str, values: object, target: Array) -> None:
    rows = finite_array(argument, values)
    width = target.shape[1]
    if rows.ndim == 1 and width == 1:
        rows = rows[:, None]
    if rows.ndim != 2 or rows.shape[1] != width:
        raise ValueError(
            f"{argument} must have one row for each step, oldest first: shape (steps, {width}), got {rows.shape}"
        )
    latest = rows[-len(target) :]
    target[len(target) - len(latest) :] = latest
