import numpy as np
import pytest
from scipy import stats

from drmpc.risk.statistics import intervals


@pytest.mark.parametrize("episodes", [5, 40, 300])
@pytest.mark.parametrize("burst", [1.0, 0.3, None], ids=["all or nothing", "bursts", "independent"])
def test_the_rate_is_covered_however_steps_depend(episodes, burst):
    rng = np.random.default_rng(episodes)
    rate = 0.03
    shape = (150, episodes)
    shares = (
        rng.binomial(30, rate, shape) / 30 if burst is None else burst * (rng.random(shape) < rate / burst)
    )
    found = [intervals.mean_share(row, 0.9) for row in shares]
    assert np.mean([interval.lower <= rate <= interval.upper for interval in found]) >= 0.9


def test_no_violation_is_not_read_as_no_risk():
    exact = stats.binomtest(0, 200).proportion_ci().high
    assert exact <= intervals.mean_share(np.zeros(200), 0.95).upper <= 1.15 * exact


def test_the_episode_rate_and_the_mean_agree_with_scipy():
    assert intervals.event_rate(np.arange(50) < 7, 0.95)[1:] == pytest.approx(
        stats.binomtest(7, 50).proportion_ci()
    )
    values = np.random.default_rng(0).normal(size=12)
    assert intervals.mean(values, 0.9)[1:] == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval(0.9)
    )
