"""Limits written as text, such as "abs(level - target) <= 0.2". They are parsed, and never run as code."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from drmpc._shared.types import Array
from drmpc.io.csv_dialect import matches

MAX_LENGTH = 500
_QUOTED = re.compile(r"""("[^"]*"|'[^']*'|`[^`]*`)""")
_COMPARISON = re.compile(r"(<=|>=|<|>)")
_SPELLINGS = {"≤": "<=", "≥": ">=", "=<": "<=", "=>": ">=", "−": "-"}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "tan")
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"min": np.minimum, "max": np.maximum}
Formula = Callable[[Mapping[str, Array]], Any]


@dataclass(frozen=True)
class TextLimit:
    """small <= large, or small < large if `strict`."""

    text: str
    quantities: tuple[str, ...]
    small: Formula
    large: Formula
    strict: bool

    def margins(self, values: Mapping[str, Array]) -> Array:
        """Above 0 is a violation. So is whatever cannot be computed, such as a missing value."""
        with np.errstate(all="ignore"):
            margins = np.asarray(self.small(values) - self.large(values), dtype=float)
        if self.strict:
            margins[margins == 0] = np.finfo(float).tiny
        unknown = reduce(np.logical_or, (~np.isfinite(values[name]) for name in self.quantities))
        margins[unknown | ~np.isfinite(margins)] = np.inf
        return margins


def mentioned(text: str) -> list[str]:
    """Everything in a limit that might name a column."""
    sides = _split(text)[0]
    return [
        *sides,
        *(word.strip("\"'`") for word in re.findall(rf"{_QUOTED.pattern[1:-1]}|[^\W\d]\w*", text)),
    ]


def parse(text: str, columns: Sequence[str]) -> list[TextLimit]:
    """One limit for each comparison in `text`. A side that is the name of a column may be spelt in any way."""
    sides, comparisons = _split(text)
    if len({comparison[0] for comparison in comparisons}) > 1:
        raise ValueError(f"limit {text!r} points both ways; write it as low <= x <= high")
    limits = []
    for (left, right), comparison in zip(pairwise(sides), comparisons, strict=True):
        used: dict[str, None] = {}
        try:
            terms = [_side(side, columns, used) for side in (left, right)]
        except ValueError as error:
            raise ValueError(f"limit {text!r}: {error}") from None
        if not used:
            raise ValueError(f"limit {text!r} compares no logged quantity in {left} {comparison} {right}")
        small, large = terms if comparison[0] == "<" else terms[::-1]
        limits.append(
            TextLimit(f"{left} {comparison} {right}", tuple(used), small, large, len(comparison) == 1)
        )
    return limits


def _split(text: str) -> tuple[list[str], list[str]]:
    """The sides and the comparisons between them."""
    if not isinstance(text, str):
        raise TypeError(f'a limit must be text such as "temperature <= 140", got {text!r}')
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a limit may have {MAX_LENGTH} characters, got {len(text):,}")
    sides = [""]
    comparisons: list[str] = []
    for index, piece in enumerate(_QUOTED.split(text)):
        if index % 2:
            sides[-1] += piece
            continue
        for other, usual in _SPELLINGS.items():
            piece = piece.replace(other, usual)
        first, *rest = _COMPARISON.split(piece)
        sides[-1] += first
        comparisons, sides = comparisons + rest[::2], sides + rest[1::2]
    sides = [side.strip() for side in sides]
    if not comparisons or not all(sides):
        raise ValueError(f'limit {text!r} must compare two sides with <= or >=, as in "temperature <= 140"')
    return sides, comparisons


def _side(text: str, columns: Sequence[str], used: dict[str, None]) -> Formula:
    if re.fullmatch(r"[-+]?\d+,\d+", text):
        raise ValueError(f"write {text} with a decimal point and no grouping")
    # In a wide log 140 can be the name of a column, but in a limit it is a number.
    if not re.fullmatch(r"[-+.\d]+", text) and matches(text, columns):
        return _quantity(text, used)
    pieces = _QUOTED.split(text)
    source = "".join(repr(p[1:-1]) if index % 2 else p.replace("^", "**") for index, p in enumerate(pieces))
    try:
        return _term(ast.parse(source, mode="eval").body, used)
    except (SyntaxError, RecursionError, OverflowError):
        raise ValueError(
            f"{text!r} is no column and no formula. Leave out units, and put a name with spaces in quotes"
        ) from None


def _quantity(name: str, used: dict[str, None]) -> Formula:
    used[name] = None
    return lambda values: values[name]


def _term(node: ast.expr, used: dict[str, None]) -> Formula:
    match node:
        case ast.Constant(value=str(name)) | ast.Name(id=name):
            return _quantity(name, used)
        case ast.Constant(value=int(number) | float(number)) if np.isfinite(constant := float(number)):
            return lambda values: constant
        case (
            ast.Attribute(value=ast.Name()) | ast.Subscript(value=ast.Name(), slice=ast.Constant(value=int()))
        ):
            return _quantity(ast.unparse(node), used)
        case ast.UnaryOp(op=operator, operand=only) if type(operator) in _OPERATORS:
            function, arguments = _OPERATORS[type(operator)], [only]
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            function, arguments = _OPERATORS[type(operator)], [left, right]
        case ast.Call(func=ast.Name(id=name), args=[only], keywords=[]) if name in _FUNCTIONS:
            function, arguments = _FUNCTIONS[name], [only]
        case ast.Call(func=ast.Name(id=name), args=[_, _, *_] as arguments, keywords=[]) if (
            name in _REDUCTIONS
        ):
            function = lambda *values: reduce(_REDUCTIONS[name], values)  # noqa: E731
        case _:
            allowed = ", ".join([*_FUNCTIONS, *_REDUCTIONS])
            raise ValueError(
                f"{ast.unparse(node)!r} is not allowed. Use names, numbers, + - * / ^ and {allowed}"
            )
    terms = [_term(argument, used) for argument in arguments]
    return lambda values: function(*(term(values) for term in terms))
