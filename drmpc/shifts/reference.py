"""The samples with which a monitor compares each residual, and the checks that such a comparison needs."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling import Model, Uncertainty
from drmpc.risk.statistics.independence import FALSE_ALARM, find_dependence
from drmpc.risk.statistics.serial import OF_SAMPLES, correlation_or_drift

_DRAWN_SAMPLES = 200_000  # From a distribution; so many leave a blind spot of under 0.01.
_WOULD_ALARM = "so the monitor would raise its alarm on a plant that has not changed"


class Reference(Protocol):
    """Samples of a residual, for each column of the clock."""

    @property
    def columns(self) -> int:
        """How many there are: 1 unless the residual's source changes with the clock."""

    def columns_at(self, steps: range) -> Indices:
        """The column that serves each of these steps."""

    def samples(self, column: int) -> Array:
        """(n, d) independent samples."""


@dataclass(frozen=True, eq=False)
class GivenSamples:
    """The same (n, d) `points` at every step."""

    points: Array
    columns = 1

    def __post_init__(self) -> None:
        is_sorted = np.array_equal(self.points, np.sort(self.points, axis=0))  # Their order is then lost.
        dependence = find_dependence(self.points, "sample", ordered=not is_sorted)
        if dependence:
            raise ValueError(
                f"the samples are not independent: {dependence.evidence}, {_WOULD_ALARM}. Fit a model to the "
                "correlated part and watch its innovations, or keep only residuals that lie far enough apart, "
                "in the samples and in the stream alike. Shuffling would hide the dependence and not remove it"
            )

    def columns_at(self, steps: range) -> Indices:
        return np.zeros(len(steps), np.int64)

    def samples(self, column: int) -> Array:
        return self.points


@dataclass(frozen=True, eq=False)
class Disturbances:
    """The per-step draws of an uncertainty. Recorded trajectories follow the clock."""

    uncertainty: Uncertainty
    model: Model

    def __post_init__(self) -> None:
        if not self.uncertainty.per_step:
            raise ValueError(
                "the controller has no per_step uncertainty; pass samples of a residual to ShiftMonitor"
            )
        for name, data in trajectories(self.uncertainty).items():
            evidence = _dependence_between_steps(data)
            if evidence:
                raise ValueError(
                    f"within the trajectories of {name!r}, {evidence}, {_WOULD_ALARM}. Model the correlated part "
                    "as a state and pass its innovations. If the errors one step ahead are independent of each "
                    "other, watch those with ShiftMonitor(samples, ambiguity)"
                )

    @property
    def columns(self) -> int:
        lengths = [data.shape[1] for data in trajectories(self.uncertainty).values()]
        return self.uncertainty.period or min(lengths, default=1)

    def columns_at(self, steps: range) -> Indices:
        if not self.uncertainty.recorded_steps(steps[-1], 1):
            raise ValueError(
                f"the recorded trajectories follow the clock and have {self.columns} steps, so none is of step "
                f"{steps[-1]}. Say after how many steps they start again with Uncertainty(period=...), or give "
                "the clock of each run with observe(residuals, step=0)"
            )
        return np.array([self.uncertainty.first_column(step, 1) for step in steps])

    def samples(self, column: int) -> Array:
        # Each recorded row is taken once, so that the samples stay independent.
        recorded = [len(data) for data in self.uncertainty.per_step.values() if isinstance(data, np.ndarray)]
        count = min(recorded, default=_DRAWN_SAMPLES)
        return self.uncertainty.from_step(column, 1).draw(self.model, count, 1, 0).per_step[0].T


def trajectories(uncertainty: Uncertainty) -> dict[str, Array]:
    """By name, the recorded (row, step, ...) data."""
    return {name: np.asarray(uncertainty.per_step[name]) for name in uncertainty.trajectories}


def _dependence_between_steps(data: Array) -> str:
    """Evidence that the steps within a row depend on each other, or "".

    Ranks within each column, with ties broken at random, are alike in all columns. That takes the clock out.
    """
    rows, steps = data.shape[:2]
    values = data.reshape(rows, steps, -1)
    tie_breaks = np.random.default_rng(0).random(values.shape)
    ranks = np.lexsort((tie_breaks, values), axis=0).argsort(axis=0)
    return correlation_or_drift(
        (ranks + tie_breaks).reshape(rows * steps, -1), "step", FALSE_ALARM, OF_SAMPLES
    )
