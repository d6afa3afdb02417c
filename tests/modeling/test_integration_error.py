"""Margins that reach a certificate are upper bounds for the real plant, and runaways are never lost from sight."""

from dataclasses import replace

import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.integrate import solve_ivp

import drmpc as dr
from drmpc.modeling import Policy
from drmpc.modeling.closed_loop import close_loop
from drmpc.modeling.peaks import peaks_and_errors

ASK = {"ambiguity": dr.MMDBall(0.01), "max_risk": 0.05, "samples": 1000}


def plant(rates, states=("x",), dt=1.0, **options):
    return dr.Model.continuous(
        rates, states=list(states), inputs=["u"], parameters={"w": 0.0}, dt=dt, **options
    )


def flow(rate, x, dt):
    return solve_ivp(lambda _, y: rate(y), (0, dt), x, method="DOP853", rtol=1e-13, atol=1e-15).y[:, -1]


def constants(model, values, steps):
    count = len(values)
    return replace(
        dr.Uncertainty(constant={"w": stats.norm()}).draw(model, count, steps, 0), constant=np.array([values])
    )


def oven(x, u, w):
    return u + w - 2 * (x - 350) - 0.05 * (x - 350) ** 2


@pytest.mark.parametrize("options", [{}, {"substeps": 1}, {"method": "implicit"}], ids=str)
def test_a_tightened_plan_holds_on_the_real_plant_when_the_noise_is_under_the_controllers_error(options):
    model = plant(lambda v: {"x": oven(v.x, v.u, v.w)}, dt=0.5, **options)
    problem = dr.ControlProblem(
        model, 2, stage_cost=lambda v: (v.x - 360) ** 2, state_bounds={"x": (None, 352)}
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 1e-3)})
    plan = dr.CertifiedMPC(dr.ScenarioMPC(problem), noise, **ASK, tighten=True).plan([350.0])
    w = stats.norm(0, 1e-3).ppf(np.linspace(0, 1, 2001)[1:-1])
    true_risk = np.mean(flow(lambda x: oven(x, plan.u[0], w), 350 + 0 * w, 0.5) > 352)
    assert true_risk <= plan.certificate.risk["x_upper"][0] <= 0.05


@pytest.mark.parametrize("kind", ["planned", "feedback", "function"])
@pytest.mark.parametrize("is_dae", [False, True], ids=["ode", "dae"])
def test_errors_cover_the_global_error_of_an_unstable_plant_and_are_small(kind, is_dae):
    def rate(x, u, w):
        return 1.5 * np.sin(x) + u + w

    if is_dae:
        model = plant(
            lambda v: {"x": v.z**3 + v.z - 2, "z": v.z**3 + v.z - 2 - rate(v.x, v.u, v.w)},
            dt=0.4,
            algebraic={"z": 1.0},
            substeps=1,
        )
    else:
        model = plant(lambda v: {"x": rate(v.x, v.u, v.w)}, dt=0.4, substeps=1)
    steps = 6 if kind == "planned" else 30
    gain = 0.0 if kind == "planned" else -2.0
    inputs = 0.1 * np.cos(np.arange(steps))[:, None]
    draws = dr.Uncertainty(per_step={"w": stats.norm(0, 1e-4)}).draw(model, 200, steps, 0)
    true = [np.zeros(200)]
    for step in range(steps):
        u = inputs[step] + gain * true[-1]
        true.append(flow(lambda x, u=u, step=step: rate(x, u, draws.per_step[step, 0]), true[-1], 0.4))
    true = np.array(true[1:])

    limit = true[-1].mean()
    problem = dr.ControlProblem(model, steps, state_bounds={"x": (None, limit)})
    plan = dr.Plan.create(problem, [0.0], inputs)
    if kind == "function":
        rollout = close_loop(
            problem,
            plan.x,
            plan.u,
            lambda x, step: inputs[step] + gain * x,
            draws,
            plan.parameters,
            plan.last_input,
            steps,
        )
    else:
        rollout = replace(plan, policy=Policy(inputs, np.array([[gain]]), np.zeros((steps, 1)))).rollout(
            draws
        )
    assert (np.abs(rollout.margins[0] + limit - true) <= rollout.errors[0] + 1e-10).all()
    assert rollout.errors[0, -1].max() <= 0.015 * true[-1].std()


