"""What the interior-point method asks of its linear algebra, and which of the two kinds is faster."""

from typing import Protocol

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers import work
from drmpc.control.solvers.nonlinear.dense_riccati import DenseRiccati
from drmpc.control.solvers.nonlinear.sparse_riccati import SparseRiccati
from drmpc.control.solvers.nonlinear.tree_qp import TreeQP


class Recursion(Protocol):
    """Newton steps for one `TreeQP`, by a Riccati recursion. Arrays are (entry, node)."""

    def factorise(self, stiffness: Array) -> int:
        """Prepare for the Hessian H + Cᵀ `stiffness` C. Return the number of negative pivots, which are flipped."""

    def substitute(self, gaps: Array, gradient: Array) -> Array:
        """The step that closes the `gaps` at the least cost. `gradient` becomes the cost-to-go's."""

    def complete(self, gradient: Array, change: Array) -> None:
        """Move the cost-to-go's `gradient` to the end of the step `change`, where it is the costate."""


def recursion_for(qp: TreeQP) -> Recursion:
    stages = qp.stages
    patterns = stages.patterns
    lengths = np.bincount(patterns.rows[:, 1])
    listed = work.sparse_recursion(stages, qp.count, int(lengths @ lengths) // 2, len(patterns.dynamics))
    return SparseRiccati(qp) if listed < work.dense_recursion(stages, qp.count) else DenseRiccati(qp)
