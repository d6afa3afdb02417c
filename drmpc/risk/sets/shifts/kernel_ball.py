"""A Gaussian MMD ball around every shifted law of a margin.

Let each sample's margin lie in [low, high] under every shift, unless it holds an outlier, which has the probability
η. For a witness F of the ball, and any Q within the ball around a shifted law P,

    Q(margin > limit) ≤ E_P[F] + price ≤ E[max of F on [low, high]] + η max F + price.

Both ends are needed. F is at least 1 far away on either side, so its increasing envelope is at least 1 everywhere.
"""

from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.samples import DIVERGED, Samples
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.mmd.on_lattice import interval_witness
from drmpc.risk.sets.witness import Witness

_NO_SPREAD = 1e-8  # Of the distance to the limit: a margin that varies less does so by round-off.
_BANDWIDTHS_TO_LIMIT = 8  # For such a margin. The kernel has vanished by then.


def ball_witness(
    ball: MMDBall, intervals: Array, limit: float, ends: Array, outliers: float, slack: float
) -> tuple[Witness, MMDBall]:
    """A witness on (n, 2) rows of (low, high), and the ball with its bandwidth fixed.

    Args:
        ball: It has a `lattice`.
        intervals: The samples to fit to.
        limit: The largest safe margin.
        ends: (2,), the support of the margin.
        outliers: η.
        slack: As in `AmbiguitySet.solve`.
    """
    finite = intervals[intervals[:, 1] < DIVERGED]
    if not len(finite):
        return Witness.constant(1.0), ball
    # The sum of the two ends spreads as the margin does under the widest shift.
    widest = finite.sum(axis=1)
    bandwidth = ball.fit(Samples.even(widest[:, None])).line_bandwidth
    distance = abs(np.median(finite[:, 1]) - limit)
    if ball.scale_free and bandwidth <= _NO_SPREAD * distance:
        bandwidth = max(np.ptp(finite), distance / _BANDWIDTHS_TO_LIMIT) or 1.0
    lattice = ball.lattice()
    assert lattice is not None
    witness = interval_witness(lattice._replace(bandwidth=float(bandwidth)), finite, limit, ends, slack)
    price = witness.price + outliers * witness.ceiling()
    return replace(witness, price=price), ball.with_bandwidth(float(bandwidth))
