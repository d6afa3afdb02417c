"""What every source of a series declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import casadi as ca

from drmpc._shared.types import Array
from drmpc.fitting.table import Table
from drmpc.modeling import Model


class Reading(NamedTuple):
    """What a log shows.

    Attributes:
        values: By label, the series, (step,). A row holds the value of the step that begins there.
        states: The user's own states, (nx, step). NaN where the log does not tell them.
    """

    values: dict[str, Array]
    states: Array


class Step(NamedTuple):
    """One step of a running plant, which has just ended.

    Attributes:
        x: The user's own state at its start.
        last: The series' values in the step before.
        u: The input that acted.
        p: The user's own parameters at its start.
        p_next: Those at its end.
    """

    x: Array
    last: Array
    u: Array
    p: Array
    p_next: Array


class Source(ABC):
    """Ties a series to a plant.

    Attributes:
        model: The user's own.
        labels: Those of the series.
        replaced: The parameters that the series stands for. They become outputs.
        measured: What a running loop measures, by name, with each one's size.
        needs_states: Whether the series rests on the model, and so on the states and inputs of each step.
        description: Where the series comes from, as a clause.
    """

    model: Model
    labels: list[str]
    replaced: list[str]
    measured: Mapping[str, int]
    needs_states: bool
    description: str

    @abstractmethod
    def read(self, table: Table) -> Reading:
        """The series of a whole log."""

    @abstractmethod
    def follow(self, step: Step, measured: Array) -> tuple[Array, Array]:
        """The series' values in one step and the user's own state after it, from what is `measured` then."""

    def offset(self, last: ca.SX) -> ca.SX:
        """What is added to the user's own state to give the one that the equations start from."""
        return ca.SX.zeros(self.model.nx)

    def correction(self, values: ca.SX) -> ca.SX:
        """What the series' values add to the state at the end of their step."""
        return ca.SX.zeros(self.model.nx)

    def readings(self, x: ca.SX, p: ca.SX, last: ca.SX) -> dict[str, ca.SX]:
        """The outputs that the series has a part in, by name."""
        return {}
