"""What a solver is given, and what it gives back."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.mixtures import Mixtures
from drmpc.control.solvers.stages import Stages
from drmpc.modeling import Draws
from drmpc.modeling.integrators import misfit
from drmpc.modeling.rollout import fill_parameters


@dataclass
class Budget:
    """What is left for one call of `plan`."""

    deadline: float = np.inf
    iterations: float = np.inf
    used: int = 0

    @property
    def limited(self) -> bool:
        return self.deadline < np.inf or self.iterations < np.inf

    def allows(self, iterations: int = 1, seconds_each: float = 0.0) -> bool:
        """Whether this many more iterations fit."""
        in_time = time.perf_counter() + iterations * seconds_each < self.deadline
        return in_time and self.used + iterations <= self.iterations


@dataclass(eq=False)
class Task:
    """One scenario program."""

    stages: Stages
    policy: str
    x: Array
    last_input: Array
    known: Array  # (H + 1, np)
    draws: Draws
    weights: Array  # (count,), summing to 1
    backoff: Array  # (row, H)
    gain: Array | None  # (nu, nx) under feedback
    budget: Budget
    discarded: tuple[int, ...] = ()
    mixtures: Mixtures | None = None  # With these, nodes are evaluated unweighted.

    @property
    def count(self) -> int:
        return len(self.weights)

    @cached_property
    def node_data(self) -> Array:
        """The `data` of every node, (entry, H + 1, count)."""
        size = self.known.shape[1]
        data = np.empty((2 * size + 1, len(self.known), self.count))
        fill_parameters(data[:size, :-1], self.known[:-1], self.draws)
        fill_parameters(data[size:-1, 1:], self.known[1:], self.draws)
        data[:size, -1], data[size:-1, 0] = data[size:-1, -1], data[:size, 0]
        data[-1] = self.weights if self.mixtures is None else 1.0
        return data

    def step_shift(self) -> Array:
        """What is added to the rows, (row, H + 1): the back-off, or -inf where a row does not hold."""
        shift = self.stages.shift.copy()
        shift.ravel()[self.stages.entries] += self.backoff
        return shift

    def node_shift(self) -> Array:
        """`step_shift` at every node. Discarded scenarios keep only their input bounds."""
        shift = np.repeat(self.step_shift(), self.count, axis=1)
        for scenario in self.discarded:
            shift[: len(self.backoff), scenario :: self.count] = -np.inf
        return shift

    def worst_margins(self, rows: Array) -> Array:
        """The problem's (row, H) worst margins, from the rows' values at every node."""
        rows = rows.reshape(len(rows), len(self.known), self.count)
        if self.discarded:
            rows = np.delete(rows, self.discarded, axis=2)
        return rows.max(axis=2).take(self.stages.entries)

    def conform(self, w: Array) -> Array:
        """Make a guess (m, H + 1, count) start at the state and follow the policy, in place."""
        stages, problem = self.stages, self.stages.problem
        x, u = w[: stages.nx], w[stages.n :]
        np.add(self.x[:, None], self.draws.initial_state, out=x[:, 0])
        if self.policy == "recourse":
            u[:, 0] = u[:, 0, :1]
        elif self.gain is not None:
            deviation = x - (x @ self.weights)[:, :, None]
            deviation[:, 0] = 0.0
            u[:] = (u @ self.weights)[:, :, None] + np.tensordot(self.gain, deviation, 1)
        if self.gain is None:
            np.minimum(u, problem.input_upper[:, None, None], out=u)
            np.maximum(u, problem.input_lower[:, None, None], out=u)
        u[:, -1] = u[:, -2]
        if problem.uses_previous:
            w[stages.nx : stages.n, 0] = self.last_input[:, None]
            w[stages.nx : stages.n, 1:] = u[:, :-1]
        return w

    def constant_guess(self, u: Array) -> Array:
        """The present state and the input `u` at every node."""
        stages = self.stages
        w = np.empty((stages.m, stages.horizon + 1, self.count))
        w[: stages.nx] = (self.x[:, None] + self.draws.initial_state)[:, None]
        w[stages.n :] = u[:, None, None]
        return self.conform(w)

    def simulated(self, w: Array, substeps: int) -> Array:
        """The trajectories that the policy in `w` really gives."""
        stages, model = self.stages, self.stages.problem.model
        true, parameters = w.copy(), self.node_data[: model.np]
        x, u = true[: stages.nx], true[stages.n :]
        with np.errstate(all="ignore"):
            for step in range(stages.horizon):
                x[:, step + 1] = model.step_tape(
                    x[:, step], u[:, step], parameters[:, step], substeps=substeps
                )
                if self.gain is not None:
                    u[:, step + 1] += self.gain @ (x[:, step + 1] - w[: stages.nx, step + 1])
        if stages.problem.uses_previous:
            true[stages.nx : stages.n, 1:] = u[:, :-1]
        return true

    def discretisation_error(self, w: Array, substeps: int) -> float:
        """The largest relative change of any step of `w` when the substeps are doubled."""
        stages, model = self.stages, self.stages.problem.model
        nodes = np.concatenate([w[: stages.nx, :-1], w[stages.n :, :-1], self.node_data[: model.np, :-1]])
        nodes = nodes.reshape(len(nodes), -1)
        coarse, fine = (
            model.step_tape.evaluate(nodes, substeps),
            model.step_tape.evaluate(nodes, 2 * substeps),
        )
        return float(misfit(nodes[: stages.nx], coarse, fine, along=1).max())


class Culprit(NamedTuple):
    """The constraint that a failed solve could not meet."""

    row: int
    step: int
    scenario: int | None  # None for the worst-case CVaR.
    size: float


def most_to_blame(violation: Array, apart: Array, own: np.ndarray) -> int:
    """Which of the rows in conflict to name: the most violated, and among equals the one whose scenario lies
    furthest `apart` from the others. The problem's `own` rows come before input bounds.
    """
    outlying = np.maximum(apart, 0.0) / (np.abs(apart).max() + 1e-3 * violation.max())
    return int((violation / violation.max() + 0.05 * outlying + 2 * own).argmax())


@dataclass(eq=False)
class Solution:
    """A solver's outcome. A failed one keeps its last iterate in `w`."""

    status: Status
    solver: str
    w: Array  # (m, H + 1, count), or a single trajectory of means from the linear solver
    substeps: int = 1
    cost: float = np.nan
    margins: Array | None = None
    multiplier_sums: Array = field(
        default_factory=lambda: np.empty(0)
    )  # The multipliers, summed by scenario.
    culprit: Culprit | None = None
    message: str = ""
    conclusive: bool = False  # Infeasible, and another start or solver would say the same.
    error: float = np.inf  # Of the discretisation, where it was measured.
    cuts: Any = None  # The mixtures of a robust program.
    curved: bool = False  # Gauss-Newton converged slowly, so the exact Hessian was used.

    @property
    def usable(self) -> bool:
        return self.status in (Status.SOLVED, Status.FEASIBLE)
