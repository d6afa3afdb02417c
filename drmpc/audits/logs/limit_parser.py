"""Limits written as text, such as "abs(level - target) <= 0.2". They are parsed, and never run as code."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np

from drmpc._shared.types import Array
from drmpc.io.names import matches

MAX_LENGTH = 500
_QUOTATION = r"""'[^']*'|"[^"]*"|`[^`]*`"""
_QUOTED = re.compile(f"({_QUOTATION})")  # Splitting by it puts the quotations at the odd places.
_NAME = re.compile(rf"{_QUOTATION}|[^\W\d]\w*")
_PLAIN_NUMBER = re.compile(r"[-+.\d]+")
_NUMBER_WITH_COMMA = re.compile(r"[-+]?\d+,\d+")
_COMPARISON = re.compile(r"(<=|>=|<|>)")
_SPELLINGS = {"≤": "<=", "≥": ">=", "=<": "<=", "=>": ">=", "−": "-"}
_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
}
_REDUCTIONS: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum}

Formula = Callable[[Mapping[str, Array]], Array | float]  # Of the logged quantities by name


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
    sides, _ = _split(text)
    return sides + [name.strip("\"'`") for name in _NAME.findall(text)]


def parse(text: str, columns: Sequence[str]) -> list[TextLimit]:
    """One limit for each comparison in `text`. A side that is the name of a column may be spelt in any way."""
    sides, comparisons = _split(text)
    if len({comparison[0] for comparison in comparisons}) > 1:
        raise ValueError(f"limit {text!r} points both ways; write it as low <= x <= high")
    limits = []
    for (left, right), comparison in zip(pairwise(sides), comparisons, strict=True):
        used: list[str] = []
        try:
            terms = [_side(side, columns, used) for side in (left, right)]
        except ValueError as error:
            raise ValueError(f"limit {text!r}: {error}") from None
        if not used:
            raise ValueError(f"limit {text!r} compares no logged quantity in {left} {comparison} {right}")
        small, large = terms if comparison[0] == "<" else terms[::-1]
        quantities = tuple(dict.fromkeys(used))
        strict = "=" not in comparison
        limits.append(TextLimit(f"{left} {comparison} {right}", quantities, small, large, strict))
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
        comparisons += rest[::2]
        sides += rest[1::2]
    sides = [side.strip() for side in sides]
    if not comparisons or not all(sides):
        raise ValueError(f'limit {text!r} must compare two sides with <= or >=, as in "temperature <= 140"')
    return sides, comparisons


def _side(text: str, columns: Sequence[str], used: list[str]) -> Formula:
    """One side of a comparison. The quantities that it needs are added to `used`."""
    if _NUMBER_WITH_COMMA.fullmatch(text):
        raise ValueError(f"write {text} with a decimal point and no grouping")
    # In a wide log 140 can be the name of a column, but in a limit it is a number.
    if not _PLAIN_NUMBER.fullmatch(text) and matches(text, columns):
        return _quantity(text, used)
    pieces = _QUOTED.split(text)
    pieces[::2] = [formula.replace("^", "**") for formula in pieces[::2]]
    pieces[1::2] = [repr(quotation[1:-1]) for quotation in pieces[1::2]]
    try:
        return _term(ast.parse("".join(pieces), mode="eval").body, used)
    except (SyntaxError, RecursionError, OverflowError):
        raise ValueError(
            f"{text!r} is no column and no formula. Leave out units, and put a name with spaces in quotes"
        ) from None


def _quantity(name: str, used: list[str]) -> Formula:
    used.append(name)
    return lambda values: values[name]


def _term(node: ast.expr, used: list[str]) -> Formula:
    match node:
        case ast.Constant(value=str(name)) | ast.Name(id=name):
            return _quantity(name, used)
        case ast.Constant(value=int(number) | float(number)) if np.isfinite(float(number)):
            return lambda values: float(number)
        case ast.Attribute(value=ast.Name()):
            return _quantity(ast.unparse(node), used)
        case ast.Subscript(value=ast.Name(), slice=ast.Constant(value=int())):
            return _quantity(ast.unparse(node), used)
        case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
            return _applied(_OPERATORS[type(operator)], operand, used)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            return _folded(_OPERATORS[type(operator)], [left, right], used)
        case ast.Call(func=ast.Name(id=name), args=[operand], keywords=[]) if name in _FUNCTIONS:
            return _applied(_FUNCTIONS[name], operand, used)
        case ast.Call(func=ast.Name(id=name), args=[_, _, *_], keywords=[]) if name in _REDUCTIONS:
            return _folded(_REDUCTIONS[name], node.args, used)
    allowed = ", ".join([*_FUNCTIONS, *_REDUCTIONS])
    raise ValueError(f"{ast.unparse(node)!r} is not allowed. Use names, numbers, + - * / ^ and {allowed}")


def _applied(function: np.ufunc, operand: ast.expr, used: list[str]) -> Formula:
    term = _term(operand, used)
    return lambda values: function(term(values))


def _folded(function: np.ufunc, operands: Sequence[ast.expr], used: list[str]) -> Formula:
    """A function of two arguments, applied from left to right."""
    terms = [_term(operand, used) for operand in operands]
    return lambda values: reduce(function, [term(values) for term in terms])
