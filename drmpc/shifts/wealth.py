"""Tests by betting, which may be watched for ever.

A bet is a factor that is never negative, and whose mean given the past is at most 1 while a claim is true. The
wealth that is staked on such factors is a supermartingale, so by Ville's inequality it ever reaches 1 / α with
probability at most α. A little of it joins at each step, 1 in all. That is a Shiryaev–Roberts mixture over the time
of a change: what was lost before the change does not count against the wealth that joins after it.
"""

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Mask

_PATIENCE = 500.0  # Half of the wealth has joined after this many steps.
_MOST_WEALTH = 1e200  # Keeps it finite, so that it can fall again.
# An event may be this many times as likely as claimed, in odds. The largest limits what one event can win.
_ODDS_RATIOS = np.array([1.2, 1.5, 2.2, 5.0, 25.0])


class Wealth:
    """Spreads its stake evenly over some bets.

    Args:
        false_alarm: The chance that the evidence ever reaches 1 while all those bets are fair.
    """

    def __init__(self, false_alarm: float) -> None:
        self._false_alarm = false_alarm
        self._staked = np.zeros(0)
        self._steps = 0

    def update(self, factors: Array) -> Array:
        """The evidence after each step of the (step, bet) `factors`."""
        if not self._steps:
            self._staked = np.zeros(factors.shape[1])
        wealth = _grow(self._staked, np.ascontiguousarray(factors), self._steps)
        self._steps += len(factors)
        return self._false_alarm * wealth


@jit
def _grow(staked: Array, factors: Array, steps_before: int) -> Array:
    """All the wealth after each step. `staked` is changed in place."""
    wealth = np.empty(len(factors))
    for step in range(len(factors)):
        waited = _PATIENCE / (_PATIENCE + steps_before + step)
        waiting = _PATIENCE / (_PATIENCE + steps_before + step + 1)
        for bet in range(len(staked)):
            staked[bet] = min((staked[bet] + waited - waiting) * factors[step, bet], _MOST_WEALTH)
        wealth[step] = staked.mean() + waiting
    return wealth


def event_factors(happened: Mask, bounds: Array) -> Array:
    """(step, bet) factors against the claim that (step, event) events have at most the (event,) probabilities.

    For odds ρ > 1, the factor (ρ if it happened, else 1) / (1 + (ρ − 1) · bound) has a mean of at most 1.
    """
    winnings = np.where(happened[..., None], _ODDS_RATIOS, 1.0)
    price = 1 + (_ODDS_RATIOS - 1) * bounds[:, None]
    return (winnings / price).reshape(len(happened), -1)
