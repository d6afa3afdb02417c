"""Margins with additive noise are calibrated once. Truths are closed forms, or simulations in NumPy."""

import copy
from dataclasses import dataclass, replace

import casadi as ca
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.assurance.certifying.additive import MIXED, PLAN, Varying, margin_flags
from tests.assurance.plants import NOISE, SPREAD, certified, problem

POINT = dr.KLBall(0.0)
LEAST = stats.norm.isf(0.05)


def is_calibrated(certificate):
    """For each step: no other way draws so many samples at a risk of 5%."""
    return (certificate.counts > 100_000).tolist()


def plant(step, horizon=3, **options):
    model = dr.Model.discrete(
        lambda v: {"x": step(v)}, states=["x"], inputs=["u"], parameters={"w": 0.0, "a": 1.0}
    )
    return dr.ControlProblem(
        model,
        horizon,
        stage_cost=lambda v: (v.x - 2) ** 2 + v.u**2 / 100,
        constraints={"wall": lambda v: v.x <= 1},
        **options,
    )


@pytest.mark.parametrize(
    ("step", "varying", "additive"),
    [
        (lambda v: v.a * v.x / 2 - ca.sin(v.u) + 2 * ca.exp(v.w), False, [True, True, True]),
        (lambda v: v.a * v.x + v.u + v.w, True, [True, False, False]),
        (lambda v: ca.sin(v.x) + v.u + v.w, False, [True, False, False]),
        (lambda v: v.x + v.u + v.a * v.w, True, [False] * 3),
        (lambda v: v.x + v.u * v.w, False, [False] * 3),
        (lambda v: v.x + v.u / (1 + v.w), False, [False] * 3),
        (lambda v: v.x + (v.w > v.u), False, [False] * 3),
        (lambda v: ca.fmax(v.x + v.u + v.w, 0), False, [False] * 3),
    ],
)
def test_which_margins_are_additive(step, varying, additive):
    flags = margin_flags(plant(step), NOISE, Varying(np.array([True]), np.array([False, varying])), 3, PLAN)
    assert (flags[0] & MIXED == 0).tolist() == additive


@pytest.mark.parametrize(
    ("ambiguity", "needed"),
    [
        (POINT, [LEAST] * 3),
        (dr.TotalVariationBall(0.01), stats.norm.isf(0.05 - 1 + 0.99 ** np.arange(1, 4))),
        (dr.MMDBall(0.01), [2.315] * 3),  # The worst quantile around a fine grid of the normal distribution
    ],
)
def test_the_back_off_is_just_above_what_the_set_needs(ambiguity, needed):
    plan = certified(ambiguity=ambiguity).plan([0.0])
    above = plan.backoff["wall"] / (SPREAD * np.sqrt([1, 2, 3])) - needed
    assert plan.verdict == "met"
    assert above.min() > 0
    assert above.max() < 0.06


def test_figures_follow_the_closed_form_at_every_level_whichever_plan_came_first():
    safe = certified(ambiguity=POINT, tighten=False)
    for level in (3.0, 1.7, 0.0, -1.0):
        plan = dr.Plan.create(safe.problem, [0.0], [1 - level * SPREAD, 0, 0])
        risk = safe.certify(plan).risk["wall"]
        truth = stats.norm.sf(level / np.sqrt([1, 2, 3]))
        assert (truth < risk).all()
        assert (risk < truth + 0.035).all()
    np.testing.assert_array_equal(safe.replace().certify(plan).risk["wall"], risk)


def test_holds_keeps_its_confidence_although_the_plan_leans_on_every_entry():
    """Each of 8 independent entries is set at its own calibrated level, from rows that the scenarios use too."""
    memoryless = plant(lambda v: v.u + v.w, horizon=8, terminal_cost=lambda v: (v.x - 2) ** 2)
    false = 0
    for seed in range(60):
        rows = dr.Uncertainty(per_step={"w": np.random.default_rng(seed).normal(size=(100, 8))})
        mpc = dr.ScenarioMPC(memoryless, rows, scenarios=2)
        plan = certified(mpc, rows, ambiguity=POINT, max_risk=0.2, confidence=0.7).plan([0.0])
        assert (plan.verdict, plan.certificate.samples) == ("met", 100)
        false += stats.norm.sf(1 - plan.inputs).max() > 0.2
    assert 0 < false <= 0.3 * 60


