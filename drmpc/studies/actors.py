"""Asks a controller for the inputs of several episodes, and applies the rule for failed solves."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Controller, Plan, Status
from drmpc.estimation.state_error import ErrorSource, WithStateError
from drmpc.results.simulation import STATUSES, VERDICTS, Records

FAILURE_RULES = ("follow", "hold", "stop")
FailureRule = str | Callable[[Array, Plan], Any]
_BY_HORIZON = ("horizon_risk", "horizon_observed", "horizon_backoff")


class Planner:
    """Calls `plan` for each episode. `plans` keeps the first episode's, if it is a list."""

    def __init__(
        self, controller: Controller, rule: FailureRule, count: int, steps: int, plans: list[Plan] | None
    ) -> None:
        self.controller, self.rule, self.plans = controller, rule, plans
        self.problem = controller.problem
        self.substeps: np.ndarray | None = np.ones(count, dtype=int)
        self._previous: list[Plan | None] = [None] * count
        self._last_solved: list[Plan | None] = [None] * count
        self._records: Records = {"statuses": np.zeros((count, steps), np.int8)}
        self._records["times"] = np.full((count, steps), np.nan)
        self._sums = np.zeros((4, count, len(self.problem.rows), self.problem.horizon))

    def act(self, step: int, x: Array, live: np.ndarray, errors: dict[int, ErrorSource]) -> Array:
        """The inputs, (nu, n), for the states (nx, n) of the `live` episodes. NaN stops an episode."""
        inputs = np.empty((self.problem.model.nu, len(live)))
        for column, episode in enumerate(live.tolist()):
            inputs[:, column] = self._act(step, x[:, column].copy(), episode, errors.get(episode))
        return inputs

    def _act(self, step: int, x: Array, episode: int, error: ErrorSource | None) -> Array:
        controller: Any = self.controller
        started = perf_counter()
        if error is not None and isinstance(controller, CertifiedMPC):
            controller = controller.replace(uncertainty=WithStateError(controller.uncertainty, error))
        plan = controller.plan(x, previous=self._previous[episode])
        self._records["times"][episode, step] = perf_counter() - started
        if not isinstance(plan, Plan):
            raise TypeError(f"a controller's plan() must return a drmpc.Plan, got {type(plan).__name__}")
        self._records["statuses"][episode, step] = STATUSES.index(plan.status.value)
        if plan.certificate is not None or plan.verdict is not None:
            self._note_certificate(plan, episode, step)
        if plan.solved:
            u, self._last_solved[episode] = plan.u, plan
            assert self.substeps is not None
            self.substeps[episode] = plan.substeps
        elif np.isfinite(u := self._fall_back(x, plan, self._last_solved[episode])).all():
            plan = plan.applied(u)
        self._previous[episode] = plan
        if self.plans is not None:
            self.plans.append(plan)
        return u

    def _fall_back(self, x: Array, failed: Plan, last: Plan | None) -> Array:
        problem = self.problem
        if callable(self.rule):
            return problem.model.inputs.flatten("the result of on_failure", self.rule(x, failed))
        if self.rule == "stop":
            return np.full(problem.model.nu, np.nan)
        age = 0 if last is None else failed.step - last.step
        if self.rule == "hold" or last is None or last.policy is None or age >= len(last.inputs):
            return failed.last_input
        u, policy = last.inputs[age], last.policy
        if policy.gain is not None and policy.reference is not None:
            u = np.clip(
                u + policy.gain @ (x - policy.reference[age]), problem.input_lower, problem.input_upper
            )
        return u

    def _note_certificate(self, plan: Plan, episode: int, step: int) -> None:
        records, problem, certificate = self._records, self.problem, plan.certificate
        if "verdicts" not in records:
            shape = records["times"].shape
            records["verdicts"] = np.zeros(shape, np.int8)
            records |= {
                key: np.full((*shape, len(problem.rows)), np.nan) for key in ("certified", "backoffs")
            }
        records["verdicts"][episode, step] = VERDICTS.index(plan.verdict) if plan.verdict in VERDICTS else 0
        if certificate is None:
            return
        for row, name in enumerate(problem.rows):
            if name in certificate.risk:
                at = np.asarray(certificate.steps[name]) - problem.offsets[row]
                backoff, covered = plan.backoff[name][at], problem.enforced[row, at]
                found = certificate.risk[name], certificate.empirical[name], backoff, covered
                self._sums[:, episode, row, at] += np.where(covered, found, 0.0)
                if at[0] == 0 and covered[0]:
                    records["certified"][episode, step, row] = found[0][0]
                    records["backoffs"][episode, step, row] = backoff[0]

    def records(self) -> Records:
        if "verdicts" not in self._records:
            return self._records
        with np.errstate(invalid="ignore"):
            return self._records | dict(zip(_BY_HORIZON, self._sums[:3] / self._sums[3], strict=True))


class BatchActor:
    """Runs a plain policy, which offers `start_episodes`, on all episodes at once and makes no plans."""

    substeps = None

    def __init__(self, controller: Any, rule: FailureRule, count: int, steps: int) -> None:
        self._act, self._rule = controller.start_episodes(count), rule
        self._x = np.zeros((controller.problem.model.nx, count))
        self._u = np.repeat(controller.problem.initial_input[:, None], count, axis=1)
        self._statuses, self._times = np.zeros((steps, count), np.int8), np.full((steps, count), np.nan)

    def act(self, step: int, x: Array, live: np.ndarray, errors: dict[int, ErrorSource]) -> Array:
        chosen = slice(None) if len(live) == self._x.shape[1] else live
        self._x[:, chosen] = x
        started = perf_counter()
        u = self._act(self._x.copy(), step)[:, chosen]
        self._times[step, chosen] = (perf_counter() - started) / self._x.shape[1]
        solved = np.isfinite(u).all(axis=0)
        codes = STATUSES.index(Status.SOLVED.value), STATUSES.index(Status.FAILED.value)
        self._statuses[step, chosen] = np.where(solved, *codes)
        self._u[:, chosen] = u = np.where(solved, u, np.nan if self._rule == "stop" else self._u[:, chosen])
        return u

    def records(self) -> Records:
        return {"statuses": self._statuses.T, "times": self._times.T}
