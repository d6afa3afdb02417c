import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import drmpc as dr
from drmpc.assurance.backed_off import BackedOff
from models import van_der_pol
from tests.studies.toys import Scripted, aiming_at, integrator, noise, tightened


def test_rates_costs_and_overshoots_match_their_closed_forms():
    study = dr.simulate({"a": aiming_at(0.9), "b": aiming_at(0.8)}, noise(), x0=[0], steps=10, episodes=4000)
    a = study["a"]
    chance = stats.norm.sf(1)
    assert a.states.shape == (4000, 11, 1) and a.inputs.shape == (4000, 10, 1)
    assert a.violation_rate().lower < chance < a.violation_rate().upper < chance + 0.01
    assert a.episode_rate().lower < 1 - (1 - chance) ** 10 < a.episode_rate().upper
    assert a.overshoots("top").mean() == pytest.approx(0.1 * (stats.norm.pdf(1) / chance - 1), rel=0.03)
    assert a.cost().value == pytest.approx(4 + 9 * (1.1**2 + 0.01), abs=0.04)
    difference = study.cost_difference("b", "a")
    assert difference.value == pytest.approx(9 * (1.2**2 - 1.1**2), abs=0.004)
    assert difference.upper - difference.lower < 0.1 * (a.cost().upper - a.cost().lower)


def test_controllers_meet_the_same_draws_and_episodes_do_not_depend_on_their_number():
    controllers = {"mpc": dr.ScenarioMPC(integrator()), "policy": aiming_at(0.3)}
    study = dr.simulate(controllers, noise(), x0=[0], steps=5, episodes=6, seed=3)
    drawn = [s.states[:, 1:] - 0.5 * s.states[:, :-1] - s.inputs for s in study.values()]
    np.testing.assert_allclose(*drawn, atol=1e-12)
    assert len(np.unique(drawn[0])) == 30
    more = dr.simulate(controllers, noise(), x0=[0], steps=5, episodes=9, seed=3)
    np.testing.assert_array_equal(more["mpc"].states[:6], study["mpc"].states)
    other = dr.simulate(controllers, noise(), x0=[0], steps=5, episodes=6, seed=4)
    assert not np.isin(other["policy"].states[:, 1:], study["policy"].states).any()


def test_a_continuous_plant_follows_scipys_integrator():
    run = dr.simulate(dr.ScenarioMPC(van_der_pol.problem()), x0=van_der_pol.x0, steps=8)["controller"]
    for x, (u,), x_next in zip(run.states[0], run.inputs[0], run.states[0, 1:], strict=False):
        rate = lambda t, x, u=u: [x[1], -0.1 * (1 - x[0] ** 2) * x[1] - x[0] + u]  # noqa: E731
        np.testing.assert_allclose(x_next, solve_ivp(rate, (0, 0.1), x, rtol=1e-10).y[:, -1], atol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "ipopt"])
def test_an_active_limit_without_uncertainty_is_not_violated(solver):
    mpc = dr.ScenarioMPC(van_der_pol.problem(), solver=solver)
    run = dr.simulate(mpc, x0=van_der_pol.x0, steps=12)["controller"]
    assert run.states[0, :, 0].max() == pytest.approx(1.5, abs=1e-6)
    assert not run.violations.any()


def test_a_small_spread_at_a_large_limit_is_not_mistaken_for_round_off():
    problem = integrator(constraints={"top": lambda v: v.x <= 6.4e6}, input_bounds=None)
    run = dr.simulate(aiming_at(6.4e6, problem), noise(0.01), x0=[0], steps=5, episodes=400)["controller"]
    assert run.violation_rate().value == pytest.approx(0.5, abs=0.04)


def test_a_given_tolerance_is_honoured_and_terminal_constraints_are_not_counted():
    constraints = {
        "top": dr.Constraint(lambda v: v.x <= 1, tolerance=0.2),
        "end": dr.Constraint(lambda v: v.x <= 0, terminal=True),
    }
    run = dr.simulate(aiming_at(1.1, integrator(constraints=constraints)), x0=[0], steps=3)["controller"]
    assert run.rows == ["top"] and not run.violations.any()