@pytest.mark.parametrize(("overshoot", "risk"), [(-1e-7, 0.0), (5e-9, 0.0), (1e-7, 1.0)])
@pytest.mark.parametrize("kind", ["planned", "function"])
def test_the_real_plant_decides_an_entry_that_nothing_uncertain_reaches(kind, overshoot, risk):
    model = plant(lambda v: {"x": v.x**2, "y": 9 * ca.sin(v.w - v.y) + v.u}, "xy", dt=0.5)
    problem = dr.ControlProblem(
        model, 2, stage_cost=lambda v: v.u**2, state_bounds={"x": (None, 1 - overshoot)}
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm()})
    policy = dr.from_policy(lambda x: 0 * x[:1], problem, batched=True)
    plan = dr.Plan.create(problem, [0.5, 0], [0, 0]) if kind == "planned" else policy.plan([0.5, 0])
    certificate = dr.CertifiedMPC(policy, noise, **ASK).certify(plan)  # x = 1 / (2 − t)
    assert_array_equal(certificate.risk["x_upper"], [0, risk])


def test_samples_that_rest_on_the_limit_pay_for_no_others_error():
    model = plant(lambda v: {"x": v.w - v.x**2 + v.u}, dt=0.2)
    plan = dr.Plan.create(dr.ControlProblem(model, 2, state_bounds={"x": (0, None)}), [0.0], [0, 0])
    rollout = plan.rollout(constants(model, np.maximum(np.sin(np.arange(500)), 0), 2))
    assert (rollout.margins + rollout.errors <= 0).all()


def test_a_set_on_the_states_pays_for_the_error_too():
    model = plant(lambda v: {"x": v.w - ca.sign(v.x) + v.u})  # Friction holds it at exactly 0.
    problem = dr.ControlProblem(model, 1, state_bounds={"x": (1e-5, None)})
    noise = dr.Uncertainty(constant={"w": stats.uniform(0.29, 0.02)})
    safe = dr.CertifiedMPC(
        dr.from_policy(lambda x: 0.0, problem), noise, **ASK | {"samples": 100}, space="state"
    )
    assert safe.plan([0.0]).certificate.risk["x_lower"][0] == pytest.approx(1)


@pytest.mark.parametrize("large", [1.0, 1e5, 1e9])
def test_a_small_state_is_accurate_beside_a_large_one(large):
    def rate(c):
        return 4e-9 - 5 * c - 2e9 * c**2

    model = plant(lambda v: {"c": rate(v.c), "p": -1e-6 * v.p}, "cp", dt=0.3)
    true = 1e-9 * flow(lambda c: 1e9 * rate(1e-9 * c), [1.0], 0.3)[0]
    plan = dr.Plan.create(dr.ControlProblem(model, 1), [1e-9, large], [0])
    assert_allclose([model.step([1e-9, large], [0])[0], plan.states[1, 0]], true, rtol=1e-3)


def test_states_at_rest_or_of_pure_round_off_need_no_substeps():
    model = plant(
        lambda v: {"x": -0.1 * v.x**2, "y": ca.sin(v.x) ** 2 + ca.cos(v.x) ** 2 - 1, "z": v.z}, "xyz"
    )
    assert model.substeps_for([np.linspace(0.1, 1, 50), np.zeros(50), np.zeros(50)], [0]) == 1


# The rates of (x, y) from (1, 0), which are harmless for w near 0 and run away within a step for w = 1.
RUNAWAYS = {
    "a pole": lambda v: (4 * v.w * v.x**2, 0),
    "fast growth": lambda v: (1e4 * v.w**8 * v.x, 0),
    "a fast spiral": lambda v: (1e4 * v.w**8 * (v.x + v.y), 1e4 * v.w**8 * (v.y - v.x)),
    "a rate without bound": lambda v: (-2.3 * v.w, 1 / v.x),
}


