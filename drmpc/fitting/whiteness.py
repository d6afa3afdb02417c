"""Whether held-out innovations are white: the verdict, its figures and its plot."""

from collections.abc import Mapping
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import scipy

from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.text import columns
from drmpc._shared.types import Array, Mask
from drmpc.assurance.holdout.dependence import find_in_records
from drmpc.fitting.sources.source import Source
from drmpc.fitting.table import Table
from drmpc.modeling import Uncertainty
from drmpc.reporting.style import COLOURS, LIMIT, literal, prepared, tick_whole_steps
from drmpc.risk.statistics.cycles import spectral_line
from drmpc.risk.statistics.independence import FALSE_ALARM
from drmpc.risk.statistics.serial import ranks_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LAGS = 32  # As many as the test looks at
_ROWS_PER_LAG = 4
_ASPECTS = ("values", "sizes")
_MOST_POINTS = 5_000
_BAND = 0.95
# The coefficients were fitted on as many rows again, so their error doubles a test's variance.
_VARIANCE_RATIO = 2
# A correlation with another quantity shifts the innovations by as many standard deviations, where that quantity is
# one of its own from its mean. A tenth turns a risk of 5% into 6%.
_LEAST_CORRELATION = 0.1
# Sizes follow a slow quantity by a tenth or more through the weather that either half of a real log happens to hold.
_LEAST_SIZE_CORRELATION = 0.2

_IF_DEPENDENT = (
    "The way forward is to tell the fit what it has missed: a longer memory=, a period in cycles=, or a quantity that "
    "is known in advance in known=. If the plant changed within the log, fit a part in which it did not. "
    "dr.AdaptiveMPC needs no model of the disturbances"
)
_IF_STEERED = (
    "A controller moves that quantity, so it would meet other innovations than the log's. Mend the model's gain, "
    "dead time or operating range, or fit a part of the log that is near where the plant will run"
)


