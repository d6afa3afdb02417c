"""What makes something a solver for `ScenarioMPC`.

A new one is a class like `Solver`, and its entry in `registry.SOLVERS`. Three parts do most of its work:
`Iterate` has values and derivatives at every node, `Iterate.solution` reports a point as a `Solution`, and
`refinement.refined` solves again with more substeps until the discretisation fits the result.
"""

from typing import NamedTuple, Protocol

from drmpc._shared.types import Array
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.policies import PolicyKind
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task


class Structure(NamedTuple):
    """What all tasks of one controller have in common.

    Attributes:
        stages: The problem as nodes.
        policy: How inputs may differ by scenario.
        has_mixtures: Whether the tasks have `mixtures`, as under `robust_cost` or `robust_cvar`.
        scenarios: How many they have, without the extra ones of a robust program.
        drawn: The entries of the flat parameter vector that the scenarios draw.
    """

    stages: Stages
    policy: PolicyKind
    has_mixtures: bool
    scenarios: int
    drawn: tuple[int, ...]


class Start(NamedTuple):
    """Where a solve begins.

    Attributes:
        w: An earlier `Solution.w`, or None for a cold start. It must not be written to.
        substeps: The integrator's substeps to begin with.
        curved: The earlier solution's `curved`.
        may_restart: Whether other starts are worth trying if the task is locally infeasible from `w`.
        conforms: Whether `w` has every scenario, and already starts at the task's state and follows its policy.
        is_optional: Whether the caller has a plan already, so that a run which wanders may be cut short.
    """

    w: Array | None
    substeps: int
    curved: bool = False
    may_restart: bool = True
    conforms: bool = False
    is_optional: bool = False

    def guess(self, task: Task) -> Array | None:
        """`w` as a guess for this task, (m, H + 1, count)."""
        if self.w is None or self.conforms:
            return self.w
        return task.conform(
            self.w.copy() if self.w.shape[2] == task.count else self.w.repeat(task.count, axis=2)
        )


class Solver(Protocol):
    """Solves the tasks of one controller.

    The same task and start give the same solution whatever was solved before. Threads share a solver, and it is
    pickled with its controller.
    """

    @staticmethod
    def refusal(structure: Structure) -> str | None:
        """Why it cannot solve such tasks, in a user's words, or None if it can."""

    def __init__(self, structure: Structure) -> None:
        """Prepare for tasks that it does not refuse."""

    def solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        """A numerical failure is a status, never an exception. The iterations are added to `budget.used`."""