@pytest.mark.parametrize(
    "options", [{"method": "implicit"}, {"method": "implicit", "substeps": 2}, {"method": "rk4"}], ids=str
)
@pytest.mark.parametrize("case", RUNAWAYS)
def test_one_runaway_among_many_samples_is_lost_under_every_method(case, options):
    model = plant(lambda v: dict(zip("xy", RUNAWAYS[case](v), strict=True)), "xy", **options)
    w = np.linspace(0, 0.05, 100)
    w[57] = 1.0
    expected = (np.arange(100) == 57).tolist()
    for step in (model.step, model.true_step):
        assert (~np.isfinite(step([1, 0], [0], w[None])).all(axis=0)).tolist() == expected
    plan = dr.Plan.create(dr.ControlProblem(model, 1, state_bounds={"x": (None, 5)}), [1, 0], [0])
    assert np.isinf(plan.rollout(constants(model, w, 1)).margins[0, 0]).tolist() == expected


@pytest.mark.parametrize(
    "bump",
    [lambda w: ca.exp(-1e6 * (w - 0.5) ** 2), lambda w: ca.fabs(w - 0.5) < 1e-3],
    ids=["smooth", "jump"],
)
def test_a_stiff_sample_with_an_ordinary_draw_and_end_is_found(bump):
    # With a rate of 2.6, one explicit step takes x to 0.75 in place of 0.07.
    model = plant(lambda v: {"x": -(0.5 * v.w + 2.35 * bump(v.w)) * v.x}, substeps=1)
    w = np.linspace(0, 1, 101)
    plan = dr.Plan.create(dr.ControlProblem(model, 1, state_bounds={"x": (None, 0)}), [1.0], [0])
    assert plan.rollout(constants(model, w, 1)).margins[0, 0, 50] == pytest.approx(np.exp(-2.6), abs=1e-3)


def test_a_fast_spring_is_not_taken_for_growth():
    model = plant(lambda v: {"x": v.y, "y": 1e6 * (v.u - ca.sin(v.x)) - 1400 * v.y}, "xy", dt=0.1)
    _, roughness = model.integrator.with_substeps(np.array([[0.0], [0.0], [0.5], [0.0]]), 2)
    assert model.method == "implicit"
    assert np.isfinite(roughness).all()


def test_a_linear_plant_that_overflows_is_lost():
    model = dr.Model.linear([[1e4, 0], [1, -1]], [1, 0], continuous=True, dt=1)
    assert not np.isfinite(model.true_step([1, 1], [0])[0])


def test_a_call_that_fails_loses_only_its_sample():
    state = ca.SX.sym("state")
    quiet = {"disable_internal_warnings": True, "show_eval_warnings": False, "reltol": 1e-9}
    integrator = ca.integrator("blow_up", "cvodes", {"x": state, "ode": state**2}, 0, 1.0, quiet)
    x = ca.MX.sym("x")
    step = ca.Function("step", [x, ca.MX.sym("u")], [integrator(x0=x)["xf"]])
    model = dr.Model.discrete(step, states=["x"], inputs=["u"])
    assert_allclose(model.step([[0.2, 2.0, 0.5]], [0]), [[0.25, np.nan, 1]], rtol=1e-5)


@pytest.mark.parametrize("kind", ["planned", "function"])
def test_peaks_of_a_dae_are_accurate_and_lose_no_runaway(kind):
    # x = w sin(3 t) and y = cos(3 t), while r = 1 / (1 − w t / 2) has a pole in the second step for w = 1.5.
    model = plant(
        lambda v: {
            "x": 3 * v.w * v.y,
            "y": -3 * v.x / v.w,
            "r": v.w * v.r**2 / 2,
            "z": v.z**3 + v.z - v.x**3 - v.x,
        },
        "xyr",
        algebraic={"z": 0.0},
        substeps=1,
    )
    problem = dr.ControlProblem(model, 2, state_bounds={"z": (None, 0)})
    policy = dr.from_policy(lambda x: 0 * x[:1], problem, batched=True)
    w = np.append(np.linspace(0.1, 0.5, 60), 1.5)
    plan = dr.Plan.create(problem, [0, 1, 1], [0, 0], states=np.zeros((3, 3)))
    if kind == "function":
        plan = replace(plan, replay=policy.plan([0, 1, 1]).replay)
    peaks, errors = peaks_and_errors(plan.rollout(constants(model, w, 2)), 9)
    true = w * np.sin(3 * np.arange(1, 11) / 10).max()
    assert (np.abs(peaks[0, 0] - true) <= errors[0, 0] + 1e-10).all()
    assert errors[0, 0].max() <= 0.01 * true.std()
    assert np.isinf(peaks[0, 1]).tolist() == (w == 1.5).tolist()
