"""Our own wrappers around a controller, and how the error of a state gets through them."""

from abc import abstractmethod

from numpy.typing import ArrayLike

from drmpc._shared.types import Parameters, Values
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import BaseController, Plan
from drmpc.modeling.state_error import JointCovariance, StateError

Covariance = ArrayLike | JointCovariance | StateError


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


class _WithError(BaseController):
    """A `CertifiedMPC` for one step, with that step's `covariance` filled in."""

    def __init__(self, certified: CertifiedMPC, error: Covariance) -> None:
        self.problem = certified.problem
        self._certified = certified
        self._error = error

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        return self._certified.plan(
            x, previous=previous, parameters=parameters, backoff=backoff, covariance=self._error
        )


def with_error(controller: BaseController, error: Covariance) -> BaseController:
    """`controller` for one step, with the `covariance` of a `CertifiedMPC` inside our own wrappers filled in."""
    if isinstance(controller, CertifiedMPC):
        return _WithError(controller, error)
    if isinstance(controller, Wrapping):
        return controller.around(with_error(controller.controller, error))
    return controller