def test_recorded_rows_are_not_split_and_what_needs_others_is_refused_by_name():
    values = np.random.default_rng(0).normal(0, SPREAD, 500)
    rows = dr.Uncertainty(per_step={"w": values})
    safe = certified(dr.ScenarioMPC(problem(1)), rows, ambiguity=POINT)
    plan = safe.plan([0.0])
    above = max(count for count in range(25) if stats.binom.cdf(count, 500, 0.05) <= 0.8 * 0.05)
    assert plan.backoff["wall"][0] == pytest.approx(np.sort(values)[-1 - above], abs=0.01 * SPREAD)
    assert safe.certify(plan).holds
    assert plan.certificate.largest_radius() < 1e-3
    assert "Every recorded row" in repr(plan.certificate)
    with pytest.raises(ValueError, match="samples=5000"):
        safe.plan([0.0], previous=plan, covariance=[[0.01]])
    with pytest.raises(ValueError, match="samples=5000"):
        dr.audit(safe, rows, x0=[0.0], steps=2, ambiguity=POINT, max_risk=0.05, progress=False)


@pytest.mark.parametrize(("ceiling", "ambiguity"), [(0.3, POINT), (0.507, dr.TotalVariationBall(0.04))])
def test_recorded_rows_still_show_a_violation_between_the_instants(ceiling, ambiguity):
    """A ball is thrown to a height of 0.5, and is back at the end of the step. 3% pass 0.507, and 7% with outliers."""
    model = dr.Model.linear(
        [[0, 1], [0, 0]], [0, 1], [0, 1], continuous=True, dt=2, states=["height", "speed"]
    )
    thrown = dr.ControlProblem(
        model, 1, state_bounds={"height": (None, ceiling)}, input_bounds={"u": (-1, -1)}
    )
    rows = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.01, 500)})
    plan = certified(dr.ScenarioMPC(thrown), rows, ambiguity=ambiguity).plan([0.0, 1.0])
    assert (plan.verdict, plan.certificate.samples) == ("met", 500)
    assert plan.certificate.between["height_upper"][0] == 1
    assert "between the sampling instants" in plan.verdict.reason


def test_a_run_on_all_rows_follows_a_parameter_that_begins_to_scale_the_noise():
    rows = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, SPREAD, 1000)})
    mpc = dr.ScenarioMPC(plant(lambda v: v.x + v.u + v.a * v.w, horizon=2))
    safe = certified(mpc, rows, ambiguity=POINT)
    first = safe.plan([0.0])
    rough = safe.plan([0.0], previous=first, parameters={"a": 3.0})
    assert rough.verdict == "met"
    assert 1 - rough.u[0] == pytest.approx(3 * (1 - first.u[0]), rel=1e-3)
    assert safe.certify(rough).holds
    assert safe.plan([0.0], previous=rough).u == pytest.approx(first.u, abs=1e-3)


def test_a_run_on_all_rows_goes_on_when_more_are_recorded():
    values = np.random.default_rng(0).normal(0, SPREAD, 510)
    safe = certified(
        dr.ScenarioMPC(problem(1)), dr.Uncertainty(per_step={"w": values[:500]}), ambiguity=POINT
    )
    later = safe.replace(uncertainty=dr.Uncertainty(per_step={"w": values}))
    plan = later.plan([0.0], previous=safe.plan([0.0]))
    assert (plan.verdict, plan.certificate.samples) == ("met", 510)


@pytest.mark.parametrize("barrier", [lambda x: 1 / (x**2 + 1e-18), lambda x: ca.exp(200 * (x - 0.5) ** 2)])
@pytest.mark.parametrize("is_rare", [True, False])
def test_noise_is_not_lost_in_the_round_off_of_a_term_that_is_huge_at_other_states(barrier, is_rare):
    rng = np.random.default_rng(0)
    values = 0.2 * (rng.random(2000) < 0.1) if is_rare else rng.normal(0, SPREAD, 2000)
    steep = plant(lambda v: v.u + barrier(v.x) + v.w, horizon=1, terminal_cost=lambda v: (v.x - 2) ** 2)
    plan = certified(dr.ScenarioMPC(steep), dr.Uncertainty(per_step={"w": values}), ambiguity=POINT).plan(
        [0.5]
    )
    assert plan.verdict == "met"
    assert np.mean(plan.u[0] + float(barrier(0.5)) + values > 1 + 1e-8) <= 0.05


