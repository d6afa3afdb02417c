"""The one hold-out of recorded rows, for certificates, audits and studies alike."""

from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Indices
from drmpc.assurance.holdout.shared_rows import used_rows
from drmpc.control.planning_data import PlanningData
from drmpc.modeling import Uncertainty
from drmpc.modeling.recorded import STEP

LEAST_SAMPLES = 10  # Fewer give no bound worth stating.
_SPLITTING_STREAM = 7_000_001  # No controller's seed shares it.


@dataclass(frozen=True, eq=False)
class RowSplit:
    """The recorded rows that a controller does not plan with, by kind of table and in random order.

    Attributes:
        tuning: Those that may choose back-offs.
        certifying: Those that have no say in any plan.
    """

    tuning: dict[str, Indices]
    certifying: dict[str, Indices]


def split_rows(
    uncertainty: Uncertainty,
    planning_data: PlanningData,
    *,
    steps: int,
    seed: int,
    tuning: bool,
    also_used: PlanningData = (),
) -> RowSplit:
    """Split the recorded rows of `uncertainty` that are not in `planning_data`.

    Args:
        uncertainty: Whose rows are split.
        planning_data: What the controller plans with.
        steps: The length of a sample. One of a flat series takes that many rows.
        seed: Fixes the split.
        tuning: Whether half of the rows are set aside for tuning.
        also_used: Further rows that must not certify. They do not move the split.

    Raises:
        ValueError: If too few rows are left to certify with.
    """
    split = RowSplit({}, {})
    for kind, total in uncertainty.row_counts.items():
        unused = np.flatnonzero(~used_rows(uncertainty, kind, planning_data))
        unused = np.random.default_rng([_SPLITTING_STREAM, seed, len(planning_data)]).permutation(unused)
        half = len(unused) // 2 if tuning else 0
        certifying = unused[half:]
        certifying = certifying[~used_rows(uncertainty, kind, also_used)[certifying]]

        needed = LEAST_SAMPLES * (steps if kind == STEP else 1) * (2 if tuning else 1)
        left = len(certifying) + min(half, len(certifying))
        if left < needed:
            raise ValueError(
                f"the recorded data has {total} rows and the controller plans with "
                f"{total - half - len(certifying)} of them, but certifying needs at least {needed} others, "
                "and hundreds to be useful. Use fewer scenarios, or record more"
            )
        split.tuning[kind] = unused[:half]
        split.certifying[kind] = certifying
    return split
