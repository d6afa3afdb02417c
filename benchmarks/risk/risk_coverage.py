"""How often a 95% certificate covers the true worst case, and how tight it is.

python -m benchmarks.risk.risk_coverage
"""

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.risk import moment_programs

RADIUS = 0.01
SOURCES = {
    "normal": stats.norm(-2.5),
    "heavy-tailed (Student, 3)": stats.t(3, -4),
    "skewed (log-normal)": stats.lognorm(0.8, -6),
    "two-valued": stats.rv_discrete(values=([-2, 1], [0.97, 0.03]))(),
}


def true_worst_case(source, bandwidth):
    """By cvxpy, on a fine grid that holds the source's probabilities, with one more atom at infinity."""
    low, high = source.ppf([1e-5, 1 - 1e-5])
    grid = (
        bandwidth
        / 16
        * np.arange(
            np.floor(16 * max(low / bandwidth - 3, -30)), np.ceil(16 * min(max(high, 0) / bandwidth + 3, 20))
        )
    )
    if hasattr(source.dist, "pdf"):
        centre = np.diff(source.cdf(np.append(grid, grid[-1] + bandwidth / 16) - bandwidth / 32))
    else:
        grid = np.union1d(grid, source.dist.xk)
        centre = source.pmf(grid)
    factor = moment_programs.low_rank_factor(moment_programs.gaussian(grid, grid, bandwidth))
    factor = np.vstack([factor, np.zeros(factor.shape[1])])
    return moment_programs.solve(factor, np.append(centre, 0), np.append(grid >= 0, 1.0), RADIUS)[0]


def bounds(source, count, repeats, ball, rng):
    """Each repeat is a step of one certificate; the steps share no sample."""
    certificate = dr.certify(
        {"margin": source.rvs((count, repeats), random_state=rng)}, ball, max_risk=0.05, confidence=0.95
    )
    return certificate.risk["margin"], certificate.bandwidth["margin"]


def coverage(source, count, repeats, rng):
    """The truth is that of the ball with the bandwidth that each repeat chose."""
    risk, widths = bounds(source, count, repeats, dr.MMDBall(RADIUS), rng)
    # A first part with no spread gives bandwidth 0. It is held to the ball of the source's own bandwidth.
    widths = np.where(widths > 0, widths, np.median(widths[widths > 0]))
    knots = np.unique(np.quantile(widths, np.linspace(0, 1, 7)))
    truth = np.interp(widths, knots, [true_worst_case(source, width) for width in knots])
    return np.mean(risk >= truth), np.median(risk), np.median(truth)


def main():
    rng = np.random.default_rng(0)
    print("| margins | samples | covered | median bound | true worst case |\n|---|---|---|---|---|")
    for name, source in SOURCES.items():
        for count in (50, 200, 1000, 5000):
            covered, bound, truth = coverage(source, count, 1000, rng)
            print(f"| {name} | {count:,} | {covered:.1%} | {bound:.3f} | {truth:.3f} |")
    source = stats.norm(-3.5)
    ball = dr.MMDBall(RADIUS, dr.GaussianKernel(0.675))
    print(f"\nLimit at 3.5 deviations, bandwidth 0.675, true worst case {true_worst_case(source, 0.675):.4f}")
    print("| samples | confidence=0.95 | bootstrap radius | concentration radius |\n|---|---|---|---|")
    for count in (100, 365, 2000, 10000):
        others = []
        for margins in source.rvs((11, count), random_state=rng):
            radii = dr.bootstrap_radius(margins, ball.kernel), dr.concentration_radius(count)
            others.append(dr.risk_curve(margins, ball, RADIUS + np.array(radii)).upper)
        ours, (bootstrap, concentration) = (
            np.median(bounds(source, count, 1000, ball, rng)[0]),
            np.median(others, axis=0),
        )
        print(f"| {count:,} | {ours:.4f} | {bootstrap:.3f} | {concentration:.3f} |")


if __name__ == "__main__":
    main()