def test_the_state_error_is_drawn_afresh_and_the_controller_sees_the_state_without_it():
    uncertainty = dr.Uncertainty(initial_state={"x": stats.norm(0.3, 0.1)})
    run = dr.simulate(aiming_at(0), uncertainty, x0=[0], steps=200)["controller"]
    errors = (run.states[:, :-1] - run.estimates).ravel()
    assert run.states[0, 0] == 0
    assert (errors.mean(), errors.std()) == pytest.approx((0.3, 0.1), abs=0.02)
    np.testing.assert_allclose(run.states[0, 1:, 0], 0.5 * errors)


def test_constants_stay_and_profiles_follow_the_clock():
    run = dr.simulate(
        aiming_at(0), dr.Uncertainty(constant={"w": stats.norm(0, 1)}), x0=[0], steps=4, episodes=3
    )
    states = run["controller"].states[:, 1:, 0]
    assert np.ptp(states, axis=1).max() < 1e-15 < np.ptp(states, axis=0).min()
    run = dr.simulate(aiming_at(0, integrator(profiles={"w": [1.0, 2.0, 3.0]})), x0=[0], steps=3)
    np.testing.assert_allclose(run["controller"].states[0, 1:, 0], [1, 2, 3])


def test_recorded_runs_are_replayed_in_order_and_reuse_is_not_called_independent():
    runs = np.random.default_rng(0).normal(size=(20, 4))
    recorded = dr.shift(noise(), recorded={"w": runs})
    run = dr.simulate(aiming_at(0), recorded, x0=[0], steps=4, episodes=20)["controller"]
    np.testing.assert_allclose(run.states[:, 1:, 0], runs)
    assert not run.reuses_records
    flat = dr.Uncertainty(per_step={"w": runs.ravel()})
    run = dr.simulate(aiming_at(0), flat, x0=[0], steps=4, episodes=20)["controller"]
    np.testing.assert_allclose(np.sort(run.states[:, 1:].ravel()), np.sort(runs.ravel()))
    again = dr.simulate(aiming_at(0), recorded, x0=[0], steps=4, episodes=200)["controller"]
    with pytest.raises(ValueError, match="share recorded rows"):
        again.certify(dr.MMDBall(0.01), max_risk=0.05)


def test_first_states_by_name_by_episode_or_by_a_function():
    for x0, expected in (({"x": 2}, [2, 2, 2]), ([[1], [2], [3]], [1, 2, 3]), (lambda rng: [4], [4, 4, 4])):
        run = dr.simulate(aiming_at(0), x0=x0, steps=1, episodes=3)["controller"]
        assert run.states[:, 0, 0].tolist() == expected


def test_first_states_in_a_pandas_table_are_read_by_name():
    policy = dr.from_policy(lambda x: 0.0, van_der_pol.problem())
    table = pd.DataFrame({"velocity": [0.1, 0.2], "position": [1.0, 2.0]})
    for x0, expected in ((table, [[1, 0.1], [2, 0.2]]), (table.iloc[1], 2 * [[2, 0.2]])):
        assert dr.simulate(policy, x0=x0, steps=1, episodes=2)["controller"].states[:, 0].tolist() == expected
    with pytest.raises(ValueError, match="lacks the columns"):
        dr.simulate(policy, x0=table.rename(columns=str.upper), steps=1, episodes=2)


