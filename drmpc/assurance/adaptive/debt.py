"""The account of one row: what a step adds to it, and the back-off that it then asks for.

A plan predicts the margin g at the row's reach, and is asked to keep g + b ≤ 0. With the margin m that follows,

    error = m − g,    miss = [error > b],    D ← max(D + charge − α, −5).

The theorem in docs/guarantees.md rests on three facts of this file:

1. A violation at a step that kept its back-off is a miss, and is charged 1.
2. Past D = 12, b is at least twice every error that was charged at such a step since D got there.
3. No other step raises D past 12.

The rest only makes it cheap. Below the alarm, b is the quantile of the errors at which a share α of the steps is
charged, and more as D rises.
"""

import math
from typing import NamedTuple, TypeVar

from drmpc._shared.types import Array
from drmpc.assurance.adaptive import errors
from drmpc.control.account import ALARM_DEBT, MOST_CREDIT, RowAccount

_ALARM_FACTOR = 2.0
_LEAST_LEVEL = 0.1  # As a share of the usual one, just before the alarm
# A limit that is active only at times makes many misses harmless, and those are not charged. But one that has been
# out of reach for so many steps, or for most of a young account, may come back for good, so all its misses are.
_IDLE_STEPS = 300
_CHARGE_MEMORY = 50  # Misses
_LEAST_CHARGED_SHARE = 0.25  # So misses are never planned at more than 4 times the allowed rate.
_RESERVE_WAITS = 20.0  # A reserve fades over so many mean waits between two allowed violations.
_MOST_RESERVE = 10.0  # Spreads. Where so much has not helped, the plant has no room to give.
_CALM_WAITS = 2.0  # Errors of 0 are learnt from for so many mean waits between two allowed violations.
_SOLVER_SLACK = 1e-3  # A prediction within this share of its back-off sits on it.
_LARGEST_ERROR = 1e150  # No back-off covers more, and sums of such errors still do not overflow.

Size = TypeVar("Size", float, Array)


class Outcome(NamedTuple):
    """What became of one row in one step.

    Attributes:
        margin: Its value.
        error: How far that is above the prediction, and 0 for round-off. NaN without a prediction.
        is_violation: Whether the limit was passed.
    """

    margin: float
    error: float
    is_violation: bool


def new_row(max_risk: float, lag: int) -> RowAccount:
    """The account of a cold start. No plan has spoken of the steps before the first reach."""
    return RowAccount(max_risk, lag, errors.no_errors(), pending=(None,) * lag)


def slack(backoff: Size, tolerance: Size) -> Size:
    """How far from its back-off a solver may leave a prediction that is meant to sit on it."""
    return tolerance + _SOLVER_SLACK * backoff


def wanted_backoff(row: RowAccount, overshoot: float) -> float:
    """What the next plan should keep from the limit, if a margin up to `overshoot` is no violation."""
    # Near 0 the debt is mostly chance, so it is squared.
    pressure = math.copysign((row.debt / ALARM_DEBT) ** 2, row.debt)
    level = row.max_risk * max(1 - pressure, _LEAST_LEVEL) / max(row.charged_share, _LEAST_CHARGED_SHARE)
    return max(errors.quantile(row.errors, level) - overshoot, _ALARM_FACTOR * row.peak)


def after_step(row: RowAccount, outcome: Outcome, tolerance: float, overshoot: float) -> RowAccount:
    """The account once the step of its oldest prediction has passed.

    Args:
        row: The account before.
        outcome: That step's.
        tolerance: By how much a solver may pass the limit.
        overshoot: By how much the user allows it.
    """
    prediction = row.pending[0]
    is_violation = outcome.is_violation
    if prediction is None or not abs(outcome.error) <= _LARGEST_ERROR:
        return _counted(row, is_violation, was_kept=False, debt=row.debt)

    shortfall = prediction.margin + prediction.backoff
    was_kept = shortfall <= slack(prediction.backoff, tolerance)
    error = outcome.error
    if was_kept and is_violation:
        error = max(error, outcome.margin + prediction.backoff)  # The solver's slack is part of it.
    is_miss = error > prediction.backoff + overshoot or (was_kept and is_violation)
    is_active = shortfall >= -slack(prediction.backoff, tolerance)
    idle_steps = 0 if is_active or is_violation else row.idle_steps + 1
    is_idle = idle_steps > min(_IDLE_STEPS, row.steps / 2)
    is_charged = is_miss and (is_violation or is_idle)

    debt = row.debt + is_charged
    if not was_kept:
        # A violation that is no miss uses up the allowed rate too. But an outage must not be paid for step by step.
        starts_breach = is_violation and not row.breach_steps
        debt = min(row.debt + (is_charged or starts_breach), max(row.debt, ALARM_DEBT))
    # A plain mean until the memory is full. The share of a cold start is a guess, and counts as one miss.
    remembered = min(row.misses + 2, _CHARGE_MEMORY)
    charged_share = row.charged_share + is_miss * (is_charged - row.charged_share) / remembered
    if error == 0:
        history = errors.with_no_error(row.errors, _CALM_WAITS / row.max_risk)
    else:
        history = errors.with_error(row.errors, error)
    row = row._replace(
        errors=history,
        misses=row.misses + is_miss,
        surges=row.surges + (was_kept and is_violation and prediction.in_alarm),
        peak=max(row.peak, error) if was_kept and is_charged else row.peak,
        charged_share=1.0 if is_idle else charged_share,
        idle_steps=idle_steps,
    )
    return _counted(row, is_violation, was_kept, debt)


def _counted(row: RowAccount, is_violation: bool, was_kept: bool, debt: float) -> RowAccount:
    """With the step counted, and its share of the allowed risk taken off the `debt`."""
    debt = max(debt - row.max_risk, -MOST_CREDIT)
    is_breach = is_violation and not was_kept
    # An outage is one breach, however long it lasts.
    reserve = row.reserve * (1 - row.max_risk / _RESERVE_WAITS) + (is_breach and not row.breach_steps)
    return row._replace(
        pending=row.pending[1:],
        steps=row.steps + 1,
        violations=row.violations + is_violation,
        unkept=row.unkept + (not was_kept),
        unkept_violations=row.unkept_violations + is_breach,
        reserve=min(reserve, _MOST_RESERVE),
        breach_steps=row.breach_steps + 1 if is_breach else 0,
        debt=debt,
        peak=row.peak if debt > ALARM_DEBT else 0.0,
    )
