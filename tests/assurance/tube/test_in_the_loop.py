"""The tube in the loop with a plant that NumPy simulates, against closed forms and counts."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.assurance.tube.nominal import NominalProgram

ASKED = {"ambiguity": dr.MMDBall(0.01), "max_risk": 0.05}
CART_A = np.array([[1, 0.2], [0, 1]])
CART_B = np.array([0.02, 0.2])
GUST = 0.2


def scalar(pole, *, target=0.0, limit=3.0, most_input=1.0):
    """x⁺ = pole · x + u + w."""
    return dr.ControlProblem(
        dr.Model.linear(pole, 1.0, 1.0),
        8,
        stage_cost=lambda v: (v.x - target) ** 2 + v.u**2,
        state_bounds={"x": (-limit, limit)},
        input_bounds={"u": (-most_input, most_input)},
    )


def noise(spread):
    return dr.Uncertainty(per_step={"w": stats.norm(0, spread)})


def run(controller, transition, effect, x, disturbances):
    """The plans that were applied, and the state after each."""
    plans = []
    states = []
    for w in disturbances:
        plan = controller.plan(x, previous=plans[-1] if plans else None)
        plans.append(plan if plan.solved else plan.recovery)
        x = np.dot(transition, x) + effect * (plans[-1].u[0] + w)
        states.append(x)
    return plans, np.array(states)


def in_first_tube(plan):
    nominal_plan = plan.memory.nominal_plan
    return nominal_plan is not None and nominal_plan.step == plan.step


@pytest.fixture(scope="module")
def unstable():
    return dr.TubeMPC(scalar(1.2), noise(0.02), steps=40, samples=2000, **ASKED)


@pytest.fixture(scope="module")
def cart():
    model = dr.Model.continuous(
        lambda v: {"position": v.speed, "speed": v.force + v.gust},
        states=["position", "speed"],
        inputs=["force"],
        parameters={"gust": 0.0},
        dt=0.2,
    )
    problem = dr.ControlProblem(
        model,
        8,
        stage_cost=lambda v: (v.position - 2) ** 2 + 0.01 * v.force**2,
        constraints={"wall": lambda v: v.position <= 1},
        input_bounds={"force": (-3, 3)},
        state_bounds={"position": (-5, None), "speed": (-2, 2)},
    )
    gusts = dr.Uncertainty(per_step={"gust": stats.norm(0, GUST)})
    return dr.TubeMPC(problem, gusts, ambiguity=dr.KLBall(0.0005), max_risk=0.05, steps=60)


@pytest.mark.parametrize("outlier", [0.1, 0.3, -2.0, 2.9, 3.3, -4.9])
def test_an_unstable_plant_comes_back_from_any_outlier_that_the_inputs_can_hold(unstable, outlier):
    """|u| ≤ 1 holds x⁺ = 1.2 x + u for |x| < 5."""
    plans, states = run(unstable, 1.2, 1.0, np.zeros(1), np.where(np.arange(36) == 2, outlier, 0.0))
    assert abs(states[-1, 0]) < 1e-3
    assert plans[-1].verdict == "met"
    for plan, following in zip(plans[3:], states[3:, 0], strict=True):
        clearance = (3 - abs(following)) / 0.02
        assert clearance > stats.norm.isf(0.05) if plan.verdict == "met" else clearance < 4


def test_a_lasting_disturbance_beyond_the_reserve_is_held_as_plain_mpc_holds_it(unstable):
    _, states = run(unstable, 1.2, 1.0, np.zeros(1), np.full(25, 0.5))
    _, plain = run(dr.ScenarioMPC(unstable.problem), 1.2, 1.0, np.zeros(1), np.full(25, 0.5))
    assert unstable.reserve[0] < 0.1
    assert states == pytest.approx(plain, abs=0.01)


def test_a_new_tube_has_the_whole_input_range(unstable):
    plan = unstable.plan([2.5], previous=unstable.plan([0.0]))
    assert plan.memory.nominal_plan.step == 0
    assert plan.u == pytest.approx([-1.0])


def test_a_state_far_past_the_wall_is_certain_to_violate(cart):
    plan = cart.plan([50.0, 10.0], previous=cart.plan([0.0, 0.0]))
    assert (plan.verdict, plan.certificate) == ("no plan", None)
    assert plan.recovery.verdict != "met"
    assert plan.recovery.certificate.first_step["wall"] == 1
    assert plan.recovery.u == pytest.approx([-3.0])


@pytest.mark.parametrize("outliers", [0.0, 0.15])
def test_each_figure_covers_the_true_risk_given_the_state(cart, outliers):
    rng = np.random.default_rng(0)
    gusts = GUST * (rng.normal(size=60) + (rng.random(60) < outliers) * rng.uniform(3, 25, 60))
    plans, _ = run(cart, CART_A, CART_B, np.array([0.5, 0.0]), gusts)
    expected = np.array([CART_A[0] @ plan.x + CART_B[0] * plan.u[0] for plan in plans])
    drift = np.sqrt(2 * cart.ambiguity.radius)
    truth = stats.norm.sf((1 - expected) / (CART_B[0] * GUST) - drift)
    figures = np.array([plan.certificate.first_step["wall"] for plan in plans])
    is_met = np.array([plan.verdict == "met" for plan in plans])
    assert (figures < truth).sum() <= 1
    assert figures == pytest.approx(truth, abs=0.04)
    assert 0.005 < truth[is_met].max() <= 0.05
    assert is_met.all() == (not outliers)


def test_a_usual_run_solves_one_qp_at_each_step(cart, monkeypatch):
    calls = []
    solve = NominalProgram.solve
    monkeypatch.setattr(NominalProgram, "solve", lambda *arguments: calls.append(1) or solve(*arguments))
    plans, _ = run(cart, CART_A, CART_B, np.array([0.5, 0.0]), np.random.default_rng(1).normal(0, GUST, 40))
    assert len(calls) == 40
    assert all(map(in_first_tube, plans))


def test_a_continuous_plant_shows_the_risk_between_instants(cart):
    """Even at full force the cart needs 0.2² / 6 to stop, so it turns past the wall and within the step."""
    plan = cart.plan([0.998, 0.2])
    assert plan.verdict == "met"
    assert plan.certificate.between["wall"][0] > 0.99
    assert "between the sampling instants" in plan.verdict.reason


def test_the_certificate_of_a_run_counts_the_restarts():
    """The reserve is too small for this noise, so many tubes end, although the state keeps far from its limits."""
    problem = scalar(1.5, limit=50.0)
    tube = dr.TubeMPC(problem, noise(0.45), ambiguity=dr.KLBall(0.0), max_risk=0.9, steps=5, samples=1000)
    rng = np.random.default_rng(0)
    runs = [run(tube, 1.5, 1.0, np.zeros(1), rng.normal(0, 0.45, 5))[0] for _ in range(60)]
    ended = np.mean([[not in_first_tube(plan) for plan in plans] for plans in runs], axis=0)

    # With u = sat(K e) and a reserve of 0.6, the error cannot come back from beyond 0.6 / (1.5 − 1).
    errors = np.zeros(100_000)
    is_lost = np.zeros(len(errors), bool)
    truth = []
    for _ in range(5):
        is_lost |= np.abs(errors) >= 1.2
        truth.append(is_lost.mean())
        errors = (
            1.5 * errors + np.clip(tube.gain[0, 0] * errors, -0.6, 0.6) + rng.normal(0, 0.45, len(errors))
        )
    assert truth[-1] > 0.08
    assert ended == pytest.approx(truth, abs=0.1)
    assert (tube.certificate.risk["x_upper"] >= truth).all()


def test_a_ball_on_each_draw_composes_over_a_run_but_not_in_a_plan():
    options = {"ambiguity": dr.TotalVariationBall(0.007), "max_risk": 0.05, "steps": 12}
    tube = dr.TubeMPC(scalar(1.0), noise(0.1), **options)
    any_outlier = 1 - 0.993 ** np.arange(1, 13)
    assert (tube.certificate.risk["x_upper"] >= any_outlier).all()
    # Outliers alone pass 5% at step 8, and leave step 7 too little room for the sampling error.
    assert set(range(8, 13)) <= set(tube.certificate.exceeded["x_upper"]) <= set(range(7, 13))
    assert "met at steps 1 to 6" in tube.certificate.floor_advice
    plans, _ = run(tube, 1.0, 1.0, np.zeros(1), np.zeros(12))
    assert plans[-1].verdict == "met"
    assert dr.TubeMPC(scalar(1.0), noise(0.1), space="margin", **options).certificate.holds


def test_with_dead_time_the_figures_start_at_the_reach():
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.held + v.w, "held": v.u},
        states=["x", "held"],
        inputs=["u"],
        parameters={"w": 0.0},
    )
    problem = dr.ControlProblem(
        model,
        5,
        stage_cost=lambda v: (v.x - 2) ** 2 + 0.01 * v.u**2,
        state_bounds={"x": (-5, 1)},
        input_bounds={"u": (-2, 2)},
    )
    tube = dr.TubeMPC(problem, noise(0.1), ambiguity=dr.KLBall(0.0), max_risk=0.05, steps=6)
    assert tube.certificate.steps["x_upper"].tolist() == [2, 3, 4, 5, 6]

    first = tube.plan([0.9, 0.3])
    second = tube.plan(first.states[1] + [0.15, 0.0], previous=first)
    for plan in (first, second):
        truth = stats.norm.sf(1, plan.x.sum() + plan.u[0], 0.1 * np.sqrt(2))
        assert 0.01 < truth <= plan.certificate.first_step["x_upper"] <= 0.05
    assert "'x_upper' at step 1" in first.verdict.reason


@pytest.mark.parametrize("kind", ["constant", "per_step"])
def test_a_lasting_draw_gives_a_figure_for_the_run_and_none_for_a_plan(kind):
    rng = np.random.default_rng(0)
    biases = rng.normal(0, 0.05, 3000)
    source = stats.norm(0, 0.05) if kind == "constant" else np.tile(biases[:, None, None], (1, 6, 1))
    problem = scalar(1.0, target=5.0, limit=1.0)
    uncertainty = dr.Uncertainty(**{kind: {"w": source}})
    tube = dr.TubeMPC(problem, uncertainty, ambiguity=dr.KLBall(0.0), max_risk=0.1, steps=6, samples=1500)

    # The error grows with the bias, so no smaller bias violates if this one does not.
    bias = stats.norm.isf(tube.certificate.risk["x_upper"][-1], 0, 0.05)
    plans, states = run(tube, 1.0, 1.0, np.array([0.5]), np.full(6, bias))
    assert 0.95 < states[-1, 0] <= 1
    assert all(plan.certificate is None and plan.verdict is None for plan in plans)


def test_recorded_rows_that_size_the_tube_never_certify_its_plans():
    recorded = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.1, 4000)})
    tube = dr.TubeMPC(
        scalar(1.0, target=5.0, limit=1.0), recorded, ambiguity=dr.KLBall(0.0), max_risk=0.1, steps=4
    )
    plan = tube.plan([0.7])
    assert plan.certificate.samples == 2000
    assert stats.norm.sf(1, 0.7 + plan.u[0], 0.1) <= plan.certificate.first_step["x_upper"] <= 0.1