def test_a_true_plant_as_a_function_or_as_a_model_with_a_hidden_state():
    arguments = {"x0": [0], "steps": 4, "episodes": 2}
    own = dr.simulate(aiming_at(1), noise(), **arguments)["controller"]
    same = dr.simulate(aiming_at(1), noise(), plant=lambda x, u, p: 0.5 * x + u + p["w"], **arguments)
    np.testing.assert_allclose(same["controller"].states, own.states)
    delayed = dr.Model.discrete(
        lambda v: {"pipe": v.u, "x": 0.5 * v.x + v.pipe}, states=["pipe", "x"], inputs=["u"]
    )
    run = dr.simulate(aiming_at(1), plant=delayed, x0=[0, 0], steps=4)["controller"]
    np.testing.assert_allclose(run.states[0, :, 1], [0, 0, 1, 1.5, 1.25])
    assert run.violated()[0].tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("rule", "inputs"),
    [
        ("follow", [1, 2, 3, 3, 41]),
        ("hold", [1, 1, 1, 1, 41]),
        ("stop", [1, np.nan, np.nan, np.nan, np.nan]),
        (lambda x, plan: [-plan.step], [1, -1, -2, -3, 41]),
    ],
)
def test_each_rule_for_a_failed_solve(rule, inputs):
    controller = Scripted(integrator(constraints={"top": lambda v: v.x <= 100}), failing=(1, 2, 3))
    study = dr.simulate(controller, x0=[0], steps=5, on_failure=rule)
    run = study["controller"]
    np.testing.assert_array_equal(run.inputs[0, :, 0], inputs)
    assert run.failed.sum() == (1 if rule == "stop" else 3)
    assert run.violated().sum() == (4 if rule == "stop" else 0)
    assert "solves failed" in study.findings()[0].text


def test_a_diverged_episode_is_counted_and_spares_the_others():
    plant = lambda x, u: [float(x[0]) ** 200]  # noqa: E731
    study = dr.simulate(aiming_at(0), plant=plant, x0=[[0.5], [-2.0]], steps=4, episodes=2)
    run = study["controller"]
    assert run.completed.tolist() == [True, False]
    assert run.violated().sum(axis=1).tolist() == [0, 4]
    assert run.worst_episode == 1 and np.isnan(run.costs[1])
    assert study.to_frame().lost_episodes[0] == 1


def test_certified_risk_is_recorded_and_the_worst_episode_replays_exactly():
    study = dr.simulate({"safe": tightened(), "policy": aiming_at(0.9)}, noise(), x0=[0], steps=4, episodes=5)
    for name, run in study.items():
        replay = study.replay(name)
        assert run.violated()[replay.episode].sum() == run.violated().sum(axis=1).max()
        np.testing.assert_array_equal(replay.states, run.states[replay.episode])
    run = study["safe"]
    replay = study.replay("safe", 2)
    assert run.certified_risk("top")[2].tolist() == [plan.certificate.risk["top"][0] for plan in replay.plans]
    assert run.backoffs[2, :, 0].tolist() == [plan.backoff["top"][0] for plan in replay.plans]
    assert run.verdict_counts() == {"met": 20}
    assert study.allowed("policy", "top") == 0.05


def test_a_step_that_no_certificate_covers_is_not_shown_as_free_of_risk():
    problem = integrator(constraints={"top": dr.Constraint(lambda v: v.x <= 1, steps=[2, 3])})
    study = dr.simulate(tightened(problem), noise(), x0=[0], steps=2, problem=integrator())
    assert study["controller"].violations.all() and study.to_frame().certified_risk[0] == 1
    assert np.isnan(study["controller"].horizon_risk[0, 0]).tolist() == [True, False, False]


def test_a_tube_is_recorded_past_the_end_of_its_own_certificate():
    tube = dr.TubeMPC(integrator(), noise(), ambiguity=dr.KLBall(0.01), max_risk=0.1, steps=4, samples=1000)
    run = dr.simulate(tube, noise(), x0=[0], steps=6)["controller"]
    assert run.verdict_counts() == {"met": 4, "expired": 2}
    assert (run.certified_risk("top")[0] <= 0.1).all()


def test_the_closed_loop_certificate_covers_the_true_rate():
    run = dr.simulate(aiming_at(0.8), noise(), x0=[0], steps=3, episodes=3000)["controller"]
    certificate = run.certify(dr.TotalVariationBall(0.01), max_risk=0.05, confidence=0.999)
    assert certificate.scope == "closed_loop" and certificate.holds
    assert (certificate.risk["top"] > stats.norm.sf(2) + 0.01).all()


