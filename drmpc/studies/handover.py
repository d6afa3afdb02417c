"""Hands an estimate's constants to the controller and its error to the certificates."""

from drmpc._shared.types import Array, Parameters
from drmpc.adapters.dompc.controller import DoMPCController
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube import TubeMPC
from drmpc.assurance.wrapping import unwrapped, with_error
from drmpc.control import BaseController, Plan, as_controller
from drmpc.control.scenario.mpc import ScenarioMPC
from drmpc.modeling.state_error import EstimatedConstants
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
    """Plans with what an estimator tells, through the arguments that a user's own loop would pass.

    Attributes:
        takes_error: Whether the error of the state reaches the certificates.
    """

    def __init__(self, controller: BaseController) -> None:
        self._controller = controller
        self._design = _design(controller)
        self.takes_error = isinstance(unwrapped(controller), CertifiedMPC)

    def plan(self, x: Array, previous: Plan | None, told: Told | None) -> Plan:
        if told is None:
            return self._controller.plan(x, previous=previous)
        informed = with_error(self._controller, told.error)
        return informed.plan(x, previous=previous, parameters=self._parameters(told) or None)

    def _parameters(self, told: Told) -> Parameters:
        """The estimated constants that the controller can plan with."""
        if not isinstance(told.constants, EstimatedConstants) or not self._design.takes_parameters:
            return {}
        known = self._controller.problem.model.parameters
        return told.constants.only(
            name for name in told.constants if name in known and not _keeps_own_values(self._design, name)
        )


def _design(controller: BaseController) -> BaseController:
    """What makes the plans, inside all of our wrappers and certificates."""
    inner = unwrapped(controller)
    return (
        _design(as_controller("controller", inner.controller)) if isinstance(inner, CertifiedMPC) else inner
    )


def _keeps_own_values(design: BaseController, name: str) -> bool:
    """Whether the design has a profile, draws at each step, a tree or a tube that no estimate can replace."""
    problem = design.problem
    if name in problem.profiles and name not in problem.imported_profiles:
        return True
    if isinstance(design, ScenarioMPC):
        return design.uncertainty is not None and name in design.uncertainty.per_step
    if isinstance(design, DoMPCController):
        return design.design.nlp.combinations > 1 and name in design.design.variables.layouts["p"]
    return isinstance(design, TubeMPC)
