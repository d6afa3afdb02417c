"""Asks a controller for the inputs of several episodes, and applies the rule for failed solves."""

from collections.abc import Mapping
from time import perf_counter
from typing import Protocol

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.adapters.dompc.followed import assumed_names, check_assumed
from drmpc.control import Plan, Status
from drmpc.control.account import Account
from drmpc.control.planning_data import declare
from drmpc.modeling import ControlProblem
from drmpc.results.accounts import AccountLog, logged
from drmpc.results.records import STATUSES, Codes
from drmpc.studies.certificate_log import CertificateLog
from drmpc.studies.conditions import FailureRule
from drmpc.studies.handover import Handover
from drmpc.studies.observer import Told
from drmpc.studies.policies import PlainPolicy, plain_policy

_SOLVED = STATUSES.index(Status.SOLVED.value)
_FAILED = STATUSES.index(Status.FAILED.value)


class Actor(Protocol):
    """Drives the episodes of one batch.

    Attributes:
        statuses: How each solve ended, (episode, step).
        times: The seconds that it took, (episode, step).
        substeps: The integrator's substeps in each plan, (episode, step). None if no plan integrates.
        certificates: None while no plan has had a certificate or a verdict.
        accounts: As in `Simulation`. None while no plan has had an account.
    """

    statuses: Codes
    times: Array
    substeps: Indices | None
    certificates: CertificateLog | None
    accounts: Array | None

    def act(self, step: int, x: Array, live: Indices, told: Mapping[int, Told]) -> Array:
        """The inputs, (nu, n), for the states (nx, n) of the `live` episodes. NaN stops an episode."""


class Planner:
    """An `Actor` that calls `plan` for each episode. It appends every plan to `plans`, if that is a list."""

    def __init__(
        self,
        handover: Handover,
        plant: ControlProblem,
        rule: FailureRule,
        episodes: range,
        clock: Indices,
        plans: list[Plan] | None,
    ) -> None:
        controller = handover.controller
        count = len(episodes)
        steps = len(clock)
        self._episodes = episodes
        self._controller = controller
        self._handover = handover
        self._clock = clock
        self._skipped = np.diff(clock, prepend=-1) - 1
        self._problem = controller.problem
        self._assumed = assumed_names(plant)
        self._rule = rule
        self._plans = plans
        self._previous: list[Plan | None] = [None] * count
        self._last_solved: list[Plan | None] = [None] * count
        self.statuses = np.zeros((count, steps), np.int8)
        self.times = np.full((count, steps), np.nan)
        # A policy's episodes must be the same with and without plans.
        self._is_policy = plain_policy(controller) is not None
        self.substeps: Indices | None = None if self._is_policy else np.ones((count, steps), int)
        self.certificates: CertificateLog | None = None
        self.accounts: Array | None = None

    def act(self, step: int, x: Array, live: Indices, told: Mapping[int, Told]) -> Array:
        if self._skipped[step]:
            self._skip(step, x, live)
        inputs = np.empty((self._problem.model.nu, len(live)))
        for column, episode in enumerate(live.tolist()):
            inputs[:, column] = self._act(step, x[:, column].copy(), episode, told.get(episode))
        return inputs

    def _skip(self, step: int, x: Array, live: Indices) -> None:
        """Move the plans' clock over the rows of a log that lie before this step."""
        for column, episode in enumerate(live.tolist()):
            previous = self._previous[episode]
            self._previous[episode] = self._handover.skipped(previous, x[:, column], int(self._skipped[step]))
            self._last_solved[episode] = None
        if self.certificates is not None:
            self.certificates.restart(step)

    def _act(self, step: int, x: Array, episode: int, told: Told | None) -> Array:
        forecasts = self._handover.forecasts(episode, self._clock[step])
        started = perf_counter()
        plan = self._handover.plan(x, self._previous[episode], told, forecasts)
        self.times[episode, step] = perf_counter() - started
        self.statuses[episode, step] = STATUSES.index(plan.status.value)
        if self._assumed:
            check_assumed(plan, self._assumed)

        applied = plan
        if self._rule == "recover" and not plan.solved and plan.recovery is not None:
            applied = plan.recovery
        declare(applied.planning_data)  # It may have been made in another thread, or before this study.
        if applied.certificate is not None or applied.verdict is not None:
            if self.certificates is None:
                self.certificates = CertificateLog(self._controller, self._episodes, len(self._clock))
            knows_error = told is not None and self._handover.takes_error
            self.certificates.add(applied, episode, step, knows_error=knows_error)

        if applied.account is not None:
            self._log_account(applied.account, episode, step)

        if applied.solved:
            u = applied.u
            self._last_solved[episode] = applied
            if self.substeps is not None:
                self.substeps[episode, step:] = applied.substeps
        else:
            u = self._fall_back(x, plan, self._last_solved[episode])
            if np.isfinite(u).all():
                plan = plan.applied(u)
            applied = plan
        self._previous[episode] = applied
        if self._plans is not None:
            self._plans.append(plan)
        return u

    def _log_account(self, account: Account, episode: int, step: int) -> None:
        rows = self._problem.rows
        if self.accounts is None:
            self.accounts = np.full((*self.times.shape, len(rows), len(AccountLog._fields)), np.nan)
        for index, name in enumerate(rows):
            if name in account:
                self.accounts[episode, step, index] = logged(account[name])

    def _fall_back(self, x: Array, failed: Plan, last: Plan | None) -> Array:
        problem = self._problem
        if callable(self._rule):
            argument = "the result of on_failure"
            return problem.whole_inputs(
                argument, problem.model.inputs.flatten(argument, self._rule(x, failed))
            )
        if self._rule == "stop":
            return np.full(problem.model.nu, np.nan)
        if self._rule == "hold" or self._is_policy or last is None or last.policy is None:
            return failed.last_input
        age = failed.step - last.step
        if age >= len(last.inputs):
            return failed.last_input
        whole_state = np.concatenate([x, failed.in_transit])
        return last.policy.input_at(age, whole_state, problem.input_lower, problem.input_upper)


class BatchActor:
    """An `Actor` that runs a plain policy on all episodes at once, and makes no plans."""

    def __init__(self, policy: PlainPolicy, rule: FailureRule, count: int, clock: Indices) -> None:
        problem = policy.controller.problem
        steps = len(clock)
        self._clock = clock
        self._policy = policy.controller.start_episodes(count, policy.backoff)
        self._stops = rule == "stop"
        self._count = count
        self._x = np.zeros((problem.model.nx, count))
        self._u = np.repeat(problem.initial_input[:, None], count, axis=1)
        # Transposed, so that what one step writes is contiguous
        self.statuses = np.zeros((steps, count), np.int8).T
        self.times = np.full((steps, count), np.nan).T
        self.substeps: Indices | None = None
        self.certificates: CertificateLog | None = None
        self.accounts: Array | None = None

    def act(self, step: int, x: Array, live: Indices, told: Mapping[int, Told]) -> Array:
        chosen = slice(None) if len(live) == self._count else live
        self._x[:, chosen] = x
        started = perf_counter()
        u = self._policy(self._x.copy(), int(self._clock[step]))[:, chosen]
        self.times[chosen, step] = (perf_counter() - started) / self._count
        solved = np.isfinite(u).all(axis=0)
        self.statuses[chosen, step] = np.where(solved, _SOLVED, _FAILED)
        fall_back = np.nan if self._stops else self._u[:, chosen]
        u = np.where(solved, u, fall_back)
        self._u[:, chosen] = u
        return u
