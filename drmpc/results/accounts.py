"""What a study keeps of the accounts of an `AdaptiveMPC`."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.account import RowAccount


class AccountLog(NamedTuple):
    """One row's account on each applied plan: `simulation.account(name)`. Each is (episode, step), and NaN if lost.

    A plan knows only of the steps before it, so the last step of an episode is in no count.

    Attributes:
        backoff: What the plan was asked to keep from the limit.
        debt: As in `RowAccount`.
        steps: The steps that were judged so far.
        violations: Those that violated, by the states that the controller was given.
        apart: The violations among them that the bound leaves out.
        bound: The most that the others can be.
        misses: The steps whose error was above their back-off.
    """

    # Stored studies hold these in this order.
    backoff: Array
    debt: Array
    steps: Array
    violations: Array
    apart: Array
    bound: Array
    misses: Array

    @property
    def totals(self) -> "AccountLog":
        """Each episode's largest figures, (episode,). For a count, that is its last one."""
        return AccountLog(*(np.fmax.reduce(values, axis=1) for values in self))


def logged(row: RowAccount) -> tuple[float, ...]:
    """One step's entry of an `AccountLog`."""
    return row.backoff, row.debt, row.steps, row.violations, row.apart, row.bound(), row.misses
