"""The fast normal draws are normal, far into both tails."""

import numpy as np
from scipy import stats

from drmpc.assurance.holdout.bulk_normals import BulkGenerator


def generator():
    return BulkGenerator(np.random.SFC64(0))


def test_the_counts_in_narrow_bins_and_in_the_tails_are_those_of_the_normal_distribution():
    draws = generator().standard_normal((4, 2_000_000))
    inner = np.linspace(-4.4, 4.4, 441)
    counts = [(draws < inner[0]).sum(), *np.histogram(draws, 440, (-4.4, 4.4))[0], (draws > inner[-1]).sum()]
    expected = draws.size * np.diff(stats.norm.cdf([-np.inf, *inner, np.inf]))
    assert stats.chisquare(counts, expected).pvalue > 0.01
    tail = np.abs(draws[np.abs(draws) > 3.5])
    assert stats.binomtest(len(tail), draws.size, 2 * stats.norm.sf(3.5)).pvalue > 0.01
    assert stats.kstest(tail, stats.truncnorm(3.5, np.inf).cdf).pvalue > 0.01
    assert abs(np.corrcoef(draws[0, 1:], draws[0, :-1])[0, 1]) < 3e-3


def test_a_users_function_can_call_it_as_it_would_numpy():
    assert isinstance(generator().standard_normal(), float)
    assert generator().standard_normal(3, dtype=np.float32).dtype == np.float32
    assert generator().standard_normal(size=(2, 0)).shape == (2, 0)


def test_the_draws_are_made_of_numpys_words_and_leave_the_generator_behind_them():
    own = generator()
    reference = np.random.SFC64(0)
    assert np.array_equal(own.standard_normal(20) < 0, reference.random_raw(20).view(np.int64) < 0)
    assert own.bit_generator.random_raw() == reference.random_raw()
