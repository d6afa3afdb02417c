"""Which entries a certificate is about, and where each constraint's figures stand among them."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Indices, Mask

Number = TypeVar("Number", bound=np.generic)


class Selection(NamedTuple):
    """The entries of a `MarginTable` that a certificate is about, as masks.

    Attributes:
        listed: Those that get a figure.
        judged: Those of them that must meet the allowed risk.
        first: For each constraint, at most one: the first that the applied input can move.
    """

    listed: Mask
    judged: Mask
    first: Mask

    @classmethod
    def whole(cls, steps: Mapping[str, Indices], scope: str) -> "Selection":
        """Every entry, where nothing is known of inputs: the first step of each constraint is its first."""
        first = np.concatenate([np.arange(len(labels)) == 0 for labels in steps.values()])
        listed = np.ones(len(first), bool)
        return cls(listed, first if scope == "first_step" else listed, first)


class Layout:
    """A selection as the indices that every certificate of it needs. A constraint with no listed entry is left out.

    Args:
        steps: By constraint, the step of each of its entries.
        selection: The entries to list and to judge.

    Attributes:
        listed: As in `Certificate`, like `judged`, `first` and `steps`.
        first_names: The constraint of each of `first`.
    """

    def __init__(self, steps: Mapping[str, Indices], selection: Selection) -> None:
        self.listed = np.flatnonzero(selection.listed)
        self.judged = np.flatnonzero(selection.judged[self.listed])
        self.first = np.flatnonzero(selection.first[self.listed])
        self.first_names: list[str] = []
        listed_steps: dict[str, Indices] = {}
        self._places: dict[str, slice] = {}
        start = 0
        for name, labels in steps.items():
            low, high = np.searchsorted(self.listed, (start, start + len(labels))).tolist()
            if high > low:
                self._places[name] = slice(low, high)
                listed_steps[name] = read_only_view(labels[self.listed[low:high] - start])
            if selection.first[self.listed[low:high]].any():
                self.first_names.append(name)
            start += len(labels)
        self.steps = FrozenDict(listed_steps)

    def by_name(self, figures: NDArray[Number]) -> Mapping[str, NDArray[Number]]:
        """An array over the listed entries, cut into those of each constraint. The result refuses edits."""
        figures = read_only_view(figures)
        return FrozenDict({name: figures[place] for name, place in self._places.items()})


def read_only_view(array: NDArray[Number]) -> NDArray[Number]:
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array
