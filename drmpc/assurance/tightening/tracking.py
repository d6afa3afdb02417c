"""Finds quantiles on many samples once, and then follows them from plan to plan on a few.

The samples stay the same, so the error of the few does too. A quantile s from the many is kept as its gap to a
plain quantile a of the few, in standard deviations: s = a + gap · σ. It is searched for again only when the margin
changes its shape, which shows in the distance of a from the mean, and is near its limit.

Nothing here has to be right for a certificate to be true.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.assurance.tightening.quantile_rule import Quantiles, needed_shifts
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement

_ANCHOR_SHARE = 0.03  # Of the samples lie beyond a. That is about where a risk of 5% puts the limit.
_SAME_SHAPE = 2.7  # In standard deviations, over the root of the samples: about one standard error of a
_FAR = 0.4  # A quantile so many standard deviations under its limit needs no precise value,
_LIKE_SHAPE = 0.25  # as long as the shape has moved by no more than this.
_NEIGHBOURS = 4  # In steps
# The share by which the allowed risk may move, and the spread for a set with units of its own
_SAME_SIZE = 0.05


@dataclass(frozen=True)
class Tracked:
    """What was found for each entry when it was last searched. NaN if it never was.

    Attributes:
        gap: As above.
        shape: The distance of a from the mean, in standard deviations.
        spread: σ.
        allowed: The risk that the search aimed at.
        caution: That of the search.
        quantiles: What the next search should know.
    """

    gap: Array
    shape: Array
    spread: Array
    allowed: Array
    caution: float
    quantiles: Quantiles | None


def tracked_shifts(
    entries: MarginTable,
    precise: Callable[[], MarginTable] | None,
    wanted: Mask,
    requirement: Requirement,
    allowed: Array,
    caution: float,
    known: Tracked | None,
) -> tuple[Array, Tracked]:
    """As `needed_shifts`. `precise` gives the same entries on many samples; without it `entries` are searched."""
    if known is None or len(known.gap) != len(wanted) or known.caution != caution:
        unknown = np.full(len(wanted), np.nan)
        known = Tracked(
            unknown, unknown, unknown, unknown, caution, None if known is None else known.quantiles
        )
    if precise is None:
        shifts, quantiles = needed_shifts(entries, wanted, requirement, allowed, caution, known.quantiles)
        return shifts, Tracked(known.gap, known.shape, known.spread, known.allowed, caution, quantiles)

    if not wanted.any():
        return np.full(len(wanted), -np.inf), known

    summary = entries.summary
    anchor = np.full(len(wanted), np.nan)
    rank = int((1 - _ANCHOR_SHARE) * entries.values.shape[1])
    margins = entries.values[wanted]
    margins.partition(rank, axis=1)
    anchor[wanted] = margins[:, rank]
    unit = np.where(summary.spread > 0, summary.spread, np.nan)
    anchor[anchor == np.inf] = np.nan  # So many diverged.
    shape = (anchor - summary.mean) / unit
    # An entry that was never searched may borrow from a step near it, but only to learn that it is far from its limit.
    source = _nearest_known(known.gap)
    change = np.abs(shape - known.shape[source])
    is_alike = _is_near(allowed, known.allowed[source])
    if not requirement.ambiguity.scale_free:
        is_alike &= _is_near(unit, known.spread[source])
    followed = anchor + known.gap[source] * unit
    is_same = np.isfinite(known.gap) & (change <= _SAME_SHAPE / math.sqrt(entries.values.shape[1]))
    is_far = (change <= _LIKE_SHAPE) & (followed < -_FAR * unit)
    is_followed = is_alike & (is_same | is_far)
    shifts = np.where(is_followed, followed, np.where(wanted, summary.top, -np.inf))
    searched = wanted & ~is_followed & ~entries.certain
    if not searched.any():
        return shifts, known

    # The many samples cost far more than a search on them, and entries that only borrow so far are often next.
    searched |= wanted & np.isnan(known.gap) & ~entries.certain
    found, quantiles = needed_shifts(precise(), searched, requirement, allowed, caution, known.quantiles)
    shifts[searched] = found[searched]
    is_learned = searched & np.isfinite(shape)
    return shifts, Tracked(
        gap=np.where(is_learned, (found - anchor) / unit, known.gap),
        shape=np.where(is_learned, shape, known.shape),
        spread=np.where(is_learned, unit, known.spread),
        allowed=np.where(is_learned, allowed, known.allowed),
        caution=caution,
        quantiles=quantiles,
    )


def _nearest_known(gap: Array) -> Indices:
    """For each entry, the nearest of its neighbours that has a `gap`, itself first; or else itself."""
    own = np.arange(len(gap))
    known = np.flatnonzero(np.isfinite(gap))
    if not len(known):
        return own
    nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, own)]
    return np.where(np.abs(nearest - own) <= _NEIGHBOURS, nearest, own)


def _is_near(size: Array, known: Array) -> Mask:
    return np.abs(size - known) <= _SAME_SIZE * known
