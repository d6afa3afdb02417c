"""How far the margins have to come down for a limit on the risk of any violation.

Sharing that risk out over the entries would pay a set's floor for each of them. So the search is on one quantity,
the largest margin M = max m_e / σ_e. If M is too high by s, and the nearest entry's mean stands d units of its σ
under the limit, then every entry is asked to stand d + s units under it. Entries that are far away then take
no share of the risk.

Nothing here has to be right for a certificate to be true.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.assurance.tightening.tracking import Tracked, tracked_shifts
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement

_LEAST_SHARE = 0.25  # Of the allowed risk: the aim, however much the entries beyond control take


def joint_shifts(
    entries: MarginTable,
    precise: Callable[[], MarginTable] | None,
    adjustable: Mask,
    fixed: Mask,
    requirement: Requirement,
    caution: float,
    known: Tracked | None,
) -> tuple[Array, Tracked | None]:
    """As `tracked_shifts`, for the requirement's `max_joint_risk`. The `fixed` entries count, but cannot be moved."""
    assert requirement.max_joint_risk is not None
    summary = entries.summary
    shifts = np.full(len(adjustable), -np.inf)
    chosen = np.flatnonzero(adjustable & ~entries.certain & (summary.spread > 0))
    if not len(chosen):
        return shifts, known
    ambiguity = entries.on_largest(requirement.ambiguity)
    units = summary.spread[chosen] if ambiguity.scale_free else np.ones(len(chosen))
    taken = summary.violated[fixed].sum()
    allowed = max(requirement.max_joint_risk - taken, _LEAST_SHARE * requirement.max_joint_risk)
    excess, found = tracked_shifts(
        entries.largest(chosen, units),
        None if precise is None else lambda: precise().largest(chosen, units),
        np.ones(1, bool),
        replace(requirement, ambiguity=ambiguity),
        np.array([allowed]),
        caution,
        known,
    )
    distance = excess[0] - (summary.mean[chosen] / units).max()
    shifts[chosen] = summary.mean[chosen] + distance * units
    return shifts, found
