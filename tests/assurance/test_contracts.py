"""Frozen settings, shared controllers, and the bookkeeping that a certificate's confidence rests on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.plants import NOISE, SPREAD, certified, problem


@pytest.mark.parametrize("name", ["max_risk", "ambiguity", "samples", "tighten", "controller", "seed"])
def test_a_setting_cannot_be_changed(name):
    with pytest.raises(AttributeError, match=rf"replace\({name}="):
        setattr(certified(), name, 0.01)


def test_a_mapping_of_risks_is_copied_and_frozen():
    risks = {"wall": 0.05}
    safe = certified(max_risk=risks)
    risks["wall"] = 0.5
    assert safe.replace(seed=1).plan([0.0]).certificate.allowed == {"wall": 0.05}
    with pytest.raises(TypeError, match="cannot be changed"):
        safe.max_risk["wall"] = 0.5


def test_threads_can_share_a_controller():
    def outcome(safe, x):
        plan = safe.plan([x])
        return plan.inputs.tolist(), plan.certificate.risk["wall"].tolist()

    starts = np.linspace(-1, 0.9, 12)
    shared = certified(samples=1000)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: outcome(shared, x), starts))
    assert together == [outcome(certified(samples=1000), x) for x in starts]


def test_the_samples_that_tune_do_not_certify():
    seen = []

    class Watching(dr.BackoffRule):
        def shifts(self, trial):
            seen.append(trial.entries.values)
            return np.full(len(trial.backoff), -np.inf), None

    plan = certified(tighten=Watching()).plan([0.0])
    assert not np.isin(plan.certificate.entries.values, seen).any()


def test_each_attempt_pays_its_share_of_the_confidence():
    """At radius 0 the bound is Clopper and Pearson's, so its δ can be read off."""
    draws = []

    def mild_when_tuning(rng, count):
        draws.append(rng.normal(0, SPREAD, count) * (1.0 if len(draws) >= 2 else 0.8))  # Two sets tune.
        return draws[-1]

    def delta(plan):
        violations = round(plan.certificate.empirical["wall"][0] * 5000)
        return stats.binom.cdf(violations, 5000, plan.certificate.risk["wall"][0])

    ask = {
        "controller": dr.ScenarioMPC(problem(1)),
        "ambiguity": dr.KLBall(0.0),
        "confidence": 0.8,
        "samples": 5000,
    }
    assert delta(certified(**ask, tighten=False).plan([0.0])) == pytest.approx(0.2)
    assert delta(certified(**ask).plan([0.0])) == pytest.approx(0.9 * 0.2)
    retried = certified(uncertainty=dr.Uncertainty(per_step={"w": mild_when_tuning}), **ask).plan([0.0])
    assert delta(retried) == pytest.approx(0.1 * 0.2)
    assert not np.isin(draws[-1], draws[-2]).any()


@pytest.mark.parametrize("support", [dr.Box(-10, 0.05), dr.Box(-0.05, 10)])
def test_a_support_that_rollouts_leave_is_dropped_on_that_side(support):
    certificate = certified(tighten=False, support=support).plan([0.0]).certificate
    kept = [end if abs(end) == 10 else np.sign(end) * np.inf for end in (support.lower[0], support.upper[0])]
    assert certificate.entries.ends.tolist() == [kept] * 3
    assert "left the given support" in " ".join(certificate.notes)


def test_a_refuted_support_does_not_hide_the_floor():
    safe = certified(dr.ScenarioMPC(problem(1)), tighten=False, support=dr.Box(-10, -0.3), samples=5000)
    assert safe.plan([0.0], backoff={"wall": 0.9}).certificate.risk["wall"][0] == pytest.approx(
        1 - 0.05 ** (1 / 5000)
    )
    assert safe.plan([0.0], backoff={"wall": 0.45}).certificate.risk["wall"][0] > 0.02


@pytest.mark.parametrize("tighten", [False, True])
def test_the_users_own_back_off_is_kept(tighten):
    plan = certified(tighten=tighten).plan([0.0], backoff={"wall": 0.9})
    assert plan.states[1:].max() == pytest.approx(0.1)


def test_an_atom_on_the_limit_is_no_violation():
    """The controller meets the limit exactly in the larger of two outcomes, up to its round-off."""
    coin = dr.Uncertainty(per_step={"w": lambda rng, count: 0.1 * rng.integers(2, size=count)})
    plan = dr.Plan.create(problem(1), [0.0], [[0.9 + 1e-12]])
    safe = certified(dr.ScenarioMPC(plan.problem, NOISE), coin, ambiguity=dr.KLBall(0.0))
    assert safe.certify(plan).empirical["wall"][0] == 0
    assert safe.certify(dr.Plan.create(plan.problem, [0.0], [[0.9 + 1e-6]])).empirical["wall"][0] > 0.45
