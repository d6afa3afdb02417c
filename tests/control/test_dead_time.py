"""Plans and rollouts under dead time, against hand-written delay states and a loop with a deque."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
from scipy import stats

import drmpc as dr
from tests.control.delayed import IN_TRANSIT, RAIN, START, Tanks, by_hand, delayed


@pytest.mark.parametrize(
    ("policy", "bend", "solver"),
    [
        ("shared", 0.0, "auto"),
        ("feedback", 0.0, "auto"),
        ("shared", 0.2, "sqp"),
        ("feedback", 0.2, "sqp"),
        ("recourse", 0.2, "sqp"),
        ("shared", 0.2, "ipopt"),
    ],
)
def test_plans_are_those_of_hand_written_delay_states(policy, bend, solver):
    options = {"scenarios": 4, "policy": policy, "solver": solver}
    ours = dr.ScenarioMPC(delayed(bend), RAIN, **options)
    theirs = dr.ScenarioMPC(by_hand(bend), RAIN, **options)
    if policy == "feedback":  # At the same point of linearisation
        gain = ours.plan(START).policy.gain
        theirs = dr.ScenarioMPC(by_hand(bend), RAIN, gain=gain, **options)
    tanks = Tanks(bend)
    plan = reference = None
    for _ in range(4):
        plan = ours.plan(tanks.x, previous=plan)
        reference = theirs.plan([*tanks.x, *tanks.pump, *tanks.valve], previous=reference)
        assert plan.status is dr.Status.SOLVED
        assert plan.cost == pytest.approx(reference.cost, rel=1e-6)
        assert plan.inputs == pytest.approx(reference.inputs, abs=1e-4)
        assert plan.states == pytest.approx(reference.states[:, :2], abs=1e-4)
        assert ours.problem.model.step(plan.x, plan.acting_input) == pytest.approx(tanks.step(plan.u))


@pytest.mark.parametrize("blocks", [None, [1] * 12 + [2, 2]])
def test_a_long_dead_time_gives_the_plan_of_ipopt(blocks):
    problem = delayed(0.5, horizon=16, delay=12, blocks=blocks)
    ours, theirs = (
        dr.ScenarioMPC(problem, RAIN, scenarios=2, solver=name).plan(START) for name in ("sqp", "ipopt")
    )
    assert ours.status is dr.Status.SOLVED
    assert ours.inputs == pytest.approx(theirs.inputs, abs=1e-4)
    assert ours.iterations < 20


def test_the_gain_and_the_riccati_cost_are_those_of_the_delayed_plant():
    A = np.array([[1.2, 0.5, 0], [0, 0, 1], [0, 0, 0]])
    B = np.array([[0.0], [0], [1]])
    P = scipy.linalg.solve_discrete_are(A, B, np.diag([1.0, 0, 0]), [[0.1]])
    K = -np.linalg.solve(0.1 + B.T @ P @ B, B.T @ P @ A)
    problem = dr.ControlProblem(
        dr.Model.linear(1.2, 0.5, 1, delay={"u": 2}),
        3,
        stage_cost=lambda v: (v.x - 1) ** 2 + 0.1 * (v.u + 0.4) ** 2,
        terminal_cost=dr.Riccati(state=[1.0]),  # It is held by u = -0.4, which is left out here.
        past_inputs=[0.3, -0.2],
    )
    deviation = np.array([2.0, 0.3, -0.2]) - [1, -0.4, -0.4]
    for policy in ("shared", "recourse", "feedback"):
        plan = dr.ScenarioMPC(problem, policy=policy).plan([2.0])
        assert plan.cost == pytest.approx(deviation @ P @ deviation)
        assert plan.u == pytest.approx(K @ deviation - 0.4)
    assert plan.policy.gain == pytest.approx(K)
    assert plan.rollout(dr.Uncertainty().draw(problem.model, 1, 3)).costs == pytest.approx([plan.cost])


def test_a_gain_without_dead_time_keeps_its_poles():
    A = np.array([[1.1, 0.3], [0.2, 0.9]])
    gain = np.array([[-0.8, -0.1], [0.1, -0.7]])
    model = dr.Model.linear(A, np.eye(2), delay={"u[0]": 3, "u[1]": 1})
    problem = dr.ControlProblem(model, 6, stage_cost=lambda v: v.x[0] ** 2 + v.u[0] ** 2 + v.u[1] ** 2)
    mpc = dr.ScenarioMPC(problem, policy="feedback", gain=gain)
    whole = mpc.plan([1, 1], previous=mpc.plan([1, 1])).policy.gain
    unit = np.eye(6)
    loop = np.vstack([A @ unit[:2] + unit[[2, 5]], unit[[3, 4]], whole])
    assert np.poly(loop) == pytest.approx([*np.poly(A + gain), 0, 0, 0, 0])


def test_the_reach_counts_the_dead_time():
    problem = delayed(state_bounds={"a": (None, 1), "b": (None, 1), "flow": (None, 1)})
    reach = dict(zip(problem.rows, problem.reach.tolist(), strict=True))
    assert reach == {"supply": 0, "a_upper": 4, "b_upper": 1, "flow_upper": 3}


@pytest.mark.parametrize("policy", ["shared", "feedback"])
def test_a_rollout_is_the_loop_with_a_deque(policy):
    problem = delayed(0.2)
    plan = dr.ScenarioMPC(problem, RAIN, scenarios=3, policy=policy).plan(START)
    draws = dr.Uncertainty(per_step={"rain": stats.norm(0, 0.3)}).draw(problem.model, 5, 8, 1)
    rollout = plan.rollout(draws)
    assert rollout.stepped.results[-3:] == pytest.approx(rollout.margins)
    for sample in range(5):
        tanks = Tanks(0.2)
        cost = 0.0
        before = 0.4
        for step in range(8):
            a, b = tanks.x
            state = np.array([a, b, *tanks.pump, *tanks.valve])
            u = plan.policy.input_at(step, state, problem.input_lower, problem.input_upper)
            assert rollout.states[step + 1, :, sample] == pytest.approx(
                tanks.step(u, draws.per_step[step, 0, sample])
            )
            assert rollout.acting_inputs[step, :, sample] == pytest.approx(tanks.acting)
            margins = [u[0] + u[1] - 0.9, tanks.x[0] - 0.95, tanks.flow - 0.8]
            assert rollout.margins[:, step, sample] == pytest.approx(margins)
            cost += (a - 1) ** 2 + (b - 0.8) ** 2 + 0.1 * (u[0] ** 2 + u[1] ** 2 + tanks.flow**2) + u[2] ** 2
            cost += 0.05 * (u[0] - before) ** 2
            before = u[0]
        assert rollout.costs[sample] == pytest.approx(cost)


def test_a_continuous_plant_has_its_peaks_where_the_delayed_input_puts_them():
    model = dr.Model.continuous(
        lambda v: {"x": v.speed, "speed": v.u - 1e-12 * v.x**3},
        states=["x", "speed"],
        inputs=["u"],
        dt=1.0,
        delay={"u": 2},
    )
    problem = dr.ControlProblem(model, 3, state_bounds={"x": (None, 0)}, past_inputs=[-2.0, 4.0])
    plan = dr.Plan.create(problem, [0.0, 1.0], [-6.0, 9.0, 9.0])
    assert plan.states[:, 0] == pytest.approx([0, 0, 1, 1], abs=1e-8)
    assert plan.peaks(points=1)[0, :, 0] == pytest.approx([0.25, 1, 1.75], abs=1e-8)
    assert model.resampled(0.5).delay == {"u": 4}
    with pytest.raises(ValueError, match="no whole numbers of steps"):
        model.resampled(0.75)


def test_what_was_really_applied_enters_the_history():
    mpc = dr.ScenarioMPC(delayed())
    first = mpc.plan(START)
    assert first.in_transit.tolist() == IN_TRANSIT
    overridden = first.applied([0.7, -0.2, 0.3])
    assert overridden.acting_input.tolist() == [0.5, 0.1, 0.3]
    second = mpc.plan(START, previous=overridden)
    assert second.in_transit.tolist() == [0.2, 0.4, 0.7, -0.2]
    assert mpc.plan(START, guess=second).cost == pytest.approx(second.cost)
    failed = replace(second, status=dr.Status.FAILED, policy=None)
    assert mpc.plan(START, previous=failed).in_transit.tolist() == [0.4, 0.7, 0.7, -0.2]


@pytest.mark.parametrize(("policy", "iterations"), [("shared", None), ("feedback", None), ("feedback", 1)])
def test_a_recovery_is_that_of_hand_written_delay_states(policy, iterations):
    options = {"scenarios": 3, "policy": policy, "max_iterations": iterations}
    mpc = dr.ScenarioMPC(delayed(), RAIN, **options)
    ours = mpc.plan([4.0, 0.2]).recovery
    theirs = dr.ScenarioMPC(by_hand(), RAIN, **options).plan([4.0, 0.2, *IN_TRANSIT]).recovery
    assert ours.u == pytest.approx(theirs.u, abs=1e-5)
    assert ours.cost == pytest.approx(theirs.cost, rel=1e-5)
    assert ours.states == pytest.approx(theirs.states[:, :2], abs=1e-4)
    assert mpc.plan(START, previous=ours).in_transit.tolist() == [0.2, 0.4, *ours.u[:2]]


def test_a_certificate_counts_every_draw_up_to_the_reach():
    problem = dr.ControlProblem(
        dr.Model.linear(1, 1, 1, delay={"u": 3}),
        6,
        stage_cost=lambda v: (v.x - 2) ** 2,
        state_bounds={"x": (None, 1)},
        past_inputs=[0.1, -0.3, 0.2],
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
    safe = dr.CertifiedMPC(
        dr.ScenarioMPC(problem),
        noise,
        ambiguity=dr.KLBall(0.0),
        max_risk=0.1,
        scope="first_step",
        tighten=True,
    )
    plan = safe.plan([0.0])
    true_risk = stats.norm.sf(1, plan.u[0], 0.1 * np.sqrt(4))
    assert 0.01 < true_risk <= plan.certificate.first_step["x_upper"] <= 0.1

    # Feedback takes a draw to the input in the next step, and to an output on it 3 steps later.
    problem = delayed(constraints={}, state_bounds={"piped": (None, 1)})
    mpc = dr.ScenarioMPC(problem, RAIN, scenarios=3, policy="feedback")
    certificate = dr.CertifiedMPC(mpc, RAIN, ambiguity=dr.KLBall(0.01), max_risk=0.3).plan(START).certificate
    assert certificate.draws["piped_upper"].tolist() == [0, 0, 0, 0, 1, 2, 3, 4]


def test_a_policy_is_replayed_on_the_delayed_plant():
    def policy(x):
        return np.array([1 - x[0], 0.5 * x[1], 0.0])

    controller = dr.from_policy(policy, delayed(0.2))
    tanks = Tanks(0.2)
    first = controller.plan(tanks.x)
    second = controller.plan(tanks.step(first.u), previous=first)
    for predicted in second.states[1:]:
        assert predicted == pytest.approx(tanks.step(np.clip(policy(tanks.x), [0, -1, 0], 1)))


def test_what_cannot_be_right_is_refused():
    problem = delayed()
    plan = dr.ScenarioMPC(problem).plan(START)

    class Forgetful:
        def __init__(self):
            self.problem = problem

        def plan(self, x, previous=None):
            return dr.Plan.create(problem, x, np.zeros((8, 3)))

    refusals = {
        "pmup": lambda: dr.Model.linear(1, 1, delay={"pmup": 1}),
        r"delay\['u'\]": lambda: dr.Model.linear(1, 1, delay={"u": -1}),
        "one row for each step": lambda: problem.replace(past_inputs=[1.0, 2.0]),
        "never sees its effect": lambda: dr.ScenarioMPC(problem.replace(horizon=3)),
        "with the delays": lambda: dr.ScenarioMPC(delayed(delay=2)).plan(START, previous=plan),
        "pass acting_input": lambda: problem.margins(START, plan.u, START),
        "no input has a dead time": lambda: dr.TubeMPC(
            problem, RAIN, ambiguity=dr.KLBall(0.01), max_risk=0.1
        ),
        "pass the ControlProblem": lambda: dr.ExtendedKalmanFilter(problem.model, RAIN, {"a": 0.1}),
        "Pass `previous` on": lambda: dr.simulate(Forgetful(), RAIN, x0=START, steps=2, episodes=1),
    }
    for message, attempt in refusals.items():
        with pytest.raises(ValueError, match=message):
            attempt()
