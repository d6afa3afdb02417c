import numpy as np
import pytest
from scipy import stats

import drmpc as dr


@pytest.mark.parametrize(("unit", "offset"), [(1.0, 0.0), (1e-12, 0.0), (1.0, 1e7)])
def test_the_distance_in_the_plane_is_scipys_in_any_units(unit, offset):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(15, 2))
    b = rng.normal(0.5, 1, size=(22, 2))
    found = dr.covering_radius(unit * a + offset, unit * b + offset, dr.WassersteinBall(0))
    assert found / unit == pytest.approx(stats.wasserstein_distance_nd(a, b), rel=1e-7)


def test_large_samples_of_unequal_size_are_taken():
    rng = np.random.default_rng(1)
    a = rng.normal(size=700)
    b = rng.normal(0.5, 2, 500)
    direction = np.array([0.6, 0.8])
    found = dr.covering_radius(np.outer(a, direction), np.outer(b, direction), dr.WassersteinBall(0))
    assert found == pytest.approx(stats.wasserstein_distance(a, b))


def test_a_relative_distance_needs_a_spread():
    with pytest.raises(ValueError, match="all equal"):
        dr.covering_radius([1.0, 1.0], [2.0, 3.0], dr.WassersteinBall(0, relative=True))
