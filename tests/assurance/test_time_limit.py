"""Steps under a time limit, on a clock that only the rollouts move."""

import time
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import drmpc as dr
from drmpc.assurance.certifying.certifier import Certifier
from drmpc.risk.certificates.margin_table import ONLY_ENTRY, MarginTable
from drmpc.risk.certificates.sequential import Looks, sequential_figures
from tests.assurance.plants import NOISE, SPREAD, certified, problem

POINT = dr.KLBall(0)
# The support keeps margins from being calibrated, so that each step samples.
SAMPLED = {"ambiguity": POINT, "support": dr.Box(-100, 100)}


@dataclass
class Clock:
    now: float
    per_sample: float = 1e-6
    per_recorded_row: float = 0.0  # More for the rows that certify


@pytest.fixture
def clock(monkeypatch):
    clock = Clock(time.perf_counter() + 1e6)  # Far ahead, so that no solver finds its time up
    observe = Certifier.observe_within

    def costly(certifier, plan, samples, fit_limits, **options):
        is_certifying = samples.seed[:1] == (7_000_003,)
        clock.now += samples.draws.count * (clock.per_sample + is_certifying * clock.per_recorded_row)
        return observe(certifier, plan, samples, fit_limits, **options)

    def read():
        clock.now += 1e-8
        return clock.now

    monkeypatch.setattr(Certifier, "observe_within", costly)
    monkeypatch.setattr(time, "perf_counter", read)
    monkeypatch.setattr(time, "thread_time", read)
    return clock


def run(safe, clock, steps=6, x=0.5, previous=None):
    """Each plan of an undisturbed loop, and the longest time that one took."""
    plans = []
    longest = 0.0
    for _ in range(steps):
        began = clock.now
        previous = safe.plan([x], previous=previous)
        longest = max(longest, clock.now - began)
        plans.append(previous)
        x += previous.u[0]
    return plans, longest


def true_risk(plan):
    means = plan.x + np.cumsum(plan.inputs)
    return stats.norm.sf(1, means, SPREAD * np.sqrt(np.arange(1, len(means) + 1)))


@pytest.mark.parametrize("tighten", [True, False])
def test_less_time_gives_fewer_samples_and_a_looser_certificate_that_is_true(clock, tighten):
    counts = []
    slacks = []
    for limit in (0.2, 4e-3, 1.4e-3):
        safe = certified(time_limit=limit, confidence=0.999, tighten=tighten, **SAMPLED)
        safe.prepare([0.5])
        plans, longest = run(safe, clock)
        assert longest <= limit
        slack = np.array([plan.certificate.risk["wall"] - true_risk(plan) for plan in plans])
        assert (slack > 0).all()
        assert [plan.verdict for plan in plans].count("met" if tighten else "exceeded") >= 5
        counts.append(plans[-1].certificate.counts.max())
        slacks.append(slack.mean())
    assert counts[0] > counts[1] > counts[2] > 0
    assert slacks[0] < min(slacks[1:])
    assert any("fewer samples" in note for note in plans[-1].certificate.notes)


def test_with_no_time_to_sample_the_risk_is_one_and_the_prepared_back_offs_stay(clock):
    safe = certified(time_limit=1e-5, **SAMPLED)
    prepared = safe.prepare([0.5])
    plans, longest = run(safe, clock)
    assert prepared.verdict == "met"
    assert longest <= 1e-5
    for plan in plans:
        assert plan.verdict == "out of time"
        assert plan.certificate.risk["wall"].tolist() == [1, 1, 1]
        assert plan.certificate.joint == 1
        assert (true_risk(plan) < 0.05).all()
    assert "no time to sample" in " ".join(str(plan.certificate).split())
    assert plan.certificate.to_dict()["samples"] == 0
    assert safe.certify(plan).risk["wall"].max() < 0.06


def test_a_machine_that_slows_down_and_recovers_is_followed(clock):
    safe = certified(time_limit=0.01, **SAMPLED)
    safe.prepare([0.5])
    usual = run(safe, clock)[0][-1].certificate.samples
    clock.per_sample *= 4
    run(safe, clock, steps=8)
    plans, longest = run(safe, clock)
    assert longest <= 0.01
    assert plans[-1].verdict == "met"
    assert plans[-1].certificate.samples < usual
    clock.per_sample /= 4
    assert run(safe, clock, steps=16)[0][-1].certificate.samples >= usual / 2


def test_back_offs_move_even_where_a_trial_and_a_certificate_do_not_both_fit(clock):
    safe = certified(dr.ScenarioMPC(problem(reach=0.5)), time_limit=1.5e-4, **SAMPLED)
    assert not safe.prepare([-5.0]).backoff["wall"].any()
    plans, longest = run(safe, clock, steps=16, x=-5.0)
    assert longest <= 1.5e-4
    assert (true_risk(plans[-1]) < 0.05).all()


def test_no_certificate_has_the_samples_of_one_that_was_timed_before(clock):
    safe = certified(time_limit=1.0, tighten=False, **SAMPLED)
    first, second = (safe.plan([0.5]).certificate for _ in range(2))
    assert not np.array_equal(first.empirical["wall"], second.empirical["wall"])


