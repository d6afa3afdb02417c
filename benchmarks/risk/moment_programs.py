"""The finite kernel moment problem written literally in cvxpy: the reference and the peer of our solver."""

import warnings

import cvxpy as cp
import numpy as np
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist, pdist

import drmpc as dr


def normal_quantiles(count):
    return stats.norm.ppf((np.arange(count) + 0.5) / count)


def columns(points):
    return np.reshape(points, (len(points), -1))


def gaussian(a, b, bandwidth):
    return np.exp(-cdist(columns(a) / bandwidth, columns(b) / bandwidth, "sqeuclidean") / 2)


def matern(a, b, bandwidth, smoothness):
    """From the Bessel function, not from the closed forms that the product uses."""
    scaled = np.sqrt(2 * smoothness) * cdist(columns(a) / bandwidth, columns(b) / bandwidth) + 1e-30
    return (
        2 ** (1 - smoothness)
        / special.gamma(smoothness)
        * scaled**smoothness
        * special.kv(smoothness, scaled)
    )


def distance(gram, a, a_weights, b):
    """The MMD between weighted points `a` and even points `b`."""
    signed = np.concatenate([a_weights, np.full(len(b), -1 / len(b))])
    both = np.concatenate([columns(a), columns(b)])
    return np.sqrt(max(signed @ gram(both, both) @ signed, 0))


def full_factor(gram):
    values, vectors = np.linalg.eigh(gram)
    return vectors * np.sqrt(np.maximum(values, 0))


def low_rank_factor(gram, tolerance=1e-10):
    """Pivoted Cholesky, which is the cheapest way to a low-rank factor."""
    factor, order, rank, _ = linalg.lapack.dpstrf(gram, tol=tolerance * gram.diagonal().max(), lower=True)
    return np.tril(factor)[np.argsort(order), :rank]


def solve(factor, centre, losses, radius, solver="CLARABEL", **options):
    """max lᵀα subject to ‖Lᵀ(α − centre)‖ ≤ radius on the simplex. Returns the value, α and the ball's multiplier."""
    weights = cp.Variable(len(losses), nonneg=True)
    ball = cp.SOC(cp.Constant(radius), factor.T @ weights - factor.T @ centre)
    problem = cp.Problem(cp.Maximize(losses @ weights), [ball, cp.sum(weights) == 1])
    with warnings.catch_warnings(action="ignore"):
        problem.solve(solver=solver, **options)
    return problem.value, weights.value, None if ball.dual_value is None else np.ravel(ball.dual_value[1])


def bracket(gram, centre, losses, radius):
    """cvxpy's answer as a feasible value and a dual bound. It is accurate where the two are close."""
    factor = low_rank_factor(gram, 1e-15)
    try:
        _, weights, direction = solve(factor / radius, centre, losses, 1.0, tol_feas=1e-10, tol_gap_abs=1e-10)
    except cp.SolverError:
        weights = None
    if weights is None:
        return -np.inf, np.inf
    weights = np.maximum(weights, 0) / np.maximum(weights, 0).sum()
    share = min(radius / (np.linalg.norm(factor.T @ (weights - centre)) + 1e-300), 1.0)
    dual = -factor @ direction / radius
    upper = (losses - dual).max() + centre @ dual + np.linalg.norm(direction)
    return losses @ (centre + share * (weights - centre)), upper


def random_problem(seed, most=150):
    """A hard finite program: our arguments, and the Gram matrix, centre and losses that state it for cvxpy."""
    rng = np.random.default_rng(seed)
    dimension = rng.integers(1, 11)
    count = rng.integers(3, most)
    extra = rng.integers(1, most)
    samples = rng.standard_t(rng.choice([2, 5, 50]), (count, dimension)) * rng.uniform(0.3, 3, dimension)
    support = rng.normal(0, 3, (extra, dimension))
    repeated = np.concatenate([samples, support])[rng.integers(count + extra, size=rng.integers(0, 20))]
    support = np.concatenate(
        [support, repeated + rng.choice([0, 1e-12, 1e-8, 1e-4]) * rng.normal(size=repeated.shape)]
    )
    samples = np.concatenate([samples, samples[: rng.integers(0, 4)]])
    weights = rng.uniform(0.1, 1, len(samples)) if rng.random() < 0.3 else np.ones(len(samples))
    width = np.median(pdist(samples)) * 10 ** rng.uniform(-2, 2)
    widths = width * rng.uniform(0.5, 2, dimension)
    kernel, gram = [
        (dr.GaussianKernel(width), lambda z: gaussian(z, z, width)),
        (dr.GaussianKernel(widths), lambda z: gaussian(z, z, widths)),
        (dr.LaplaceKernel(width), lambda z: np.exp(-cdist(z, z) / width)),
        (dr.MaternKernel(width, smoothness=2.5), lambda z: matern(z, z, width, 2.5)),
        (dr.PolynomialKernel(2), lambda z: (1 + z @ z.T) ** 2),
        (
            dr.GaussianKernel(width) + 0.5 * dr.MaternKernel(2 * width),
            lambda z: gaussian(z, z, width) + matern(z, z, 2 * width, 1.5) / 2,
        ),
        (
            lambda a, b: 1 / (1 + cdist(a, b, "sqeuclidean") / width**2),
            lambda z: 1 / (1 + (cdist(z, z) / width) ** 2),
        ),
    ][rng.choice(7, p=[0.4, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1])]
    direction = rng.normal(size=dimension)
    smooth = rng.random() < 0.5

    def loss(x):
        return np.sin(x @ direction) if smooth else (x @ direction > 2 * np.linalg.norm(direction)) * 1.0

    points = np.concatenate([samples, support])
    radius = 10 ** rng.uniform(-4, np.log10(2))
    ours = {
        "samples": samples,
        "ambiguity": dr.MMDBall(radius, kernel),
        "loss": loss,
        "support": support,
        "weights": weights,
    }
    return ours, (
        gram(points),
        np.append(weights / weights.sum(), np.zeros(len(support))),
        loss(points),
        radius,
    )
