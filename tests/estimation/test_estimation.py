import warnings

import numpy as np
import pytest
from scipy import linalg, stats

import drmpc as dr
from drmpc.estimation.state_error import PilotErrors
from tests.studies.toys import aiming_at, assert_same, integrator, noise, tightened

A = np.array([[1.0, 0.1], [0.0, 0.9]])
B = np.array([[0.0], [0.1]])
GUSTS = dr.Uncertainty(per_step={"gust": stats.norm(0, 1)}, initial_state={"speed": stats.norm(0, 0.5)})


def cart():
    model = dr.Model.linear(A, B, B, states=["place", "speed"], inputs=["push"], disturbances=["gust"])
    problem = dr.ControlProblem(model, 3, state_bounds={"place": (None, 1)})
    return dr.from_policy(lambda x: -x[0] - x[1], problem)


def test_the_filter_reaches_riccatis_covariance_and_its_errors_have_it():
    ekf = dr.ExtendedKalmanFilter(cart().problem, GUSTS, {"place": 0.05})
    C = np.array([[1.0, 0.0]])
    before = linalg.solve_discrete_are(A.T, C.T, B @ B.T, 0.05**2)
    expected = before - before @ C.T @ C @ before / (before[0, 0] + 0.05**2)
    update = ekf.start([0, 0])
    covariances = [update({"place": [0.0]}, [0.0] if step else None)[1] for step in range(60)]
    np.testing.assert_allclose(covariances[-1], expected, rtol=0.03)
    run = dr.simulate(cart(), GUSTS, estimator=ekf, x0=[0, 0], steps=100, episodes=25)["controller"]
    errors = (run.states[:, 20:-1] - run.estimates[:, 20:]).reshape(-1, 2)
    np.testing.assert_allclose(np.cov(errors.T), expected, rtol=0.2)


def test_the_filter_learns_a_constant_through_a_nonlinear_output():
    model = dr.Model.continuous(
        lambda v: {"level": v.flow - v.leak * v.level},
        states=["level"],
        inputs=["flow"],
        parameters={"leak": 1.0},
        outputs={"pressure": lambda v: v.level**2},
        dt=0.2,
    )
    doubt = dr.Uncertainty(constant={"leak": stats.norm(1, 0.1)})
    ekf = dr.ExtendedKalmanFilter(model, doubt, {"pressure": 0.1})
    policy = dr.from_policy(lambda x: 2.0, dr.ControlProblem(model, 1))
    run = dr.simulate(policy, doubt, estimator=ekf, x0=[2], steps=60, episodes=10)["controller"]
    assert np.abs(run.states[:, -2] - run.estimates[:, -1]).max() < 0.015 < 0.1 < run.states[:, -1].std()


class Trusting:
    """Takes the reading for the state, and states no covariance."""

    def start(self, x0):
        return lambda y, u: y["x"]


@pytest.mark.parametrize("kind", ["none", "plain", "kalman"])
def test_the_error_of_the_estimate_enters_the_certificate(kind):
    """Half of the error reaches the next state, so the back-off should grow with √(0.1² + (error / 2)²)."""
    measure = {"x": 0.4}
    safe = tightened(scope="first_step")
    estimator = {
        "none": None,
        "plain": Trusting(),
        "kalman": dr.ExtendedKalmanFilter(integrator(), noise(), measure),
    }
    run = dr.simulate(safe, noise(), measure=measure, estimator=estimator[kind], x0=[0], steps=12, episodes=8)
    exact = dr.simulate(safe, noise(), x0=[0], steps=12)["controller"].backoffs[:, 5:].mean()
    error = (
        0.4
        if kind != "kalman"
        else (1 / linalg.solve_discrete_are(0.5, 1, 0.01, 0.16).item() + 1 / 0.16) ** -0.5
    )
    assert run["controller"].backoffs[:, 5:].mean() / exact == pytest.approx(
        np.hypot(0.1, error / 2) / 0.1, rel=0.1
    )
    assert run["controller"].violation_rate().value < 0.05


