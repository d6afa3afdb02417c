"""The witnesses that normal margins share."""

import numpy as np
import pytest

import drmpc as dr

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(2000, 1))
LINE = dr.Box()
LOSS = dr.Violation.above(0.0, LINE)


@pytest.mark.parametrize("distance", [-4.0, 0.3, 2.2, 6.0, 40.0])
@pytest.mark.parametrize("unit", [1e-3, 50.0])
def test_one_is_true_of_a_source_that_is_not_normal(distance, unit):
    witness, fitted = dr.MMDBall(0.02).fit_witness(unit * (NORMAL - distance), LOSS, LINE)
    grid = unit * np.linspace(-60, 60, 20_001)[:, None]
    assert (witness.function(grid) >= LOSS(grid)).all()
    others = unit * (RNG.uniform(-2, 3, (100, 1)) - distance)
    attained = dr.worst_case_probability(others, fitted).lower
    assert witness.function(others).mean() + witness.price >= attained


@pytest.mark.parametrize("source", [RNG.standard_normal, RNG.random, RNG.standard_exponential])
def test_sharing_costs_no_sharpness(source):
    draws = source((10, 5000))
    margins = (draws - np.quantile(draws, 0.99)).T
    own = dr.MMDBall(0.01, dr.GaussianKernel(scale=1 + 1e-9))  # Only the default kernel shares.
    shared, fitted = (dr.certify({"a": margins}, ball, max_risk=0.05) for ball in (dr.MMDBall(0.01), own))
    assert shared.risk["a"].mean() <= 1.01 * fitted.risk["a"].mean()
    assert np.allclose(shared.risk["a"], fitted.risk["a"], rtol=1e-4) == (source != RNG.standard_normal)
