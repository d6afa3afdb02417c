"""Constraints as users write them, flattened to scalar rows whose margin is at most 0 when they hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import number
from drmpc.modeling.expressions.layout import entry_labels, interval
from drmpc.modeling.expressions.symbols import UserFunction, call, column


@dataclass(frozen=True)
class Constraint:
    """A constraint with options.

    `function` returns comparisons, or an expression between `lower` and `upper`.

    `soft` is the cost of each unit of violation at each step; risk is still measured against the limit
    itself. `terminal` keeps only the last step, and `steps` any chosen ones. `tolerance` is the overshoot, in
    the constraint's own units, that counts as round-off.
    """

    function: UserFunction
    _: KW_ONLY
    lower: Any = None
    upper: Any = None
    soft: float | None = None
    terminal: bool = False
    steps: Sequence[int] | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.soft is not None:
            number("soft, the cost of a unit of violation,", self.soft, above=0)
        if self.tolerance is not None:
            number("tolerance", self.tolerance, least=0)
        if self.terminal and self.steps is not None:
            raise ValueError("give either terminal=True or steps, not both")

    def enforced(self, name: str, horizon: int, offset: int) -> np.ndarray:
        """Which of a row's entries hold. Entry j is at step j + offset."""
        steps = np.arange(horizon) + offset
        if self.steps is None:
            return steps == steps[-1] if self.terminal else np.ones(horizon, dtype=bool)
        if outside := [step for step in self.steps if step not in steps]:
            raise ValueError(f"{name!r} can hold at steps {steps[0]} to {steps[-1]}, got steps {outside}")
        return np.isin(steps, list(self.steps))


@dataclass(frozen=True)
class Row:
    """left <= right."""

    name: str
    group: str
    left: ca.SX
    right: ca.SX
    options: Constraint


def flatten(name: str, constraint: Constraint | UserFunction, values: Mapping[str, Any]) -> Iterator[Row]:
    """The rows of one constraint. Those with an infinite limit are left out."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"constraints: a name must be a non-empty string, got {name!r}")
    argument = f"constraints[{name!r}]"
    options = constraint if isinstance(constraint, Constraint) else Constraint(constraint)
    returned = call(argument, options.function, values)
    if options.lower is None and options.upper is None:
        sides = _compared(argument, returned)
    else:
        sides = _bounded(argument, column(argument, returned), options)
    for suffix, pairs in sides.items():
        for label, (left, right) in zip(entry_labels(name + suffix, len(pairs)), pairs, strict=True):
            if not (left.is_minus_inf() or right.is_inf()):
                yield Row(label, name, left, right, options)


Sides = dict[str, list[tuple[ca.SX, ca.SX]]]


def _bounded(argument: str, expression: ca.SX, options: Constraint) -> Sides:
    entries = ca.vertsplit(expression)
    if any(entry.is_op(ca.OP_LE) or entry.is_op(ca.OP_LT) for entry in entries):
        raise ValueError(f"{argument} has lower= or upper=, so its function must return no comparison")
    lower, upper = interval(argument, (options.lower, options.upper), len(entries))
    below = [(ca.SX(limit), entry) for limit, entry in zip(lower, entries, strict=True)]
    above = [(entry, ca.SX(limit)) for limit, entry in zip(upper, entries, strict=True)]
    if options.lower is None or options.upper is None:
        return {"": above if options.lower is None else below}
    return {"_lower": below, "_upper": above}


def _compared(argument: str, returned: Any) -> Sides:
    if isinstance(returned, bool | np.bool_):
        raise ValueError(f"{argument} is always {returned}: it must compare quantities of v")
    entries = ca.vertsplit(column(argument, returned))
    if entries and all(entry.is_op(ca.OP_AND) for entry in entries):
        entries = [ca.SX(entry.dep(side)) for side in (0, 1) for entry in entries]
    pairs = [_comparison(argument, entry) for entry in entries]
    half = len(pairs) // 2
    if half and len(pairs) == 2 * half:
        for below, above in ((pairs[:half], pairs[half:]), (pairs[half:], pairs[:half])):
            shared = [(low[1], high[0]) for low, high in zip(below, above, strict=True)]
            if all(not a.is_constant() and ca.is_equal(a, b, 8) for a, b in shared):
                for (low, _), (_, high) in zip(below, above, strict=True):
                    if low.is_constant() and high.is_constant():
                        interval(argument, (float(low), float(high)), 1)
                return {"_lower": below, "_upper": above}
    return {"": pairs}


def _comparison(argument: str, entry: ca.SX) -> tuple[ca.SX, ca.SX]:
    if entry.is_op(ca.OP_LE) or entry.is_op(ca.OP_LT):
        return ca.SX(entry.dep(0)), ca.SX(entry.dep(1))
    if entry.is_one():  # CasADi has already seen that it always holds, as in x**2 >= 0.
        return ca.SX(0), ca.SX(np.inf)
    if entry.is_op(ca.OP_EQ):
        raise ValueError(f"{argument} is an equality, which uncertainty would always break; give it a band")
    if entry.is_zero():
        raise ValueError(f"{argument} can never hold")
    raise ValueError(f"{argument} must return a comparison such as v.x <= 1, got the expression {entry}")
