"""Hands the error of a state estimate to the certificates, and refuses those that it cannot reach."""

from abc import abstractmethod

from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import BaseController
from drmpc.estimation.state_error import ErrorSource, WithStateError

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


class Wrapping(BaseController):
    """A wrapper of our own, which a study can see through.

    Attributes:
        controller: What it wraps.
    """

    controller: BaseController

    @abstractmethod
    def around(self, controller: BaseController) -> "Wrapping":
        """The same wrapper around another controller."""


def unwrapped(controller: BaseController) -> BaseController:
    """The controller inside our own wrappers."""
    return unwrapped(controller.controller) if isinstance(controller, Wrapping) else controller


def with_state_error(controller: BaseController, error: ErrorSource) -> BaseController | None:
    """A copy whose certificates sample this error of the state, or None if it cannot be told of one."""
    if isinstance(controller, CertifiedMPC):
        return controller.replace(uncertainty=WithStateError(controller.uncertainty, error))
    if not isinstance(controller, Wrapping):
        return None
    inner = with_state_error(controller.controller, error)
    return None if inner is None else controller.around(inner)
