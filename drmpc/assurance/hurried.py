"""The wrapped controller during one step with a time limit."""

import time

from drmpc._shared.types import Parameters, Values
from drmpc.assurance.certifying.schedule import TimedSchedule
from drmpc.control import BaseController, Plan
from drmpc.control.deadline import Due


class Hurried(BaseController):
    """Gives each solve its deadline, and tells the schedule how long it took.

    Args:
        controller: What is hurried.
        schedule: That of the step.
        guess: For the first step of a run, a plan that was made beforehand. It spares the cold start.
    """

    def __init__(self, controller: BaseController, schedule: TimedSchedule, guess: Plan | None) -> None:
        self.problem = controller.problem
        self._controller = controller
        self._schedule = schedule
        self._guess = guess if controller.takes_backoff else None
        self._due = schedule.first_due

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        controller = self._controller
        began = time.perf_counter()
        with Due(self._due):
            plan = None
            if self._guess is not None:
                backoffs = self.problem.backoff_array(backoff)
                plan = controller.replan(
                    self._guess, x, previous=previous, parameters=parameters, backoff=backoffs
                )
            if plan is None or not (plan.solved or plan.recovery):
                plan = controller.plan(x, previous=previous, parameters=parameters, backoff=backoff)
        self._due = self._schedule.due
        self._schedule.note_solve(time.perf_counter() - began)
        return plan

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        began = time.perf_counter()
        with Due(self._due):
            plan = self._controller.replan(
                guess, x, previous=previous, parameters=parameters, backoff=backoff
            )
        self._schedule.note_solve(time.perf_counter() - began)
        return plan
