"""The risk layer beside cvxpy: python -m benchmarks.risk.risk_speed [entry] [finite] [continuous] [large]"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import cvxpy as cp
import numpy as np
from scipy.spatial.distance import pdist

import drmpc as dr
from benchmarks.plants import header, line, peak_megabytes, timed
from benchmarks.risk import moment_programs


def median_time(function, repeats):
    function()
    return np.median([timed(function)[1] for _ in range(repeats)])


def peer(samples, support, losses, bandwidth, radius, factorise, solver="CLARABEL"):
    """From the points to the value, as a user of cvxpy would go."""
    points = np.concatenate([samples, support])
    factor = factorise(moment_programs.gaussian(points, points, bandwidth))
    centre = np.append(np.full(len(samples), 1 / len(samples)), np.zeros(len(support)))
    return moment_programs.solve(factor, centre, losses(points), radius, solver)[0]


def entry():
    rng = np.random.default_rng(1)
    ball = dr.MMDBall(0.01)
    margins = rng.normal(-2.5, 1, (5000, 20))
    few = rng.normal(-2.5, 1, 200)
    grid = np.linspace(-2.5, 2.5, 100)
    theirs = median_time(
        lambda: peer(few, grid, lambda z: 1.0 * (z > 0), 0.675, 0.01, moment_programs.low_rank_factor), 15
    )
    header("one entry of 5,000 samples", "time", f"against cvxpy's {1e3 * theirs:.1f} ms")
    for name, function, entries in [
        (
            "in a certificate of 20 entries, joint risk included",
            lambda: dr.certify({"a": margins}, ball, max_risk=0.05),
            20,
        ),
        ("the same, and `floor` is read", lambda: dr.certify({"a": margins}, ball, max_risk=0.05).floor, 20),
        ("a certificate of one entry", lambda: dr.certify({"a": margins[:, 0]}, ball, max_risk=0.05), 1),
        (
            "`worst_case_probability`, with the worst distribution",
            lambda: dr.worst_case_probability(margins[:, 0], ball),
            1,
        ),
    ]:
        seconds = median_time(function, 50) / entries
        line(name, f"{1e3 * seconds:.3f} ms", f"{theirs / seconds:.0f}×")


def finite_case(dimension, seed):
    """200 samples and 800 more points. Returns our time, the full program's, and the best low-rank one's."""
    rng = np.random.default_rng([dimension, seed])
    samples = rng.normal(size=(200, dimension))
    support = rng.uniform(-4, 4, (800, dimension))
    width = np.median(pdist(samples)) / np.sqrt(2)
    radius = (0.01, 0.05, 0.1)[seed]
    ball = dr.MMDBall(radius, dr.GaussianKernel(width))
    safe = dr.Polytope(np.eye(dimension)[:1], [2.5])

    def ours():
        return dr.worst_case_probability(samples, ball, safe=safe, support=support)

    def theirs(factorise, solver):
        try:
            value, seconds = timed(
                peer, samples, support, lambda z: 1.0 * (z[:, 0] > 2.5), width, radius, factorise, solver
            )
        except cp.SolverError:
            return np.inf
        return seconds if abs(value - ours().upper) < 1e-3 else np.inf

    low_rank = {
        solver: theirs(moment_programs.low_rank_factor, solver) for solver in ("CLARABEL", "SCS", "ECOS")
    }
    return median_time(ours, 9), theirs(moment_programs.full_factor, "CLARABEL"), min(low_rank.values())


def finite():
    if "ECOS" not in cp.installed_solvers():
        print("The finite program is skipped, since it needs ECOS: pip install ecos")
        return
    header("dimension", "ours", "cvxpy + Clarabel, full factor", "best of three, low rank", "least ratio")
    ratios = []
    for dimension in (1, 2, 4, 8):
        times = np.array([finite_case(dimension, seed) for seed in range(3)])
        ratios.append(times[:, 1:] / times[:, :1])
        ours, full, low_rank = np.exp(np.log(times).mean(axis=0))
        line(
            dimension,
            f"{1e3 * ours:.2f} ms",
            f"{full / ours:,.0f}×",
            f"{low_rank / ours:.0f}×",
            f"{ratios[-1].min():.0f}×",
        )
    full, low_rank = np.exp(np.log(ratios).mean(axis=(0, 1)))
    line("geometric mean", "", f"{full:,.0f}×", f"{low_rank:.0f}×", "")


def continuous():
    header("dimension", "samples", "largest gap", "median time", "longest")
    dr.worst_case_probability(np.eye(2), dr.MMDBall(0.1), safe=dr.Box(-3, 3))
    for dimension in (2, 3):
        shapes = [
            dr.Box(-3, 3.5),
            dr.Polytope([np.ones(dimension), -np.eye(dimension)[0]], [4, 3]),
            dr.Ellipsoid(np.zeros(dimension), 12 * np.eye(dimension) + 2),
        ]
        for count in (100, 1000):
            samples = np.random.default_rng([count, dimension]).normal(size=(count, dimension))
            runs = [
                timed(dr.worst_case_probability, samples, dr.MMDBall(radius), safe=safe, support=support)
                for safe in shapes
                for radius in (0.005, 0.02, 0.1)
                for support in (None, dr.Box(-5, 5))
            ]
            times = [seconds for _, seconds in runs]
            line(
                dimension,
                f"{count:,}",
                f"{max(worst.gap for worst, _ in runs):.4f}",
                f"{np.median(times):.2f} s",
                f"{max(times):.2f} s",
            )


def large_case(kind, count):
    rng = np.random.default_rng(0)
    ball = dr.MMDBall(0.01)

    def prepare(size):
        if kind == "support points in four dimensions":
            samples = rng.normal(size=(500, 4))
            support = rng.uniform(-4, 4, (size, 4))
            return lambda: dr.worst_case_probability(samples, ball, safe=dr.Box(-3, 3), support=support).gap
        margins = rng.normal(-2.5, 1, size)
        if kind == "margins, `certify`":
            return lambda: dr.certify({"a": margins}, ball, max_risk=0.05) and None
        return lambda: dr.worst_case_probability(margins, ball).gap

    prepare(2000)()
    gap, seconds = timed(prepare(count))
    return (
        f"{seconds:.3f} s",
        "" if gap is None else f"{gap:.0e}",
        f"{peak_megabytes():.0f} MB",
    )


def large():
    header("input", "size", "time", "gap", "peak memory of the process")
    for kind, counts in [
        ("margins, `worst_case_probability`", (10**5, 10**6, 10**7)),
        ("margins, `certify`", (10**5, 10**6, 10**7)),
        ("support points in four dimensions", (5000, 50_000, 500_000)),
    ]:
        for count in counts:
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                line(kind, f"{count:,}", *fresh.submit(large_case, kind, count).result())


if __name__ == "__main__":
    for part in (entry, finite, continuous, large):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
            print()
