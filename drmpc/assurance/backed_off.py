"""A controller that always keeps the same distance from its limits."""

from collections.abc import Mapping
from dataclasses import replace

from drmpc._shared.types import Json, Parameters, Values
from drmpc.assurance.wrapping import Wrapping
from drmpc.control import BaseController, Plan
from drmpc.control.planning_data import PlanningData, declare, merged

_NOT_HELD_OUT = (
    "The fixed back-offs were found on recorded rows that this first certificate does not hold out. "
    "For one that does, wrap the backed-off controller in a CertifiedMPC."
)


class BackedOff(Wrapping):
    """Adds a fixed back-off to every plan.

    Args:
        controller: The design.
        backoff: By row name.
        tuned_on: The recorded rows on which `backoff` was found. Every plan rests on them too.
    """

    def __init__(
        self, controller: BaseController, backoff: Mapping[str, float], tuned_on: PlanningData = ()
    ) -> None:
        self.controller = controller
        self.problem = controller.problem
        self.planning_data = merged(controller.planning_data, tuned_on)
        self.backoff = self.problem.backoff_array(backoff) * self.problem.enforced
        self.backoff.flags.writeable = False
        self._by_name = dict(backoff)
        self._tuned_on = tuned_on
        self._freeze()

    def around(self, controller: BaseController) -> "BackedOff":
        return BackedOff(controller, self._by_name, self._tuned_on)

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        """See `Controller.plan`. A `backoff` is added to the fixed one."""
        total = self.backoff + self.problem.backoff_array(backoff)
        plan = self.controller.plan(x, previous=previous, parameters=parameters, backoff=total)
        if not self._tuned_on:
            return plan
        # Later steps learn of the rows from `previous`.
        if previous is None and plan.certificate is not None:
            plan = replace(plan, certificate=plan.certificate.with_notes(_NOT_HELD_OUT))
        return replace(plan, planning_data=declare(merged(plan.planning_data, self._tuned_on)))

    def settings(self) -> dict[str, Json]:
        return super().settings() | {"wraps": self.controller.settings()}
