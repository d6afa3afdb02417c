"""The toy figures of Zhu, Jitkrittum, Diehl and Schölkopf (CDC 2020), beside the bound on the whole line."""

import matplotlib.pyplot as plt
import numpy as np

import drmpc as dr
from drmpc.reporting import plot_risk_curve, plot_worst_case

draws = np.random.RandomState(0).randn(100)
safe = dr.Box(upper=2.5)
kernel = sum(dr.GaussianKernel(scale * 1.19) for scale in (0.25, 0.5, 1, 2, 4))
figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")

# Ten samples, and ten unsafe points to which mass may move.
few = dr.worst_case_probability(
    draws[:10], dr.MMDBall(0.1, kernel), safe=safe, support=np.linspace(2.6, 3.5, 10)
)
plot_worst_case(few, axes[0, 0])

# The paper's grid gives a lower bound. Only the whole line gives a certificate.
radii = np.linspace(0, 0.5, 11)
ball = dr.MMDBall(0, kernel)
plot_risk_curve(dr.risk_curve(draws, ball, radii, safe=safe), axes[0, 1], label="the whole line (proven)")
on_grid = dr.risk_curve(draws, ball, radii, safe=safe, support=np.linspace(0, 5, 100))
plot_risk_curve(on_grid, axes[0, 1], label="100 grid points, as in the paper")
axes[0, 1].axhline(dr.cantelli_bound(draws - 2.5), color="0.4", linestyle="--", label="Cantelli")
axes[0, 1].axhline(np.exp(-(2.5**2) / 2), color="0.4", linestyle=":", label="Chernoff, for the true normal")
axes[0, 1].legend(frameon=False)

line = dr.worst_case_probability(draws, dr.MMDBall(0.05), safe=safe)
plot_worst_case(line, axes[1, 0])
plane = np.random.default_rng(0).normal(size=(200, 2))
plot_worst_case(
    dr.worst_case_probability(plane, dr.MMDBall(0.05), safe=dr.Ellipsoid([0, 0], [[14, 3], [3, 10]])),
    axes[1, 1],
)

print(few, line, sep="\n\n")
figure.savefig("moment_problem.png", dpi=110)
