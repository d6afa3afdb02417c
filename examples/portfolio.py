"""The portfolio with the best worst-case return among those that lose over 10% with probability at most 10%."""

import cvxpy as cp
import numpy as np

import drmpc as dr

rng = np.random.default_rng(0)
means = np.array([0.03, 0.08])
spreads = np.array([0.03, 0.1])
support = dr.Box(means - 4 * spreads, means + 4 * spreads)
returns = support.clip(rng.normal(means, spreads, (1000, 2)))
shifted = rng.normal(means - 0.3 * spreads, 1.3 * spreads, (100_000, 2))

shares = cp.Variable(2, nonneg=True)
limit = dr.ChanceConstraint(lambda r: -(r @ shares) - 0.1, risk=0.1)
for radius in (0.0, 0.02):
    result = dr.minimize_worst_case(
        lambda r: -(r @ shares),
        returns,
        dr.MMDBall(radius),
        support=support,
        constraints=[cp.sum(shares) == 1, limit],
    )
    print(result)
    odds = np.mean(shifted @ shares.value < -0.1)
    print(f"  shares {shares.value.round(3)}; after a shift, a large loss has odds {odds:.1%}\n")
