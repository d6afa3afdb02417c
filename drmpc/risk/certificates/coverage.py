"""Says where a certificate's set sits, and which shifts of the draws that covers.

A set on a margin does not cover the same shift of each of the n draws behind it. If a share q of the draws are
outliers, then a share 1 − (1 − q)ⁿ of the margins are. If a margin is linear in its draws and each drifts by d
standard deviations, it drifts by up to d √n of its own.
"""

import math

import numpy as np

from drmpc._shared.text import counted, percent_down, round_down
from drmpc.risk.certificates.margin_table import DrawCounts, MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.losses.samples import DIVERGED, Samples
from drmpc.risk.sets.covered_shifts import CoveredShifts

_MOST_SAMPLES = 1_000  # Enough for two digits
_DIGITS = 2


def describe(requirement: Requirement, entries: MarginTable, entry: int, name: str, step: int) -> str:
    """The sentences for a certificate, with the `entry` of the constraint `name` at `step` as their example."""
    if requirement.space == "state":
        return (
            "The set sits on the state at each step, and not on each draw. "
            "For the joint risk it sits on the largest margin."
        )
    sizes = requirement.ambiguity.shift_sizes
    if sizes is not None:
        counts = entries.draws if entries.on_draws else None
        return sizes.describe(name, step, None if counts is None else int(counts.per_entry[entry]))
    if entries.draws is None:
        return _of_margin(requirement, entries, entry, name, step)
    covered = _covered(requirement, entries, entry, int(entries.draws.per_entry[entry]), name, step)
    return " ".join([covered, *_what_a_draw_is(entries.draws)])


def _of_margin(requirement: Requirement, entries: MarginTable, entry: int, name: str, step: int) -> str:
    where = "The set sits on each margin as a whole, and not on each of the disturbances behind it."
    shifts = _shifts(requirement, entries, entry)
    if shifts is None:
        return where
    subject = "a normal margin" if requirement.ambiguity.composes else "that margin"
    return f"{where} For {name!r} at step {step} it covers {_listed(shifts, subject, 'samples')}."


def _what_a_draw_is(counts: DrawCounts) -> list[str]:
    sentences = ["A draw is one named quantity at one step."]
    if counts.lasting:
        sentences.append(
            f"For {', '.join(counts.lasting)} it is a whole run: a share of outliers is then one of runs and not "
            "of steps, and a drift is its length over all steps."
        )
    if counts.joint:
        sentences.append(
            f"For {', '.join(counts.joint)} a drift is its length over all entries, measured by their joint "
            "covariance. That allows far less where correlated ones drift apart."
        )
    return sentences


def _covered(
    requirement: Requirement, entries: MarginTable, entry: int, draws: int, name: str, step: int
) -> str:
    holds = f"{name!r} at step {step} holds {counted(draws, 'draw')}"
    shifts = _shifts(requirement, entries, entry)
    if requirement.space == "draws":
        where = f"The set sits on each draw; {holds}."
        if shifts is None:
            return where
        return f"{where} It covers {_listed(shifts, 'a normal draw')}."

    where = f"The set sits on each margin, and not on each draw; {holds}."
    if shifts is None or not draws:
        return where
    per_draw = shifts._replace(
        mean_shift=shifts.mean_shift / math.sqrt(draws),
        outlier_share=1 - (1 - shifts.outlier_share) ** (1 / draws),
    )
    return f"{where} By its samples, it there covers {_listed(per_draw, 'each draw, if the margin is linear in them')}."


def _shifts(requirement: Requirement, entries: MarginTable, entry: int) -> CoveredShifts | None:
    margins = entries.outcomes(entry)[:_MOST_SAMPLES]
    margins = margins[margins < DIVERGED]
    if not len(margins) or not np.ptp(margins):
        return None
    return requirement.ambiguity.covered_shifts(Samples.even(margins[:, None]))


def _listed(shifts: CoveredShifts, subject: str, outcomes: str = "draws") -> str:
    drift = f"a drift of {round_down(shifts.mean_shift, _DIGITS):g} standard deviations in {subject}"
    if not shifts.outlier_share:
        return f"no arbitrary outliers, but {drift}"
    share = percent_down(round_down(shifts.outlier_share, _DIGITS))
    return f"arbitrary outliers in {share} of the {outcomes}, or {drift}"
