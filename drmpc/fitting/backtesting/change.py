"""How far a later period's innovations lie from the fitted ones, and whether a controller's set covers that."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.text import percent
from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube import TubeMPC
from drmpc.assurance.wrapping import unwrapped
from drmpc.control import BaseController
from drmpc.modeling.recorded import STEP, Key
from drmpc.results.settings import Innovations
from drmpc.risk.certificates.certify import certify
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.shifts.shift_set import ShiftSet

_SHUFFLES = 39  # One period exceeds the largest drift or spread of so many about one time in twenty.
_WINDOWS = 36
_LEAST_WINDOW = 25  # Steps. The spread of fewer is mostly noise.
_QUANTILES = 61
_TAILS = np.array([0.005, 0.02, 0.05, 0.15])  # The shares of the fitted draws at which coverage is checked
_FALSE_ALARM = 0.025  # Of saying that a set does not cover a period that it does
_DRAWS = 20_000  # Of a controller's source that is no recorded data


def compared(fitted: Array, later: Array) -> Innovations:
    """What the report draws of one disturbance."""
    scores = (later - fitted.mean()) / fitted.std()
    edge = scipy.special.ndtri(1 - 1 / min(len(fitted), len(later)))
    levels = scipy.special.ndtr(np.linspace(-edge, edge, _QUANTILES))
    windows = np.array_split(np.arange(len(later)), min(_WINDOWS, len(later) // _LEAST_WINDOW))
    return {
        "fitted": np.quantile((fitted - fitted.mean()) / fitted.std(), levels).tolist(),
        "later": np.quantile(scores, levels).tolist(),
        "steps": [int(window[len(window) // 2]) for window in windows],
        "means": [float(scores[window].mean()) for window in windows],
        "spreads": [float(scores[window].std()) for window in windows],
    }


def shift_sentences(name: str, fitted: Array, later: Array) -> str:
    """The shift of one disturbance, beside that which chance alone puts between two samples of these sizes."""
    drift, spread, outliers = _covering(fitted, later)
    rng = np.random.default_rng(0)
    pooled = np.concatenate([fitted, later])
    shuffled = [_covering(*np.split(rng.permutation(pooled), [len(fitted)])) for _ in range(_SHUFFLES)]
    chance_drift, chance_spread, _ = np.max(shuffled, axis=0)
    is_shifted = drift > chance_drift or spread > chance_spread
    verdict = "more than chance" if is_shifted else "within chance"
    return (
        f"Against the fitted period, {name} has moved by {(later.mean() - fitted.mean()) / fitted.std():+.2f} standard "
        f"deviations, and has {later.std() / fitted.std():.2f} times the spread. To cover its tails too takes a drift "
        f"of {drift:g}, a spread of {spread:g} and {outliers:.0%} of outliers. That is {verdict}: two samples "
        f"of one period would take a drift of up to {chance_drift:g} and a spread of up to {chance_spread:g}."
    )


def _covering(before: Array, after: Array) -> tuple[float, float, float]:
    found = ShiftSet.covering(before, after)
    drift, spread = found.shift_sizes.of("")
    return float(drift), float(spread), found.outliers


class _Tail(NamedTuple):
    """One tail of one disturbance.

    Attributes:
        words: Which it is.
        seen: The share of the later draws in it.
        allowed: The most that the set lets it hold.
        chance: The probability of seeing so much more than that, by Fisher's exact test.
    """

    words: str
    seen: float
    allowed: float
    chance: float


def coverage_sentence(controller: BaseController, later: Mapping[str, Array]) -> str:
    """Whether its set holds the later period in each tail that is checked; "" if it has no set that can be seen.

    A violation is a tail of the draws, and any kind of set bounds the probability of one. So this serves them all.
    """
    certified = unwrapped(controller)
    if not isinstance(certified, CertifiedMPC | TubeMPC):
        return ""
    if not later.keys() <= certified.uncertainty.per_step.keys():
        return "Its certificates do not sample the fit's innovations, so nothing shows that they apply to this log."
    if not certified.ambiguity.scale_free:
        return "Its set is sized in the units of the margins, so the innovations cannot tell whether it covers them."
    tails = []
    for name, values in later.items():
        ambiguity = certified.ambiguity
        if ambiguity.shift_sizes is not None and ambiguity.shift_sizes.names:
            drift, spread = ambiguity.shift_sizes.of(name)
            ambiguity = ShiftSet(float(drift.max()), float(spread.max()), ambiguity.shift_sizes.outliers)
        tails += _tails(name, _own_draws(certified, name), values, ambiguity)
    exceeded = [tail for tail in tails if tail.seen > tail.allowed]
    if not exceeded:
        return "Its set covers the later period, in each tail of the innovations that was checked."
    worst = min(exceeded, key=lambda tail: tail.chance)
    figures = (
        f"{worst.words} came at {percent(worst.seen)} of steps, and the set allows {percent(worst.allowed)}"
    )
    if worst.chance < _FALSE_ALARM / len(tails):
        return f"Its set does not cover the later period, so its certified risk need not hold: {figures}."
    return f"Its set covers the later period only to within chance: {figures}."


def _own_draws(controller: CertifiedMPC | TubeMPC, name: str) -> Array:
    uncertainty = controller.uncertainty
    recorded = uncertainty.tables.get(STEP, {}).get(Key("per_step", name))
    if recorded is not None:
        return recorded.ravel()
    model = controller.problem.model
    draws = uncertainty.draw(model, _DRAWS, 1, 0)
    return draws.per_step[0, draws.per_step_index.index(model.parameters[name].start)]


def _tails(name: str, own: Array, later: Array, ambiguity: AmbiguitySet) -> list[_Tail]:
    tails = []
    for side, sign in (("highest", 1), ("lowest", -1)):
        limits = np.quantile(sign * own, 1 - _TAILS)
        margins = {name: sign * own[:, None] - limits}
        bounds = certify(margins, ambiguity, max_risk=float(_TAILS.max()), confidence=None).risk[name]
        shares = (sign * later[:, None] > limits).mean(axis=0)
        for level, seen, allowed in zip(_TAILS.tolist(), shares.tolist(), bounds.tolist(), strict=True):
            count = round(seen * len(later))
            in_tail = count + round(allowed * len(own))
            chance = scipy.stats.hypergeom.sf(count - 1, len(own) + len(later), in_tail, len(later))
            words = f"values of {name} like its {side} {100 * level:g}%"
            tails.append(_Tail(words, seen, allowed, float(chance)))
    return tails
