"""Where rounding decides a root, a comparison or a NaN, tapes agree with CasADi, and lose no less."""

import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmpc as dr
from drmpc.modeling.expressions.tape import SUBSTEPS, Program, Tape
from tests.modeling.engines import ENGINES


def pole(gap):
    return 1 / gap


EDGES = [
    ca.sqrt,
    ca.log,
    ca.sign,
    ca.floor,
    ca.ceil,
    lambda gap: gap**1.5,
    pole,
    lambda gap: ca.asin(1 + gap),
    lambda gap: ca.acosh(1 + gap),
    lambda gap: ca.atan2(gap, -1),
    lambda gap: ca.fmod(3 + gap, 1),
    lambda gap: gap <= 0,
    lambda gap: ca.eq(gap, 0),
    lambda gap: ca.if_else(gap, 2, 3),
    lambda gap: ca.fmin(1, ca.sqrt(gap)),
    lambda gap: ca.fmax(ca.log(gap), -50),
]
CONSTANTS = (0.1, 3.0, -7.0, 9810.0, 2.0, -1.0, 0.25, 1 / 3)


def random_expression(rng, x, elementary):
    pool = list(ca.vertsplit(x))
    for _ in range(12):
        a = pool[-1]
        b = pool[rng.integers(len(pool))]
        k = rng.choice(CONSTANTS).item()
        sums = (a + b, a - b, b - a, k - a, a + k, a + k * b)
        products = (a * b, k * a, a / k, a / b, -a, a**2, a * (k * b))
        choices = (*sums, *products, ca.fabs(a), ca.fmax(a, b), *(function(a) for function in elementary))
        pool.append(choices[rng.integers(len(choices))])
    return pool[-1]


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_have_casadis_bits_at_their_edges(seed):
    rng = np.random.default_rng(seed)
    x = ca.SX.sym("x", 3)
    level = ca.SX.sym("level")
    for _ in range(40):
        kind = EDGES[rng.integers(len(EDGES))]
        inner = random_expression(rng, x, () if kind is pole else (ca.sin, ca.tanh))
        if inner.is_constant():  # Such as 0 / 0, which CasADi 3.7 folds to a NaN.
            continue
        edge = kind(inner - level)
        points = rng.integers(-30, 31, (3, 60)) / 10
        levels = ca.Function("inner", [x], [inner])(points).full()
        levels = np.where(np.abs(levels) < 1e20, levels, 0.0)
        levels[:, :20] = np.nextafter(levels[:, :20], rng.choice([-1e20, 1e20], 20))
        expected = ca.Function("edge", [x, level], [edge])(points, levels).full()
        # One wrong bit of the gap would change the result wholly. Only log and pow then round in their own way.
        assert_allclose(
            Tape([x, level], edge)(points, levels), expected, rtol=2e-15, atol=0, err_msg=str(edge)
        )


def test_a_full_tank_has_no_free_volume():
    x = ca.SX.sym("x", 200)
    depths = np.arange(1, 201) / 10
    assert_array_equal(Tape([x], ca.sqrt(1 - x / depths))(depths), 0)


def test_bits_are_kept_through_loops_and_from_step_to_step():
    x = ca.SX.sym("x")
    points = np.arange(1.0, 201.0)[None]
    program = Program()
    end = program.loop(x, lambda y: y / 7 + 0.1 * y, SUBSTEPS)
    expected = points
    for _ in range(3):
        expected = expected / 7 + 0.1 * expected
    assert_array_equal(Tape([x], ca.sqrt(end), program)(points, substeps=3), np.sqrt(expected))

    model = dr.Model.discrete(
        lambda v: {"x": v.x / 7 + v.u, "n": ca.floor(v.x)}, states=["x", "n"], inputs=["u"]
    )
    assert_array_equal(model.step(np.vstack([points, points]), [0.0])[0], points[0] / 7)


@ENGINES
def test_fmin_and_fmax_pass_over_a_nan_of_the_equations(through):
    x = ca.SX.sym("x", 2)
    ratio = through(x[0]) / x[1]
    tape = Tape([x], ca.vertcat(ca.fmin(1, ratio), ca.fmax(ratio, 2)))
    assert_array_equal(tape(np.zeros(2)), [1, 2])


@ENGINES
def test_fmax_does_not_bring_back_a_state_that_is_nan_or_has_run_away(through):
    x = ca.SX.sym("x", 2)
    tape = Tape([x], ca.vertcat(ca.fmax(x[0] ** 4 - x[0] ** 3 * (x[0] - 1), 0), through(x[1])))
    points = np.array([[2.0, np.nan, np.inf, 1e200], [0.0, 0.0, 0.0, 0.0]])
    assert_array_equal(np.isfinite(tape(points)[0]), [True, False, False, False])


def test_every_part_of_a_long_tape_knows_which_samples_are_sound():
    x = ca.SX.sym("x", 2)
    outputs = [ca.fmax(index * x[0] / x[1], 1) for index in range(1, 400)]
    points = np.array([[0.0, np.nan, 2.0], [0.0, 1.0, 1.0]])
    expected = [[1, np.nan, 2 * index] for index in range(1, 400)]
    assert_array_equal(Tape([x], ca.vertcat(*outputs))(points), expected)


@ENGINES
def test_fmax_does_not_hide_an_algebraic_variable_without_a_root(through):
    model = dr.Model.discrete(
        lambda v: {"x": ca.fmax(v.z, 0) + through(v.u), "z": v.z**2 - v.x},
        states=["x"],
        inputs=["u"],
        algebraic={"z": 1.0},
    )
    assert_allclose(model.step([[4.0, -3.0]], [0.0]), [[2, np.nan]])


@pytest.mark.parametrize("is_called_on_v", [False, True])
def test_a_singular_solve_loses_its_sample_alone(is_called_on_v):
    x = ca.MX.sym("x")
    u = ca.MX.sym("u")
    solved = ca.solve(ca.blockcat(2 - x, 0, 0, 1), ca.vertcat(1 + u, 1), "qr")[0]
    function = ca.Function("f", [x, u], [solved], {"never_inline": is_called_on_v})
    step = (lambda v: {"x": ca.fmax(function(v.x, v.u), 0)}) if is_called_on_v else function
    model = dr.Model.discrete(step, states=["x"], inputs=["u"])
    assert_allclose(model.step([[2.0, 1.0, 2.0, 2.0, 1.5]], [0.0]), [[np.nan, 1, np.nan, np.nan, 2]])


@ENGINES
def test_a_rollout_loses_a_sample_that_runs_away_behind_fmax(through):
    model = dr.Model.continuous(
        lambda v: {"x": ca.fmax(v.x**2 - v.x, 0) + through(v.u)}, states=["x"], inputs=["u"], dt=1.0
    )
    problem = dr.ControlProblem(model, 2, constraints={"cap": lambda v: ca.fmin(v.x, 1) <= 2})
    draws = dr.Uncertainty(initial_state={"x": [0.5, 5.0]}).draw(model, count=2, steps=2)
    margins = dr.Plan.create(problem, [0.0], [0.0, 0.0]).rollout(draws).margins
    assert_array_equal(np.sort(margins[0]), [[-1.5, np.inf], [-1.5, np.inf]])
