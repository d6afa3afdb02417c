import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import drmpc as dr
from models import motor, reactor, van_der_pol


def plant(rates, size, dt=1.0, **options):
    return dr.Model.continuous(
        lambda v: {"x": ca.vertcat(*rates(v.x))}, states={"x": size}, inputs=["u"], dt=dt, **options
    )


@pytest.mark.parametrize(("source", "u"), [(van_der_pol, [20]), (reactor, [19, -4500]), (motor, [20])])
def test_the_true_step_matches_scipy(source, u):
    model = source.model()
    rate = model.rhs_function()
    path = solve_ivp(
        lambda _, x: rate(x, u, model.nominal).full().ravel(),
        (0, model.dt),
        source.x0,
        method="DOP853",
        rtol=1e-13,
        atol=1e-13,
    )
    assert_allclose(model.true_step(source.x0, u) - source.x0, path.y[:, -1] - source.x0, rtol=5e-9)


CLOSED_FORMS = {
    "very stiff": (lambda x: [1, -1e8 * (x[1] - ca.sin(x[0]))], [0, 1], [1, np.sin(1) - 1e-8 * np.cos(1)]),
    "a switch": (lambda x: [1, x[0] > 0.37], [0, 0], [1, 0.63]),
    "a root at 0": (lambda x: [1, ca.sqrt(x[0])], [0, 0], [1, 2 / 3]),
    "a tank that empties": (lambda x: [-ca.sqrt(ca.fmax(x[0], 0))], [0.1], [0]),
    "only round-off": (lambda x: [-(x[0] ** 2), ca.sin(x[0]) ** 2 + ca.cos(x[0]) ** 2 - 1], [1, 0], [0.5, 0]),
    "steep friction": (lambda x: [0.3 - ca.tanh(1e6 * x[0])], [0.35], [np.arctanh(0.3) / 1e6]),
}


@pytest.mark.parametrize("case", CLOSED_FORMS)
def test_the_true_step_matches_closed_forms_whatever_the_substeps(case):
    rates, start, end = CLOSED_FORMS[case]
    assert_allclose(plant(rates, len(start), substeps=1).true_step(start, [0]), end, rtol=2e-8, atol=1e-11)


def test_dry_friction_sticks():
    model = plant(lambda x: [0.3 - ca.sign(x[0]), x[0]], 2)
    speeds = np.array([0.35, 1e-4, 0.0])
    assert_allclose(model.true_step([speeds, np.zeros(3)], [0]), [0 * speeds, speeds**2 / 1.4], atol=1e-3)


def test_the_true_step_of_a_dae():
    model = dr.Model.continuous(
        lambda v: {"x": -v.z, "z": v.z**2 - v.x}, states=["x"], inputs=["u"], algebraic={"z": 1.0}, dt=1
    )
    assert_allclose(model.true_step([[1.0, 9.0, -1.0]], [0]), [[0.25, 6.25, np.nan]], rtol=1e-8)


def test_no_sample_depends_on_the_others():
    model = plant(lambda x: [x[0] ** 2], 1)
    starts = np.array([[-50.0, 0.5, 2.0, np.inf, 0.0]])
    together = model.true_step(starts, [0])
    assert_allclose(together, [[-50 / 51, 1, np.nan, np.nan, 0]], rtol=1e-8)
    assert_array_equal(together[0], [model.true_step([start], [0])[0] for start in starts[0]])
