"""Fitting a witness, and testing it on other samples."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.risk.statistics.bounds import split

LINE = dr.Box()
LOSS = dr.Violation.above(1.5, LINE)
BALLS = [dr.MMDBall(0.02), dr.WassersteinBall(0.02), dr.TotalVariationBall(0.02)]


@pytest.mark.parametrize("ball", BALLS)
def test_a_kept_witness_covers_another_source_at_every_batch(ball):
    rng = np.random.default_rng(0)
    witness, fitted = ball.fit_witness(rng.normal(size=(500, 1)), LOSS, LINE)
    source = stats.norm(0.3, 1.1)
    truth = dr.worst_case_probability(source.ppf((np.arange(2000) + 0.5) / 2000) - 1.5, fitted).lower
    misses = 0
    for _ in range(100):
        tally = witness.tally(source.rvs((100, 1), rng))
        bounds = []
        for _ in range(10):
            tally = tally.joined(witness.tally(source.rvs((100, 1), rng)))
            bounds.append(witness.bound(tally, 0.1, planned=1000))
        misses += min(bounds) < truth
        assert bounds[-1] < truth + 0.15
    assert misses <= 10


@pytest.mark.parametrize("ball", BALLS)
def test_batches_add_up_to_one_test(ball):
    points = np.random.default_rng(1).normal(size=(1500, 1))
    witness, _ = ball.fit_witness(points[:500], LOSS, LINE)
    tally = witness.tally(points[500:600]).joined(witness.tally(points[600:]))
    assert witness.bound(tally, 0.05, planned=1000) == pytest.approx(witness.test(points[500:], 0.05))


def test_the_fast_certificate_is_the_same_two_steps():
    points = np.random.default_rng(2).normal(size=(3000, 1))
    fitting, testing = split(len(points))
    witness, _ = BALLS[0].fit_witness(points[fitting], LOSS, LINE)
    certificate = dr.certify({"a": points[:, 0] - 1.5}, BALLS[0], max_risk=0.1)
    assert certificate.joint == pytest.approx(witness.test(points[testing], 0.05), rel=1e-9)


@pytest.mark.parametrize("support", [LINE, dr.Box(-5, 5)])
def test_a_tabulated_witness_lies_above_the_loss_and_tallies_to_its_own_mean(support):
    points = np.random.default_rng(3).normal(size=(500, 1))
    witness, _ = BALLS[0].fit_witness(points, LOSS, support)
    probes = support.clip(np.append(np.linspace(-30, 30, 20_001), 1.5 + 1e-12)[:, None])
    values = witness.function(probes)
    assert (values >= LOSS(probes)).all()
    assert values.max() <= witness.ceiling
    tally = witness.tally(probes)
    assert tally.weights @ tally.values == pytest.approx(values.mean())


def test_a_bandwidth_for_each_axis_is_kept_off_the_lattice():
    points = np.random.default_rng(4).normal(size=(30, 2))
    ball = dr.MMDBall(0.02, dr.GaussianKernel((0.5, 1.0)))
    _, fitted = ball.fit_witness(points, dr.Violation(dr.Polytope([[1.0, 0.0]], [1.0])), points)
    assert fitted == ball