def test_verdicts_and_tidy_tables():
    controllers = {"safe": aiming_at(0.5), "close": aiming_at(0.835), "rash": aiming_at(1)}
    study = dr.simulate(controllers, noise(), x0=[0], steps=10, episodes=200, max_risk=0.05)
    assert [finding.outcome for finding in study.findings()] == ["within", "undecided", "exceeds"]
    steps = study.to_frame("step")
    episodes = study.to_frame("episode")
    assert len(steps) == 6000 and len(episodes) == 600 and len(study.to_frame("constraint")) == 3
    summary = study.to_frame().set_index("controller")
    np.testing.assert_allclose(
        steps.groupby("controller").violated.mean()[summary.index], summary.violation_rate
    )
    np.testing.assert_allclose(episodes.groupby("controller").cost.mean()[summary.index], summary.cost)


def test_unlike_models_or_costs_are_not_compared_in_silence():
    faster = dr.Model.discrete(lambda v: {"x": 0.9 * v.x + v.u}, states=["x"], inputs=["u"])
    controllers = {"a": aiming_at(0), "b": aiming_at(0, integrator().replace(model=faster))}
    with pytest.raises(ValueError, match="different models"):
        dr.simulate(controllers, x0=[1], steps=2)
    study = dr.simulate(controllers, x0=[1], steps=2, plant=faster)
    np.testing.assert_array_equal(study["a"].states, study["b"].states)
    controllers["b"] = aiming_at(0, integrator(stage_cost=lambda v: v.u**2))
    with pytest.raises(ValueError, match="different stage costs"):
        dr.simulate(controllers, x0=[1], steps=2).cost_difference("a", "b")
    assert (
        dr.simulate(controllers, x0=[1], steps=2, problem=integrator()).cost_difference("a", "b").value == 0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x0": [np.nan]}, "x0 must be finite"),
        ({"x0": [0, 0]}, "x0 must have 1 entries"),
        ({"x0": [[0], [1]], "episodes": 3}, "one for each episode"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"episodes": 10**9}, "limited to"),
        ({"workers": 0}, "workers"),
        ({"on_failure": "folow"}, "Did you mean 'follow'"),
        ({"max_risk": 5}, "write 5% as 0.05"),
        ({"measure": {"y": 0.1}}, "unknown name 'y'"),
        ({"plant": lambda x, u: [0, 0]}, "1 entries of the next state"),
        ({"plant": dr.Model.discrete(lambda v: {"x": v.x}, states=["x"], inputs=["u"], dt=2)}, "dt is 2"),
        ({"controllers": {"f": lambda x: 0}}, "from_policy"),
        ({"controllers": {}}, "empty"),
        ({"plant": lambda x, u: x + np.random.default_rng().normal()}, "for the same arguments"),
        ({"uncertainty": dr.Uncertainty(per_step={"ww": stats.norm()})}, "Did you mean 'w'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dr.simulate(**{"controllers": aiming_at(0), "x0": [0], "steps": 2} | change)


def test_a_failing_policy_holds_its_input_in_a_replay_too():
    policy = dr.from_policy(lambda x: np.nan if x[0] > 1.5 else 1 - 0.2 * x[0], integrator())
    kick = dr.Uncertainty(per_step={"w": [[1.0, 0.0]]})
    study = dr.simulate(policy, kick, x0=[0], steps=2)
    assert study["controller"].failed.tolist() == [[False, True]]
    assert study["controller"].inputs.ravel().tolist() == [1, 1]
    assert study.replay("controller").inputs.ravel().tolist() == [1, 1]


def test_a_backed_off_policy_still_runs_in_batches():
    widths = []

    def aim(x, backoff):
        widths.append(x.shape[1])
        return 1 - backoff["top"][0] - 0.5 * x

    policy = dr.from_policy(aim, integrator(), batched=True)
    twice = BackedOff(BackedOff(policy, {"top": 0.25}), {"top": 0.5})
    study = dr.simulate(twice, x0=[0], steps=2, episodes=30)
    assert max(widths) == 30
    assert (study["controller"].states[:, 1:] == 0.25).all()
    assert (study.replay("controller").states[1:] == 0.25).all()
