"""Kernel DRO beside the direct program and the `dro` package: python -m benchmarks.risk.kernel_dro [samples ...]

The second part needs `pip install scikit-learn` and `pip install --no-deps dro`.
"""

import contextlib
import functools
import importlib
import importlib.util
import io
import logging
import sys
import types

import cvxpy as cp
import numpy as np

import drmpc as dr
from benchmarks.plants import header, line, peak_megabytes, timed
from benchmarks.risk import moment_programs

MOST_EXACT = 200  # At 500 samples the exact method of `dro` takes over five minutes.


def least_squares(seed):
    """‖(A0 + ξ A1) θ − b‖²: the variable, the loss, and its mean for ξ uniform within a reach."""
    rng = np.random.default_rng(seed)
    first = rng.normal(size=(10, 10))
    second = rng.normal(size=(10, 10))
    target = rng.normal(size=10)
    theta = cp.Variable(10)

    def mean_loss(value, reach):
        return np.sum((first @ value - target) ** 2) + reach**2 / 3 * np.sum((second @ value) ** 2)

    return theta, lambda xi: cp.sum_squares((first + xi[0] * second) @ theta - target), mean_loss


def direct_program(loss, samples, support, bandwidth, radius):
    """One constraint for each point, and the full factor of their Gram matrix."""
    points = np.concatenate([samples, support])
    factor = moment_programs.full_factor(moment_programs.gaussian(points, points, bandwidth))
    offset = cp.Variable()
    weights = cp.Variable(len(points))
    goal = offset + factor[: len(samples)].mean(axis=0) @ weights + radius * cp.norm(weights)
    constraints = [loss(point) <= offset + row @ weights for point, row in zip(points, factor, strict=True)]
    return cp.Problem(cp.Minimize(goal), constraints).solve(solver=cp.CLARABEL)


def against_direct(count):
    rng, (_, loss, _) = np.random.default_rng(count), least_squares(1)
    samples = rng.uniform(-0.5, 0.5, (count, 1))
    support = np.linspace(-1, 1, 100)[:, None]
    ours, seconds = timed(
        dr.minimize_worst_case, loss, samples, dr.MMDBall(0.1, dr.GaussianKernel(0.2)), support=support
    )
    memory = peak_megabytes()
    return ours, seconds, memory, lambda: timed(direct_program, loss, samples, support, 0.2, 0.1)


@functools.cache
def package_class():
    """The package's own class. Its top level imports PyTorch, which this method does not use."""
    root = importlib.util.find_spec("dro").submodule_search_locations[0]
    for name, path in (("dro", root), ("dro.linear_model", f"{root}/linear_model")):
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [path]
    return importlib.import_module("dro.linear_model.mmd_dro").MMD_DRO


def against_package(count, accelerate):
    """Regression on three features. We get the very support points that the package draws."""
    rng = np.random.default_rng(count)
    theta = cp.Variable(3)
    offset = cp.Variable()
    features = rng.uniform(-0.6, 0.6, (count, 3))
    data = np.column_stack([features, features @ [0.5, -0.3, 0.2] + 0.1 * rng.normal(size=count)])
    support = np.random.RandomState(0).uniform(-1, 1, (count, 4))
    ball = dr.MMDBall(0.1, dr.GaussianKernel(1.0))
    ours, seconds = timed(
        dr.minimize_worst_case,
        lambda z: cp.square(z[3] - z[:3] @ theta - offset),
        data,
        ball,
        support=support,
    )
    model = package_class()(3, "ols", solver="CLARABEL", kernel_gamma=0.5)
    np.random.seed(0)  # noqa: NPY002
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        _, theirs = timed(model.fit, data[:, :3], data[:, 3], accelerate=accelerate)
    truth = dr.worst_case_expectation(
        data, ball, support=support, loss=lambda z: (z[:, 3] - z[:, :3] @ model.theta - model.b) ** 2
    )
    claimed = getattr(model, "robust_obj", np.nan)
    return (
        f"{seconds:.3f} s",
        f"{theirs:.2f} s",
        f"{theirs / seconds:.0f}×",
        f"{claimed / ours.upper - 1:+.0e}",
        f"{truth.upper / ours.upper - 1:+.0e}",
    )


def main(counts):
    logging.disable()  # `dro` solves verbosely.
    against_direct(10)
    runs = {count: against_direct(count) for count in counts}
    header("samples", "ours", "rounds", "peak memory", "direct program", "ratio", "relative difference")
    for count, (ours, seconds, memory, direct) in runs.items():
        value, theirs = direct()
        line(
            f"{count:,}",
            f"{seconds:.3f} s",
            ours.rounds,
            f"{memory:.0f} MB",
            f"{theirs:.1f} s",
            f"{theirs / seconds:.0f}×",
            f"{abs(value / ours.upper - 1):.0e}",
        )
    print()
    if not importlib.util.find_spec("dro"):
        print("The second part is skipped, since it needs the `dro` package.")
        return
    header(
        "samples",
        "method of `dro`",
        "ours",
        "theirs",
        "ratio",
        "error of its value",
        "excess of its decision",
    )
    for count in counts:
        for accelerate in (False, True) if count <= MOST_EXACT else (True,):
            line(
                f"{count:,}",
                "rank 100 (default)" if accelerate else "exact",
                *against_package(count, accelerate),
            )


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [100, 200, 500, 2000])
