"""How far a later period's innovations lie from the fitted ones, and whether a controller's set covers that."""

from collections.abc import Mapping

import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube import TubeMPC
from drmpc.assurance.wrapping import unwrapped
from drmpc.control import BaseController
from drmpc.results.settings import Innovations
from drmpc.risk.sets.shifts.shift_set import ShiftSet
from drmpc.studies.tails import worst_tail

_SHUFFLES = 39  # One period exceeds the largest drift or spread of so many about one time in twenty.
_WINDOWS = 36
_LEAST_WINDOW = 25  # Steps. The spread of fewer is mostly noise.
_QUANTILES = 61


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


def coverage_sentence(controller: BaseController, later: Mapping[str, Array]) -> str:
    """Whether its set holds the later period in each tail that is checked; "" if it has no set that can be seen."""
    certified = unwrapped(controller)
    if not isinstance(certified, CertifiedMPC | TubeMPC):
        return ""
    if not later.keys() <= certified.uncertainty.per_step.keys():
        return "Its certificates do not sample the fit's innovations, so nothing shows that they apply to this log."
    if not certified.ambiguity.scale_free:
        return "Its set is sized in the units of the margins, so the innovations cannot tell whether it covers them."
    tail = worst_tail(certified, later)
    if tail is None:
        return "Its set covers the later period, in each tail of the innovations that was checked."
    if tail.is_chance:
        return f"Its set covers the later period only to within chance: {tail.figures()}."
    return f"Its set does not cover the later period, so its certified risk need not hold: {tail.figures()}."
