"""How many episodes an audit runs: it doubles them until it is decided."""

from typing import NamedTuple

import numpy as np

from drmpc.risk.certificates.certify import certify
from drmpc.risk.certificates.requirement import Requirement

_FIRST_LOOK = 100  # The fewest that show a risk of 5%, if none violates
# With fewer, a skewed margin's floor is often too high.
_AMPLE = (1_000, 2_000, 5_000, 10_000, 20_000, 50_000)
_PATIENCE = 4  # An undecided audit goes on to this many times the ample number.
_MOST_STEPS = 5_000_000  # It does so only up to so many steps in all, which bounds its memory.
_FLOOR_SHARE = 0.75  # With ample episodes the floor takes up at most this share of the allowed risk.
_FAR = 100  # Standard deviations from a limit at which only the floor is left of the risk


class Sizes(NamedTuple):
    """Numbers of episodes.

    Attributes:
        looks: Those at which the audit may stop, rising.
        ample: Enough to certify a design that is far from its limits, with room to spare.
    """

    looks: list[int]
    ample: int

    @classmethod
    def fixed(cls, episodes: int) -> "Sizes":
        return cls([episodes], episodes)

    @classmethod
    def choose(cls, requirement: Requirement, steps: int, most: float) -> "Sizes":
        """For episodes of so many `steps`, of which the recorded rows cover at `most` so many."""
        ample = int(min(_ample(requirement), most))
        if requirement.confidence is None:  # Without one, nothing says when the episodes suffice.
            return cls.fixed(ample)
        last = int(max(min(_PATIENCE * ample, _MOST_STEPS // steps, most), ample))
        doublings = range(int(np.log2(max(last / _FIRST_LOOK, 1))))
        return cls([*(_FIRST_LOOK * 2**doubling for doubling in doublings), last], ample)


def _ample(requirement: Requirement) -> int:
    allowed = requirement.least_allowed
    rng = np.random.default_rng(0)
    for episodes in _AMPLE:
        margins = {"far": rng.standard_normal(episodes) - _FAR}
        certificate = certify(
            margins, requirement.ambiguity, max_risk=allowed, confidence=requirement.confidence
        )
        floor = certificate.risk["far"][0]
        if floor <= _FLOOR_SHARE * allowed:
            return episodes
    # Where even the most would not do, they are not worth their time.
    return _AMPLE[-1] if floor <= allowed else _AMPLE[0]
