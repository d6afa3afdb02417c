"""Lookup tables and their derivatives in machine code, against CasADi."""

import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drmpc.modeling.expressions.native.engine import NativeEngine
from drmpc.modeling.expressions.tape import Tape


def table_and_points(method, sizes, outputs, **options):
    """The points lie inside the grid, outside it, and on it."""
    rng = np.random.default_rng(sum(sizes))
    grids = [np.cumsum(rng.uniform(0.2, 1, size)) for size in sizes]
    table = ca.interpolant("table", method, grids, rng.normal(size=outputs * np.prod(sizes)), options)
    points = [
        np.r_[rng.uniform(-0.5, grid[-1] + 1, 200), grid[[0, -1]], rng.choice(grid, 100)] for grid in grids
    ]
    return table, np.array(points)


def both_ways(x, expression, points):
    tape = Tape([x], expression)
    assert isinstance(tape._engine, NativeEngine)
    return tape(points), ca.Function("f", [x], [expression]).map(points.shape[1])(points).full()


@pytest.mark.parametrize(
    ("method", "sizes", "outputs", "options"),
    [
        ("linear", [2], 1, {}),
        ("linear", [150], 2, {}),
        ("linear", [5, 3, 4], 2, {}),
        ("bspline", [11], 1, {}),
        ("bspline", [9], 2, {"degree": [5]}),
        ("bspline", [7, 5], 2, {}),
    ],
)
def test_values_and_two_derivatives(method, sizes, outputs, options):
    table, points = table_and_points(method, sizes, outputs, **options)
    x = ca.SX.sym("x", len(sizes))
    value = table(x)
    curvature = ca.hessian(ca.sumsqr(value), x)[0]
    expression = ca.densify(ca.veccat(value, ca.jacobian(value, x), curvature))
    assert_allclose(*both_ways(x, expression, points), rtol=1e-10, atol=1e-11)


def test_a_linear_table_has_casadis_bits():
    table, points = table_and_points("linear", [9, 4], 1)
    x = ca.SX.sym("x", 2)
    assert_array_equal(*both_ways(x, table(x), points))


@pytest.mark.parametrize("method", ["linear", "bspline"])
def test_no_fmax_hides_a_lookup_without_an_argument(method):
    table, _ = table_and_points(method, [8], 1)
    x = ca.SX.sym("x")
    found = Tape([x], ca.fmax(table(ca.sqrt(x)), 100))(np.array([[1.0, -1.0, np.inf, np.nan]]))
    assert_array_equal(found, [[100, np.nan, np.nan, np.nan]])


def test_a_table_whose_values_are_arguments_still_works():
    table = ca.interpolant("table", "linear", [[0.0, 1.0]], 1)
    x = ca.SX.sym("x", 3)
    assert_allclose(Tape([x], table(x[0], x[1:]))(np.array([0.25, 4.0, 8.0])), [5])
