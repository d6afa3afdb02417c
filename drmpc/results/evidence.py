"""Whether the episodes of a study can stand as evidence, and the intervals of their costs."""

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.assurance.holdout.rows import LEAST_SAMPLES, LEAVE_ROWS
from drmpc.risk.statistics import blocks, intervals
from drmpc.risk.statistics.intervals import ApproximateInterval, Interval

_OTHER_ROWS = f"Simulate on recorded rows that it has not seen, or let it plan with fewer. {LEAVE_ROWS}"


def suffice(held_out: Mask) -> bool:
    """Whether these episodes can speak for the study. A short one needs no more than all of its own."""
    return bool(held_out.all() or held_out.sum() >= LEAST_SAMPLES)


def in_sample_caveats(held_out: Mask) -> list[str]:
    """A sentence on the episodes that are not `held_out`, if there are any."""
    if not suffice(held_out):
        return [f"{_overlap(held_out)}, and too few are left to bound its risk. {_OTHER_ROWS}."]
    return [] if held_out.all() else [f"{_overlap(held_out)}, so they are left out."]


def _overlap(held_out: Mask) -> str:
    used = int((~held_out).sum())
    return f"{used:,} of {len(held_out):,} episodes meet recorded rows that the controller planned with"


def check_enough(held_out: Mask) -> None:
    """Refuse to certify on too few episodes."""
    if not suffice(held_out):
        raise ValueError(
            f"{_overlap(held_out)}, but certifying needs at least {LEAST_SAMPLES} others, and hundreds to be "
            f"useful. {_OTHER_ROWS}"
        )


def check_independent(reuses_records: bool, dependence: str) -> None:
    """Refuse to state a confidence of episodes that share recorded rows, or meet dependent ones."""
    if reuses_records:
        raise ValueError(
            "these episodes share recorded rows, so they are no independent samples and no confidence can "
            "be stated. Run no more episodes than the records cover, or pass confidence=None"
        )
    if dependence:
        raise ValueError(
            "these episodes cannot pass as independent samples, so no confidence can be stated. "
            f"{dependence} Or pass confidence=None"
        )


def closeness(margins: Array) -> Array:
    """Each step's margin in its standard deviations, from (episode, step, row). Of several rows, the largest."""
    margins = margins.reshape(-1, margins.shape[2])
    margins = np.where(np.isfinite(margins), margins, 0.0)
    spreads = margins.std(axis=0)
    varies = spreads > 0
    if not varies.any():
        return margins[:, 0]
    return (margins[:, varies] / spreads[varies]).max(axis=1)


def mean_cost(costs: Array, held_out: Mask, confidence: float) -> Interval:
    """The mean over the held-out episodes. If they are too few, that over all, without an interval."""
    if suffice(held_out):
        return intervals.mean(costs[held_out], confidence)
    return Interval(intervals.mean(costs, confidence).value, np.nan, np.nan)


def cost_by_blocks(stage_costs: Array, confidence: float) -> Interval:
    """The cost of one long episode, with an interval for what a run of its length costs on average."""
    with np.errstate(over="ignore", invalid="ignore"):
        _, lower, upper = blocks.mean_by_blocks(stage_costs, confidence)
        return ApproximateInterval(
            float(stage_costs.sum()), len(stage_costs) * lower, len(stage_costs) * upper
        )
