import math

import casadi as ca
import control
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import brentq
from scipy.signal import cont2discrete

import drmpc as dr
from models import motor, reactor, van_der_pol

A = np.array([[0.0, 1.0], [-2.0, -0.3]])
B = np.array([[0.0], [1.0]])


def scalar(rhs, **options):
    return dr.Model.continuous(rhs, **{"states": ["x"], "inputs": ["u"], "dt": 1.0} | options)


def accurately(rate, x, dt):
    return solve_ivp(lambda _, y: rate(y), (0, dt), x, method="Radau", rtol=1e-11, atol=1e-13).y[:, -1]


def pendulum(v):
    return {"x": v.y, "y": -ca.sin(v.x) + v.u}


def pendulum_with_algebra(v):
    return {"x": v.y, "y": -(v.z + v.z**3) + v.u, "z": v.z + v.z**3 - ca.sin(v.x)}


@pytest.mark.parametrize(("method", "order"), [("rk4", 4), ("implicit", 3)])
@pytest.mark.parametrize(("rhs", "algebraic"), [(pendulum, None), (pendulum_with_algebra, {"z": 0.0})])
def test_integrators_show_their_order(method, order, rhs, algebraic):
    truth = accurately(lambda y: [y[1], -np.sin(y[0]) + 0.5], [1.0, 0.3], 1.0)
    options = {"states": ["x", "y"], "method": method, "algebraic": algebraic}
    errors = [
        np.abs(scalar(rhs, **options, substeps=n).step([1, 0.3], [0.5]) - truth).max() for n in (32, 64)
    ]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize(("plant", "u"), [(van_der_pol, [40]), (reactor, [100, -8500]), (motor, [30])])
def test_default_discretisation_fits_an_accurate_integrator(plant, u):
    model = plant.model()
    rate = model.rhs_function()
    truth = accurately(lambda y: rate(y, u, model.nominal).full().ravel(), plant.x0, model.dt)
    assert_allclose(model.step(plant.x0, u), truth, rtol=2e-4)


def test_a_stiff_model_gets_the_implicit_method():
    assert (motor.model().method, reactor.model().method) == ("implicit", "rk4")


def test_each_sample_is_refined_where_its_own_step_is_unstable():
    start = np.array([[0.01, 1.0, 10.0]])
    assert_allclose(
        scalar(lambda v: {"x": -(v.x**3)}).step(start, [0]), start / np.sqrt(1 + 2 * start**2), rtol=1e-3
    )


def test_a_linear_ode_is_discretised_exactly_however_stiff():
    model = scalar(lambda v: {"x": -1e6 * v.x + 1e6 * v.u**2})
    assert model.step([5.0], [3.0]) == pytest.approx([9.0], rel=1e-12)


def test_a_jump_is_not_taken_for_a_linear_model():
    assert scalar(lambda v: {"x": ca.if_else(v.x > 1, 2, 1)}, substeps=512).step([0.5], [0]) == pytest.approx(
        [2], abs=0.01
    )


def test_algebraic_variables_solve_their_equation_or_are_nan():
    model = scalar(
        lambda v: {"x": -v.z, "z": v.z**2 - v.x}, algebraic={"z": 1.0}, outputs={"twice": lambda v: 2 * v.z}
    )
    assert_allclose(model.observe([[9.0, -1.0]], [0])["twice"], [[6, np.nan]])
    assert model.step([9.0], [0]) == pytest.approx([6.25], rel=1e-4)


def test_a_discrete_model_with_algebra():
    model = dr.Model.discrete(
        lambda v: {"x": v.z, "z": ca.exp(v.z) + v.z - v.x}, states=["x"], inputs=["u"], algebraic={"z": 0}
    )
    assert model.step([3.0], [0]) == pytest.approx([brentq(lambda z: np.exp(z) + z - 3, 0, 2)])


