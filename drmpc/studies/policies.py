"""Finds the controllers whose episodes need no plans: plain policies, with or without fixed back-offs."""

from typing import NamedTuple

from drmpc._shared.types import Array
from drmpc.adapters.policy import PolicyController
from drmpc.assurance.backed_off import BackedOff
from drmpc.control import BaseController


class PlainPolicy(NamedTuple):
    """A policy, and the `backoff` (row, horizon) that it is handed at every step."""

    controller: PolicyController
    backoff: Array


def plain_policy(controller: BaseController) -> PlainPolicy | None:
    """None for any other controller."""
    if isinstance(controller, PolicyController):
        return PlainPolicy(controller, controller.problem.backoff_array(None))
    if isinstance(controller, BackedOff) and (inner := plain_policy(controller.controller)):
        return inner._replace(backoff=inner.backoff + controller.backoff)
    return None
