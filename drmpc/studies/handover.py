"""Hands forecasts and an estimate's constants to the controller, and the estimate's error to the certificates."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array, Parameters
from drmpc.adapters.dompc.controller import DoMPCController
from drmpc.adapters.dompc.suppliers import ByHistory
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube import TubeMPC
from drmpc.assurance.tube.steering import Memory as TubeMemory
from drmpc.assurance.wrapping import unwrapped, with_error
from drmpc.control import BaseController, Plan, Status, as_controller
from drmpc.control.scenario.mpc import ScenarioMPC
from drmpc.modeling.state_error import EstimatedConstants
from drmpc.studies.forecasts import Forecast
from drmpc.studies.observer import Told

NEEDS_EXACT_STATE = (
    "a TubeMPC assumes that the state is measured exactly, and here it is not, so its certificate does not apply. "
    "Use a CertifiedMPC, which is given the error. To see how the tube fares, wrap it in one: "
    "dr.CertifiedMPC(tube, uncertainty, ambiguity=..., max_risk=...)"
)
ERROR_NOT_HANDED = (
    "the state is measured or estimated with an error that the certificates do not know of, so they do not apply. "
    "Only an outermost CertifiedMPC is given that error: write CertifiedMPC(wrapper(mpc), ...) in place of "
    "wrapper(CertifiedMPC(mpc, ...)). An estimator that states a covariance must do so at every step"
)


class Handover:
    """Plans with what forecasts and an estimator tell, through the arguments that a user's own loop would pass.

    Args:
        controller: It is an attribute too.
        forecasts: Those that it is told of.
        episodes: The numbers of the batch's episodes.

    Attributes:
        takes_error: Whether the error of the state reaches the certificates.
    """

    def __init__(
        self, controller: BaseController, forecasts: Mapping[str, Forecast], episodes: range
    ) -> None:
        self.controller = controller
        self._forecasts = forecasts
        self._episodes = episodes
        self._design = design_of(controller)
        self.takes_error = isinstance(unwrapped(controller), CertifiedMPC)

    def forecasts(self, index: int, time: int) -> Parameters:
        """What the batch's episode of this index knows at a time."""
        if not self._forecasts:
            return {}
        episode = self._episodes[index]
        horizon = self.controller.problem.horizon
        return {name: forecast.told(episode, time, horizon) for name, forecast in self._forecasts.items()}

    def plan(self, x: Array, previous: Plan | None, told: Told | None, forecasts: Parameters) -> Plan:
        if told is None:
            return self.controller.plan(x, previous=previous, parameters=forecasts or None)
        informed = with_error(self.controller, told.error)
        return informed.plan(x, previous=previous, parameters=forecasts or self._parameters(told) or None)

    def skipped(self, previous: Plan | None, x: Array, steps: int) -> Plan:
        """What to pass as `previous` once the clock has run on for so many steps while the plant stood still."""
        if isinstance(self._design, DoMPCController) and isinstance(self._design.supplier, ByHistory):
            raise ValueError(
                "this design's tvp_fun or p_fun reads the running controller, so it cannot skip rows of a log. "
                "Replay a part without gaps, with the end of the fitted log before it"
            )
        if previous is not None:
            # A tube's error does not follow from the step before, so it starts anew.
            memory = None if isinstance(previous.memory, TubeMemory) else previous.memory
            return replace(previous, step=previous.step + steps, memory=memory)
        problem = self.controller.problem
        known = np.tile(problem.model.nominal, (problem.horizon + 1, 1))
        # The plan that follows moves these inputs on by one step, which gives it the problem's own.
        in_transit = np.roll(problem.initial_transit, 1)
        return Plan.create(
            problem, x, None, Status.FAILED, known=known, step=steps - 1, in_transit=in_transit
        )

    def _parameters(self, told: Told) -> Parameters:
        """The estimated constants that the controller can plan with."""
        if not isinstance(told.constants, EstimatedConstants) or not self._design.takes_parameters:
            return {}
        known = self.controller.problem.model.parameters
        return told.constants.only(
            name for name in told.constants if name in known and not _keeps_own_values(self._design, name)
        )


def told_forecasts(controller: BaseController, forecasts: Mapping[str, Forecast]) -> dict[str, Forecast]:
    """Those that the controller's model has, unless it treats them as uncertain.

    Raises:
        TypeError: If there are any, and it cannot be told.
    """
    design = design_of(controller)
    known = controller.problem.model.parameters
    told = {name: one for name, one in forecasts.items() if name in known and not _draws(controller, name)}
    if told and not design.takes_parameters:
        raise TypeError(
            f"{design!r} would not learn the values of {', '.join(told)}, since its plan() takes no parameters=. "
            "Give it that option, and pass it on to any controller that it wraps"
        )
    if isinstance(design, DoMPCController):
        for name in told.keys() & set(design.design.variables.layouts["p"]):
            told[name] = Forecast(told[name].values, lead=0)  # do-mpc holds these over the horizon.
    return told


def _draws(controller: BaseController, name: str) -> bool:
    """Whether its scenarios, its tree or its certificates have values of their own for a parameter."""
    inner = unwrapped(controller)
    if isinstance(inner, DoMPCController):
        return _is_in_tree(inner, name)
    if not isinstance(inner, CertifiedMPC | ScenarioMPC | TubeMPC) or inner.uncertainty is None:
        return False
    if name in inner.uncertainty.per_step or name in inner.uncertainty.constant:
        return True
    return isinstance(inner, CertifiedMPC) and _draws(as_controller("controller", inner.controller), name)


def _is_in_tree(design: DoMPCController, name: str) -> bool:
    return design.design.nlp.combinations > 1 and name in design.design.variables.layouts["p"]


def design_of(controller: BaseController) -> BaseController:
    """What makes the plans, inside all of our wrappers and certificates."""
    inner = unwrapped(controller)
    return (
        design_of(as_controller("controller", inner.controller)) if isinstance(inner, CertifiedMPC) else inner
    )


def _keeps_own_values(design: BaseController, name: str) -> bool:
    """Whether the design has a profile, draws at each step, a tree or a tube that no estimate can replace."""
    problem = design.problem
    if name in problem.profiles and name not in problem.imported_profiles:
        return True
    if isinstance(design, ScenarioMPC):
        return design.uncertainty is not None and name in design.uncertainty.per_step
    if isinstance(design, DoMPCController):
        return _is_in_tree(design, name)
    return isinstance(design, TubeMPC)
