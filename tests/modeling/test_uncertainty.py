import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmpc as dr

MODEL = dr.Model.discrete(
    lambda v: {"x": v.x}, states=["x"], inputs=["u"], parameters={"a": 1.0, "b": 2.0, "pair": [3.0, 4.0]}
)


@pytest.mark.parametrize(
    ("source", "truth"),
    [
        (stats.norm(2, scale=3), stats.norm(2, 3)),
        (stats.uniform(scale=3, loc=2), stats.uniform(2, 3)),
        (stats.t(3, 1, 2), stats.t(3, 1, 2)),
        (stats.Normal(mu=2, sigma=3), stats.norm(2, 3)),
        (lambda rng, count: rng.exponential(size=count), stats.expon()),
    ],
)
def test_draws_follow_their_distribution(source, truth):
    draws = dr.Uncertainty(per_step={"b": source}).draw(MODEL, 1000, 3, 0)
    assert stats.kstest(draws.per_step.ravel(), truth.cdf).pvalue > 0.01
    assert_array_equal(draws.parameters(MODEL.nominal, 1)[:, 5], [1, draws.per_step[1, 0, 5], 3, 4])


def test_vectors_keep_their_entries_apart():
    covariance = [[1, 0.8], [0.8, 2]]
    joint = dr.Uncertainty(per_step={"pair": stats.multivariate_normal([0, 5], covariance)}).draw(
        MODEL, 20000, 2, 0
    )
    assert_allclose(np.cov(joint.per_step[1]), covariance, atol=0.06)
    apart = dr.Uncertainty(constant={"pair": stats.norm([0, 5], [1, 2])}).draw(MODEL, 20000, 2, 0)
    assert_allclose(np.cov(apart.constant), np.diag([1, 4]), atol=0.12)
    assert_allclose([joint.per_step[0].mean(axis=1), apart.constant.mean(axis=1)], [[0, 5]] * 2, atol=0.05)


@pytest.mark.parametrize("count", [4, 10, 25])
def test_recorded_rows_stay_together(count):
    rows = np.arange(10.0)
    paths = rows[:, None, None] + np.arange(8).reshape(4, 2) * 100
    draws = dr.Uncertainty(constant={"a": rows}, per_step={"pair": paths}, initial_state={"x": -rows}).draw(
        MODEL, count, 3, 0
    )
    used = draws.rows["scenario"]
    assert_array_equal([draws.constant[0], -draws.initial_state[0], draws.per_step[2, 1] - 500], [used] * 3)
    assert count > 10 or len(set(used)) == count


def test_independent_draws_share_rows_and_are_not_reused():
    uncertainty = dr.Uncertainty(per_step={"a": np.arange(50.0), "b": -np.arange(50.0)})
    draws = uncertainty.draw(MODEL, 10, 5, 0)
    assert_array_equal(draws.per_step[:, 0], -draws.per_step[:, 1])
    assert sorted(draws.per_step[:, 0].ravel()) == list(range(50))
    chosen = uncertainty.take({"step": [7, 9]}).draw(MODEL, 2, 1, 0, rows={"step": [[1, 0]]})
    assert_array_equal(chosen.per_step[0, 0], [9, 7])


def test_later_changes_to_the_data_have_no_effect():
    data = np.ones(3)
    uncertainty = dr.Uncertainty(constant={"a": data})
    data[:] = 5
    assert_array_equal(uncertainty.draw(MODEL, 3, 1, 0).constant, [[1, 1, 1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constant": {"a": np.ones(3), "b": np.ones(4)}}, "equally many rows"),
        ({"constant": {"a": [1, np.nan]}}, "NaN"),
        ({"constant": {"a": 0.1}}, "must be a distribution"),
        ({"constant": {"a": stats.norm}}, "give its parameters"),
        ({"constant": {"a": stats.norm(0, -1)}}, "invalid parameters"),
        ({"constant": {"par": stats.norm()}}, "Did you mean 'pair'"),
        ({"constant": {"pair": np.ones((5, 3))}}, r"\(sample, 2\)"),
        ({"constant": {"a": lambda rng: 0}}, "a generator and a count"),
        ({"constant": {"a": lambda rng, count: 0.0}}, "shape"),
        ({"constant": {"a": lambda rng, count: np.full(count, np.inf)}}, "finite"),
        ({"constant": {"a": stats.norm()}, "per_step": {"a": stats.norm()}}, "both constant and per_step"),
        ({"per_step": {"a": np.ones((5, 2))}}, "2 steps, but 3 are needed"),
        ({"initial_state": {"a": stats.norm()}}, "the model's states"),
    ],
)
def test_bad_sources_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dr.Uncertainty(**options).draw(MODEL, 4, 3, 0)