def test_each_gain_is_calibrated_on_samples_of_its_own():
    """A gain may follow from back-offs that an earlier calibration set. The first step does not depend on it."""
    safe = certified(dr.ScenarioMPC(problem(2, reach=np.inf)), ambiguity=POINT, tighten=False)
    plan = dr.Plan.create(safe.problem, [0.8], np.zeros(2))
    policies = (dr.Policy(plan.inputs, np.array([[gain]]), np.zeros((2, 1))) for gain in (-0.5, -1.0))
    first, second = (safe.certify(replace(plan, policy=policy)).overshoot["wall"][0] for policy in policies)
    assert first != second


def test_rows_are_split_unless_they_calibrate_every_entry():
    rows = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, SPREAD, (600, 3))})
    mpc = dr.ScenarioMPC(plant(lambda v: ca.sin(v.x) + v.u + v.w))
    assert certified(mpc, rows, ambiguity=POINT).plan([0.0]).certificate.samples == 300


def test_a_known_parameter_that_scales_the_noise_is_not_taken_for_a_constant():
    safe = certified(dr.ScenarioMPC(plant(lambda v: v.x + v.u + v.a * v.w, horizon=2)), ambiguity=POINT)
    assert is_calibrated(safe.plan([0.0]).certificate) == [True, True]
    rough = safe.plan([0.0], parameters={"a": 3.0})
    assert is_calibrated(rough.certificate) == [False, False]
    assert (1 - rough.u[0]) / (3 * SPREAD) > LEAST


@pytest.mark.parametrize(("reach", "calibrated"), [(np.inf, True), (5.0, True), (0.02, False)])
def test_a_feedback_is_calibrated_only_as_far_as_it_cannot_saturate(reach, calibrated):
    safe = certified(dr.ScenarioMPC(problem(reach=reach)), ambiguity=POINT, tighten=False)
    plan = dr.Plan.create(safe.problem, [0.8], np.zeros(3))
    plan = replace(plan, policy=dr.Policy(plan.inputs, np.array([[-1.0]]), np.full((3, 1), 0.8)))
    certificate = safe.certify(plan)
    assert is_calibrated(certificate) == [True, calibrated, calibrated]
    errors = np.zeros(200_000)
    for noise, risk in zip(
        np.random.default_rng(0).normal(0, SPREAD, (3, 200_000)), certificate.risk["wall"], strict=True
    ):
        errors += np.clip(-errors, -reach, reach) + noise
        assert 0 < risk - np.mean(errors > 0.2) < 0.02


def test_a_gain_that_changes_from_plan_to_plan_is_not_calibrated_again_and_again():
    class Changing:
        problem = problem()

        def plan(self, x, *, previous=None):
            plan = dr.Plan.create(self.problem, x, np.zeros(3), previous=previous)
            gain = np.array([[-1 / (1 + plan.step)]])
            return replace(plan, policy=dr.Policy(plan.inputs, gain, np.zeros((3, 1))))

    safe = certified(Changing(), ambiguity=POINT, tighten=False)
    assert is_calibrated(safe.plan([0.0], previous=safe.plan([0.0])).certificate) == [True, False, False]


@pytest.mark.parametrize("declared", [False, True])
def test_a_set_of_ones_own_is_calibrated_if_it_says_that_it_follows_offsets(declared):
    @dataclass(frozen=True)
    class Own(dr.AmbiguitySet):
        follows_offsets = declared

        def solve(self, samples, loss, support, slack=0.0):
            return dr.MMDBall(0.01).solve(samples, loss, support, slack)

        def clearance(self, spread, risk):
            return 2 * spread

    plan = certified(dr.ScenarioMPC(problem(1)), ambiguity=Own()).plan([0.0])
    assert (plan.verdict, is_calibrated(plan.certificate)) == ("met", [declared])
    assert 0 < plan.backoff["wall"][0] / SPREAD - 2.315 < (0.06 if declared else 0.25)


def test_a_risk_under_the_floor_is_named_and_the_certificate_can_be_copied():
    plan = certified(dr.ScenarioMPC(problem(1)), max_risk=0.01).plan([0.0])
    assert plan.verdict == "floor"
    assert plan.certificate.floor == pytest.approx(0.021, abs=0.003)
    assert "KLBall" in plan.verdict.reason
    assert copy.deepcopy(plan.certificate).joint == plan.certificate.joint
