import re

import casadi as ca
import numpy as np
import pytest

import drmpc as dr
from drmpc.modeling.statement import statement

FUNCTIONS = {"sin": np.sin, "exp": np.exp, "abs": abs, "min": min, "max": max}
OPERATIONS = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (2 + ca.sin(b)),
    lambda a, b: -a / -ca.exp(ca.sin(b)),
    lambda a, b: -a + -1.5 * b,
    lambda a, b: -(a**2) - 1 / (1 + b**2),
    lambda a, b: (0.5 + ca.fabs(a)) ** -ca.sin(b),
    lambda a, b: ca.if_else(ca.logic_or(a < b, b <= -1), 2 * a, ca.fmin(-b, a)),
)


def worked_out(written, values):
    """The right side of each equation, as Python reads it."""
    values = values | FUNCTIONS
    digits = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
    for line in written["terms"] + written["equations"][::-1]:
        left, right = line.translate(digits).replace("^", "**").split(" = ")
        values[left] = eval(right, {}, values)  # noqa: S307 (Python is the independent reader)
    return values


@pytest.mark.parametrize("seed", range(20))
def test_written_equations_give_the_models_own_values(seed):
    rng = np.random.default_rng(seed)

    def step(v):
        terms = [v.x, v.y, v.u, v.w]
        for _ in range(14):
            first, second = rng.choice(len(terms), 2, replace=False)
            terms.append(OPERATIONS[rng.integers(len(OPERATIONS))](terms[first], terms[second]))
        return {"x": terms[-1] - terms[-2], "y": terms[-3] * terms[-4]}

    model = dr.Model.discrete(step, states=["x", "y"], inputs=["u"], parameters={"w": 0.0})
    written = statement(dr.ControlProblem(model, 1))
    for x, y, u, w in rng.normal(size=(3, 4)).tolist():
        values = worked_out(written, {"x": x, "y": y, "u": u, "w": w})
        expected = model.dynamics.f([x, y], u, w, []).full().ravel()
        np.testing.assert_allclose([values["x(k+1)"], values["y(k+1)"]], expected, rtol=1e-9, atol=1e-12)


def test_a_problem_reads_in_the_users_names_and_units():
    curve = ca.interpolant("curve", "linear", [[0, 1, 2]], [0, 1, 4])
    model = dr.Model.continuous(
        lambda v: {"level": v.pump - v.outflow + curve(v.head), "head": v.head - 273.15 * v.level},
        states=["level"],
        inputs=["pump"],
        parameters={"valve": [0.5, 1 / 3]},
        algebraic={"head": 0.0},
        outputs={"outflow": lambda v: v.valve[0] * ca.sqrt(v.level)},
        delay={"pump": 2},
        dt=0.5,
        units={"level": "m", "valve": "1", "valve[1]": "%", "time": "min"},
    )
    problem = dr.ControlProblem(
        model,
        4,
        stage_cost=lambda v: v.outflow * v.pump,
        constraints={
            "dry": dr.Constraint(lambda v: v.level >= 0, soft=5, terminal=True),
            "rim": lambda v: v.level <= 100000.25,
        },
        input_bounds={"pump": (0, None)},
    )
    written = statement(problem)
    assert written["equations"] == [
        "d(level)/dt = pump(k-2) - outflow + curve(head)",
        "0 = head - 273.15 * level",
        "outflow = valve[0] * sqrt(level)",
    ]
    assert written["costs"] == ["stage cost = outflow * pump"]
    assert written["constraints"] == {
        "dry": "0 <= level   (soft, at 5 for each unit; in a plan only at step 4)",
        "rim": "level <= 100000.25",
    }
    assert written["row_units"] == {"dry": "m", "rim": "m"} and written["time_unit"] == "min"
    assert [(one["unit"], one["remark"]) for one in written["quantities"][1:4]] == [
        ("", "at least 0, dead time of 2 steps"),
        ("1", "nominal 0.5"),
        ("%", "nominal 0.333333"),
    ]


def test_a_long_formula_is_left_out_whole_and_the_others_stay():
    problem = dr.ControlProblem(
        dr.Model.linear(A=1, B=1), 1, stage_cost=lambda v: sum(ca.sin(k * v.x) for k in range(200))
    )
    written = statement(problem)
    assert written["costs"] == ["stage cost = (too long to show)"]
    assert written["equations"] == ["x(k+1) = x + u"]


@pytest.mark.parametrize(
    ("units", "error", "cause"),
    [({"xx": "m"}, ValueError, "Did you mean 'x'"), ({"x": 1}, TypeError, "a text")],
)
def test_units_are_checked(units, error, cause):
    with pytest.raises(error, match=re.escape(cause)):
        dr.Model.linear(A=1, B=1, units=units)
