"""What a study counts as a violation, and what it concludes."""

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import drmpc as dr
from tests.studies.toys import aiming_at, integrator, noise


def heating(temperature, u, w):
    return u + w - 2 * (temperature - 350) - 0.05 * (temperature - 350) ** 2


def oven(**options):
    model = dr.Model.continuous(
        lambda v: {"T": heating(v.T, v.u, v.w)},
        states=["T"],
        inputs=["u"],
        parameters={"w": 0.0},
        dt=0.5,
        **options,
    )
    return dr.ControlProblem(
        model,
        3,
        stage_cost=lambda v: (v.T - 360) ** 2,
        state_bounds={"T": (None, 352)},
        input_bounds={"u": (-50, 50)},
    )


def test_only_an_undisturbed_loop_is_forgiven_its_own_discretisation():
    mpc = dr.ScenarioMPC(oven())
    run = dr.simulate(mpc, x0=[350], steps=5)["controller"]
    exact = solve_ivp(
        lambda t, x: heating(x, run.inputs[0, 0, 0], 0), (0, 0.5), [350], rtol=1e-12, atol=1e-12
    )
    assert run.states[0, 1, 0] == pytest.approx(exact.y[0, -1], abs=1e-7)
    assert run.states[0, 1, 0] > 352 + 1e-5 and not run.violated().any()
    assert dr.simulate(mpc, noise(1e-6), x0=[350], steps=1, episodes=10)["controller"].violated().all()


def test_a_discretisation_beyond_the_accuracy_is_a_violation():
    model = dr.Model.continuous(
        lambda v: {"x": v.u - 2 * v.x - v.x**3}, states=["x"], inputs=["u"], dt=1, substeps=1
    )
    problem = dr.ControlProblem(model, 1, terminal_cost=lambda v: -v.x, state_bounds={"x": (None, 0.1)})
    assert dr.simulate(dr.ScenarioMPC(problem), x0=[0], steps=1)["controller"].violated().all()


def test_a_step_that_always_violates_does_not_average_out():
    policy = dr.from_policy(lambda x, t: (2 if t == 3 else 0) - 0.5 * x, integrator(), batched=True)
    (finding,) = dr.simulate(policy, noise(), x0=[0], steps=40, episodes=500, max_risk=0.05).findings()
    assert finding.outcome == "exceeds" and "at step 4 it violates in 100%" in finding.text


def test_reused_records_are_never_within():
    days = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.1, (10, 5))})
    (finding,) = dr.simulate(aiming_at(0), days, x0=[0], steps=5, episodes=1000, max_risk=0.05).findings()
    assert finding.outcome == "undecided" and "records" in finding.text


def test_a_limit_is_judged_if_it_holds_by_its_reach():
    model = dr.Model.discrete(lambda v: {"x": v.q, "q": v.u}, states=["x", "q"], inputs=["u"])
    limits = {
        "from the reach": dr.Constraint(lambda v: v.x <= 1, steps=[2, 3, 4]),
        "funnel": dr.Constraint(lambda v: v.x <= 0, steps=[3, 4]),
    }
    policy = dr.from_policy(lambda x: 0.5, dr.ControlProblem(model, 4, constraints=limits))
    study = dr.simulate(policy, x0=[0, 0], steps=3)
    assert study["controller"].rows == ["from the reach"]
    assert "funnel" in study.findings()[0].text


def test_an_input_that_often_sits_on_its_limit_has_no_more_risk_than_the_floor():
    problem = integrator(constraints={"supply": lambda v: v.u <= 0.7})
    policy = dr.from_policy(lambda x: np.where(x > 0, 0.7, 0.2), problem, batched=True)
    run = dr.simulate(policy, noise(1.0), x0=[0], steps=3, episodes=2000)["controller"]
    assert (run.margins[:, -1] == 0).mean() > 0.5
    assert run.certify(dr.MMDBall(0.01), max_risk=0.05).holds


def jumpy(jump):
    return dr.Model.discrete(
        lambda v: {"x": 0.5 * v.x + v.u + v.w + jump * (v.w < -0.3)},
        states=["x"],
        inputs=["u"],
        parameters={"w": 0.0},
    )


EDITS = {
    "model": lambda size: {"plant": jumpy(size)},
    "function": lambda size: {"plant": lambda x, u, p: 0.5 * x + u + p["w"] - size * (p["w"] < -0.3)},
    "cost": lambda size: {"problem": integrator(stage_cost=lambda v: v.x**2 + size * (v.x > 50))},
    "policy": lambda size: {
        "controllers": dr.from_policy(lambda x: 0.5 - 0.5 * x + size * (x < 0.2), integrator(), batched=True)
    },
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_that_few_steps_meet_makes_another_study(edit, tmp_path):
    def run(size):
        arguments = {"controllers": aiming_at(0.5), "uncertainty": noise()} | edit(size)
        return dr.simulate(**arguments, x0=[0.5], steps=5, episodes=1000, out=tmp_path)["controller"]

    np.testing.assert_array_equal(run(0.0).times, run(0.0).times)
    with pytest.raises(FileExistsError, match="another study"):
        run(1.0)


def test_the_plant_meets_the_true_rate_despite_a_coarse_controller():
    policy = dr.from_policy(lambda x: 6.0, oven(substeps=1))
    end = solve_ivp(lambda t, x: heating(x, 6.0, 0), (0, 0.5), [350], rtol=1e-12, atol=1e-12).y[0, -1]
    judge = oven(substeps=1).replace(state_bounds={"T": (None, end)})
    run = dr.simulate(policy, noise(1e-3), x0=[350], steps=1, episodes=400, problem=judge)["controller"]
    assert stats.binomtest(int(run.violated().sum()), 400, 0.5).pvalue > 1e-3
