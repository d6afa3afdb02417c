"""Condenses the Hessian of a plant with a long dead time without stepping through its inputs in transit.

Under shared inputs, the input that arrives at step k is the decision of step k - delay. So it can be condensed as
one more input of a plant without those states, to a Hessian M. With T the matrix of zeros and ones that hands each
decision to the steps that command it and those where it arrives, the Hessian by the decisions is Tᵀ M T.
"""

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.blocking import Blocking
from drmpc.control.solvers.iterate import Hessian
from drmpc.control.solvers.nonlinear._condensing import condense
from drmpc.control.solvers.stages import Stages


class DelayShortcut:
    """The plant without its inputs in transit. Its variables are (x, previous input, arriving inputs, u).

    Attributes:
        moves: How each decision moves each step's commanded inputs, (decision, H × nu).
    """

    def __init__(self, stages: Stages) -> None:
        model = stages.problem.model
        dead_time = model.dead_time
        states = [*range(model.nx), *range(stages.nx, stages.n)]
        variables = [*states, *(model.nx + dead_time.oldest), *range(stages.n, stages.m)]
        self._size = len(variables)
        self._place = np.full(stages.m, -1)
        self._place[variables] = np.arange(len(variables))
        dynamics = stages.patterns.dynamics
        self._dynamics = self._moved(dynamics[np.isin(dynamics[:, 1], states)])
        self._dynamics_t = np.ascontiguousarray(self._dynamics[:, [0, 2, 1]])

        blocking = Blocking.of(stages.problem)
        decisions = np.eye(blocking.decisions).reshape(-1, stages.nu, blocking.decisions)
        commanded = decisions[blocking.of_step].swapaxes(0, 1)
        arriving = dead_time.acting_along(np.zeros(dead_time.size), commanded)[dead_time.delayed]
        inputs = np.concatenate([arriving, commanded])
        self._handed = inputs.swapaxes(0, 1).reshape(-1, blocking.decisions)
        self.moves = commanded.swapaxes(0, 1).reshape(-1, blocking.decisions).T
        self._policy = (np.empty((stages.horizon, len(inputs), 0)), np.arange(stages.horizon))

    @staticmethod
    def of(stages: Stages) -> "DelayShortcut | None":
        """That of stages under shared inputs, if it applies and saves work."""
        dead_time = stages.problem.model.dead_time
        passing = stages.m - len(stages.involved)
        if not passing:
            return None
        columns = stages.horizon * (stages.nu + len(dead_time.delayed))
        if columns * len(stages.involved) >= Blocking.of(stages.problem).decisions * stages.m:
            return None
        key = ("delay shortcut", stages.bound_rows, stages.has_cost)
        return stages.problem.compiled(key, lambda: DelayShortcut(stages))

    def _moved(self, pattern: Indices) -> Indices:
        return np.column_stack([pattern[:, 0], self._place[pattern[:, 1:]]])

    def condensed(self, values: Array, hessian: Hessian, count: int) -> Array:
        """The Hessian by the decisions."""
        size = len(self._handed)
        matrix = np.empty((size, size))
        change, seed = np.empty((2, self._size, values.shape[1]))
        condense(
            values,
            self._dynamics,
            self._dynamics_t,
            *self._policy,
            np.empty((0, count)),
            hessian.entries,
            self._moved(hessian.pattern),
            count,
            change,
            seed,
            matrix,
            np.zeros((size, size)),
        )
        return self._handed.T @ matrix @ self._handed
