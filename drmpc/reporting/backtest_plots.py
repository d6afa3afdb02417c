"""Plots of one long run, and of a backtest's log. Each function takes axes and returns them."""

from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import known_names
from drmpc.reporting.style import COLOURS, LIMIT, colour, literal, prepared
from drmpc.reporting.timeline import MOST_POINTS, Timeline, times_on
from drmpc.results.settings import Innovations
from drmpc.results.study import StudyData

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LATER = COLOURS[-1]  # It is no controller's, unless there are eight.


def plot_violations_so_far(study: StudyData, constraint: str, axes: "Axes | None" = None) -> "Axes":
    """The violations up to each step, beside the sum of the certified risks, which bounds their expected number.

    Args:
        study: The result of `drmpc.simulate`, a backtest or `drmpc.load`. Several episodes give their mean.
        constraint: Its name. Each controller that has it gets a line.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If no controller has this constraint.
    """
    known_names("constraint", [constraint], dict.fromkeys(row for run in study.values() for row in run.rows))
    axes = prepared(axes, "time", f"violations of {constraint} so far")
    for name, simulation in study.items():
        if constraint not in simulation.rows:
            continue
        timeline = Timeline(simulation, axes, simulation.steps, MOST_POINTS)
        lines = [(name, "-", simulation.violated(constraint).astype(float))]
        certified = simulation.certified_risk(constraint)
        if not np.isnan(certified).all():
            lines.append((f"{name}, certified sum", ":", certified))
        for label, style, values in lines:
            so_far = np.add.reduceat(values.mean(axis=0), timeline.starts).cumsum()
            axes.plot(*timeline.line(so_far), style, color=colour(study, name), label=literal(label))
    axes.set_ylim(bottom=0)
    return axes


def plot_innovations(study: StudyData, name: str, axes: "Axes | None" = None) -> "Axes":
    """The mean and the spread of a backtest's innovations over time. In the fitted period they are 0 and 1.

    Args:
        study: The result of a backtest, or of `drmpc.load`.
        name: The parameter that they are drawn on, such as "rain_innovation".
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If the study compared no such innovations.
    """
    innovations = _innovations(study, name)
    simulation = next(iter(study.values()))
    axes = prepared(axes, "time", name)
    times = times_on(axes, simulation)[innovations["steps"]]
    axes.plot(times, innovations["spreads"], "o", markersize=3, color=_LATER, label="later spread")
    axes.plot(times, innovations["means"], "x", markersize=4, color=_LATER, label="later mean")
    for level in (0, 1):
        axes.axhline(level, color=LIMIT, linestyle="--", linewidth=1, label="as fitted")
    return axes


def plot_innovation_quantiles(study: StudyData, name: str, axes: "Axes | None" = None) -> "Axes":
    """The quantiles of a backtest's innovations against the fitted ones, in standard deviations of those.

    Args:
        study: The result of a backtest, or of `drmpc.load`.
        name: The parameter that they are drawn on, such as "rain_innovation".
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If the study compared no such innovations.
    """
    innovations = _innovations(study, name)
    axes = prepared(axes, "fitted quantile", "later quantile")
    fitted = innovations["fitted"]
    axes.plot(fitted, fitted, color=LIMIT, linestyle="--", linewidth=1, label="as fitted")
    axes.plot(fitted, innovations["later"], color=_LATER, label="later quantiles")
    return axes


def _innovations(study: StudyData, name: str) -> Innovations:
    compared = study.settings["backtest"]["innovations"] if "backtest" in study.settings else {}
    known_names("innovations of a backtest", [name], compared)
    return compared[name]
