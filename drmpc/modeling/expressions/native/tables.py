"""The grids and values of CasADi's lookup tables, which it gives out only in its serialised form."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array

_ITEM = np.dtype([("tag", "S1"), ("bytes", "V8")])  # Of a serialised vector
_TYPES = {b"d": np.float64, b"J": np.int64}


class Unsupported(Exception):
    """The function holds an operation, such as a root finder, that only CasADi can evaluate."""


class Axis(NamedTuple):
    """One argument of a table.

    Attributes:
        knots: The grid of a linear table, or the knots of a spline.
        degree: That of the polynomial in each cell.
    """

    knots: Array
    degree: int


@dataclass(frozen=True, eq=False)
class Table:
    """A sum of coefficients, each weighted by one basis function of each axis.

    Attributes:
        kind: "linear" goes on straight beyond its grid, and "slopes" is its Jacobian. "spline" is 0 there.
        axes: One for each argument.
        coefficients: Flat. The output varies fastest, and then the first axis.
        outputs: How many values it gives; for "slopes", along each axis.
    """

    kind: str
    axes: list[Axis]
    coefficients: Array
    outputs: int

    @property
    def sizes(self) -> list[int]:
        """The coefficients along each axis."""
        return [len(knots) - (degree + 1 if self.kind == "spline" else 0) for knots, degree in self.axes]

    @property
    def results(self) -> int:
        return self.outputs * (len(self.axes) if self.kind == "slopes" else 1)


def linear_table(function: ca.Function, kind: str) -> Table:
    """That of a linear `ca.interpolant`, or of its Jacobian."""
    record = _Record(function)
    grids = np.split(record.vector("Interpolant::grid"), record.vector("Interpolant::offset")[1:-1])
    values = record.vector("Interpolant::values")
    axes = [Axis(grid, degree=1) for grid in grids]
    return _checked(Table(kind, axes, values, record.integer("Interpolant::m")), function)


def spline_table(function: ca.Function) -> Table:
    """That of a function which is one B-spline of its only input."""
    record = _Record(function)
    knots = np.split(record.vector("BSplineCommon::knots"), record.vector("BSplineCommon::offset")[1:-1])
    axes = [Axis(*pair) for pair in zip(knots, record.vector("BSplineCommon::degree").tolist(), strict=True)]
    for knots_of_axis, degree in axes:
        if knots_of_axis[0] != knots_of_axis[degree] or knots_of_axis[-1] != knots_of_axis[-1 - degree]:
            raise Unsupported
    # The derivatives that a spline has cached stand between its knots and its coefficients.
    coefficients = record.vector("BSpline::coeffs", occurrence=-1)
    return _checked(Table("spline", axes, coefficients, record.integer("BSplineCommon::m")), function)


def _checked(table: Table, function: ca.Function) -> Table:
    """Machine code checks no bounds. This also turns away tables whose grid or values are arguments."""
    fits = (
        all(size > axis.degree for size, axis in zip(table.sizes, table.axes, strict=True))
        and len(table.coefficients) == table.outputs * np.prod(table.sizes)
        and function.nnz_in() == len(table.axes)
        and function.nnz_out() == table.results
    )
    if not fits:
        raise Unsupported
    return table


class _Record:
    """A function in CasADi's serialised form for debugging, in which each field follows its name."""

    def __init__(self, function: ca.Function) -> None:
        letters = np.frombuffer(function.serialize({"debug": True}).encode(), np.uint8) - ord("a")
        self._data = (letters[0::2] + 16 * letters[1::2]).tobytes()

    def integer(self, name: str) -> int:
        return self._integer_at(self._after(f"{name}J", 0))

    def vector(self, name: str, occurrence: int = 0) -> np.ndarray:
        start = self._after(f"{name}VJ", occurrence)
        items = np.frombuffer(self._data, _ITEM, self._integer_at(start), start + _ITEM["bytes"].itemsize)
        tags = set(items["tag"].tolist())
        if len(tags) != 1 or not tags <= _TYPES.keys():
            raise Unsupported
        return items["bytes"].copy().view(_TYPES[tags.pop()])

    def _after(self, label: str, occurrence: int) -> int:
        ends = [match.end() for match in re.finditer(label.encode(), self._data)]
        if not ends:
            raise Unsupported
        return ends[occurrence]

    def _integer_at(self, start: int) -> int:
        return int(np.frombuffer(self._data, np.int64, 1, start)[0])