def test_unmeasured_states_need_an_estimator():
    with pytest.raises(ValueError, match=r"leaves out the states \['speed'\]"):
        dr.simulate(cart(), x0=[0, 0], steps=2, measure={"place": 0.1})
    with pytest.raises(ValueError, match="needs measurements"):
        dr.simulate(aiming_at(0), x0=[0], steps=2, estimator=Trusting())


def do_mpc_estimator(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import do_mpc

    model = do_mpc.model.Model("discrete")
    place, speed = (model.set_variable("_x", name) for name in ("place", "speed"))
    push = model.set_variable("_u", "push")
    model.set_meas("seen", place)
    if kind == "MHE":
        model.set_meas("pushed", push, meas_noise=False)
    model.set_rhs("place", place + 0.1 * speed)
    model.set_rhs("speed", 0.9 * speed + 0.1 * push, process_noise=kind == "MHE")
    model.setup()
    estimator = getattr(do_mpc.estimator, kind)(model)
    estimator.settings.t_step = 1.0
    if kind == "MHE":
        estimator.settings.n_horizon = 5
        estimator.settings.meas_from_data = True
        estimator.settings.supress_ipopt_output()
        estimator.set_default_objective(np.eye(2), np.array([[400.0]]), P_w=np.array([[100.0]]))
    estimator.setup()
    return estimator


@pytest.mark.parametrize("kind", ["EKF", "MHE"])
def test_do_mpcs_estimators_track_like_our_filter_and_are_left_untouched(kind):
    options = {"Q": B @ B.T, "R": 0.05**2} if kind == "EKF" else {}
    arguments = {"measure": {"place": 0.05}, "x0": [0, 0], "steps": 25, "episodes": 2}
    own = do_mpc_estimator(kind)
    theirs = dr.simulate(cart(), GUSTS, estimator=dr.from_do_mpc_estimator(own, **options), **arguments)
    built = dr.from_do_mpc_estimator(lambda: do_mpc_estimator(kind), **options)
    assert_same(theirs, dr.simulate(cart(), GUSTS, estimator=built, **arguments))
    assert not len(own.data["_time"])
    ours = dr.simulate(
        cart(), GUSTS, estimator=dr.ExtendedKalmanFilter(cart().problem, GUSTS, {"place": 0.05}), **arguments
    )
    errors = [(s["controller"].states[:, :-1] - s["controller"].estimates)[:, 15:] for s in (theirs, ours)]
    np.testing.assert_allclose(*errors, atol=0.01 if kind == "EKF" else 0.15)


@pytest.mark.parametrize(
    ("states", "dt", "message"), [(["v", "s"], 0.1, "same order"), (["s", "v"], 0.5, "dt is 0.5")]
)
def test_a_study_refuses_a_filter_whose_states_or_step_would_be_misread(states, dt, message):
    def cart(states, dt):
        return dr.Model.continuous(lambda v: {"s": v.v, "v": v.u}, states=states, inputs=["u"], dt=dt)

    controller = dr.from_policy(lambda x: [0.0], dr.ControlProblem(cart(["s", "v"], 0.1), 2))
    ekf = dr.ExtendedKalmanFilter(cart(states, dt), dr.Uncertainty(), {"s": 0.1})
    with pytest.raises(ValueError, match=message):
        dr.simulate(controller, dr.Uncertainty(), x0=[0, 1], steps=2, episodes=1, estimator=ekf)


def test_trial_errors_keep_their_tails_beside_steps_with_no_error_or_only_a_bias():
    errors = np.random.default_rng(0).normal(size=(4000, 4, 1))
    errors[:, 0] = 0.0  # The first state is known.
    errors[:, 1] = -0.3 + 0.01 * errors[:, 1]  # The estimate lags.
    errors[0, 3] = np.inf
    pilot = PilotErrors(errors)
    first, lagging, noisy = (pilot.at(step).sample(np.random.default_rng(1), 20_000) for step in (0, 1, 3))
    assert not first.any()
    assert (lagging.mean(), lagging.std()) == pytest.approx((-0.3, 0.01), rel=0.05)
    assert np.mean(noisy > stats.norm.ppf(0.95)) == pytest.approx(0.05, abs=0.008)
