"""One scalar constraint of a do-mpc design."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import as_array
from drmpc._shared.types import Array, Indices
from drmpc.modeling import Constraint
from drmpc.modeling.expressions.layout import Shape, size_of, spread
from drmpc.modeling.expressions.symbols import UserFunction

_SIGNS = {"lower": -1.0, "upper": 1.0}
_RELAXATION = 2e-8  # IPOPT relaxes a scaled bound by 1e-8, or by that share of it. Twice that leaves room.
_MOST_ROUND_OFF = 1e-3  # As a share of the limit, so that a tiny limit is not swallowed by its round-off


class Source(NamedTuple):
    """Where the design declares a limit."""

    key: str  # "_x", "_z" or "nl_cons"
    name: str  # do-mpc's own
    entry: int
    shape: Shape

    @property
    def size(self) -> int:
        return size_of(self.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Limit:
    """One scalar constraint of a do-mpc design.

    Attributes:
        name: The name of its row in the problem.
        kind: "bound", "terminal bound", "step bound", "nl_cons" or "added".
        side: "lower" or "upper".
        value: The limit that is certified.
        enforced: The steps at which the design enforces it.
        judged: The steps at which it is certified.
        watched: The steps at which certificates show its risk but do not judge it: the last, if not enforced.
        penalty: The cost of a unit of violation. None for a hard constraint.
        maximum_violation: How far a soft constraint may be broken.
        declared: The design's own limit, which `limits=` may have replaced in `value`.
        terminal: The declared terminal bound of the same state.
        function: The quantity that is limited.
        offset: 0 if the quantity involves an input, and 1 if it is a function of the state alone.
        scale: The quantity's scaling in the nonlinear program.
        places: By step, its places among that program's bounds.
        source: Where the design declares it.
    """

    name: str
    kind: str
    side: str
    value: float
    enforced: tuple[int, ...] = ()
    judged: tuple[int, ...] = ()
    watched: tuple[int, ...] = ()
    penalty: float | None = None
    maximum_violation: float = np.inf
    declared: float = field(repr=False)
    terminal: float = field(default=np.inf, repr=False)
    function: UserFunction = field(repr=False)
    offset: int = field(repr=False)
    scale: float = field(default=1.0, repr=False)
    places: Mapping[int, Indices] = field(repr=False)
    source: Source = field(repr=False)

    @property
    def sign(self) -> float:
        """1 for an upper limit and -1 for a lower one."""
        return _SIGNS[self.side]

    @property
    def group(self) -> str:
        """The name without the index of a vector's entry."""
        return self.name.rpartition("[")[0] if self.source.size > 1 else self.name

    @property
    def round_off(self) -> float:
        """How far a solve may end past the limit."""
        size = abs(self.value)
        relaxation = _RELAXATION * max(self.scale, size)
        return min(relaxation, _MOST_ROUND_OFF * size) if size else relaxation

    def renamed(self, suffix: str) -> "Limit":
        """A copy with `suffix` in its name, before the index of a vector's entry."""
        return replace(self, name=self.name.replace(self.group, self.group + suffix, 1))

    def constraint(self, tolerance: float | None) -> Constraint:
        """The same limit for a `ControlProblem`."""
        return Constraint(
            self.function,
            lower=self.value if self.side == "lower" else None,
            upper=self.value if self.side == "upper" else None,
            soft=self.penalty,
            steps=self.judged,
            tolerance=tolerance,
        )

    def move(self, bounds: Array, backoff: Array) -> None:
        """Back the program's bounds on this side off from the limit. A positive back-off never relaxes them."""
        for step in self.judged:
            amount = backoff[step - self.offset]
            if not amount or step not in self.places:
                continue
            places = self.places[step]
            moved = (self.value - self.sign * amount) / self.scale
            is_tighter = self.sign * bounds[places] < self.sign * moved
            may_relax = amount < 0 and self.value == self.declared
            bounds[places] = np.where(is_tighter & (not may_relax), bounds[places], moved)


def names_of(limits: Iterable[Limit]) -> dict[str, None]:
    """The names of the limits and of their vectors, in order."""
    return dict.fromkeys(name for limit in limits for name in (limit.group, limit.name))


def value_for(limit: Limit, argument: str, values: Mapping[str, ArrayLike]) -> float | None:
    """The number that a mapping gives this limit, under its own name or its vector's."""
    if limit.name in values:
        return float(_numbers(argument, values, limit.name, 1)[0])
    if limit.group in values:
        return float(_numbers(argument, values, limit.group, limit.source.shape)[limit.source.entry])
    return None


def _numbers(argument: str, values: Mapping[str, ArrayLike], name: str, shape: Shape) -> Array:
    label = f"{argument}[{name!r}]"
    array = as_array(label, values[name])
    if np.isnan(array).any():
        raise ValueError(f"{label} must be a number, got {values[name]!r}")
    return spread(label, array, shape)