def test_the_time_that_recorded_rows_take_has_no_say_in_a_plan_and_their_sizes_divide_delta(clock):
    recorded = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, SPREAD, 30_000)})
    runs = []
    for clock.per_recorded_row in (0.0, 5e-6):
        safe = certified(uncertainty=recorded, time_limit=0.02, **SAMPLED)
        safe.prepare([0.5])
        runs.append(run(safe, clock, steps=3)[0])
    quick, slow = (plans[-1].certificate for plans in runs)
    assert quick.samples > slow.samples > 0
    assert_array_equal(*([plan.inputs for plan in plans] for plans in runs))
    assert quick.delta == pytest.approx(0.05 / 2)
    assert slow.delta == pytest.approx(0.05 / 2 / 6)  # 4,000 down to 100


def test_trajectories_are_split_unless_an_inner_controller_has_used_them_all(clock):
    rows = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, SPREAD, (2000, 8))})
    asked = {"uncertainty": rows, "ambiguity": POINT}
    assert certified(**asked, time_limit=1.0).plan([0.5]).certificate.samples == 1000
    assert certified(certified(**asked), **asked, time_limit=1.0).plan([0.5]).certificate.samples == 2000


def test_a_clock_that_stops_on_lucky_samples_does_not_bias_a_bound():
    rng = np.random.default_rng(0)
    truth = stats.norm.sf(1.5)
    seen = []

    def table(chunk, count):
        margins = rng.normal(-1.5, 1, (1, count))
        seen.extend(margins[0] > 0)
        return MarginTable(margins, np.array([[-np.inf, np.inf]]), np.ones(1, int), np.zeros(1, bool))

    def has_time(seconds):
        return not seen or np.mean(seen) > 0.9 * truth

    looks = Looks((100, 200, 400), chunk=50, first_share=0.1)
    risks = []
    for _ in range(150):
        first = table(0, 100)
        seen.clear()
        figures = sequential_figures(
            first, table, POINT, ONLY_ENTRY, np.array([truth]), looks, 0.2, None, has_time
        )
        risks.append(figures.risk[0])
    assert 0 < np.mean(np.array(risks) < truth) <= 0.2


def test_a_step_in_a_hurry_makes_no_calibration_and_takes_a_lower_level_of_the_band(clock):
    safe = certified(time_limit=1e-8, tighten=False, ambiguity=POINT)
    safe.prepare([0.0])
    plan = safe.plan([0.0], backoff={"wall": 0.1})
    assert (plan.certificate.risk["wall"] > safe.certify(plan).risk["wall"] + 0.1).all()
    assert (plan.certificate.risk["wall"] < 0.6).all()  # That of the prepared plan, which is on the wall

    scaled = dr.Model.discrete(
        lambda v: {"x": v.x + v.u + v.size * v.w},
        states=["x"],
        inputs=["u"],
        parameters={"w": 0.0, "size": 1.0},
    )
    safe = certified(dr.ScenarioMPC(problem().replace(model=scaled)), time_limit=0.01, ambiguity=POINT)
    assert safe.prepare([0.5]).certificate.samples > 100_000
    began = clock.now
    plan = safe.plan([0.5], parameters={"size": 2.0})
    assert clock.now - began <= 0.01
    assert plan.u < 0.5 - 1.645 * 2 * SPREAD


@pytest.mark.parametrize("tighten", [True, False])
def test_a_failed_solve_stays_failed_and_its_recovery_is_certified(clock, tighten):
    safe = certified(dr.ScenarioMPC(problem(reach=0.5)), time_limit=0.01, tighten=tighten, **SAMPLED)
    safe.prepare([0.5])
    plan = safe.plan([1.6])
    assert not plan.solved
    assert plan.verdict == "no plan"
    assert plan.certificate is None
    assert plan.recovery.u == pytest.approx([-0.5])
    assert plan.recovery.certificate.risk["wall"][0] >= stats.norm.sf(-1) - 0.02


def test_a_risk_under_the_floor_is_named_as_such(clock):
    safe = certified(ambiguity=dr.TotalVariationBall(0.1), support=SAMPLED["support"], time_limit=0.01)
    assert safe.plan([0.5]).verdict == "floor"


def test_a_copy_in_another_process_prepares_for_itself(clock):
    safe = certified(time_limit=1e-3, **SAMPLED)
    safe.prepare([0.5])
    copy = cloudpickle.loads(cloudpickle.dumps(safe))
    assert run(copy, clock, steps=1)[1] > 1e-3 >= run(copy, clock, steps=1)[1]
    assert copy.settings()["time_limit"] == 1e-3


@pytest.mark.parametrize("limit", [0, -1.0, np.nan, "1 ms"])
def test_a_limit_must_be_a_positive_number(limit):
    with pytest.raises((TypeError, ValueError), match="time_limit"):
        dr.CertifiedMPC(dr.ScenarioMPC(problem()), NOISE, ambiguity=POINT, max_risk=0.05, time_limit=limit)
