"""Constraints as users write them, flattened to scalar rows whose margin is at most 0 when they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import number
from drmpc._shared.types import Mask
from drmpc.modeling.expressions.layout import entry_labels, interval
from drmpc.modeling.expressions.symbols import NamedSymbols, UserFunction, call, column
from drmpc.modeling.read_only import snapshot

_COMPARED_DEPTH = 8  # How many operations deep two expressions are compared to see that they are the same.


@dataclass(frozen=True)
class Constraint:
    """A constraint with options. One without options can be a bare function.

    Args:
        function: Takes `v`. It returns comparisons, such as `v.level <= 2`, or with `lower` or `upper` the
            expression that they limit.
        lower: The least value of that expression: a number, or one for each entry.
        upper: Its greatest value, likewise.
        soft: Allows violation, at this cost for each unit and step. Risk is still measured against the
            limit itself.
        terminal: Whether it holds at the last step only.
        steps: The only steps at which it holds: out of 1 to H for a constraint on states alone, and out of
            0 to H-1 for one that involves an input.
        tolerance: The overshoot, in the constraint's own units, that is no violation. The default covers
            round-off.

    Attributes:
        function: As given, like the other arguments.

    Raises:
        ValueError: If `soft` is not positive, `tolerance` is negative, or both `terminal` and `steps` are given.

    Example:
        >>> band = dr.Constraint(lambda v: v.x, lower=-1, upper=1, soft=50)
        >>> dr.ControlProblem(dr.Model.linear(A=1, B=1), 5, constraints={"band": band}).rows
        ('band_lower', 'band_upper')
    """

    function: UserFunction
    _: KW_ONLY
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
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
        for name in ("lower", "upper", "steps"):
            object.__setattr__(self, name, snapshot(vars(self)[name]))

    def enforced(self, name: str, horizon: int, offset: int) -> Mask:
        """Which of a row's entries hold, (H,).

        Args:
            name: The row's name, for the error.
            horizon: The number of entries, H.
            offset: Entry j is at step j + offset.

        Raises:
            ValueError: If one of `steps` is not among the row's.
        """
        steps = np.arange(horizon) + offset
        if self.terminal:
            return steps == steps[-1]
        if self.steps is None:
            return np.ones(horizon, dtype=bool)
        outside = [step for step in self.steps if step not in steps]
        if outside:
            raise ValueError(f"{name!r} can hold at steps {steps[0]} to {steps[-1]}, got steps {outside}")
        return np.isin(steps, list(self.steps))


@dataclass(frozen=True)
class Row:
    """left <= right. `group` is the name of the constraint that it came from."""

    name: str
    group: str
    left: ca.SX
    right: ca.SX
    options: Constraint


def flatten(name: str, constraint: Constraint | UserFunction, values: NamedSymbols) -> Iterator[Row]:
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
            if not (ca.is_equal(left, -ca.inf) or ca.is_equal(right, ca.inf)):
                yield Row(label, name, left, right, options)


class _Inequality(NamedTuple):
    left: ca.SX
    right: ca.SX


_Sides = dict[str, list[_Inequality]]  # By the suffix of the rows' names.


def _bounded(argument: str, expression: ca.SX, options: Constraint) -> _Sides:
    entries = ca.vertsplit(expression)
    if any(_is_inequality(entry) for entry in entries):
        raise ValueError(f"{argument} has lower= or upper=, so its function must return no comparison")
    lower, upper = interval(argument, (options.lower, options.upper), len(entries))
    below = [_Inequality(ca.SX(limit), entry) for limit, entry in zip(lower, entries, strict=True)]
    above = [_Inequality(entry, ca.SX(limit)) for limit, entry in zip(upper, entries, strict=True)]
    if options.lower is None:
        return {"": above}
    if options.upper is None:
        return {"": below}
    return {"_lower": below, "_upper": above}


def _compared(argument: str, returned: object) -> _Sides:
    if isinstance(returned, bool | np.bool_):
        raise ValueError(f"{argument} is always {returned}: it must compare quantities of v")
    entries = ca.vertsplit(column(argument, returned))
    if entries and all(entry.is_one() for entry in entries):
        raise ValueError(
            f"{argument} always holds, as x**2 >= 0 does, so it has no margin and no risk. "
            "Check its sign, or leave it out"
        )
    if entries and all(entry.is_op(ca.OP_AND) for entry in entries):
        entries = [ca.SX(entry.dep(side)) for side in (0, 1) for entry in entries]
    inequalities = [_comparison(argument, entry) for entry in entries]
    first = inequalities[: len(inequalities) // 2]
    second = inequalities[len(first) :]
    for below, above in ((first, second), (second, first)):
        if _is_band(below, above):
            _check_not_crossed(argument, below, above)
            return {"_lower": below, "_upper": above}
    return {"": inequalities}


def _is_band(below: list[_Inequality], above: list[_Inequality]) -> bool:
    """Whether these are a <= x and x <= b, entry by entry."""
    if not below or len(below) != len(above):
        return False
    return all(
        not low.right.is_constant() and ca.is_equal(low.right, high.left, _COMPARED_DEPTH)
        for low, high in zip(below, above, strict=True)
    )


def _check_not_crossed(argument: str, below: list[_Inequality], above: list[_Inequality]) -> None:
    for low, high in zip(below, above, strict=True):
        if low.left.is_constant() and high.right.is_constant():
            interval(argument, (float(low.left), float(high.right)), 1)


def _is_inequality(entry: ca.SX) -> bool:
    return bool(entry.is_op(ca.OP_LE) or entry.is_op(ca.OP_LT))


def _comparison(argument: str, entry: ca.SX) -> _Inequality:
    if _is_inequality(entry):
        return _Inequality(ca.SX(entry.dep(0)), ca.SX(entry.dep(1)))
    if entry.is_one():  # CasADi has already seen that this entry always holds.
        return _Inequality(ca.SX(0), ca.SX(np.inf))
    if entry.is_op(ca.OP_EQ):
        raise ValueError(f"{argument} is an equality, which uncertainty would always break; give it a band")
    if entry.is_zero():
        raise ValueError(f"{argument} can never hold")
    raise ValueError(f"{argument} must return a comparison such as v.x <= 1, got the expression {entry}")
