"""The one hold-out of recorded rows, for certificates, audits and studies alike."""

from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Indices
from drmpc.assurance.holdout.shared_rows import used_rows
from drmpc.control.planning_data import PlanningData
from drmpc.modeling import Uncertainty
from drmpc.modeling.recorded import STEP
from drmpc.risk.statistics.independence import is_sorted

LEAST_SAMPLES = 10  # Fewer give no bound worth stating.
LEAVE_ROWS = (
    "A tightened CertifiedMPC calibrates on every row if it can. With samples=5000 it leaves half of them, or give it "
    "only a part with uncertainty.take(...)"
)
_SPLITTING_STREAM = 7_000_001  # No controller's seed shares it.
_STRETCHES = 40  # Enough to mix the seasons of a record, and few enough to leave long stretches


@dataclass(frozen=True, eq=False)
class RowSplit:
    """The recorded rows that a controller does not plan with, by kind of table and in random order.

    A flat series is shuffled in stretches.

    Attributes:
        tuning: Those that may choose back-offs. Empty arrays if none are set aside.
        certifying: Those that have no say in any plan.
        totals: How many rows there are in all.
        is_halved: Whether rows are set aside for tuning.
    """

    tuning: dict[str, Indices]
    certifying: dict[str, Indices]
    totals: dict[str, int]
    is_halved: bool

    def check_enough(self, steps: int) -> None:
        """Refuse too few rows for samples of `steps` steps. One of a flat series takes that many rows."""
        for kind, total in self.totals.items():
            parts = [self.certifying[kind], self.tuning[kind]] if self.is_halved else [self.certifying[kind]]
            needed = LEAST_SAMPLES * (steps if kind == STEP else 1)
            if min(map(len, parts)) < needed:
                is_spent = not len(self.certifying[kind])
                further = f". {LEAVE_ROWS}" if is_spent else ""
                used = total if is_spent else total - sum(map(len, parts))
                raise ValueError(
                    f"the recorded data has {total} rows and the controller plans with "
                    f"{used} of them, but certifying needs at least {needed * len(parts)} "
                    f"others, and hundreds to be useful. Use fewer scenarios, or record more{further}"
                )


def split_rows(
    uncertainty: Uncertainty,
    planning_data: PlanningData,
    *,
    seed: int,
    tuning: bool,
    also_used: PlanningData = (),
) -> RowSplit:
    """Split the recorded rows of `uncertainty` that are not in `planning_data`.

    Args:
        uncertainty: Whose rows are split.
        planning_data: What the controller plans with.
        seed: Fixes the split.
        tuning: Whether half of the rows are set aside for tuning.
        also_used: Further rows that must not certify. They do not move the split.

    Raises:
        ValueError: If too few rows are left to certify even one step.
    """
    split = RowSplit({}, {}, dict(uncertainty.row_counts), tuning)
    for kind in uncertainty.row_counts:
        unused = np.flatnonzero(~used_rows(uncertainty, kind, planning_data))
        rng = np.random.default_rng([_SPLITTING_STREAM, seed, len(planning_data)])
        is_series = kind == STEP and not any(map(is_sorted, uncertainty.tables[kind].values()))
        unused = _shuffled_stretches(unused, rng) if is_series else rng.permutation(unused)
        half = len(unused) // 2 if tuning else 0
        rest = unused[half:]
        split.tuning[kind] = unused[:half]
        split.certifying[kind] = rest[~used_rows(uncertainty, kind, also_used)[rest]]
    split.check_enough(steps=1)
    return split


def _shuffled_stretches(rows: Indices, rng: np.random.Generator) -> Indices:
    """Neighbours stay together, so a rollout keeps any dependence that is too weak for the test to see."""
    stretches = np.array_split(rows, _STRETCHES)
    return np.concatenate([stretches[index] for index in rng.permutation(_STRETCHES)])
