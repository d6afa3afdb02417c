import numpy as np
import pytest
from scipy import optimize

import drmpc as dr
from drmpc.risk.worst_case.levels import LevelSearch

SAMPLES = dr.Samples.even(np.random.default_rng(0).normal(size=(1000, 1))).merged()
RISK = 0.1
PRECISION = 1e-6


def own_mass(level):
    return float(np.mean(SAMPLES.points > level))


@pytest.mark.parametrize(
    ("mass", "most_trials"),  # Bisection takes 24.
    [
        (lambda level: own_mass(level) + 0.03 * np.exp(-level / 3), 12),
        (lambda level: 1 / (1 + 9 * np.exp(level - 5)), 20),
        (lambda level: 1.0 if level < 0.123 else RISK, 96),
        (lambda level: RISK + 1e-12 if level < 0.123 else 0.0, 96),
        (lambda level: np.nan if level < 0.123 else 0.0, 96),
    ],
    ids=["near the samples", "beyond them", "flat at the risk", "flat above it", "no bound"],
)
def test_the_search_ends_just_above_the_least_level(mass, most_trials):
    search = LevelSearch(SAMPLES, RISK, -5.0, 8.0, mass(8.0))
    for _ in range(most_trials):
        if not search.is_within(PRECISION):
            level = search.propose(PRECISION)
            search.record(level, mass(level))
    least = optimize.bisect(lambda level: 1 if mass(level) <= RISK else -1, -5, 8)
    assert mass(search.high) <= RISK
    assert search.high == pytest.approx(least, abs=PRECISION)
