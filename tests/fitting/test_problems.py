"""The fitted problem is the user's own in all but the disturbances."""

import casadi as ca
import cloudpickle
import do_mpc
import numpy as np
import pytest
from scipy import integrate

import drmpc as dr
from tests.fitting.plants import certified, noise, remembered, replayed, tank, weather

RAIN = {"rain": 0.2 + remembered(0.1 * noise(2000), 0.8)}


def draining(**options):
    model = dr.Model.continuous(
        lambda v: {"level": v.rain + v.pump - ca.sqrt(v.level)},
        states=["level"],
        inputs=["pump"],
        parameters={"rain": 0.0},
        dt=1.0,
        **options,
    )
    return dr.ControlProblem(
        model, 3, stage_cost=lambda v: (v.level - 5) ** 2, state_bounds={"level": (None, 4)}
    )


@pytest.mark.parametrize("method", ["rk4", "implicit"])
def test_a_continuous_plant_meets_each_disturbance_held_over_its_step(method):
    fit = dr.fit_disturbances(draining(method=method), RAIN, ["rain"])
    (stretch,) = fit.stretches(RAIN)
    states, _ = replayed(fit, stretch, np.full(5, 1.5), [3.0])
    level = [3.0]
    for rain in RAIN["rain"][1:6]:
        level = integrate.solve_ivp(
            lambda _, x, w: w + 1.5 - np.sqrt(x), (0, 1), level, args=(rain,), rtol=1e-10
        ).y[:, -1]
    assert states[-1, 0] == pytest.approx(level[0], rel=1e-6)

    plan = dr.Plan.create(fit.problem, states[0], np.full((3, 1), 1.5))
    draws = dr.Uncertainty(per_step={"rain_innovation": stretch.innovations["rain_innovation"][None]})
    draws = draws.draw(fit.problem.model, 1, 3)
    np.testing.assert_allclose(plan.rollout(draws).states[:, :, 0], states[:4], atol=1e-3)
    # The level is monotone within a step, so it peaks at one of its ends.
    ends = np.maximum(states[:3, 0], states[1:4, 0]) - 4
    assert (plan.peaks(draws)[0, :, 0] <= ends + 1e-3).all()
    with pytest.raises(ValueError, match="fit again"):
        fit.problem.model.resampled(0.5)


def test_a_continuous_fit_counts_the_draws_that_reach_a_margin_through_the_added_states():
    problem = tank(dr.Model.continuous, state_bounds={}, constraints={"wet": lambda v: v.rain <= v.pump})
    fit = dr.fit_disturbances(problem, RAIN, ["rain"])
    certificate = certified(fit, ambiguity=dr.KLBall(1e-3), scope="plan").plan(fit.at_rest([0])).certificate
    np.testing.assert_array_equal(certificate.draws["wet"], [1, 2, 3])


@pytest.mark.parametrize("build", [dr.Model.discrete, dr.Model.continuous])
def test_options_carry_over_and_at_rest_the_plan_is_that_of_the_mean(build):
    problem = tank(
        build,
        horizon=5,
        model_options={"delay": {"pump": 2}},
        stage_cost=lambda v: (v.level - v.forecast) ** 2 + 0.1 * v.pump**2,
        terminal_cost=dr.Riccati(),
        profiles={"forecast": np.linspace(0, 2, 9)},
        input_rate_bounds={"pump": (-0.3, 0.3)},
        past_inputs={"pump": [0.1, 0.2]},
        blocks=[1, 2],
    )
    fit = dr.fit_disturbances(problem, RAIN, ["rain"])
    plan = dr.ScenarioMPC(fit.problem).plan(fit.at_rest([0.3]))
    means = fit.problem.model.observe(plan.states.T, [0.0])["rain"][0]
    own = dr.ScenarioMPC(problem).plan([0.3], parameters={"rain": means})
    np.testing.assert_allclose(plan.inputs, own.inputs, atol=1e-7)
    assert plan.cost == pytest.approx(own.cost)
    assert fit.problem.replace(horizon=4).reach.tolist() == problem.reach.tolist()


def test_an_integer_input_stays_one():
    problem = tank(model_options={"integer": ["pump"]}, input_bounds={"pump": (0, 1)})
    fit = dr.fit_disturbances(problem, RAIN, ["rain"])
    assert fit.problem.model.integer == problem.model.integer


