"""Reads predictions off plans and outcomes off states, and enters both in the account."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array
from drmpc.assurance.adaptive import debt
from drmpc.control import Plan, Status, clock
from drmpc.control.account import ALARM_DEBT, Account, Prediction, RowAccount
from drmpc.modeling import ControlProblem, Policy, Uncertainty
from drmpc.modeling.read_only import read_only
from drmpc.modeling.round_off import is_negligible, is_round_off, round_off_tolerances


class Bookkeeper:
    """Keeps the accounts of one problem. It has no state: they travel on the plans.

    Args:
        problem: What the plans are about.
        max_risk: By row, for those that get an account.

    Attributes:
        new_account: That of a cold start.
        at_reach: (row, H), the entry of each of those rows that the applied input decides.
    """

    def __init__(self, problem: ControlProblem, max_risk: Mapping[str, float]) -> None:
        self._problem = problem
        self._indices = np.array([problem.rows.index(name) for name in max_risk])
        self._lags = problem.lags[self._indices]
        self._tolerances = problem.tolerances[self._indices]
        self._round_off = round_off_tolerances(problem)[self._indices]
        self._overshoots = self._tolerances - self._round_off
        self._nominal = Uncertainty().draw(problem.model, 1, problem.horizon, 0)
        self._backed_off = (problem.enforced & problem.controllable)[self._indices]
        self._widening = np.sqrt(np.maximum(np.arange(problem.horizon) - self._lags[:, None], 0))
        self.at_reach = np.zeros(problem.enforced.shape, bool)
        self.at_reach[self._indices, self._lags] = True
        rows = map(debt.new_row, max_risk.values(), self._lags.tolist())
        self.new_account = Account(FrozenDict(zip(max_risk, rows, strict=True)))

    def check(self, account: Account) -> None:
        """Refuse an account that was kept on other terms, since its bound would not be this one's."""
        found = _terms(account)
        expected = _terms(self.new_account)
        if found != expected:
            raise ValueError(
                f"the account is for the (row, max_risk, lag) {found}, but this controller has {expected}. "
                "To start a new one, pass dataclasses.replace(previous, account=None)"
            )

    def margins(self, previous: Plan, x: Array, known: Array) -> Array:
        """Those of the step from `previous` to the state `x`, at which the parameters are `known`."""
        problem = self._problem
        _, u = clock(problem, previous)
        acting = problem.model.dead_time.acting(previous.in_transit, u)
        margins = problem.margins(
            previous.x, u, x, previous.parameters[0], known, previous.last_input, acting
        )
        return margins[self._indices]

    def settled(self, account: Account, previous: Plan, margins: Array) -> Account:
        """The `account` of `previous`, after the step that had these `margins`."""
        rows = self._as_applied(account, previous)
        predicted = [math.nan if row.pending[0] is None else row.pending[0].margin for row in rows]
        errors = margins - predicted
        effects = np.abs(np.where(np.isnan(errors), margins, errors))
        violations = (margins > self._overshoots) & ~is_round_off(margins, effects, self._round_off)
        errors[is_negligible(np.abs(errors), self._tolerances)] = 0.0
        outcomes = map(debt.Outcome, margins.tolist(), errors.tolist(), violations.tolist())
        after = map(debt.after_step, rows, outcomes, self._tolerances.tolist(), self._overshoots.tolist())
        return Account(FrozenDict(zip(account, after, strict=True)), skipped=account.skipped)

    def _as_applied(self, account: Account, previous: Plan) -> list[RowAccount]:
        """The rows, with their latest predictions moved to the input that was really applied."""
        rows = list(account.values())
        _, applied = clock(self._problem, previous)
        planned = account.planned_input
        if planned is None or np.array_equal(planned, applied):
            return rows
        with np.errstate(invalid="ignore"):
            changes = self._under_input(previous, applied) - self._under_input(previous, planned)
        for index, change in enumerate(changes.tolist()):
            *earlier, latest = rows[index].pending
            if latest is not None:
                latest = _if_finite(latest._replace(margin=latest.margin + change))
            rows[index] = rows[index]._replace(pending=(*earlier, latest))
        return rows

    def _under_input(self, plan: Plan, u: Array) -> Array:
        """The nominal margins at the reach, which no later input moves."""
        policy = Policy(np.tile(u, (self._problem.horizon, 1)))
        held = replace(plan, status=Status.SOLVED, policy=policy, applied_input=None, replay=None)
        return self._nominal_margins(held)[self._indices, self._lags]

    def _nominal_margins(self, plan: Plan) -> Array:
        return plan.rollout(self._nominal).margins[:, :, 0]

    def foreseen(self, plan: Plan) -> Array:
        """The margins that a solved plan expects, (row, H): its controller's own, or else the nominal ones."""
        return self._nominal_margins(plan) if plan.margins is None else plan.margins

    def distances(self, account: Account, least: Array) -> Array:
        """What each row of the account is to keep at its reach. `least` is the caller's back-off, (row, H)."""
        wanted = list(map(debt.wanted_backoff, account.values(), self._overshoots.tolist()))
        return np.maximum(wanted, least[self._indices, self._lags])

    def backoff(self, account: Account, distances: Array, least: Array) -> Array:
        """Those `distances` over the horizon, (row, H).

        Each later step is at the reach in its turn, and must then keep the same distance. To leave a weak input the
        room for that, k steps past the reach keep √k times the reserve on top. A strong input just plans to act later.
        """
        reserves = np.array([row.reserve * row.errors.spread for row in account.values()])
        wanted = distances[:, None] + reserves[:, None] * self._widening
        backoff = least.copy()
        backoff[self._indices] = np.maximum(wanted * self._backed_off, least[self._indices])
        return backoff

    def entered(self, plan: Plan, account: Account, distances: Array, given: Array) -> Plan:
        """`plan` and its recovery with their accounts.

        Args:
            plan: Of the wrapped controller.
            account: Up to the plan's state.
            distances: What the plan should have kept.
            given: The back-off that it was made with, (row, H), which is less where that was not feasible.
        """
        if plan.recovery is not None:
            # If the failed plan is passed on, its prediction is moved to the input that was applied, like any other.
            recovery = self.entered(plan.recovery, account, distances, given)
            return replace(plan, recovery=recovery, account=recovery.account)
        predicted = (
            self._predicted(plan, distances, given) if plan.solved else np.full_like(distances, np.nan)
        )
        rows = {}
        for name, margin, distance in zip(account, predicted.tolist(), distances.tolist(), strict=True):
            row = account[name]
            prediction = _if_finite(Prediction(margin, distance, in_alarm=row.debt > ALARM_DEBT))
            rows[name] = row._replace(backoff=distance, pending=(*row.pending, prediction))
        planned_input = read_only(plan.u) if plan.solved else None
        return replace(plan, account=Account(FrozenDict(rows), plan.step, planned_input, account.skipped))

    def _predicted(self, plan: Plan, distances: Array, given: Array) -> Array:
        """The predictions at the reach. They include the controller's own caution, so that it is not paid twice."""
        at_reach = (self._indices, self._lags)
        if plan.margins is None:
            return self._nominal_margins(plan)[at_reach]
        own_backoff = np.array([plan.backoff[name] for name in self._problem.rows]) - given
        cautious = (plan.margins + np.maximum(own_backoff, 0))[at_reach]
        highest = debt.slack(distances, self._tolerances) - distances
        if (cautious <= highest).all():
            return cautious
        # Under a CVaR, or with discarded scenarios, the worst one passes a back-off that the nominal plant keeps.
        is_kept = self._nominal_margins(plan)[at_reach] <= highest
        return np.where(is_kept, np.minimum(cautious, -distances), cautious)


def after_gap(account: Account, steps: int) -> Account:
    """The account after so many `steps` whose outcome was not seen. What was predicted before them is dropped."""
    rows = {name: row._replace(pending=(None,) * row.lag) for name, row in account.items()}
    return Account(FrozenDict(rows), skipped=account.skipped + steps)


def _terms(account: Account) -> list[tuple[str, float, int]]:
    return [(name, row.max_risk, row.lag) for name, row in account.items()]


def _if_finite(prediction: Prediction) -> Prediction | None:
    return prediction if math.isfinite(prediction.margin) else None
