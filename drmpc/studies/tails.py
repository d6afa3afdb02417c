"""Whether a controller's set holds the draws that a plant met, in each of some tails.

A violation is a tail of the draws, and any kind of set bounds the probability of one. So this serves them all.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.text import percent
from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube import TubeMPC
from drmpc.modeling import Uncertainty
from drmpc.modeling.expressions.layout import entry_labels
from drmpc.modeling.recorded import STEP, Key
from drmpc.risk.certificates.certify import certify
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.shifts.shift_set import ShiftSet

# The shares of the controller's draws at which coverage is checked
_TAILS = np.array([0.005, 0.02, 0.05, 0.15])
_FALSE_ALARM = 0.025  # Of saying that a set does not cover draws that it does
_DRAWS = 20_000  # Of a controller's source that is no recorded data


class Tail(NamedTuple):
    """One tail of one scalar disturbance.

    Attributes:
        label: The disturbance.
        words: Which tail it is.
        seen: The share of the plant's draws in it.
        allowed: The most that the set lets it hold.
        chance: The probability of seeing so much more than that, by Fisher's exact test.
    """

    label: str
    words: str
    seen: float
    allowed: float
    chance: float

    @property
    def is_chance(self) -> bool:
        return self.chance >= _FALSE_ALARM

    def figures(self) -> str:
        return (
            f"values of {self.label} like its {self.words} came at {percent(self.seen)} of steps, and the set "
            f"allows {percent(self.allowed)}"
        )


def worst_tail(controller: CertifiedMPC | TubeMPC, met: Mapping[str, Array]) -> Tail | None:
    """The tail that passes a scale-free set most clearly, if any does. Its `chance` allows for all that were checked.

    Args:
        controller: Has the set, and samples each of the names at each step.
        met: By name, the plant's draws: (n,), or (entry, n) for a vector.
    """
    tails = []
    for name, values in met.items():
        ambiguity = controller.ambiguity
        if ambiguity.shift_sizes is not None and ambiguity.shift_sizes.names:
            drift, spread = ambiguity.shift_sizes.of(name)
            ball = ambiguity.ball if isinstance(ambiguity, ShiftSet) else None
            ambiguity = ShiftSet(
                float(drift.max()), float(spread.max()), ambiguity.shift_sizes.outliers, ball
            )
        own = own_draws(controller, name)
        for label, sampled, true in zip(
            entry_labels(name, len(own)), own, np.atleast_2d(values), strict=True
        ):
            tails += _tails(label, sampled, true, ambiguity)
    exceeded = [tail for tail in tails if tail.seen > tail.allowed]
    if not exceeded:
        return None
    worst = min(exceeded, key=lambda tail: tail.chance)
    return worst._replace(chance=worst.chance * len(tails))


def own_draws(controller: CertifiedMPC | TubeMPC, name: str) -> Array:
    """What the controller samples for one per-step name, (entry, n)."""
    uncertainty = controller.uncertainty
    recorded = uncertainty.tables.get(STEP, {}).get(Key("per_step", name))
    if recorded is not None and type(uncertainty) is Uncertainty:  # A subclass moves its rows.
        return recorded.reshape(len(recorded), -1).T
    model = controller.problem.model
    draws = uncertainty.draw(model, _DRAWS, 1, 0)
    first = draws.per_step_index.index(model.parameters[name].start)
    return draws.per_step[0, first : first + model.parameters.width(name)]


def _tails(label: str, own: Array, met: Array, ambiguity: AmbiguitySet) -> list[Tail]:
    tails = []
    for side, sign in (("highest", 1), ("lowest", -1)):
        limits = np.quantile(sign * own, 1 - _TAILS)
        margins = {label: sign * own[:, None] - limits}
        bounds = certify(margins, ambiguity, max_risk=float(_TAILS.max()), confidence=None).risk[label]
        shares = (sign * met[:, None] > limits).mean(axis=0)
        for level, seen, allowed in zip(_TAILS.tolist(), shares.tolist(), bounds.tolist(), strict=True):
            count = round(seen * len(met))
            in_tail = count + round(allowed * len(own))
            chance = scipy.stats.hypergeom.sf(count - 1, len(own) + len(met), in_tail, len(met))
            tails.append(Tail(label, f"{side} {100 * level:g}%", seen, allowed, float(chance)))
    return tails
