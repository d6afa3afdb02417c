import cloudpickle
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from benchmarks.risk.moment_programs import normal_quantiles
from models import van_der_pol
from tests.assurance.plants import BALL, MODEL, NOISE, SPREAD, certified, problem


def true_risks(plan, ambiguity):
    means = plan.x[0] + np.cumsum(plan.inputs[:, 0]) - 1
    margins = [mean + SPREAD * np.sqrt(step) * normal_quantiles(4000) for step, mean in enumerate(means, 1)]
    return np.array([dr.worst_case_probability(margin, ambiguity).lower for margin in margins])


def test_without_tightening_the_plan_is_untouched():
    mpc = dr.ScenarioMPC(problem(), NOISE, scenarios=5, seed=0)
    plan = certified(mpc, tighten=False).plan([0.0])
    np.testing.assert_array_equal(plan.inputs, mpc.plan([0.0]).inputs)
    assert plan.verdict == "exceeded"
    assert "tighten=True" in str(plan.verdict)
    assert (plan.certificate.risk["wall"] >= true_risks(plan, BALL)).all()
    assert not plan.backoff["wall"].any()


@pytest.mark.parametrize(
    ("ambiguity", "options"),
    [
        (BALL, {}),
        (BALL, {"confidence": None}),
        (dr.MMDBall(0.005, dr.GaussianKernel(0.1)), {}),
        (dr.WassersteinBall(0.02, relative=True), {}),
        (dr.WassersteinBall(0.01, order=2), {}),
        (dr.KLBall(0.01), {"space": "margin"}),
        (dr.TotalVariationBall(0.01), {"space": "margin"}),
        (dr.MomentSet(), {"confidence": None}),
    ],
    ids=repr,
)
def test_tightening_meets_the_risk_without_much_to_spare(ambiguity, options):
    plan = certified(ambiguity=ambiguity, **options).plan([0.0])
    assert plan.verdict == "met"
    assert plan.certificate.holds
    risks = true_risks(plan, ambiguity)
    assert (risks <= 0.05).all()
    assert (risks >= 0.022).all()
    np.testing.assert_allclose(np.cumsum(plan.inputs[:, 0]), 1 - plan.backoff["wall"], atol=1e-7)


def test_back_offs_relax_when_the_risk_falls():
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.u + v.gain * v.w},
        states=["x"],
        inputs=["u"],
        parameters={"w": 0.0, "gain": 1.0},
    )
    safe = certified(dr.ScenarioMPC(problem().replace(model=model)))
    rough = safe.plan([0.0])
    calm = safe.plan([0.0], previous=rough, parameters={"gain": 0.25})
    assert calm.verdict == "met"
    np.testing.assert_allclose(calm.backoff["wall"], rough.backoff["wall"] / 4, rtol=0.08)


def test_the_same_arguments_give_the_same_plan_in_any_copy():
    safe = certified()
    first = safe.plan([0.0])
    second = safe.plan([0.3], previous=first)
    safe.plan([-4.0], previous=second)
    for controller in (safe, cloudpickle.loads(cloudpickle.dumps(safe))):
        again = controller.plan([0.3], previous=first)
        np.testing.assert_array_equal(again.inputs, second.inputs)
        np.testing.assert_array_equal(again.certificate.risk["wall"], second.certificate.risk["wall"])
    assert cloudpickle.loads(cloudpickle.dumps(second.verdict)) == "met"


def test_an_infeasible_start_gives_a_status_and_no_certificate():
    plan = certified().plan([10.0])
    assert (plan.status, plan.certificate, plan.verdict) == (dr.Status.INFEASIBLE, None, "no plan")
    with pytest.raises(dr.SolverError, match="wall"):
        _ = plan.u
    assert certified().plan([0.0], previous=plan).verdict == "met"


def test_a_risk_under_the_floor_is_named_and_the_back_off_stays_bounded():
    safe = certified(max_risk=0.01)
    plan = None
    for _ in range(5):
        plan = safe.plan([0.0], previous=plan)
    assert plan.verdict == "floor"
    assert "radius" in plan.verdict.reason
    usual = certified().plan([0.0]).backoff["wall"]
    assert (plan.backoff["wall"] >= usual).all()
    assert (plan.backoff["wall"] < 2 * usual).all()


def test_when_late_steps_cannot_be_met_the_early_ones_are():
    plan = certified(dr.ScenarioMPC(problem(8, ground=lambda v: v.x >= -0.1))).plan([0.5])
    assert plan.verdict == "infeasible"
    assert max(plan.certificate.risk[name][:3].max() for name in ("wall", "ground")) <= 0.05
    assert plan.certificate.worst[1] > 3


def test_when_the_first_step_cannot_be_met_the_later_ones_are():
    plan = certified(dr.ScenarioMPC(problem(reach=0.25))).plan([1.1])
    assert plan.verdict == "infeasible"
    assert plan.u[0] < -0.22
    assert (plan.certificate.risk["wall"][1:] <= 0.05).all()


def test_a_back_off_that_is_not_followed_has_no_effect():
    soft = dr.ScenarioMPC(problem(wall=dr.Constraint(lambda v: v.x <= 1, soft=1e-3)))
    policy = dr.from_policy(lambda x: 1 - x, problem())
    assert certified(soft).plan([0.0]).verdict == "no effect"
    assert certified(policy, samples=500).plan([0.0]).verdict == "no effect"


