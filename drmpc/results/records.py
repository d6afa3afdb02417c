"""What running some episodes gives: arrays by episode, and what their plans told of the controller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.types import Array, Mask

# Stored studies hold indices into these two, so entries may only be appended.
STATUSES = ("not run", "solved", "feasible", "infeasible", "out of budget", "failed", "recovery")
VERDICTS = (
    "",
    "met",
    "exceeded",
    "floor",
    "infeasible",
    "no effect",
    "out of rounds",
    "no plan",
    "expired",
    "out of time",
)
Codes = NDArray[np.int8]


def has_failed(statuses: Codes) -> Mask:
    return statuses >= STATUSES.index("infeasible")


class Records(NamedTuple):
    """The arrays of some episodes. `Simulation` explains them. The episode axis is first."""

    states: Array
    inputs: Array
    margins: Array
    stage_costs: Array
    statuses: Codes
    times: Array
    estimates: Array | None = None
    verdicts: Codes | None = None
    certified: Array | None = None
    backoffs: Array | None = None
    horizon_risk: Array | None = None
    horizon_observed: Array | None = None
    horizon_backoff: Array | None = None
    accounts: Array | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """Those that exist, by name."""
        return {name: values for name, values in self._asdict().items() if values is not None}


@dataclass(frozen=True)
class PlanFacts:
    """What plans tell of their controller, however it is wrapped. Facts merge alike in any order.

    Attributes:
        in_sample: The episodes, of the whole study, that meet a recorded row on which these plans rest.
        max_risk: By row, the lowest risk that a certificate allowed.
        ambiguities: The certificates' sets, as text.
        spaces: Where those sets sit.
        has_lasting_draws: Whether a certificate sampled a constant or a recorded trajectory.
        covers: What the first certificate of the first episode covers, in words.
    """

    in_sample: frozenset[int] = frozenset()
    max_risk: Mapping[str, float] = field(default_factory=dict)
    ambiguities: frozenset[str] = frozenset()
    spaces: frozenset[str] = frozenset()
    has_lasting_draws: bool = False
    covers: str = ""

    def merged(self, other: "PlanFacts") -> "PlanFacts":
        max_risk = dict(self.max_risk)
        for row, risk in other.max_risk.items():
            max_risk[row] = min(risk, max_risk.get(row, risk))
        return PlanFacts(
            self.in_sample | other.in_sample,
            max_risk,
            self.ambiguities | other.ambiguities,
            self.spaces | other.spaces,
            self.has_lasting_draws or other.has_lasting_draws,
            self.covers or other.covers,
        )


class Batch(NamedTuple):
    """Consecutive episodes of the controller `name`, from the episode `first` on."""

    name: str
    first: int
    records: Records
    facts: PlanFacts
