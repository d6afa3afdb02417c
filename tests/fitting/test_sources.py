"""Disturbances that are recovered from states, or seen only through some readings."""

import casadi as ca
import numpy as np
import pytest
from scipy import integrate, linalg, stats

import drmpc as dr
from tests.fitting.plants import certified, noise, remembered, replayed, tank

STEPS = 3000
A = np.array([[0.8, 0.0], [0.3, 0.9]])
PUMP = remembered(noise(STEPS, 1), 0.9) / 2


def cascade(outputs=None, limit="lower", **options):
    model = dr.Model.discrete(
        lambda v: {"upper": 0.8 * v.upper + v.pump + v.rain, "lower": 0.3 * v.upper + 0.9 * v.lower},
        states=["upper", "lower"],
        inputs=["pump"],
        parameters={"rain": 0.0},
        outputs=outputs,
        **options,
    )
    return dr.ControlProblem(
        model, 4, stage_cost=lambda v: (v.lower - 2) ** 2 + 0.01 * v.pump**2, state_bounds={limit: (None, 1)}
    )


def cascade_states(rain, pump=PUMP):
    states = np.zeros((len(rain) + 1, 2))
    for step in range(len(rain)):
        states[step + 1] = A @ states[step] + [pump[step] + rain[step], 0]
    return states[:-1].T


def test_recovered_disturbances_are_the_true_ones_under_dead_time():
    rain = 0.1 * remembered(noise(STEPS), 0.8)
    upper, lower = cascade_states(rain, np.roll(PUMP, 2))
    problem = cascade(delay={"pump": 2})
    fit = dr.fit_disturbances(problem, {"upper": upper, "lower": lower, "pump": PUMP}, ["rain"])
    (recovered,) = fit.stretches({"upper": upper, "lower": lower, "pump": PUMP})
    (logged,) = fit.stretches({"rain": rain})
    assert (recovered.times[0], recovered.times[-1], fit.estimator) == (3, STEPS - 2, None)
    np.testing.assert_allclose(
        recovered.innovations["rain_innovation"], logged.innovations["rain_innovation"][2:-1], atol=1e-9
    )


def test_a_disturbance_is_recovered_through_a_nonlinear_continuous_plant():
    valve = 1 + 0.05 * remembered(noise(300), 0.7)
    pump = 2 + 0.1 * PUMP[:300]
    levels = [4.0]
    for point in zip(pump, valve, strict=True):
        levels.append(
            integrate.odeint(lambda x, _, u, w: u - w**2 * np.sqrt(x), levels[-1], [0, 1], point)[-1, 0]
        )
    model = dr.Model.continuous(
        lambda v: {"level": v.pump - v.valve**2 * ca.sqrt(v.level)},
        states=["level"],
        inputs=["pump"],
        parameters={"valve": 0.8},
        dt=1.0,
    )
    log = {"level": levels[:-1], "pump": pump}
    fit = dr.fit_disturbances(dr.ControlProblem(model, 2), log, ["valve"])
    (stretch,) = fit.stretches(log)
    _, outputs = replayed(fit, stretch, pump[1:30], stretch.own[0])
    np.testing.assert_allclose([one["valve"][0] for one in outputs], valve[1:30], atol=1e-5)


def test_what_the_disturbances_cannot_explain_is_refused():
    upper, lower = cascade_states(0.1 * noise(STEPS))
    log = {"upper": upper, "lower": lower + 0.05 * noise(STEPS, 2), "pump": PUMP}
    with pytest.raises(ValueError, match=r"cannot explain .* how lower moves.*measure=\['upper', 'lower'\]"):
        dr.fit_disturbances(cascade(), log, ["rain"])
    assert dr.fit_disturbances(cascade(), log, ["rain"], ["upper", "lower"]).estimator is not None
    with pytest.raises(ValueError, match="do not determine forecast"):
        dr.fit_disturbances(tank(), {"level": upper, "pump": PUMP}, ["forecast"])
    with pytest.raises(ValueError, match="do not determine rain, forecast"):
        dr.fit_disturbances(tank(), {"level": upper, "pump": PUMP}, ["rain", "forecast"])


def test_disturbances_that_a_saturation_hides_are_not_dropped():
    model = dr.Model.discrete(
        lambda v: {"level": ca.fmin(v.rain - v.pump, 1.0)},
        states=["level"],
        inputs=["pump"],
        parameters={"rain": 0.0},
    )
    log = {"level": np.minimum(0.5 * noise(STEPS), 1.0) + 1e-9, "pump": np.zeros(STEPS)}
    with pytest.raises(ValueError, match=r"do not determine rain in [12]\.\d% of the steps"):
        dr.fit_disturbances(dr.ControlProblem(model, 1), log, ["rain"])


def test_a_wrong_gain_is_refused_since_a_controller_would_meet_other_errors():
    pump = noise(STEPS, 1)
    level = np.roll(remembered(0.1 * noise(STEPS) - 1.1 * pump, 0.9), 1)
    with pytest.raises(dr.NotWhiteError, match="with pump"):
        dr.fit_disturbances(tank(), {"level": level[1:], "pump": pump[1:]}, ["rain"])


@pytest.fixture(scope="module")
def readings():
    _, lower = cascade_states(0.1 * noise(STEPS))
    return lower + 0.05 * noise(STEPS, 2)


