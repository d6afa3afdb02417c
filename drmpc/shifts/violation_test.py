"""Tests whether violations outrun the risks that were certified for them.

The figure pₜ in `first_step` bounds the chance, given the past at t, of a violation at the row's reach. So a bet
against pₜ is fair. If the outcome takes d steps, the next d − 1 bets are placed before it is known, and share draws
with it. They go to other wealths: each row has d that take turns, and each has its own part of the false alarms.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control import Plan, SolverError
from drmpc.modeling import ControlProblem
from drmpc.shifts.wealth import Wealth, event_factors


class _Bet(NamedTuple):
    turn: int
    risk: float | None  # None where the applied input has no certificate


class RowBets:
    """The bets on one row, whose outcome is known after `delay` steps.

    Attributes:
        row: Its name.
        evidence: The most that any of its wealths has.
        settled: The number of bets in the latest stretch over which violations have outrun the risks.
        violations: How many of them met a violation.
        certified: The sum of their risks.
    """

    def __init__(self, row: str, delay: int, false_alarm: float) -> None:
        self.row = row
        self.violations = 0
        self.certified = 0.0
        self.settled = 0
        self._wealths = [Wealth(false_alarm / delay) for _ in range(delay)]
        self._evidence = np.zeros(delay)
        self._open: deque[_Bet] = deque()
        self._placed = 0

    @property
    def evidence(self) -> float:
        return float(self._evidence.max())

    def update(self, risk: float | None, violated: bool) -> None:
        """Place this step's bet, and settle the one whose outcome this step is."""
        self._open.append(_Bet(self._placed % len(self._wealths), risk))
        self._placed += 1
        if len(self._open) == len(self._wealths):
            self._settle(self._open.popleft(), violated)

    def forfeit(self) -> None:
        """Count the open bets as lost. Dropping them would be unfair if a run's end depends on its course."""
        while self._open:
            self._settle(self._open.popleft(), violated=False)

    def _settle(self, bet: _Bet, violated: bool) -> None:
        if bet.risk is None:
            return
        factors = event_factors(np.array([[violated]]), np.array([bet.risk]))
        self._evidence[bet.turn] = self._wealths[bet.turn].update(factors)[0]
        if self.violations <= self.certified:
            self.violations = 0
            self.certified = 0.0
            self.settled = 0
        self.violations += violated
        self.certified += bet.risk
        self.settled += 1


class ViolationTest:
    """Bets on every row of a problem.

    Args:
        problem: What the plans are about.
        false_alarm: The chance that the evidence ever reaches 1 while the certified risks are true.
    """

    def __init__(self, problem: ControlProblem, false_alarm: float) -> None:
        delays = problem.lags + 1
        self._rows = [
            RowBets(row, delay, false_alarm / len(problem.rows))
            for row, delay in zip(problem.rows, delays.tolist(), strict=True)
        ]
        self._state: Array | None = None

    @property
    def leader(self) -> RowBets:
        """The row with the most evidence."""
        return max(self._rows, key=lambda bets: bets.evidence)

    def update(self, plan: Plan, x_next: Array, margins: Array) -> None:
        """Take one step of the plant, with the (row,) `margins` that it had."""
        if self._state is not None and not np.allclose(plan.x, self._state, atol=0):
            for bets in self._rows:  # Another run has begun, or steps were left out.
                bets.forfeit()
        self._state = x_next.copy()
        risks = {} if plan.certificate is None else plan.certificate.first_step
        violated = margins > plan.problem.tolerances
        for bets, is_violated in zip(self._rows, violated.tolist(), strict=True):
            bets.update(risks.get(bets.row), is_violated)


def applied_plan(plan: Plan) -> Plan:
    """The plan whose certificate, if any, is of the input that was applied.

    Raises:
        SolverError: If the plan failed, and does not say what was applied in its place.
    """
    if plan.solved:
        return plan
    if plan.applied_input is None:
        raise SolverError(
            f"the plan at step {plan.step} failed, so the monitor cannot know the input. Pass plan.recovery if "
            "that was applied, or else plan.applied(u)"
        )
    if plan.recovery is None:
        return plan
    return plan.recovery.applied(plan.applied_input)
