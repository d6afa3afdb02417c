"""Intervals by blocks, on series whose mean is known."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.studies.block_intervals import bursts, intervals, remembering
from drmpc.risk.statistics.blocks import block_length, mean_by_blocks, rate_by_blocks


@pytest.mark.parametrize(
    ("series", "rate", "widest"),
    [
        (lambda *given: remembering(*given, memory=0), 0.05, 0.02),
        (lambda *given: remembering(*given, memory=10), 0.05, 0.06),
        (lambda *given: remembering(*given, memory=50), 0.002, 0.05),  # Many runs have no violation.
        (lambda *given: bursts(*given, length=30), 0.01, 0.08),
    ],
)
def test_the_interval_covers_the_rate_and_is_of_use(series, rate, widest):
    _, lower, upper = intervals(series, rate, runs=150, steps=4000).T
    assert np.count_nonzero((rate < lower) | (upper < rate)) <= stats.binom.isf(0.01, 150, 0.05)
    assert np.median(upper - lower) < widest


def test_the_interval_of_a_mean_covers_it():
    rng = np.random.default_rng(0)
    found = [mean_by_blocks(remembering(rng, 4000, 0.5, memory=20), 0.95) for _ in range(150)]
    assert sum(not one.lower <= 0 <= one.upper for one in found) <= stats.binom.isf(0.01, 150, 0.05)


def test_blocks_outlast_the_memory():
    rng = np.random.default_rng(1)
    assert block_length(remembering(rng, 27_000, 0.5, memory=0)) == 30
    assert block_length(remembering(rng, 27_000, 0.5, memory=100)) >= 500


def test_a_run_that_always_violates_mirrors_one_that_never_does():
    margins = -np.ones(400)
    never = rate_by_blocks(margins > 0, margins, 0.95)
    always = rate_by_blocks(margins < 0, -margins, 0.95)
    assert never == pytest.approx((0, 0, -np.log(0.025) * 10 / 400))  # No event among 40 bursts of 10 steps
    assert always == pytest.approx((1, 1 - never.upper, 1))
