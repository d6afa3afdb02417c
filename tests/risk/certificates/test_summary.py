"""The one-pass statistics agree with NumPy's, whatever is left over after whole vectors."""

import numpy as np
import pytest

from drmpc.risk.certificates.summary import summarise


@pytest.mark.parametrize("count", [2, 7, 8, 9, 1003])
def test_against_numpy(count):
    values = np.random.default_rng(count).normal([[-5.0], [0.0], [1e6], [0.0]], 1, (4, count))
    values[3, ::2] = np.inf
    finite = np.ma.masked_invalid(values)
    summary = summarise(values)
    np.testing.assert_allclose(summary.mean, finite.mean(axis=1))
    np.testing.assert_allclose(summary.spread, finite.std(axis=1))
    assert np.array_equal(summary.top, finite.max(axis=1))
    assert np.array_equal(summary.bottom, values.min(axis=1))
    assert np.array_equal(summary.violated, (values > 0).mean(axis=1))
    assert np.array_equal(summary.diverged, np.isinf(values).mean(axis=1))


def test_equal_margins_have_no_spread_even_if_all_diverged():
    summary = summarise(np.array([[0.1] * 11, [np.inf] * 11]))
    assert summary.spread.tolist() == [0, 0]
    assert summary.violated.tolist() == [1, 1]
    assert summary.diverged.tolist() == [0, 1]
