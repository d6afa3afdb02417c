"""Sources of uncertainty, as drmpc is given them and as they really are.

The real one is a function of independent standard normal *seeds*: one for each step, one that all steps share, and one
for the state's error. No function increases a KL or total-variation distance, so a shift of the seeds that is within a
ball is one of the draws too.
"""

from dataclasses import dataclass

import numpy as np
from scipy import signal, special, stats

import drmpc as dr

SHARED = -2
ERROR = -1
# Only an outlier's seed lies beyond this. There every shape goes on in a line, so that bounded ones have outliers.
FAR = 7.0
WIDTH = np.sqrt(3)
# By name, the SciPy distribution and its quantile at a seed. All have mean 0 and variance 1, and are rising.
SHAPES = {
    "normal": (stats.norm, (0, 1), lambda z: z),
    "uniform": (stats.uniform, (-WIDTH, 2 * WIDTH), lambda z: WIDTH * (2 * special.ndtr(z) - 1)),
    "exponential": (stats.expon, (-1, 1), lambda z: -np.log(special.ndtr(-z)) - 1),
    "Laplace": (
        stats.laplace,
        (0, np.sqrt(0.5)),
        lambda z: -np.sign(z) * np.log(2 * special.ndtr(-np.abs(z))) * np.sqrt(0.5),
    ),
}
DEPENDENT = ("drifting records", "overlapping records", "copied records")
# Of the variance of trajectories, the share that all their steps have in common.
COMMON_SHARE = 0.3
COLUMNS = 16
MATRICES = ("matrix distribution", "matrix function")
# A variance in place of 0, which SciPy refuses.
NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Source:
    """The disturbance is w + c: a draw at each step, and a constant."""

    kind: str
    shape: str
    noise: float
    constant: float = 0.0  # The standard deviation of c, which is normal.
    offset: float = 0.0  # The mean of c.
    error: float = 0.0  # The standard deviation of the error of the first state, which is normal.
    phase: float = 0.0  # Of the cycle that trajectories follow.
    period: int | None = None
    drift: float = 0.0  # Of w, c and the error, each in its own standard deviations.
    spread: float = 1.0

    def quantile(self, seeds):
        near = np.clip(seeds, -FAR, FAR)
        return self.noise * (SHAPES[self.shape][2](near) + seeds - near)

    def trajectories(self, seeds, first_column):
        angle = self.phase + (first_column + np.arange(len(seeds) + SHARED))[:, None]
        mixed = np.sqrt(1 - COMMON_SHARE) * seeds[:SHARED] + np.sqrt(COMMON_SHARE) * seeds[SHARED]
        return 1.5 * self.noise * np.sin(angle) + (1 + 0.5 * np.cos(angle)) * self.quantile(mixed)

    def disturbances(self, seeds, clock):
        """(step, sample), from seeds (step + 2, sample)."""
        if self.kind == "trajectories":
            return self.trajectories(seeds, clock % self.period if self.period else clock)
        deviations = self.quantile(seeds[:SHARED]) + self.constant * seeds[SHARED]
        return self.offset + self.spread * deviations + self.drift * (self.noise + self.constant)

    def errors(self, seeds):
        """(sample,), of the first state."""
        return self.error * (self.spread * seeds[ERROR] + self.drift)

    def draws(self, steps):
        """The seeds of each draw, in the order in which they act."""
        if self.kind == "trajectories":
            return [[*range(steps), SHARED]]
        if self.kind in ("few records", "overlapping records"):
            return [list(range(steps))]
        return [[ERROR], [SHARED], *([step] for step in range(steps))]

    def given(self, rng):
        """What drmpc gets for w: a distribution, a function or records."""
        match self.kind:
            case "function":
                return lambda generator, count: self.quantile(generator.standard_normal(count))
            case "flat records":
                return self.quantile(rng.standard_normal(rng.choice([3000, 12_000])))
            case "trajectories":
                return self.trajectories(rng.standard_normal((COLUMNS + 2, 2000)), 0).T
            case "few records":
                return self.quantile(rng.standard_normal((100, COLUMNS)))
            case "drifting records":
                return self.quantile(slow_drift(rng, 12_000))
            case "overlapping records":
                series = self.quantile(rng.standard_normal(1500))
                return rng.permutation(np.lib.stride_tricks.sliding_window_view(series, COLUMNS))
            case "copied records":
                return rng.permutation(np.tile(self.quantile(rng.standard_normal(40)), 250))
        family, (location, scale), _ = SHAPES[self.shape]
        return family(location * self.noise, scale * self.noise)

    def uncertainty(self, rng):
        groups = {"per_step": {"w": self.given(rng)}}
        if self.constant:
            groups["constant"] = {"c": stats.norm(0, self.constant)}
        if self.error:
            groups["initial_state"] = {"x": stats.norm(0, self.error)}
        if self.period:
            groups["period"] = self.period
        return dr.Uncertainty(**groups)

    def matrix_uncertainty(self):
        """The draws of w as the upper right entry of a 2 × 2 matrix."""

        def matrices(generator, count):
            return self.quantile(generator.standard_normal((count, 1, 1))) * np.array([[0, 1], [0, 0]])

        if self.kind == "matrix function":
            return dr.Uncertainty(per_step={"M": matrices})
        covariances = {"rowcov": self.noise**2 * np.diag([1, NEGLIGIBLE]), "colcov": np.diag([NEGLIGIBLE, 1])}
        return dr.Uncertainty(per_step={"M": stats.matrix_normal(**covariances)})


def slow_drift(rng, count, share=0.07, pole=0.9995):
    """A standard normal series whose level wanders. Its neighbours' correlation is only `share`."""
    start = [pole * rng.standard_normal()]
    level, _ = signal.lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.standard_normal(count), zi=start)
    return np.sqrt(share) * level + np.sqrt(1 - share) * rng.standard_normal(count)
