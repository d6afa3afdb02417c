"""What the manual claims. The first release lacks some names, and is held to the claims of its own manual."""

from dataclasses import dataclass

import numpy as np

import drmpc as dr

FIRST_RELEASE = not hasattr(dr.Certificate, "covers")
CONFIDENCE = 0.95
# The share of outliers that a unit of MMD covers: two Gaussian features are at most √2 apart.
OUTLIERS_PER_MMD = 1 / np.sqrt(2)
# The drift of a normal margin, in standard deviations, that a unit of MMD covers.
DRIFT_PER_MMD = 2.4


@dataclass(frozen=True)
class Ball:
    """An ambiguity set, and the `space` that is asked for."""

    kind: str
    radius: float
    space: str | None = None
    order: int = 1
    relative: bool = False
    mean: float = 0.0  # Of a `ShiftSet`, whose outliers are the radius.
    spread: float = 1.0

    def build(self):
        if self.kind == "shifts":
            return dr.ShiftSet(self.mean, self.spread, self.radius)
        if self.kind == "Wasserstein":
            return dr.WassersteinBall(self.radius, order=self.order, relative=self.relative)
        sets = {"MMD": dr.MMDBall, "KL": dr.KLBall, "total variation": dr.TotalVariationBall}
        return sets[self.kind](self.radius)

    def per_draw(self, draws):
        """How far each of the `draws` behind a margin may shift: a KL divergence, or a share of outliers."""
        if self.kind == "Wasserstein":
            return 0.0
        size = self.radius * OUTLIERS_PER_MMD if self.kind == "MMD" else self.radius
        composes = self.kind != "MMD" and self.space is None
        return size if composes or FIRST_RELEASE else size / max(draws, 1)


def applied_plan(plan):
    """The plan whose input a loop applies, or None if there is none."""
    if plan.solved:
        return plan
    return None if FIRST_RELEASE else plan.recovery


def between(certificate, row):
    """The stated risks between instants, at the certificate's steps."""
    return () if FIRST_RELEASE else certificate.between.get(row, ())


def study_index(time, reach):
    """Where `certified_risk` has the figure of the input that was applied at `time`."""
    return time if FIRST_RELEASE else time + reach - 1