@pytest.mark.parametrize("names", [["rain"], None])
def test_the_innovations_of_a_noisy_reading_are_as_small_as_the_kalman_filters(readings, names):
    log = {"lower": readings, "pump": PUMP}
    fit = dr.fit_disturbances(cascade(), log, names, ["lower"])
    P = linalg.solve_discrete_are(A.T, np.array([[0.0], [1.0]]), np.diag([0.01, 0.0]), [[0.05**2]])
    spread = np.sqrt(P[1, 1] + 0.05**2)
    model = fit.problem.model
    following = model.step(fit.at_rest([0, 0]), [0], fit.uncertainty.per_step)
    assert following[1].std() == pytest.approx(spread, rel=0.05)

    # The pump reaches the lower level in two steps, and so do two innovations.
    plan = certified(fit).plan(fit.at_rest([0, 0]))
    later = A @ P @ A.T + np.diag([0.01, 0.0])
    spread = np.sqrt(later[1, 1] + 0.05**2)
    assert plan.rollout(fit.uncertainty.draw(model, 5000, 2, 0), steps=2).states[2, 1].std() == pytest.approx(
        spread, rel=0.05
    )
    assert stats.norm.sf(1, 0.3 * plan.u[0], spread) < plan.certificate.first_step["lower_upper"] <= 0.05


@pytest.mark.parametrize("build", [dr.Model.discrete, dr.Model.continuous])
@pytest.mark.parametrize("name", ["lower", "gauge"])
def test_the_innovations_form_gives_the_logged_readings_and_its_estimator_the_state(readings, build, name):
    change = A if build == dr.Model.discrete else linalg.logm(A)
    effect = np.eye(2)[0] if build == dr.Model.discrete else np.linalg.solve(A - np.eye(2), change[:, 0])
    model = build(
        lambda v: dict(
            zip(
                ["upper", "lower"],
                ca.vertsplit(change @ ca.vertcat(v.upper, v.lower) + effect * v.pump),
                strict=True,
            )
        ),
        states=["upper", "lower"],
        inputs=["pump"],
        outputs={"gauge": lambda v: 3 * v.lower + 1},
        dt=1.0,
    )
    logged = readings if name == "lower" else 3 * readings + 1
    log = {name: logged, "pump": PUMP}
    fit = dr.fit_disturbances(
        dr.ControlProblem(model, 2, state_bounds={name: (None, 1)}), log, measure={name: 0.05}
    )
    (stretch,) = fit.stretches(log)
    times = stretch.times[:40]
    states, outputs = replayed(fit, stretch, PUMP[times], stretch.own[0])
    np.testing.assert_allclose(
        states[:-1, 1] if name == "lower" else [one[name][0] for one in outputs], logged[times]
    )

    update = fit.estimator.start(states[0])
    estimates = [
        update({name: [logged[time]]}, [PUMP[time - 1]] if time > times[0] else None)[0] for time in times
    ]
    np.testing.assert_allclose(estimates, states[:-1], atol=1e-9)


def test_a_study_with_the_estimator_meets_no_state_error(readings):
    fit = dr.fit_disturbances(cascade(), {"lower": readings, "pump": PUMP}, ["rain"], ["lower"])
    run = dr.simulate(
        certified(fit), fit.uncertainty, estimator=fit.estimator, x0=fit.at_rest([0, 0]), steps=5
    )["controller"]
    np.testing.assert_allclose(run.estimates, run.states[:, :-1], atol=1e-9)


def test_limits_on_what_is_not_measured_are_refused(readings):
    log = {"lower": readings, "gauge": readings, "pump": PUMP}
    outputs = {"gauge": lambda v: v.lower, "double": lambda v: 2 * v.gauge, "net": lambda v: v.lower - v.pump}
    for limit, measured in [("upper", "lower"), ("lower", "gauge"), ("double", "gauge")]:
        with pytest.raises(ValueError, match=f"'{limit}' limits more than what is measured"):
            dr.fit_disturbances(cascade(outputs, limit), log, ["rain"], [measured])
    with pytest.raises(ValueError, match="depends on an input"):
        dr.fit_disturbances(cascade(outputs, "net"), log | {"net": readings}, ["rain"], ["net"])
    assert dr.fit_disturbances(cascade(outputs, "double"), log, ["rain"], ["lower"]).added


def test_many_disturbances_that_each_move_their_neighbours_are_recovered():
    effects = np.eye(30) + 0.48 * (np.eye(30, k=1) + np.eye(30, k=-1))  # Its condition number is under 50.
    w = noise((300, 30))
    x = np.vstack([np.zeros(30), w[:-1] @ effects.T])
    problem = dr.ControlProblem(dr.Model.linear(np.zeros((30, 30)), np.ones((30, 1)), effects), 1)
    log = {"x": x, "u": np.zeros(300)}
    fit = dr.fit_disturbances(problem, log, ["w"], memory=0, cycles=[], spread=[])
    (stretch,) = fit.stretches(log)
    assert np.corrcoef(stretch.innovations["w_15_innovation"], w[:-1, 15])[0, 1] == pytest.approx(1)


def test_an_observer_is_chosen_after_a_long_outage_at_the_start():
    truth = noise(8000)
    level = np.where(np.arange(8000) < 5500, np.nan, remembered(truth, 0.9))
    log = {"level": level, "pump": np.zeros(8000)}
    fit = dr.fit_disturbances(tank(), log, measure=["level"], cycles=[], spread=[])
    found = fit.stretches(log)[-1].innovations["level_error_innovation"]
    assert np.corrcoef(found, truth[-len(found) :])[0, 1] > 0.99