def test_matrices_and_python_control_match_scipy():
    Ad, Bd, *_ = cont2discrete((A, B, np.eye(2), 0 * B), 0.2)
    system = control.ss(A, B, [[1, 0]], 0)
    for model in (
        dr.Model.linear(A, B, continuous=True, dt=0.2),
        dr.Model.linear(Ad, Bd.ravel()),
        dr.Model.from_system(system, dt=0.2),
        dr.Model.from_system(system.sample(0.2)),
    ):
        assert_allclose(model.step([1, 2], [3]), Ad @ [1, 2] + Bd @ [3], rtol=1e-12)


def test_python_control_names_and_disturbances():
    names = {"states": ["level", "speed"], "inputs": ["wind", "push"], "outputs": ["level", "sum"]}
    system = control.ss(A, np.eye(2), [[1, 0], [1, 1]], [[0, 0], [2, 3]], dt=0.5, **names)
    model = dr.Model.from_system(system, disturbances=["wind"])
    assert (model.dt, list(model.inputs), list(model.parameters)) == (0.5, ["push"], ["wind"])
    assert_allclose(model.step({"level": 1, "speed": 2}, [3], {"wind": 4}), A @ [1, 2] + [4, 3])
    assert model.observe([1, 2], [3], [4])["sum"] == pytest.approx([20])


@pytest.mark.parametrize("kind", [ca.SX, ca.MX])
def test_casadi_functions_with_a_lookup_table(kind):
    table = ca.interpolant("table", "linear", [[0, 1, 2]], [0, 1, 4])
    x = kind.sym("x")
    u = kind.sym("u")
    model = dr.Model.discrete(ca.Function("f", [x, u], [table(x) + u]), states=["x"], inputs=["u"])
    points = np.linspace(0, 2, 300)
    assert_allclose(model.step(points[None], [1])[0], np.interp(points, [0, 1, 2], [0, 1, 4]) + 1)


def test_an_mx_function_that_cannot_be_expanded():
    x = ca.MX.sym("x", 2)
    u = ca.MX.sym("u")
    function = ca.Function("f", [x, u], [ca.solve(ca.diag(x) + 1, ca.vertcat(u, 1), "qr")])
    model = dr.Model.discrete(function, states={"x": 2}, inputs=["u"])
    assert_allclose(model.step([2, 3], [5]), np.linalg.solve([[3, 1], [1, 4]], [5, 1]))


def test_vectors_and_labels():
    model = dr.Model.discrete(
        lambda v: {"a": v.g[1], "b": [v.u, v.b[0]]},
        states={"a": 1, "b": 2},
        inputs=["u"],
        parameters={"g": [1, 2]},
    )
    assert model.states.labels == ("a", "b[0]", "b[1]")
    assert_allclose(model.step({"b": [5, 6], "a": 0}, [7]), [2, 7, 5])


