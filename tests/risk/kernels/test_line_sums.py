"""Sums on the line against the sum over all pairs in extended precision."""

import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.sets.mmd.dual_function import ROUNDING

ROOT_3 = np.sqrt(np.longdouble(3))
ROOT_5 = np.sqrt(np.longdouble(5))
WIDTH = 0.7
KERNELS = {
    "gaussian": (dr.GaussianKernel(WIDTH), lambda r: np.exp(-(r**2) / 2)),
    "laplace": (dr.LaplaceKernel(WIDTH), lambda r: np.exp(-r)),
    "matern 1.5": (dr.MaternKernel(WIDTH), lambda r: (1 + ROOT_3 * r) * np.exp(-ROOT_3 * r)),
    "matern 2.5": (
        dr.MaternKernel(WIDTH, smoothness=2.5),
        lambda r: (1 + ROOT_5 * r + 5 * r**2 / 3) * np.exp(-ROOT_5 * r),
    ),
    "sum": (
        0.25 * dr.GaussianKernel(WIDTH) + 0.75 * dr.LaplaceKernel(2 * WIDTH),
        lambda r: 0.25 * np.exp(-(r**2) / 2) + 0.75 * np.exp(-r / 2),
    ),
}
LAYOUTS = {
    "normal": lambda x: x,
    "ties": lambda x: x.round(1),
    "far from 0": lambda x: 1e9 + x,
    "outliers": lambda x: np.where(np.abs(x) > 1, 1e100 * x, x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", KERNELS)
def test_a_long_sum_keeps_to_the_rounding_that_the_proofs_allow(name, layout):
    kernel, profile = KERNELS[name]
    rng = np.random.default_rng(0)
    centres = LAYOUTS[layout](rng.normal(size=2000))
    points = np.append(centres, LAYOUTS[layout](3 * rng.normal(size=500)))
    coefficients = rng.uniform(-0.2, 1, 2000)
    coefficients[0] = 2000  # The errors of one heavy centre do not average out.

    found = kernel.expand(points[:, None], centres[:, None], coefficients)

    checked = np.r_[0:2500:100, points.argmin(), points.argmax()]
    distances = np.abs(points[checked, None].astype(np.longdouble) - centres) / WIDTH
    exact = (profile(distances) * coefficients).sum(axis=1)
    assert np.abs(found[checked] - exact).max() <= ROUNDING / 4 * np.abs(coefficients).sum()
