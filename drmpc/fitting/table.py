"""A log's columns as a model's quantities."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.io.names import matches
from drmpc.modeling import Model
from drmpc.modeling.expressions.layout import Layout

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Table:
    """Columns by the model's labels, with NaN in the gaps."""

    columns: Mapping[str, Array]
    length: int

    @classmethod
    def of(cls, frame: "pd.DataFrame", model: Model, others: Iterable[str]) -> "Table":
        """The columns of `frame` that are named like a quantity of the `model`, or like one of the `others`."""
        layouts = (model.states, model.inputs, model.parameters, model.outputs, model.algebraic)
        labels = [*(label for layout in layouts for label in layout.labels), *others]
        names = list(frame.columns)
        columns = {}
        for label in labels:
            # T and t may both be quantities, so another spelling counts only if it is no label itself.
            found = [
                names[at] for at in matches(label, names) if names[at] == label or names[at] not in labels
            ]
            if len(found) == 1:
                values = frame[found[0]].to_numpy(float)
                columns[label] = np.where(np.isfinite(values), values, np.nan)
        return cls(columns, len(frame))

    def __contains__(self, label: str) -> bool:
        return label in self.columns

    def require(self, labels: Iterable[str], reason: str) -> None:
        missing = [label for label in labels if label not in self]
        if missing:
            raise ValueError(
                f"the log has no column for {', '.join(missing)}: {reason}. Of the model's quantities it has "
                f"{', '.join(self.columns) or 'none'}. To rename a column: dr.read_log(...).rename(columns=...)"
            )

    def stacked(self, layout: Layout, default: Array | None = None) -> Array:
        """(entry, step). An entry without a column has its `default`, or else NaN."""
        values = np.full((layout.size, self.length), np.nan)
        for entry, label in enumerate(layout.labels):
            if label in self:
                values[entry] = self.columns[label]
            elif default is not None:
                values[entry] = default[entry]
        return values

    def acting_inputs(self, model: Model) -> Array:
        """(nu, step). The log holds the commands, so under dead time the first ones that act are unknown."""
        unknown = np.full(model.dead_time.size, np.nan)
        return model.dead_time.acting_along(unknown, self.stacked(model.inputs)[:, :, None])[:, :, 0]

    def without(self, rows: Mask) -> "Table":
        """A copy in which these rows are gaps."""
        return replace(
            self, columns={label: np.where(rows, np.nan, one) for label, one in self.columns.items()}
        )