@pytest.mark.parametrize(
    "ambiguity", [BALL, dr.MMDBall(0.01, dr.GaussianKernel(0.1)), dr.WassersteinBall(0.001)], ids=repr
)
def test_an_active_constraint_without_uncertainty_has_no_risk(ambiguity):
    plan = certified(dr.ScenarioMPC(problem(effort=lambda v: v.u**2 <= 0.09)), ambiguity=ambiguity).plan(
        [-3.0]
    )
    assert plan.u[0] == pytest.approx(0.3)
    assert plan.verdict == "met"
    assert not plan.certificate.risk["effort"].any()
    assert not plan.backoff["effort"].any()


def test_a_rare_disturbance_that_was_never_drawn_is_not_taken_for_certainty():
    rare = dr.Uncertainty(per_step={"w": lambda rng, count: 1.0 * (rng.random(count) < 1e-9)})
    certificate = certified(uncertainty=rare, tighten=False).plan([0.0]).certificate
    assert not certificate.empirical["wall"].any()
    assert (certificate.risk["wall"] > 0.01).all()


def test_a_large_limit_does_not_hide_a_small_spread():
    far = problem(wall=lambda v: v.x <= 1e8).replace(stage_cost=None, terminal_cost=None)
    plan = certified(dr.from_policy(lambda x: 0.0, far, scope="first_step"), tighten=False).plan([1e8])
    assert plan.certificate.empirical["wall"][0] == pytest.approx(0.5, abs=0.03)


def test_diverging_rollouts_are_violations():
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.u + (v.w + 0.15) ** 0.5}, states=["x"], inputs=["u"], parameters={"w": 0.0}
    )
    plan = certified(dr.ScenarioMPC(problem(1).replace(model=model))).plan([0.0])
    assert plan.certificate.empirical["wall"][0] >= stats.norm.cdf(-1.5) - 0.01
    assert "diverged" in plan.verdict.reason


def test_first_step_scope_gives_every_step_the_first_back_off():
    plan = certified(scope="first_step").plan([0.0])
    assert (plan.verdict, plan.certificate.scope, plan.certificate.risk["wall"].shape) == (
        "met",
        "first_step",
        (1,),
    )
    assert np.ptp(plan.backoff["wall"]) == 0
    assert true_risks(plan, BALL)[0] <= 0.05


def test_any_object_with_a_problem_and_a_plan_is_certified():
    class Still:
        problem = problem()

        def plan(self, x, *, previous=None):
            return dr.Plan.create(self.problem, x, np.zeros((3, 1)), previous=previous)

    assert certified(Still(), tighten=False).plan([0.0]).verdict == "met"
    with pytest.raises(TypeError, match="backoff"):
        certified(Still())


def test_the_ball_on_the_state():
    plant = van_der_pol.problem(4)
    noise = van_der_pol.uncertainty()
    plant = plant.replace(
        constraints={
            "wall": lambda v: v.position <= 1.5,
            "ring": lambda v: v.position**2 + v.velocity**2 / 100 <= 4,
        }
    )
    mpc = dr.ScenarioMPC(plant, noise, scenarios=20, seed=0)
    options = {"samples": 300, "confidence": None, "tighten": False, "max_risk": 0.1}
    on_state, on_margin = (
        certified(mpc, noise, space=space, **options).plan([0.5, 0]).certificate
        for space in ("state", "margin")
    )
    np.testing.assert_array_equal(on_state.empirical["wall"], on_margin.empirical["wall"])
    for name in ("wall", "ring"):  # A kernel on the plane sees thinner mass than one on a line through it.
        assert (on_margin.risk[name] - 0.01 < on_state.risk[name]).all()
        assert (on_state.risk[name] < on_margin.risk[name] + 0.04).all()


def test_tightening_with_the_ball_on_the_state():
    plan = certified(
        dr.ScenarioMPC(problem(1, wall=lambda v: v.x + v.x**3 <= 2)),
        space="state",
        samples=2000,
        max_risk=0.1,
    ).plan([0.0])
    assert plan.verdict == "met"
    assert 0.04 < true_risks(plan, BALL)[0] <= 0.1


def test_the_radius_that_covers_a_shift_of_the_uncertainty():
    safe = certified(ambiguity=dr.WassersteinBall(0, order=2))
    wider = dr.Uncertainty(per_step={"w": stats.norm(0, 2 * SPREAD)})
    assert safe.covering_radius(safe.plan([0.0]), wider) == pytest.approx(SPREAD * np.sqrt(3), rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_risk": 5}, "max_risk"),
        ({"max_risk": {"wal": 0.05}}, "Did you mean 'wall'"),
        ({"ambiguity": 0.01}, "ambiguity must be"),
        ({"samples": 10**12}, "samples is limited"),
        ({"scope": "first"}, "first_step"),
        ({"uncertainty": dr.Uncertainty(per_step={"ww": stats.norm()})}, "Did you mean 'w'"),
        ({"uncertainty": None}, "uncertainty must be"),
        (
            {"controller": dr.ScenarioMPC(dr.ControlProblem(MODEL, horizon=2, stage_cost=lambda v: v.u**2))},
            "no constraint",
        ),
        (
            {"controller": dr.ScenarioMPC(problem(effort=lambda v: v.u <= 1)), "space": "state"},
            "'effort' involves an input",
        ),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        certified(**options)


def test_steps_at_which_a_constraint_is_not_imposed_get_no_figure():
    late = problem(wall=dr.Constraint(lambda v: v.x <= 1, terminal=True), ground=lambda v: v.x >= -9)
    certificate = certified(dr.ScenarioMPC(late), tighten=False).plan([0.0]).certificate
    assert (certificate.steps["wall"].tolist(), list(certificate.first_step)) == ([3], ["ground"])
    assert certificate.worst == ("wall", 3, certificate.risk["wall"][0])
    assert certificate.floor < 0.03 < 0.5 < certificate.joint
