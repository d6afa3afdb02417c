"""Which entries of a plan a certificate lists, and which of them it judges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drmpc._shared.types import Indices, Mask
from drmpc.modeling import ControlProblem
from drmpc.risk.certificates.layout import Layout, Selection


@dataclass(frozen=True, eq=False)
class Coverage:
    """The masks are (row, step), over the steps that are replayed.

    Attributes:
        listed: The entries that get a figure.
        judged: Those that must meet the allowed risk.
        first: For each row that is imposed there, the first entry that the applied input can move.
        adjustable: The judged entries that a back-off can change.
        labels: By row name, the step at which each of its entries stands.
        last_judged: (row,), the last step at which each is judged; 0 if there is none.
    """

    listed: Mask
    judged: Mask
    first: Mask
    adjustable: Mask
    labels: dict[str, Indices]
    last_judged: Indices

    @property
    def steps(self) -> int:
        """How many steps are replayed."""
        return self.listed.shape[1]

    @cached_property
    def layout(self) -> Layout:
        """The same, as a certificate needs it."""
        return Layout(self.labels, Selection(self.listed.ravel(), self.judged.ravel(), self.first.ravel()))

    @cached_property
    def adjustable_entries(self) -> Indices:
        """The flat entries that are `adjustable`."""
        return np.flatnonzero(self.adjustable)

    @cached_property
    def absent(self) -> list[str]:
        """The rows that are judged at no step."""
        return [row for row, at in zip(self.labels, self.judged, strict=True) if not at.any()]

    @classmethod
    def of(cls, problem: ControlProblem, scope: str, most_steps: int) -> "Coverage":
        """The coverage of a scope.

        Args:
            problem: What the plans are about.
            scope: "plan" judges every step. "first_step" judges each row at its reach: the applied input moves
                that step, and no later input does. The steps before it are listed too.
            most_steps: How many steps the samples can cover.

        Raises:
            ValueError: If that leaves nothing to judge.
        """
        entries = np.arange(problem.horizon)
        at_reach = problem.lags[:, None]
        first = problem.enforced & (entries == at_reach)
        if scope == "first_step":
            if not first.any():
                raise ValueError(
                    'no constraint is imposed at the first step that an input can move; certify with scope="plan"'
                )
            judged = first
            listed = problem.enforced & (entries <= at_reach) & first.any(axis=1, keepdims=True)
            steps = int(np.flatnonzero(first.any(axis=0))[-1]) + 1
        else:
            judged = problem.enforced
            listed = problem.enforced | problem.watched
            steps = min(problem.horizon, most_steps)
        if most_steps < steps or first[:, steps:].any() or not judged[:, :steps].any():
            raise ValueError(
                f"the recorded trajectories follow the clock, and have {most_steps} steps left: too few to certify "
                "this plan. Record longer ones, with columns that look past the end of a period, or say after how "
                "many steps they start again with Uncertainty(period=...). With period=1 their first column is "
                "always the next step"
            )
        return cls(
            listed=listed[:, :steps],
            judged=judged[:, :steps],
            first=first[:, :steps],
            adjustable=(judged & problem.controllable)[:, :steps],
            labels=step_labels(problem, steps),
            last_judged=np.where(judged[:, :steps], entries[:steps], 0).max(axis=1),
        )


def step_labels(problem: ControlProblem, steps: int) -> dict[str, Indices]:
    """For each row, the steps at which its first `steps` entries stand."""
    return {row: np.arange(steps) + offset for row, offset in zip(problem.rows, problem.offsets, strict=True)}
