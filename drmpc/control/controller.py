"""What makes something a controller, and all that the other layers may ask of one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Json, Parameters, Values
from drmpc.control.plan import Plan, transit_after
from drmpc.control.planning_data import Ledger, PlanningData, merged
from drmpc.modeling import ControlProblem

HOW_TO_WRAP = "Wrap a function with drmpc.from_policy, and a do-mpc design with drmpc.from_do_mpc"


@runtime_checkable
class Controller(Protocol):
    """Anything that plans. The same arguments give the same plan, whatever was called before.

    All that a plan rests on travels on the `Plan`, so a wrapper needs nothing but these two members.

    Example:
        >>> class Logged:
        ...     def __init__(self, inner):
        ...         self.inner, self.problem = inner, inner.problem
        ...
        ...     def plan(self, x, **options):
        ...         print(x)
        ...         return self.inner.plan(x, **options)
    """

    @property
    def problem(self) -> ControlProblem:
        """The model, costs and constraints that its plans are about."""

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        """Plan from a state.

        Args:
            x: The state, as a flat array or a mapping by name.
            previous: The plan of the step before. It carries the clock, the last input and the warm start.
            parameters: Known values that override the problem's for this call.
            backoff: What is added to the margins: a (row, horizon) array, or a mapping by row name.
        """


class BaseController(Frozen, ABC):
    """A controller that answers every question of the other layers. `as_controller` makes one of any other.

    Attributes:
        problem: The model, costs and constraints that its plans are about.
        takes_backoff: Whether `plan` has that option.
        takes_parameters: Likewise.
        follows_backoff: Whether `backoff` can change its plans.
        planning_data: What is known beforehand of its plans' own `planning_data`. It serves only to refuse
            too little data early: hold-out rests on what each plan says.
    """

    problem: ControlProblem
    takes_backoff: bool = True
    takes_parameters: bool = True
    follows_backoff: bool = True
    planning_data: PlanningData = ()

    @abstractmethod
    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        """See `Controller.plan`."""

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        """`plan` once more in the same step, as a wrapper calls it. If it fails, it may leave out `recovery`.

        Args:
            guess: An earlier plan of this step, from which a solver may start.
            x: As in `plan`.
            previous: As in `plan`.
            parameters: As in `plan`.
            backoff: As in `plan`.
        """
        return self.plan(x, previous=previous, parameters=parameters, backoff=backoff)

    def settings(self) -> dict[str, Json]:
        """What the record of a study or an audit says of it."""
        problem = self.problem
        settings: dict[str, Json] = {"type": type(self).__name__, "horizon": problem.horizon}
        if len(problem.blocks) < problem.horizon:
            settings["blocks"] = list(problem.blocks)
        return settings

    def backoff_code(self, backoff: Mapping[str, float]) -> str:
        """Lines for the user's own script that keep a fixed distance from the limits.

        Args:
            backoff: That distance, by row name.
        """
        lines = [f"plan = controller.plan(x, previous=plan, backoff={backoff})"]
        for name, (quantity, side, limit) in self.problem.limits.items():
            if name not in backoff:
                continue
            if side == "upper":
                lines.append(f"# or write {name!r} as: {quantity} <= {limit - backoff[name]:.10g}")
            else:
                lines.append(f"# or write {name!r} as: {quantity} >= {limit + backoff[name]:.10g}")
        return "\n".join(lines)


class UserController(BaseController):
    """A user's own controller. Its `plan` may leave out the options that it has no use for.

    Args:
        controller: The user's object.
    """

    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.problem = controller.problem
        options = inspect.signature(controller.plan).parameters
        takes_any = any(option.kind is option.VAR_KEYWORD for option in options.values())
        self.takes_backoff = takes_any or "backoff" in options
        self.takes_parameters = takes_any or "parameters" in options
        self.follows_backoff = self.takes_backoff
        self._takes_guess = "guess" in options
        self._freeze()

    def __repr__(self) -> str:
        return repr(self.controller)

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        """The user's plan, which also rests on whatever the plans that were made for it rest on."""
        return self._call(x, previous, parameters=parameters, backoff=backoff)

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        start = guess if self._takes_guess else None
        return self._call(x, previous, parameters=parameters, backoff=backoff, guess=start)

    def settings(self) -> dict[str, Json]:
        return super().settings() | {"type": type(self.controller).__name__}

    def _call(self, x: Values, previous: Plan | None, **options: object) -> Plan:
        given = {name: value for name, value in options.items() if value is not None}
        with Ledger() as ledger:
            plan = self.controller.plan(x, previous=previous, **given)  # type: ignore[arg-type]
        if not isinstance(plan, Plan):
            raise TypeError(f"a controller's plan() must return a drmpc.Plan, got {type(plan).__name__}")
        if len(plan.in_transit) and not np.array_equal(
            plan.in_transit, transit_after(self.problem, previous)
        ):
            raise ValueError(
                "the plan does not know the inputs that its dead time holds in transit. Pass `previous` on, to the "
                "controller that makes it or to Plan.create"
            )
        if plan.solved and plan.applied_input is not None:
            # Callers apply `u`, so that is what they certify.
            plan = plan.with_first_input(plan.applied_input)
        # A wrapper may choose among plans by their certificates, whose samples then have a say too.
        compared = [look.rows for look in ledger.looks] if len(ledger.looks) > 1 else []
        depth = max((look.depth + 1 for look in ledger.looks), default=0)
        return _resting_on(plan, merged(ledger.data, tuple(dict.fromkeys(compared))), depth)


def _resting_on(plan: Plan, data: PlanningData, depth: int) -> Plan:
    data = merged(plan.planning_data, data)
    depth = max(plan.certificate_depth, depth)
    if (data, depth) == (plan.planning_data, plan.certificate_depth) and plan.recovery is None:
        return plan
    recovery = None if plan.recovery is None else _resting_on(plan.recovery, data, depth)
    return replace(plan, planning_data=data, certificate_depth=depth, recovery=recovery)


def as_controller(argument: str, value: object) -> BaseController:
    """`value` as a `BaseController`. `argument` is its name in the error for something that cannot plan."""
    if isinstance(value, BaseController):
        return value
    if not isinstance(value, Controller) or not isinstance(value.problem, ControlProblem):
        raise TypeError(f"{argument} must have .problem and .plan, got {type(value).__name__}. {HOW_TO_WRAP}")
    return UserController(value)