@pytest.mark.parametrize("as_bound", [True, False])
def test_a_limit_at_the_end_of_a_step_sees_the_disturbance_of_that_step(as_bound):
    outputs = {"outputs": {"crest": lambda v: v.level + 3 * v.rain}}
    limit = (
        {"state_bounds": {"crest": (None, 1)}}
        if as_bound
        else {"constraints": {"top": lambda v: v.crest <= 1}}
    )
    problem = tank(model_options=outputs, **limit)
    fit = dr.fit_disturbances(problem, RAIN, ["rain"])
    (stretch,) = fit.stretches(RAIN)
    inputs = np.full((3, 1), 0.1)
    fitted = dr.Uncertainty(per_step={"rain_innovation": stretch.innovations["rain_innovation"][None]})
    logged = dr.Uncertainty(per_step={"rain": RAIN["rain"][None, 1:]})
    rollout = dr.Plan.create(fit.problem, [0.5, *stretch.added[0]], inputs).rollout(
        fitted.draw(fit.problem.model, 1, 3)
    )
    expected = dr.Plan.create(problem, [0.5], inputs).rollout(logged.draw(problem.model, 1, 3))
    assert fit.problem.rows == problem.rows
    np.testing.assert_allclose(rollout.margins, expected.margins)


def test_limits_that_cannot_be_rewritten_and_a_lost_forecast_are_refused():
    mixed = tank(constraints={"both": lambda v: (v.level + v.rain <= 1, v.pump <= 3)})
    with pytest.raises(ValueError, match="two constraints"):
        dr.fit_disturbances(mixed, RAIN, ["rain"])
    with pytest.raises(ValueError, match="has a profile"):
        dr.fit_disturbances(tank(profiles={"rain": [0, 1]}), RAIN, ["rain"])
    model = dr.Model.discrete(
        lambda v: {"level": v.level + v.flow + v.head, "flow": v.flow - v.rain, "head": v.head + v.level},
        states=["level"],
        inputs=["pump"],
        parameters={"rain": 0.0},
        algebraic={"flow": 0.0, "head": 0.0},
    )
    with pytest.raises(ValueError, match="algebraic variable"):
        dr.fit_disturbances(dr.ControlProblem(model, 2, state_bounds={"flow": (None, 1)}), RAIN, ["rain"])
    fit = dr.fit_disturbances(dr.ControlProblem(model, 2, state_bounds={"head": (None, 1)}), RAIN, ["rain"])
    np.testing.assert_allclose(fit.problem.model.step(fit.at_rest([1.0]), [0.0])[0], 0.2, atol=0.04)


@pytest.mark.parametrize("convert", [dr.problem_from_do_mpc, lambda mpc: dr.from_do_mpc(mpc).problem])
def test_a_do_mpc_design_is_fitted_and_certified(convert):
    model = do_mpc.model.Model("continuous")
    level = model.set_variable("_x", "level")
    pump = model.set_variable("_u", "pump")
    model.set_rhs("level", -0.1 * level + model.set_variable("_tvp", "rain") - pump)
    model.setup()
    mpc = do_mpc.controller.MPC(model)
    mpc.set_param(n_horizon=3, t_step=1.0)
    mpc.set_objective(lterm=(level - 2) ** 2 + 0.01 * pump**2, mterm=0 * level)
    mpc.set_rterm(pump=0.0)
    mpc.bounds["upper", "_x", "level"] = 1.0
    template = mpc.get_tvp_template()
    mpc.set_tvp_fun(lambda _: template)
    mpc.setup()
    fits = [
        dr.fit_disturbances(problem, RAIN, ["rain"]) for problem in (convert(mpc), tank(dr.Model.continuous))
    ]
    theirs, ours = (certified(fit).plan(fit.at_rest([0.5])) for fit in fits)
    assert theirs.verdict == "met"
    np.testing.assert_allclose(theirs.u, ours.u, atol=1e-3)


def test_a_controller_of_the_fit_can_be_sent_to_a_worker_and_simulated():
    fit = dr.fit_disturbances(tank(dr.Model.continuous, profiles={"forecast": 1.0}), weather(), ["rain"])
    safe = certified(fit)
    copy = cloudpickle.loads(cloudpickle.dumps(safe))
    np.testing.assert_array_equal(copy.plan(fit.at_rest([0.5])).u, safe.plan(fit.at_rest([0.5])).u)
    study = dr.simulate(safe, fit.uncertainty, x0=fit.at_rest([0.5]), steps=6)
    assert study["controller"].verdict_counts() == {"met": 6}
