"""Plans from an estimated state. They carry its error, so every certificate of them samples it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Parameters, Values
from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.control import BaseController, Plan
from drmpc.modeling import Uncertainty
from drmpc.modeling.state_error import StateError

_ERROR_STREAM = 7_000_004  # Neither a controller's seed nor the other draws share it.


def estimated_constants(plan: Plan) -> tuple[str, ...]:
    """The parameters that are drawn around a filter's estimate."""
    return () if plan.state_error is None else tuple(plan.state_error.constants)


def with_state_error(plan: Plan, samples: SampleSet) -> SampleSet:
    """`samples` with the plan's own state error, if it has one. It is as fresh, or as lasting, as they are."""
    if plan.state_error is None:
        return samples
    rng = np.random.default_rng([_ERROR_STREAM, *samples.seed])
    draws = plan.state_error.into(samples.draws, plan.problem.model, rng)
    return replace(samples, draws=draws, estimated=estimated_constants(plan))


def check_estimated(names: Sequence[str], uncertainty: Uncertainty, space: str) -> None:
    """Refuse estimated constants that the certificate could not follow."""
    if varying := [name for name in names if name in uncertainty.per_step]:
        raise ValueError(
            f"{varying} are estimated as constants, but the uncertainty draws them at each step. Use two "
            "parameters, a constant and a noise, and add them in the model"
        )
    undeclared = [name for name in names if name not in uncertainty.constant]
    if undeclared and space == "state":
        raise ValueError(
            f'space="state" must know beforehand what is uncertain: add {undeclared} to the uncertainty\'s constant'
        )


class OnEstimate(BaseController):
    """A controller for one step, whose plans and recoveries carry the error of that step's state."""

    def __init__(self, controller: BaseController, error: StateError) -> None:
        self.problem = controller.problem
        self.takes_backoff = controller.takes_backoff
        self._controller = controller
        self._error = error

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        return self._marked(
            self._controller.plan(x, previous=previous, parameters=parameters, backoff=backoff)
        )

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        plan = self._controller.replan(guess, x, previous=previous, parameters=parameters, backoff=backoff)
        return self._marked(plan)

    def _marked(self, plan: Plan) -> Plan:
        recovery = None if plan.recovery is None else self._marked(plan.recovery)
        return replace(plan, state_error=self._error, recovery=recovery)
