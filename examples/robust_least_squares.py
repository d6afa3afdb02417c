"""Least squares with an uncertain matrix: Kernel DRO lies between the sample average and the worst case."""

import cvxpy as cp
import numpy as np

import drmpc as dr

rng = np.random.default_rng(0)
nominal = rng.normal(size=(10, 10))
change = rng.normal(size=(10, 10))
target = rng.normal(size=10)
samples = rng.uniform(-0.5, 0.5, 10)
theta = cp.Variable(10)


def loss(xi):
    return cp.sum_squares((nominal + xi[0] * change) @ theta - target)


print("mean test loss when the samples' range grows by   0%    100%   200%")
sets = {
    "sample average": dr.MMDBall(0),
    "Kernel DRO": dr.MMDBall(0.1),
    "worst case": dr.TotalVariationBall(1),
}
for name, ambiguity in sets.items():
    result = dr.minimize_worst_case(loss, samples, ambiguity, support=dr.Box(-1, 1))
    tests = [
        np.mean([loss([xi]).value for xi in np.linspace(-reach, reach, 41)]) for reach in (0.5, 1.0, 1.5)
    ]
    print(
        f"{name:15} (worst case {result.upper:6.3f})          ", "  ".join(f"{value:6.2f}" for value in tests)
    )
