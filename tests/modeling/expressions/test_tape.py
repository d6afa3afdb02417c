"""Tapes against CasADi's own evaluation."""

import casadi as ca
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from drmpc.modeling.expressions.tape import SUBSTEPS, Program, Tape

UNARY = (
    "sqrt sin cos tan exp log tanh asin acos atan sinh cosh asinh atanh fabs sign floor ceil erf log1p expm1"
)
BINARY = "fmin fmax atan2 power fmod hypot copysign logic_and logic_or lt le eq ne remainder"


def by_casadi(x, expression, points):
    return ca.Function("f", [x], [expression]).map(points.shape[1])(points).full()


@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_each_operation_matches_casadi(name):
    x = ca.SX.sym("x", 2)
    points = np.random.default_rng(0).uniform(-0.9, 0.9, (2, 300))
    function = getattr(ca, name)
    expression = function(2 * x[0], x[1]) if name in BINARY.split() else function(x[0]) + function(-x[1])
    assert_allclose(Tape([x], expression)(points), by_casadi(x, expression, points), rtol=1e-12, atol=1e-15)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=25)
)
def test_folding_and_fusing_keep_any_arithmetic(recipe):
    x = ca.SX.sym("x", 3)
    points = np.random.default_rng(1).uniform(0.5, 1.5, (3, 40))
    pool = [*ca.vertsplit(x), ca.SX(2.5), ca.SX(-1), ca.SX(0)]
    for kind, first, second in recipe:
        a = pool[first % len(pool)]
        b = pool[second % len(pool)]
        choices = (a + b, a - b, a * b, a / (1 + b**2), -a, 2 * a, ca.sin(a), ca.if_else(x[0] < 1, a, b))
        pool.append(choices[kind])
    expression = ca.vertcat(*pool[::2], pool[-1])
    assert_allclose(Tape([x], expression)(points), by_casadi(x, expression, points), rtol=1e-9, atol=1e-9)


def test_a_branch_that_is_not_taken_cannot_give_nan():
    x = ca.SX.sym("x")
    assert_array_equal(Tape([x], ca.if_else(x > 0, ca.sqrt(x), 7))(np.array([[-1.0, 4.0]])), [[7, 2]])


def test_loops_swap_values_and_carry_derivatives():
    program = Program()
    x = ca.SX.sym("x", 2)
    end = program.loop(x, lambda y: ca.vertcat(y[1], y[0] + program.fraction * ca.sin(y[1])), SUBSTEPS)
    tape = Tape([x], ca.veccat(end, program.jacobian(end, x)), program)
    unrolled = x
    for _ in range(5):
        unrolled = ca.vertcat(unrolled[1], unrolled[0] + ca.sin(unrolled[1]) / 5)
    points = np.random.default_rng(2).normal(size=(2, 9))
    expected = by_casadi(x, ca.veccat(unrolled, ca.densify(ca.jacobian(unrolled, x))), points)
    assert_allclose(tape(points, substeps=5), expected, atol=1e-13)


def test_a_wide_jacobian_is_found_in_passes(monkeypatch):
    monkeypatch.setattr("drmpc.modeling.expressions.tape._LONGEST_SENSITIVITIES", 1)
    program = Program()
    x = ca.SX.sym("x", 7)  # The last pass has columns to spare.
    gain = program.loop(ca.SX(1), lambda value: value / 2, 2, constant=1)

    def update(y, fraction, gain):
        return y + fraction * gain * ca.sin(ca.vertcat(y[1:], y[0] * x[5]))

    end = program.loop(x[:5], lambda y: update(y, program.fraction, gain), SUBSTEPS)
    tape = Tape([x], ca.veccat(end, program.jacobian(end * x[6], x)), program)
    unrolled = x[:5]
    for _ in range(3):
        unrolled = update(unrolled, 1 / 3, 1 / 4)
    points = np.random.default_rng(2).normal(size=(7, 40))
    expected = by_casadi(x, ca.veccat(unrolled, ca.densify(ca.jacobian(unrolled * x[6], x))), points)
    assert program.passes is not None
    assert_allclose(tape(points, substeps=3), expected, atol=1e-13)
    assert_allclose(tape.function(3)(points), expected, atol=1e-13)


def test_many_constants_and_copies_among_the_results():
    x = ca.SX.sym("x", 3)
    constants = ca.DM([0.0, -np.inf, *range(400)])
    expression = ca.vertcat(constants, ca.sin(x), ca.repmat(x, 100), constants, x[0] * x[1])
    points = np.random.default_rng(4).normal(size=(3, 40))
    assert_allclose(Tape([x], expression)(points), by_casadi(x, expression, points), rtol=1e-15)


def test_a_sample_gives_the_same_bits_alone_and_in_a_batch():
    x = ca.SX.sym("x", 3)
    points = np.random.default_rng(3).normal(size=(3, 531))
    tape = Tape([x], ca.vertcat(0.3 * x[0] * x[1] + x[2], 0.7 * x[0] + 0.1, ca.sin(x[1]) / x[2] - 3 * x[0]))
    assert_array_equal(tape(points), np.column_stack([tape(point) for point in points.T]))
