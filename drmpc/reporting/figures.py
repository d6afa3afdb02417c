"""Whole figures, laid out from the plots."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from drmpc.reporting import plots, selection
from drmpc.reporting.backtest_plots import plot_violations_so_far
from drmpc.reporting.style import literal
from drmpc.results.study import StudyData

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

Panel = Callable[["Axes"], object]

# Sizes in inches
_PAGE_WIDTH = 9.0
_FAN_WIDTH = 2.6
_FAN_HEIGHT = 2.0
_FAN_LEGEND_HEIGHT = 0.6
_PANEL_HEIGHT = 2.9
_PANEL_LEGEND_HEIGHT = 0.5
_OVERVIEW_WIDTH = 11.0
_OVERVIEW_ROW_HEIGHT = 3.6

_DOTS_PER_INCH = 120
_PANELS_ABREAST = 2
_MOST_LEGEND_COLUMNS = 4


def overview(study: StudyData) -> "Figure":
    """The most critical quantity against its limits, its risk, and what controllers cost. `Study.plot` gives it too.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.

    Returns:
        A figure that pyplot does not know of: save it with `savefig`, or let a notebook show it.
    """
    violated = selection.constraints_by_risk(study)[:1]
    if selection.is_long_run(study):
        beside = [partial(plot_violations_so_far, study, row) for row in violated]
    else:
        certified = selection.over_horizon(study, plots.PLANNED_RISK)[:1]
        beside = [partial(plots.plot_risk_over_horizon, study, row) for row in certified]
    panels: list[Panel] = [
        *(
            partial(plots.plot_risk_by_step, study, row)
            for row in violated
            if selection.has_rates_by_step(study)
        ),
        *beside,
    ]
    if selection.compares_costs(study):
        panels.append(partial(plots.plot_cost_against_risk, study))
    elif violated and min(study.settings["steps"], study.settings["episodes"]) > 1:
        panels.append(partial(plots.plot_episode_risk, study))
    rows = 2 if panels else 1
    figure = _figure(max(_OVERVIEW_WIDTH, _FAN_WIDTH * len(study)), rows * _OVERVIEW_ROW_HEIGHT)
    parts = figure.subfigures(rows, 1, squeeze=False)[:, 0]
    quantities = selection.shared_quantities(study)[:1]
    if quantities:
        _draw_fans(parts[0], study, quantities)
    if panels:
        _draw_panels(parts[1], panels, columns=len(panels))
    return figure


def trajectories(study: StudyData) -> "Figure | None":
    """The spread over episodes, with one column per controller and one row for each of up to six quantities.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.

    Returns:
        A figure that pyplot does not know of, or None if the controllers share no quantity.
    """
    quantities = selection.shared_quantities(study)
    if not quantities:
        return None
    width = max(_PAGE_WIDTH, _FAN_WIDTH * len(study))
    figure = _figure(width, _FAN_LEGEND_HEIGHT + _FAN_HEIGHT * len(quantities))
    _draw_fans(figure, study, quantities)
    return figure


def grid(panels: Sequence[Panel]) -> "Figure | None":
    """The panels two abreast, or None if there are none."""
    if not panels:
        return None
    rows = math.ceil(len(panels) / _PANELS_ABREAST)
    figure = _figure(_PAGE_WIDTH, _PANEL_LEGEND_HEIGHT + _PANEL_HEIGHT * rows)
    _draw_panels(figure, panels, columns=min(_PANELS_ABREAST, len(panels)))
    return figure


def png(figure: "Figure") -> bytes:
    """The content of the figure's PNG file."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables beside the plot show the name.
        figure.savefig(buffer, format="png", dpi=_DOTS_PER_INCH)
    return buffer.getvalue()


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _draw_fans(figure: "Figure | SubFigure", study: StudyData, quantities: Sequence[str]) -> None:
    rows = figure.subplots(len(quantities), len(study), sharex=True, sharey="row", squeeze=False)
    for row, quantity in zip(rows, quantities, strict=True):
        for axes, name in zip(row, study, strict=True):
            plots.plot_fan(study, name, quantity, axes).label_outer()
    for axes, name in zip(rows[0], study, strict=True):
        axes.set_title(literal(name))
    _add_legend(figure)


def _draw_panels(figure: "Figure | SubFigure", panels: Sequence[Panel], columns: int) -> None:
    rows = math.ceil(len(panels) / columns)
    for number, panel in enumerate(panels, start=1):
        panel(figure.add_subplot(rows, columns, number))
    _add_legend(figure)


def _add_legend(figure: "Figure | SubFigure") -> None:
    """One legend for all panels, outside them. A label is shown as the first panel that has it draws it."""
    unique: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        unique = dict(zip(labels, handles, strict=True)) | unique
    if unique:
        figure.legend(
            list(unique.values()),
            list(unique),
            loc="outside lower center",
            ncols=min(len(unique), _MOST_LEGEND_COLUMNS),
            fontsize="small",
            frameon=False,
        )