class Whiteness(Frozen):
    """The held-out innovations, and whether they can pass as independent. It prints as a table.

    Args:
        uncertainty: Holds them.
        rows: The rows of the log that they are of.
        known: By label, the log's known quantities, which neither their values nor their sizes may follow.
        steered: Likewise its inputs and readings, which their values may not follow.

    Attributes:
        innovations: By parameter name, in the order of the log.
        evidence: What shows that they are not white, or "".
        complaint: Why they are not white, with the way forward; or "" if they are.
    """

    def __init__(
        self, uncertainty: Uncertainty, rows: Mask, known: Mapping[str, Array], steered: Mapping[str, Array]
    ) -> None:
        self.innovations: Mapping[str, Array] = FrozenDict(
            {name: np.asarray(values) for name, values in uncertainty.per_step.items()}
        )
        self.evidence = _dependence(uncertainty, rows, known)
        advice = _IF_DEPENDENT
        if not self.evidence:
            self.evidence = _follower(_value_scores(self.innovations), steered, rows, _LEAST_CORRELATION)
            advice = _IF_STEERED
        self.complaint = f"{self.evidence}. {advice}" if self.evidence else ""
        self._freeze()

    def correlations(self, name: str) -> Array:
        """Between the ranks of one name's values, and between those of their sizes: (2, lag), from lag 1.

        Args:
            name: One of `innovations`.
        """
        values = self.innovations[name]
        scores = _scores(np.array([values, _sizes(values)]))
        lags = range(1, min(_LAGS, len(values) // _ROWS_PER_LAG) + 1)
        return np.array([np.vecdot(scores[:, lag:], scores[:, :-lag]) for lag in lags]).T / len(values)

    def __str__(self) -> str:
        rows = [["largest correlation", *(f"of the {aspect}" for aspect in _ASPECTS)]]
        for name in self.innovations:
            cells = []
            for correlations in self.correlations(name):
                lag = int(np.abs(correlations).argmax())
                cells.append(f"{correlations[lag]:+.3f} at lag {lag + 1}")
            rows.append([name, *cells])
        count = len(next(iter(self.innovations.values())))
        verdict = f"are not white. {self.complaint}" if self.complaint else "are white, in their size too"
        return "\n".join([f"The {count:,} held-out innovations {verdict}.", *columns(rows)])

    def plot(self) -> "Figure":
        """For each name its innovations, and their correlations beside a band that chance seldom leaves."""
        from matplotlib import pyplot

        count = len(self.innovations)
        figure, grid = pyplot.subplots(
            count, 3, figsize=(11, 0.5 + 2.5 * count), layout="constrained", squeeze=False
        )
        figure.suptitle("The held-out innovations are " + ("not white" if self.complaint else "white"))
        for (name, values), (series, *panels) in zip(self.innovations.items(), grid, strict=True):
            shown = np.arange(0, len(values), -(-len(values) // _MOST_POINTS))
            prepared(series, "held-out row", literal(name)).plot(
                shown, values[shown], ".", ms=2, color=COLOURS[0]
            )
            band = scipy.special.ndtri((1 + _BAND) / 2) * np.sqrt(_VARIANCE_RATIO / len(values))
            for axes, aspect, correlations in zip(panels, _ASPECTS, self.correlations(name), strict=True):
                prepared(axes, "lag", f"correlation of the {aspect}")
                axes.bar(np.arange(len(correlations)) + 1, correlations, color=COLOURS[0])
                for edge in (-band, band):
                    axes.axhline(edge, color=LIMIT, linestyle="--", linewidth=1)
                tick_whole_steps(axes)
        return figure


class NotWhiteError(ValueError):
    """A fit was refused, because its held-out innovations depend on each other.

    Args:
        message: The cause, and the way forward.
        whiteness: The evidence.

    Attributes:
        whiteness: Print it, or call its `plot`.
    """

    def __init__(self, message: str, whiteness: Whiteness | None = None) -> None:
        super().__init__(message)
        self.whiteness = whiteness


def steered_columns(source: Source, table: Table) -> dict[str, Array]:
    """The logged inputs and readings, if the series rests on the model's being right about them."""
    if not source.needs_states:
        return {}
    model = source.model
    steered = dict(zip(model.inputs.labels, table.acting_inputs(model), strict=True))
    steered |= {
        label: table.columns[label]
        for label in (*model.states.labels, *model.outputs.labels)
        if label in table
    }
    return steered


def _dependence(uncertainty: Uncertainty, rows: Mask, known: Mapping[str, Array]) -> str:
    """Evidence that the innovations follow each other, a cycle or a `known` quantity; or ""."""
    if finding := find_in_records(uncertainty):
        return finding.evidence
    # That test knows neither the times of the rows nor what else was logged.
    innovations = {name: np.asarray(values) for name, values in uncertainty.per_step.items()}
    values = _value_scores(innovations)
    sizes = {f"the sizes of {name}": _scores(_sizes(one)[None])[0] for name, one in innovations.items()}
    return (
        _cycle(values | sizes, rows)
        or _follower(values, known, rows, _LEAST_CORRELATION)
        or _follower(sizes, known, rows, _LEAST_SIZE_CORRELATION)
    )


def _value_scores(innovations: Mapping[str, Array]) -> dict[str, Array]:
    return {f"the values of {name}": _scores(one[None])[0] for name, one in innovations.items()}


def _sizes(values: Array) -> Array:
    """As the test of independence has them: the distance of each rank from the middle."""
    return np.abs(ranks_of(values[None])[0])


def _cycle(series: Mapping[str, Array], rows: Mask) -> str:
    """Evidence of a cycle, once each value is back at its own row. The other rows add nothing to a spectrum."""
    for label, values in series.items():
        placed = np.zeros((len(rows), 1))
        placed[rows, 0] = values
        if cycle := spectral_line(placed, FALSE_ALARM**_VARIANCE_RATIO):
            return f"In {label}, {cycle.evidence}"
    return ""


def _follower(series: Mapping[str, Array], columns: Mapping[str, Array], rows: Mask, least: float) -> str:
    """Evidence by Spearman's test that one of the `series` of `_scores` follows one of the log's `columns`."""
    for (label, values), (name, column) in product(series.items(), columns.items()):
        is_seen = np.isfinite(column[rows])
        correlation = float(values[is_seen] @ _scores(column[rows][None, is_seen])[0]) / max(is_seen.sum(), 1)
        level = FALSE_ALARM / (2 * len(series) * len(columns))
        by_chance = -scipy.special.ndtri(level) * np.sqrt(_VARIANCE_RATIO / max(is_seen.sum(), 1))
        if abs(correlation) > max(by_chance, least):
            return f"In {label}, there is a correlation of {correlation:.2f} with {name}"
    return ""


def _scores(rows: Array) -> Array:
    """The ranks within each row, with mean 0 and variance 1; or 0 for a constant row."""
    if not rows.size:
        return rows
    ranks = ranks_of(rows)
    deviations = ranks.std(axis=1, keepdims=True)
    return ranks / np.where(deviations > 0, deviations, 1.0)
