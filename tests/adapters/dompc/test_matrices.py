"""Matrices meet do-mpc's flat vectors by columns."""

import casadi as ca
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.modeling.samplers import as_sampler
from tests.adapters.dompc.designs import do_mpc, start

A = np.array([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])
X = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])


def matrix_design(nominal=A):
    model = do_mpc.model.Model("discrete")
    state = model.set_variable("_x", "X", (2, 3))
    inputs = model.set_variable("_u", "U", (2, 3))
    gains = model.set_variable("_p", "A", (2, 3))
    model.set_rhs("X", gains * state + inputs)
    model.setup()
    mpc = start(model, n_horizon=2)
    cost = ca.sumsqr(state - 20)
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(U=0.0)
    mpc.bounds["upper", "_x", "X"] = X + 1
    mpc.set_nl_cons("load", inputs, ub=10 * X)
    mpc.set_uncertainty_values(A=[nominal])
    mpc.setup()
    mpc.set_initial_guess()
    return mpc


def test_states_parameters_and_profiles():
    expected = (X + 1 - A * X).ravel(order="F")
    mpc = matrix_design(nominal=0 * A)
    design = dr.from_do_mpc(mpc)
    for value in (A, np.array([A, A, A]), lambda time: A):
        assert design.plan({"X": X}, parameters={"A": value}).u == pytest.approx(expected, abs=1e-5)
    assert dr.from_do_mpc(mpc, profiles={"A": A}).plan({"X": X}).u == pytest.approx(expected, abs=1e-5)
    stepped = design.problem.model.step({"X": X}, {"U": 0 * X}, {"A": A})
    assert stepped == pytest.approx((A * X).ravel(order="F"))
    with pytest.raises(ValueError, match=r"The model's matrix has shape \(2, 3\)"):
        design.plan({"X": X.T})
    with pytest.raises(ValueError, match=r"got \(3, 2\)"):
        design.plan({"X": X}, parameters={"A": A.T})


def test_limits_tolerances_and_pasted_code():
    mpc = matrix_design()
    design = dr.from_do_mpc(mpc, limits={"X_upper": X + 2, "load": 20 * X}, tolerances={"X_upper": A})
    assert design.constraints["X_upper[1]"].value == X[1, 0] + 2
    assert design.constraints["load[1]"].value == 20 * X[1, 0]
    assert design.problem.tolerances[:6] == pytest.approx(A.ravel(order="F"))
    exec(design.backoff_code({"X_upper[1]": 1.5}), {"mpc": mpc})  # noqa: S102
    inputs = mpc.make_step(X.ravel(order="F")).reshape(2, 3, order="F")
    assert A * X + inputs - X == pytest.approx(np.array([[1, 1, 1], [0.5, 1, 1]]), abs=1e-5)


def test_a_policy_may_return_a_matrix():
    problem = dr.problem_from_do_mpc(matrix_design())
    assert dr.from_policy(lambda x: A, problem).plan({"X": X}).u == pytest.approx(A.ravel(order="F"))


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    "source",
    [
        stats.matrix_normal(A, 1e-8, 1e-8),
        stats.norm(A, 1e-8),
        stats.laplace(A, 1e-8),
        stats.Normal(mu=A, sigma=1e-8),
        lambda rng, count: np.tile(A, (count, 1, 1)),
    ],
    ids=["matrix normal", "normal", "Laplace", "random variable", "function"],
)
def test_matrix_draws_go_by_columns_and_need_a_matrix_of_their_shape(source, count):
    draw = as_sampler("A", source)
    rng = np.random.default_rng(0)
    np.testing.assert_allclose(draw(rng, 1, (2, 3), count)[0].T, [A.ravel(order="F")] * count, atol=1e-6)
    with pytest.raises(ValueError, match=r"The model's matrix has shape \(3, 2\)"):
        draw(rng, 1, (3, 2), count)
    with pytest.raises(ValueError, match="go by columns"):
        draw(rng, 1, 6, count)


@pytest.mark.parametrize("group", ["constant", "per_step"])
def test_recorded_matrices_are_refused_with_the_way_to_flatten_them(group):
    model = dr.from_do_mpc(matrix_design()).problem.model
    data = np.array([A, 2 * A])
    with pytest.raises(ValueError, match="go by columns") as refusal:
        dr.Uncertainty(**{group: {"A": data}}).draw(model, 2, 1)
    flat = eval(str(refusal.value).rpartition(": ")[2], {"data": data})  # noqa: S307
    drawn = dr.Uncertainty(constant={"A": flat}).draw(model, 2, 1).constant
    assert drawn[:, 1] == pytest.approx(2 * A.ravel(order="F"))


def test_a_converted_problem_and_an_uncertainty_take_matrices():
    problem = dr.problem_from_do_mpc(matrix_design(nominal=0 * A))
    assert problem.parameters_at(0, overrides={"A": A})[0] == pytest.approx(A.ravel(order="F"))
    drawn = dr.Uncertainty(constant={"A": stats.matrix_normal(A, 1e-8, 1e-8)}).draw(problem.model, 2, 1, 0)
    assert drawn.constant[:, 0] == pytest.approx(A.ravel(order="F"), abs=1e-6)