@pytest.mark.parametrize(
    ("rhs", "options", "message"),
    [
        (lambda v: {"xx": v.u}, {}, "Did you mean 'x'"),
        (lambda v: {"x": v.uu}, {}, "Did you mean 'u'"),
        (lambda v: {}, {}, r"add \['x'\]"),
        (lambda v: [v.u], {}, "must return a dict"),
        (lambda v: {"x": [v.u, v.u]}, {}, "must be a scalar"),
        (lambda v: {"x": v.u}, {"states": {"x": 2}}, "must have 2 entries"),
        (lambda v: {"x": v.u if v.x > 0 else 0}, {}, "if_else"),
        (lambda v: {"x": max(v.u, 0)}, {}, "fmax"),
        (lambda v: {"x": math.sin(v.u)}, {}, "casadi.sin"),
        (lambda v: {"x": ca.SX.sym("stray")}, {}, "stray"),
        (lambda v: {"x": v.u}, {"dt": 0}, "dt must be more than 0"),
        (lambda v: {"x": v.u}, {"states": "x"}, "list of names"),
        (lambda v: {"x": v.u}, {"parameters": {"u": 1}}, "appear twice"),
        (lambda v: {"x": v.u}, {"parameters": {"k": np.nan}}, "NaN"),
        (lambda v: {"x": v.u}, {"method": "rk"}, "Did you mean 'rk4'"),
        (lambda v: {"x": v.z, "z": v.x - 1}, {"algebraic": {"z": 0}}, "index is above 1"),
        (ca.Function("f", [ca.SX.sym("x", 3), ca.SX.sym("u")], [1]), {}, "sizes"),
    ],
)
def test_a_bad_model_says_what_to_write(rhs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scalar(rhs, **options)


@pytest.mark.skipif(hasattr(ca.SX, "__abs__"), reason="this release of CasADi defines them")
@pytest.mark.filterwarnings("ignore:Implicit conversion")
@pytest.mark.parametrize("function", [abs, np.square])
def test_a_function_that_casadi_lacks_names_its_own(function):
    with pytest.raises(TypeError, match="fabs for abs"):
        scalar(lambda v: {"x": function(v.u)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dr.Model.linear(B, B), "square"),
        (lambda: dr.Model.linear(A, np.ones((3, 1))), "2 rows"),
        (lambda: dr.Model.linear(A, B, continuous=True), "dt="),
        (lambda: dr.Model.linear(A, B, states=["one"]), "name 2 entries"),
        (lambda: dr.Model.from_system(control.tf(1, [1, 1]), dt=1), "control.ss"),
        (lambda: dr.Model.from_system(control.ss(A, B, [[1, 0]], 0, dt=1), dt=2), "sampled at 1"),
        (lambda: dr.Model.linear(A, B).step(np.zeros((5, 2)), [0]), r"\(2, n\)"),
    ],
)
def test_bad_matrices(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.filterwarnings("error")
def test_numpy_functions_and_piecewise_linear_tables_work_quietly():
    model = dr.Model.discrete(
        lambda v: {"x": np.sin(v.u) + ca.pw_lin(v.x, [0, 1, 2], [0, 1, 4])}, states=["x"], inputs=["u"]
    )
    assert model.step([1.5], [1]) == pytest.approx([2.5 + math.sin(1)])


def test_a_pandas_row_is_read_by_name_and_a_mapping_may_hold_samples():
    model = dr.Model.linear(A, B, B, states=["level", "speed"])
    row = pd.Series({"time": "noon", "speed": 2.0, "level": 1.0})
    assert_allclose(model.step(row, [0], {"w": [0, 1, 2]}), (A @ [1, 2])[:, None] + B * [0, 1, 2])
    assert_allclose(dr.ScenarioMPC(dr.ControlProblem(model, 1)).plan(row).x, [1, 2])
    with pytest.raises(ValueError, match="none for level"):
        model.step(row.rename({"level": "Level"}), [0])


@pytest.mark.parametrize(
    ("rate", "drawn", "is_affine"),
    [
        (lambda v: v.a * v.x + v.u**2, [], True),
        (lambda v: v.a * v.x + v.u, ["a"], False),
        (lambda v: v.x**2 + v.u, [], False),
        (lambda v: (v.x > 1) + v.u, [], False),
    ],
)
def test_a_model_knows_in_what_it_is_affine(rate, drawn, is_affine):
    model = dr.Model.discrete(lambda v: {"x": rate(v)}, states=["x"], inputs=["u"], parameters={"a": 1.0})
    assert model.is_affine_in(drawn) == is_affine


@pytest.mark.parametrize("substeps", [-1, 0])
def test_a_step_refuses_fewer_than_one_substep(substeps):
    model = scalar(lambda v: {"x": v.u - v.x**2})
    with pytest.raises(ValueError, match="substeps"):
        model.step([1.0], [0.0], substeps=substeps)
    with pytest.raises(ValueError, match="substeps"):
        model.step_function(substeps)
