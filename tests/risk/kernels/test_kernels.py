import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

import drmpc as dr
from benchmarks.risk.moment_programs import distance, gaussian, matern
from drmpc.risk.kernels.compression import compress_within
from drmpc.risk.losses.samples import Samples

RNG = np.random.default_rng(0)
A = RNG.normal(size=(40, 3))
B = 3 * RNG.normal(size=(25, 3))


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (dr.GaussianKernel(0.7), gaussian(A, B, 0.7)),
        (dr.GaussianKernel([0.5, 1, 4]), gaussian(A, B, np.array([0.5, 1, 4]))),
        (dr.LaplaceKernel(2.0), np.exp(-cdist(A, B) / 2)),
        *((dr.MaternKernel(1.5, smoothness=nu), matern(A, B, 1.5, nu)) for nu in (0.5, 1.5, 2.5)),
        (dr.PolynomialKernel(3), (1 + A @ B.T) ** 3),
        (
            2 * dr.GaussianKernel(1.0) + dr.PolynomialKernel(1) * 0.5,
            2 * gaussian(A, B, 1.0) + (1 + A @ B.T) / 2,
        ),
    ],
)
def test_values(kernel, expected):
    np.testing.assert_allclose(kernel(A, B), expected, rtol=1e-12, atol=1e-100)


@pytest.mark.parametrize("shape", [(2,), (3,), (4,), (101,), (1500,), (60, 4)])
def test_the_default_bandwidth_is_the_median_distance_over_root_two(shape):
    samples = np.random.default_rng(1).standard_t(2, shape)
    kernel = dr.worst_case_probability(samples, dr.MMDBall(0), safe=dr.Box(-1, 1)).ambiguity.kernel
    assert kernel.bandwidth == pytest.approx(
        np.median(pdist(samples.reshape(len(samples), -1))) / np.sqrt(2), rel=1e-12
    )


def test_the_bandwidth_of_a_large_certificate_is_close_to_the_median():
    margins = np.random.default_rng(2).normal(size=(30_000, 5))
    widths = dr.certify({"a": margins}, dr.MMDBall(0.01), max_risk=0.5).bandwidth["a"]
    assert widths == pytest.approx([0.6745] * 5, rel=0.03)


def test_a_bandwidth_per_axis_makes_units_irrelevant():
    ball = dr.MMDBall(0.02, dr.GaussianKernel("per_axis"))
    units = np.array([1e-4, 1e5])
    plain = dr.worst_case_probability(A[:, :2], ball, safe=dr.Box(-2.5, 2.5))
    scaled = dr.worst_case_probability(A[:, :2] * units, ball, safe=dr.Box(-2.5 * units, 2.5 * units))
    assert scaled.upper == pytest.approx(plain.upper, abs=plain.gap + scaled.gap)
    assert max(plain.gap, scaled.gap) < 0.002


def test_mmd_is_the_norm_of_the_difference_of_embeddings():
    width = np.median(pdist(A)) / np.sqrt(2)
    assert dr.mmd(A, B) == pytest.approx(
        distance(lambda a, b: gaussian(a, b, width), B, np.full(25, 0.04), A)
    )
    assert dr.mmd(A, A) == 0
    assert dr.mmd([0.0], [3.0], dr.PolynomialKernel(1)) == pytest.approx(3)


def test_mmd_of_large_normal_samples_matches_the_closed_form():
    a, b = np.random.default_rng(3).normal(size=(2, 200_000))
    assert dr.mmd(a, b + 1, dr.GaussianKernel(1.0)) == pytest.approx(
        np.sqrt(2 / np.sqrt(3) * (1 - np.exp(-1 / 6))), abs=0.004
    )


@pytest.mark.parametrize("kernel", [dr.GaussianKernel(1.0), dr.LaplaceKernel(1.0)])
def test_compression_keeps_its_promise_when_the_middle_sample_has_diverged(kernel):
    points = np.random.default_rng(4).normal(size=(1100, 1))
    points[550] = 1e100
    samples = Samples.even(points)
    fewer, error = compress_within(kernel, samples, 1e-4)
    both = np.concatenate([points, fewer.points])
    signed = np.concatenate([samples.weights, -fewer.weights])
    assert signed @ kernel(both, both) @ signed <= error**2 + 1e-14


def test_a_custom_kernel_needs_a_function():
    with pytest.raises(TypeError, match="function must map"):
        dr.CustomKernel(np.eye(2))
