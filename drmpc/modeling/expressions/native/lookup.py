"""Looks up a table for whole vectors: finds each lane's cell, and weights the coefficients around it."""

import itertools
from functools import reduce
from operator import add, and_, mul
from typing import NamedTuple

import numpy as np

from drmpc.modeling.expressions.native.tables import Axis, Table
from drmpc.modeling.expressions.native.vectors import RUNAWAY, Vector


class _Cell(NamedTuple):
    """Where a point lies on one axis.

    Attributes:
        first: The index of the first coefficient that counts there, as a whole number.
        weights: Those of the coefficients from it on.
    """

    first: Vector
    weights: list[Vector]


def look_up(table: Table, point: list[Vector]) -> list[Vector]:
    """The table's results. They are NaN where an argument is NaN or has run away."""
    body = point[0].body
    name = body.module.name_of(table, "table")
    return body.outlined(name, table.results, point, lambda *arguments: _results(table, arguments))


def _results(table: Table, point: tuple[Vector, ...]) -> list[Vector]:
    point[0].body.may_fuse = False  # A linear table then has CasADi's bits.
    locate = _spline_cell if table.kind == "spline" else _linear_cell
    cells = [locate(axis, x) for axis, x in zip(table.axes, point, strict=True)]
    if table.kind == "slopes":
        results = []
        for index, (axis, cell) in enumerate(zip(table.axes, cells, strict=True)):
            slope = cell.first.body.vector(1.0) / _width(axis, cell.first)
            results += _weighted(
                table, [*cells[:index], _Cell(cell.first, [-slope, slope]), *cells[index + 1 :]]
            )
    else:
        results = _weighted(table, cells)
    is_sound = reduce(and_, (abs(x) < RUNAWAY for x in point))
    return [is_sound.choose(result, np.nan) for result in results]


def _weighted(table: Table, cells: list[_Cell]) -> list[Vector]:
    strides = (table.outputs * np.cumprod([1, *table.sizes[:-1]])).tolist()
    first = reduce(add, (cell.first * stride for cell, stride in zip(cells, strides, strict=True)))
    terms: list[list[Vector]] = [[] for _ in range(table.outputs)]
    # As in CasADi, the first axis varies fastest.
    for backwards in itertools.product(*(range(len(cell.weights)) for cell in reversed(cells))):
        corner = backwards[::-1]
        weight = reduce(mul, (cell.weights[place] for cell, place in zip(cells, corner, strict=True)))
        for output, summands in enumerate(terms):
            summands.append(weight * first.pick(table.coefficients, int(np.dot(corner, strides)) + output))
    return [reduce(add, summands) for summands in terms]


def _bisected(x: Vector, axis: Axis, first: int, cells: int, *, is_left_closed: bool) -> Vector:
    """The number of the cell that holds x, or of the nearest one. Cell 0 starts at the knot `first`."""
    found = x.body.vector(0.0)
    while cells > 1:
        half = cells // 2
        start = found.pick(axis.knots, first + half)
        found = (start <= x if is_left_closed else start < x).choose(found + half, found)
        cells -= half
    return found


def _width(axis: Axis, cell: Vector) -> Vector:
    return cell.pick(axis.knots, 1) - cell.pick(axis.knots, 0)


def _linear_cell(axis: Axis, x: Vector) -> _Cell:
    cell = _bisected(x, axis, 0, len(axis.knots) - 1, is_left_closed=True)
    share = (x - cell.pick(axis.knots, 0)) / _width(axis, cell)
    return _Cell(cell, [x.body.vector(1.0) - share, share])


def _spline_cell(axis: Axis, x: Vector) -> _Cell:
    """The recursion of Cox and de Boor, on the basis functions that are not 0 in the cell."""
    knots, degree = axis
    cell = _bisected(x, axis, degree, len(knots) - 2 * degree - 1, is_left_closed=False)
    weights = [((x < knots[0]) | (x > knots[-1])).choose(0.0, 1.0)]
    for order in range(1, degree + 1):
        lower_order = weights
        weights = [x.body.vector(0.0)]
        for place, weight in enumerate(lower_order, start=degree + 1):
            left = cell.pick(knots, place - order)
            right = cell.pick(knots, place)
            part = weight / (right - left)
            weights[-1] = weights[-1] + (right - x) * part
            weights.append((x - left) * part)
    return _Cell(cell, weights)
