import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmpc as dr

MODEL = dr.Model.discrete(
    lambda v: {"x": v.x + v.u, "y": v.y},
    states={"x": 1, "y": 2},
    inputs=["u"],
    parameters={"limit": 1.0, "pair": [0.0, 0.0]},
    outputs={"total": lambda v: v.x + v.y[0]},
    dt=0.5,
)


def problem(**options):
    return dr.ControlProblem(MODEL, horizon=3, **options)


@pytest.mark.parametrize(
    "band",
    [
        lambda v: (v.x >= -1, v.x <= 2),
        lambda v: [v.x <= 2, v.x >= -1],
        lambda v: ca.logic_and(v.x >= -1, v.x <= 2),
        dr.Constraint(lambda v: v.x, lower=-1, upper=2),
    ],
)
def test_every_way_to_write_two_sides_gives_the_same_rows(band):
    built = problem(constraints={"band": band})
    assert built.limits == {"band_lower": ("x", "lower", -1), "band_upper": ("x", "upper", 2)}
    assert_allclose(built.margins([0, 0, 0], [0], [5, 0, 0]), [-6, 3])


def test_rows_offsets_and_steps():
    built = problem(
        constraints={
            "box": lambda v: v.y <= np.array([1, np.inf]),
            "power": lambda v: v.u * v.x <= 4,
            "end": dr.Constraint(lambda v: v.total >= 3, terminal=True),
            "early": dr.Constraint(lambda v: v.x <= v.limit, steps=[1, 2]),
        },
        input_rate_bounds={"u": (None, 0.5)},
    )
    assert built.rows == ("box[0]", "power", "end", "early", "u_rate_upper")
    assert_array_equal(built.offsets, [1, 0, 1, 1, 0])
    assert_array_equal(built.enforced[2:4], [[0, 0, 1], [1, 1, 0]])
    assert built.limits == {"box[0]": ("y[0]", "upper", 1), "end": ("total", "lower", 3)}
    margins = built.margins([2, 0, 0], [3], [5, 7, 0], {"limit": 1}, {"limit": 4}, last_input=[1])
    assert_allclose(margins, [6, 2, -9, 1, 1.5])


def test_margins_ignore_slack_and_turn_nan_into_violation():
    built = problem(constraints={"root": dr.Constraint(lambda v: ca.sqrt(v.x) <= 1, soft=10)})
    assert_allclose(built.margins([0, 0, 0], [0], [[9, -1], [0, 0], [0, 0]]), [[2, np.inf]])


def test_stage_cost_includes_input_rates():
    built = problem(stage_cost=lambda v: v.x**2, input_rate_costs={"u": 2}, input_bounds={"u": (1, 9)})
    assert built.stage_cost([3, 0, 0], [4]) == 9 + 2 * (4 - 1) ** 2
    assert built.stage_cost([3, 0, 0], [4], last_input=[4]) == 9


def test_profiles_follow_the_clock_and_overrides_start_now():
    built = problem(profiles={"limit": np.arange(6.0), "pair": lambda t: [t, -t]})
    assert_allclose(built.parameters_at(3), [[3, 1.5, -1.5], [4, 2, -2], [5, 2.5, -2.5], [5, 3, -3]])
    known = built.parameters_at(3, overrides={"limit": [7, 8, 9], "pair": [1, 2]})
    assert_allclose(known, [[7, 1, 2], [8, 1, 2], [9, 1, 2], [9, 1, 2]])
    with pytest.raises(ValueError, match="cover the 3 steps"):
        built.parameters_at(0, overrides={"limit": [7, 8]})


def test_tolerance_follows_the_units():
    limits = {f"c{i}": (lambda v, size=size: v.x <= size) for i, size in enumerate((1e-9, 1e9))}
    built = problem(constraints=limits | {"own": dr.Constraint(lambda v: v.x <= 1, tolerance=0.1)})
    assert_allclose(built.tolerances, [1e-17, 10, 0.1])
    assert_array_equal(built.tolerance_given, [False, False, True])


def test_replace_leaves_the_original():
    first = problem(state_bounds={"x": (0, 1)})
    second = first.replace(horizon=5, constraints={"more": lambda v: v.total <= 1})
    assert (first.rows, second.rows, second.horizon) == (
        ("x_lower", "x_upper"),
        ("more", "x_lower", "x_upper"),
        5,
    )


def test_backoff_by_row_or_by_constraint():
    built = problem(state_bounds={"x": (0, 1)})
    assert_allclose(built.backoff_array({"x": 0.1, "x_upper": [1, 2, 3]}), [[0.1] * 3, [1, 2, 3]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_bounds": {"u": (1, -1)}}, "crossed"),
        ({"input_bounds": {"u": (np.nan, 1)}}, "NaN"),
        ({"input_bounds": {"u": 1}}, "pair"),
        ({"input_bounds": {"uu": (0, 1)}}, "Did you mean 'u'"),
        ({"state_bounds": {"y": ([0, 0, 0], 1)}}, "2 numbers"),
        ({"constraints": {"c": lambda v: (v.x >= 2, v.x <= 1)}}, "crossed"),
        ({"constraints": {"c": lambda v: 0 <= v.x <= 1}}, r"write \(a <= x, x <= b\)"),
        ({"constraints": {"c": lambda v: v.x - 1}}, "comparison"),
        ({"constraints": {"c": lambda v: v.x == 1}}, "equality"),
        ({"constraints": {"c": lambda v: v.x <= np.nan}}, "NaN"),
        ({"constraints": {"c": lambda v: v.totl <= 1}}, "Did you mean 'total'"),
        ({"constraints": {"c": dr.Constraint(lambda v: v.x <= 1, steps=[0])}}, "steps 1 to 3"),
        ({"constraints": [lambda v: v.x <= 1]}, "mapping by name"),
        ({"constraints": {"x_upper": lambda v: v.x <= 1}, "state_bounds": {"x": (0, 1)}}, "both named"),
        ({"stage_cost": lambda v: v.y**2}, "scalar"),
        ({"stage_cost": 3.0}, "function"),
        ({"terminal_cost": lambda v: v.u**2}, "involves an input"),
        ({"terminal_cost": dr.Riccati(), "stage_cost": lambda v: v.y[0] ** 2 + v.u**2}, "stabilising"),
        ({"input_rate_costs": {"u": -1}}, "negative"),
        ({"profiles": {"limit": [1, np.nan]}}, "NaN"),
        ({"profiles": {"limit": lambda t: [t, t]}}, "a number"),
        ({"profiles": {"pair": np.zeros((4, 3))}}, r"\(step, 2\)"),
    ],
)
def test_bad_problems_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        problem(**options)
