"""Every kind of row is counted as the plant's own states have it."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.adaptive.loops import LIMITED, MODEL, Clipped, normal, run, worst_excess


def adaptive(problem, max_risk=0.1):
    return dr.AdaptiveMPC(dr.ScenarioMPC(problem), max_risk)


def test_each_entry_of_each_constraint_has_its_own_risk_and_scale():
    model = dr.Model.linear(np.zeros((3, 3)), np.eye(3), np.eye(3), C=[[0, 0, 2]])
    problem = dr.ControlProblem(
        model,
        3,
        stage_cost=lambda v: (v.x - 500).T @ (v.x - 500),
        constraints={
            "pair": lambda v: v.x[:2] <= 1,
            "output": lambda v: v.y <= 2,
            "load": lambda v: v.u[0] + v.u[1] <= 100,
            "end": dr.Constraint(lambda v: v.x[0] <= 0, terminal=True),
        },
    )
    noise = normal((300, 3)) * [1, 10, 0.1]
    result = run(adaptive(problem, {"pair": 0.1, "output": 0.2, "load": 0.01}), noise, x0=np.zeros(3))
    account = result.plans[-1].account
    rows = ["pair[0]", "pair[1]", "output"]

    assert list(account) == [*rows, "load"]
    assert [account[row].violations for row in rows] == list((result.states > 1).sum(axis=0))
    needed = stats.norm.isf([0.1, 0.1, 0.2]) * [1, 10, 0.2]
    assert [result.backoffs(row)[100:].mean() for row in rows] == pytest.approx(needed, rel=0.2)
    assert (account["load"].misses, account["load"].backoff) == (0, 0)
    assert not result.plans[-1].backoff["end"].any()


def test_a_limit_on_inputs_that_is_met_exactly_gets_no_back_off():
    problem = LIMITED.replace(input_rate_bounds={"u": (-0.013, 0.013)})
    account = run(adaptive(problem), 1e-3 * normal(60)).plans[-1].account
    assert account["u_rate_upper"].idle_steps == 0
    assert (account["u_rate_upper"].violations, account["u_rate_upper"].backoff) == (0, 0)


def test_a_tolerance_is_no_violation():
    loose = dr.Constraint(lambda v: v.x <= 1, tolerance=0.5)
    result = run(adaptive(LIMITED.replace(state_bounds=None, constraints={"wall": loose})), normal(100))
    strict = run(adaptive(LIMITED), normal(100))
    assert result.plans[-1].account["wall"].violations == (result.states > 1.5).sum()
    assert result.backoffs("wall")[40:] == pytest.approx(strict.backoffs()[40:] - 0.5, abs=0.1)


def test_a_row_is_backed_off_from_its_reach_on_by_all_the_noise_on_the_way():
    model = dr.Model.linear([[0, 1], [0, 0]], [[0], [1]], [[1], [1]])
    problem = dr.ControlProblem(
        model,
        5,
        stage_cost=lambda v: (v.x[0] - 50) ** 2 + 1e-3 * v.u**2,
        constraints={"wall": dr.Constraint(lambda v: v.x[0] <= 1, steps=[1, 2, 4])},
    )
    result = run(adaptive(problem), normal(300), x0=[0, 0])
    row = result.plans[-1].account["wall"]
    assert (row.lag, row.unkept, row.violations) == (1, 1, (result.states[:, 0] > 1).sum())
    assert result.backoffs("wall")[100:].mean() == pytest.approx(2**0.5 * stats.norm.ppf(0.9), rel=0.15)
    np.testing.assert_array_equal(result.plans[-1].backoff["wall"], row.backoff * np.array([0, 1, 0, 1, 0]))


def test_later_steps_leave_a_weak_input_the_room_to_win_back_its_distance():
    """With the same back-off at every step, this tank overflows more than twice as often as it may."""
    problem = LIMITED.replace(model=dr.Model.linear(1, 1, 1), horizon=4, input_bounds={"u": (-0.6, 3)})
    result = run(adaptive(problem, 0.05), normal(400, 1))
    assert (np.diff(result.plans[-1].backoff["x_upper"]) > 0).all()
    assert (result.states > 1).mean() < 0.06


def test_an_on_off_input_keeps_the_rate():
    model = dr.Model.linear(0.8, 1, 1, integer=["u"])
    problem = LIMITED.replace(model=model, state_bounds={"x": (None, 3)}, input_bounds={"u": (0, 1)})
    result = run(adaptive(problem), 0.5 * normal(150, 1))
    row = result.plans[-1].account["x_upper"]
    assert {plan.u[0] for plan in result.plans} == {0, 1}
    assert 0 < row.violations == (result.states > 3).sum() <= 0.1 * 150


MOVING = dr.ControlProblem(
    dr.Model.discrete(
        lambda v: {"x": v.u + v.w + v.inflow},
        states=["x"],
        inputs=["u"],
        parameters={"w": 0, "inflow": 0, "limit": 0},
    ),
    3,
    stage_cost=lambda v: (v.x - 500) ** 2,
    constraints={"wall": lambda v: v.x <= v.limit},
)


@pytest.mark.parametrize("source", ["parameters", "the controller's own"])
def test_a_limit_is_judged_by_its_true_value_and_a_wrong_forecast_is_part_of_the_error(source):
    steps = np.arange(100)
    forecast = 20 * np.sin(steps)
    limits = forecast + normal(100, 1)
    noise = normal(100)

    def known(step):
        return {"limit": [limits[step], *forecast[step + 1 : step + 4]], "inflow": steps[step : step + 4]}

    class OwnForecast:
        problem = MOVING
        inner = dr.ScenarioMPC(MOVING)

        def plan(self, x, *, previous=None, backoff=None):
            step = 0 if previous is None else previous.step + 1
            return self.inner.plan(x, previous=previous, backoff=backoff, parameters=known(step))

    is_given = source == "parameters"
    controller = dr.AdaptiveMPC(OwnForecast.inner if is_given else OwnForecast(), 0.2)
    states = [0.0]
    plan = None
    for step in range(90):
        plan = controller.plan([states[-1]], previous=plan, parameters=known(step) if is_given else None)
        states.append(plan.u[0] + noise[step] + step)
    row = plan.account["wall"]
    assert row.violations == (states[1:90] > limits[1:90]).sum() > 10
    np.testing.assert_allclose(row.errors.recent, noise[:89] - (limits - forecast)[1:90], atol=1e-6)


@pytest.mark.parametrize("soft", [None, 1e4])
def test_back_offs_that_cross_leave_the_plant_in_the_middle_of_its_band(soft):
    band = dr.Constraint(lambda v: 2 * v.x, lower=-2, upper=2, soft=soft)
    result = run(adaptive(LIMITED.replace(state_bounds=None, constraints={"band": band})), 30 * normal(40))
    assert all(plan.status is dr.Status.SOLVED for plan in result.plans)
    assert np.abs([plan.u for plan in result.plans[1:]]).max() < 0.03
    assert result.plans[-1].account["band_upper"].unkept == 39


class WithoutRecovery:
    def __init__(self, problem):
        self.problem = problem
        self.inner = dr.ScenarioMPC(problem)

    def plan(self, x, *, previous=None, backoff=None):
        return replace(self.inner.plan(x, previous=previous, backoff=backoff), recovery=None)


@pytest.mark.parametrize("kind", [dr.ScenarioMPC, WithoutRecovery])
def test_a_back_off_that_is_not_feasible_gets_what_fits_and_does_not_cost_the_others_theirs(kind):
    model = dr.Model.linear(np.zeros((2, 2)), np.eye(2), np.eye(2))
    problem = dr.ControlProblem(
        model,
        3,
        stage_cost=lambda v: (v.x - 50).T @ (v.x - 50),
        state_bounds={"x": (None, 1)},
        input_bounds={"u": (-9, 9)},
    )
    last = run(dr.AdaptiveMPC(kind(problem)), normal((3, 2)) * [1, 1e3], x0=[0, 0]).plans[-1]
    assert [row.unkept for row in last.account.values()] == [0, 2]
    assert 1 - last.u[0] == pytest.approx(last.account["x_upper[0]"].backoff)
    assert 8.4 < 1 - last.u[1] <= 10


def test_a_limit_that_a_parameter_switches_off_keeps_its_back_off_at_the_other_steps():
    problem = MOVING.replace(
        constraints={"wall": lambda v: v.limit * (v.x - 1) <= 0},
        profiles={"limit": lambda t: float(t % 3 > 0)},
    )
    result = run(adaptive(problem), np.outer(normal(12), [1, 0, 0]))
    last = result.plans[-1]
    is_on = np.arange(1, 13) % 3 > 0
    assert last.account["wall"].violations == (result.states[is_on] > 1).sum() > 0
    assert last.backoff["wall"] == pytest.approx(last.account["wall"].backoff * np.array([1, 1, 0]))


def test_failed_solves_are_counted_apart_and_their_recoveries_carry_the_account():
    problem = LIMITED.replace(model=dr.Model.linear(1, 1, 1), input_bounds={"u": (-1, 1)})
    controller = adaptive(problem)
    result = run(controller, 0.1 * normal(30), x0=[10.5])
    row = result.plans[-1].account["x_upper"]
    assert sum(plan.is_recovery for plan in result.plans) == row.unkept_violations == 9
    assert row.violations == (result.states > 1).sum()

    # Passed on as it is, a failed plan holds its last input.
    failed = controller.plan([10.0])
    held = controller.plan([10.25], previous=failed).account["x_upper"]
    assert not failed.solved
    assert (held.unkept_violations, held.errors.recent[0]) == (1, pytest.approx(0.25))


def test_a_nonlinear_plant_with_a_wrong_constant_keeps_the_rate():
    model = dr.Model.continuous(
        lambda v: {"level": v.pump + v.rain - 0.5 * v.level**2},
        states=["level"],
        inputs=["pump"],
        parameters={"rain": 0.0},
        dt=0.5,
    )
    problem = dr.ControlProblem(
        model, 3, stage_cost=lambda v: (v.level - 2) ** 2, state_bounds={"level": (None, 1)}
    )
    result = run(adaptive(problem), 0.5 + 0.1 * normal(200), x0=[0.5])
    assert result.plans[-1].account["level_upper"].unkept == 0
    assert (result.states > 1).mean() == pytest.approx(0.1, abs=0.03)


def test_with_an_estimated_state_it_is_the_estimate_that_is_bounded():
    controller = dr.AdaptiveMPC(Clipped(), 0.1)
    plan = None
    states = [0.0]
    for w in normal(300):
        plan = controller.plan([states[-1] - 1], previous=plan)  # The sensor reads 1 too low.
        states.append(plan.u[0] + w)
    seen = np.array(states[1:-1]) - 1 > 1
    assert plan.account["x_upper"].violations == seen.sum()
    assert worst_excess(seen, 0.1) < 18 < worst_excess(np.array(states) > 1, 0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: adaptive(LIMITED, 5), ValueError, "0.05"),
        (lambda: adaptive(LIMITED, {"x_uper": 0.1}), ValueError, "x_upper"),
        (lambda: adaptive(LIMITED, {}), ValueError, "lacks"),
        (lambda: adaptive(dr.ControlProblem(MODEL, 2)), ValueError, "nothing to adapt"),
        (lambda: dr.AdaptiveMPC(dr.from_policy(lambda x: 0, LIMITED)), TypeError, "backoff"),
        (lambda: dr.AdaptiveMPC(adaptive(LIMITED)).plan([0]), TypeError, "one AdaptiveMPC"),
        (lambda: adaptive(LIMITED).plan([0], backoff={"x_upper": -1}), ValueError, "negative"),
        (lambda: adaptive(LIMITED).plan([0], covariance=[[1]]), TypeError, "CertifiedMPC"),
        (lambda: dr.AdaptiveMPC(Clipped()).plan([0], parameters={"w": 1}), TypeError, "parameters"),
        (lambda: adaptive(LIMITED).plan([0], previous=adaptive(LIMITED, 0.2).plan([0])), ValueError, "0.2"),
        (lambda: adaptive(LIMITED).save(Clipped().plan([0])), ValueError, "no account"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
