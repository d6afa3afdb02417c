"""What the SQP asks of the QP that it solves at each iteration."""

from typing import Protocol

from drmpc._shared.types import Array
from drmpc.control.solvers.iterate import Hessian, Iterate, Step


class Merit(Protocol):
    """What a subproblem's steps are judged by."""

    def costate(self, iterate: Iterate, step: Step) -> Array:
        """The multipliers of the dynamics, (m, node)."""

    def infeasibility(self, iterate: Iterate, scale: Array) -> tuple[float, float]:
        """The gaps and the violations, relative to `scale`, in the norm that an elastic step reduces."""


class Subproblem(Merit, Protocol):
    """It belongs to one run, and may remember its last step to start the next from."""

    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step:
        """The QP's step, with rows tightened by `room` (row,), or else the elastic one that violates them least."""


def largest_infeasibility(iterate: Iterate, scale: Array, *, is_elastic: bool) -> tuple[float, float]:
    """The largest relative gap and violation. For an elastic step, each row counts by its softness."""
    stages = iterate.task.stages
    relative = iterate.largest / scale
    if is_elastic and stages.bound_rows:
        relative[stages.n :] /= stages.softness
    entries = relative.tolist()
    return max(entries[: stages.n]), max(entries[stages.n :], default=0.0)
