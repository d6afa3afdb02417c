"""A mixed-integer program in dense matrices, and what a search makes of one."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.control.plan import Status


class MixedProgram(NamedTuple):
    """min ½ zᵀ hessian z + gradientᵀ z, subject to matrix z <= bound, lower <= z <= upper, and whole z[integer].

    It is scaled: a change of 1 in a variable moves a row or the cost by about 1 at most, soft penalties apart.

    Attributes:
        is_slack: The variables that measure a soft row's violation.
        softness: Each row's share of a violation that cannot be avoided. It is 0 where a variable takes that up.
        room: The part of each row's tolerance that a plan may use, if there is none without.
        start: A point that meets the bounds and is whole. It may violate the rows that have `softness`.
    """

    hessian: Array
    gradient: Array
    matrix: Array
    bound: Array
    lower: Array
    upper: Array
    integer: Mask
    is_slack: Mask
    softness: Array
    room: Array
    start: Array

    def cost(self, z: Array) -> float:
        return float(z @ (0.5 * self.hessian @ z + self.gradient))

    def penalty(self, z: Array) -> float:
        """What the soft rows cost."""
        return float(self.gradient[self.is_slack] @ z[self.is_slack])

    def with_room(self) -> "MixedProgram":
        return self._replace(bound=self.bound + self.room)

    def least_violation(self) -> "MixedProgram":
        """min t, the last variable, where each row may be violated by its room and t × its softness."""
        size = len(self.gradient) + 1
        return self.with_room()._replace(
            hessian=np.zeros((size, size)),
            gradient=np.append(np.zeros(size - 1), 1.0),
            matrix=np.column_stack([self.matrix, -self.softness]),
            lower=np.append(self.lower, 0.0),
            upper=np.append(self.upper, np.inf),
            integer=np.append(self.integer, False),
            is_slack=np.zeros(size, dtype=bool),
        )


class Found(NamedTuple):
    """The outcome of a search. It has a point `z` if it is SOLVED or FEASIBLE."""

    status: Status
    solver: str
    z: Array | None = None
