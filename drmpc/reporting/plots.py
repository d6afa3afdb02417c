"""Plots of a study. Each function takes axes and returns them."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array
from drmpc.reporting.style import (
    MARKER_SIZE,
    colour,
    draw_limits,
    labelled,
    literal,
    prepared,
    set_place,
    tick_whole_steps,
)
from drmpc.reporting.timeline import MOST_POINTS, Timeline, means_from
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.results.summary import certified_by_step
from drmpc.risk.statistics.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_RATE_POINTS = 100  # A noisy rate is drawn in longer stretches of steps than a fan.
_LEAST_FOR_QUANTILES = 10  # Of fewer episodes, the middle 90% is hardly narrower than their range.
_WINDOW_STEPS = 300  # Of a long run. A rate of 5% in so many is known to a quarter of itself.
_LEAST_WINDOWS = 6
_THIN_LINE = 0.5  # In points. A long run's path would cover its band, whose peaks are narrower than a pixel.
_LARGEST_DRAWN = 1e150  # A run that diverges passes through values that overflow when the axes are laid out.
_TIME_QUANTILES = 201
_HEADROOM = 1.1  # Keeps the markers of the largest back-off inside the axes.

# Picks one of a simulation's (episode, row, horizon) arrays, which only certified controllers have.
OverHorizon = Callable[[Simulation], Array | None]
PLANNED_RISK: OverHorizon = attrgetter("horizon_risk")
PLANNED_RATE: OverHorizon = attrgetter("horizon_observed")
PLANNED_BACKOFF: OverHorizon = attrgetter("horizon_backoff")


def plot_fan(study: StudyData, name: str, quantity: str, axes: "Axes | None" = None) -> "Axes":
    """The median over episodes, the middle 90% and the whole range, against the limits.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        name: The controller.
        quantity: A state, an input, or "margin:<constraint>".
        axes: Where to draw. By default a new figure is made.

    Raises:
        KeyError: If the study has no such controller.
        ValueError: If it has no such quantity.
    """
    simulation = study[name]
    values, limits = _series(simulation, quantity)
    axes = prepared(axes, "time", labelled(quantity, simulation.unit(quantity)))
    values = np.where(np.abs(values) < _LARGEST_DRAWN, values, np.nan)
    steps_reached = np.count_nonzero(np.isfinite(values).any(axis=0))
    values = values[:, :steps_reached]
    if not values.size:
        return axes

    # Each stretch gets its own extremes, so that no peak is lost.
    timeline = Timeline(simulation, axes, values.shape[1], MOST_POINTS)
    starts = timeline.starts
    low = np.fmin.reduceat(np.fmin.reduce(values, axis=0), starts)
    high = np.fmax.reduceat(np.fmax.reduce(values, axis=0), starts)
    if simulation.episodes == 1 and len(starts) < values.shape[1]:
        bands = [("range", low, high, 0.35)]
        middle_label = "mean"
        middle = means_from(starts, values)
    elif simulation.episodes == 1:
        bands = []
        middle_label = "the run"
        middle = values[0]
    else:
        inner_low, middle, inner_high = np.nanquantile(values[:, starts], [0.05, 0.5, 0.95], axis=0)
        bands = [("all episodes", low, high, 0.15)]
        if simulation.episodes >= _LEAST_FOR_QUANTILES:
            bands.append(("middle 90%", inner_low, inner_high, 0.35))
        middle_label = "median"
    shade = colour(study, name)
    is_held = quantity in simulation.input_names
    for label, lower, upper, alpha in bands:
        axes.fill_between(
            *timeline.line(lower),
            timeline.line(upper)[1],
            step="post" if is_held else None,
            color=shade,
            alpha=alpha,
            linewidth=_THIN_LINE if simulation.is_long_run else 0,
            label=label,
        )
    axes.plot(
        *timeline.line(middle),
        color=shade,
        label=middle_label,
        drawstyle="steps-post" if is_held else "default",
        linewidth=_THIN_LINE if simulation.is_long_run else None,
    )

    reach = (high.max() - low.min()) / 2  # A more distant limit would flatten the plot.
    draw_limits(
        axes, [limit for limit in limits if low.min() - reach <= limit <= high.max() + reach], "limit"
    )
    return axes


def _series(simulation: Simulation, quantity: str) -> tuple[Array, list[float]]:
    """The values, (episode, time), and limits of a state, an input or "margin:<constraint>"."""
    margins = [f"margin:{row}" for row in simulation.rows]
    known_names("quantity", [quantity], [*simulation.state_names, *simulation.input_names, *margins])
    limits = [value for label, _, value in simulation.limits.values() if label == quantity]
    if quantity in simulation.state_names:
        return simulation.states[:, :, simulation.state_names.index(quantity)], limits
    if quantity in simulation.input_names:
        index = simulation.input_names.index(quantity)
        inputs = simulation.inputs[:, :, index]
        held = np.column_stack([inputs, inputs[:, -1]])  # Until the last step ends
        return held, limits + [bound for bound in simulation.input_bounds[index] if bound is not None]
    return simulation.margins[:, :, margins.index(quantity)], [0.0]


def _check_constraint(study: StudyData, constraint: str) -> None:
    known = dict.fromkeys(row for run in study.values() for row in (*run.rows, *run.planned_rows))
    known_names("constraint", [constraint], known)


def plot_risk_by_step(study: StudyData, constraint: str, axes: "Axes | None" = None) -> "Axes":
    """The share of episodes that violate at each step, beside the risk that was certified for that step.

    A run of more than 100 steps is drawn as means over windows of steps, and a backtest at its log's times.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        constraint: Its name. Each controller that has it gets a line.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If no controller has this constraint.
    """
    _check_constraint(study, constraint)
    axes = prepared(axes, "time", f"risk of {constraint}", percent="y")
    concerned = {name: simulation for name, simulation in study.items() if constraint in simulation.rows}
    for name, simulation in concerned.items():
        shade = colour(study, name)
        offsets = dict(zip(simulation.planned_rows, simulation.planned_offsets, strict=True))
        offset = offsets.get(constraint, 1)  # A limit on states is met or not at the end of a step.
        timeline = Timeline(simulation, axes, simulation.steps, _rate_windows(simulation))
        placed = timeline.levels if simulation.is_long_run else partial(timeline.line, offset=offset)
        rates = means_from(timeline.starts, simulation.violated(constraint))
        axes.plot(*placed(rates), color=shade, label=literal(name))
        certified = means_from(timeline.starts, simulation.certified_risk(constraint))
        if not np.isnan(certified).all():
            axes.plot(*placed(certified), ":", color=shade, label=literal(f"{name}, certified risk"))
    draw_limits(axes, [study.allowed(name, constraint) for name in concerned], "allowed")
    axes.set_ylim(bottom=0)
    return axes


def plot_episode_risk(study: StudyData, axes: "Axes | None" = None) -> "Axes":
    """The share of episodes that have violated any constraint so far, beside the sum of the certified risks.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        axes: Where to draw. By default a new figure is made.
    """
    axes = prepared(axes, "time", "episodes with a violation so far", percent="y")
    for name, simulation in study.items():
        timeline = Timeline(simulation, axes, simulation.steps + 1, MOST_POINTS)
        lines = [(name, "-", np.logical_or.accumulate(simulation.violated(), axis=1).mean(axis=0))]
        certified = certified_by_step(simulation)
        if not np.isnan(certified).any():
            lines.append((f"{name}, certified risk", ":", np.minimum(certified.cumsum(), 1.0)))
        for label, style, at_ends in lines:
            so_far = np.append(0.0, at_ends)[timeline.starts]
            axes.plot(*timeline.line(so_far), style, color=colour(study, name), label=literal(label))
    draw_limits(axes, [study.settings.get("max_joint_risk")], "allowed")
    axes.set_ylim(bottom=0)
    return axes


def _rate_windows(simulation: Simulation) -> int:
    if not simulation.is_long_run:
        return _MOST_RATE_POINTS
    filled = simulation.episodes * simulation.steps // _WINDOW_STEPS
    return min(max(filled, _LEAST_WINDOWS), _MOST_RATE_POINTS)


def _draw_over_horizon(
    axes: "Axes", study: StudyData, constraint: str, pick: OverHorizon, line: str, suffix: str = ""
) -> list[str]:
    """Draw the mean over all plans for each controller that has one, and return their names."""
    drawn = []
    for name, simulation in study.items():
        values = pick(simulation)
        if values is None or constraint not in simulation.planned_rows:
            continue
        row = simulation.planned_rows.index(constraint)
        horizon = values.shape[2]
        steps = np.arange(0, horizon, math.ceil(horizon / _MOST_RATE_POINTS))
        ahead = steps + simulation.planned_offsets[row]
        axes.plot(
            ahead,
            means_from(steps, values[:, row]),
            line,
            color=colour(study, name),
            markersize=MARKER_SIZE,
            label=literal(name + suffix),
        )
        drawn.append(name)
    return drawn


def plot_risk_over_horizon(study: StudyData, constraint: str, axes: "Axes | None" = None) -> "Axes":
    """The certificates' worst case beside the rate on their own samples, as a mean over all plans.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        constraint: Its name. Each controller that certifies it gets two lines.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If no controller has this constraint.
    """
    _check_constraint(study, constraint)
    axes = prepared(axes, "steps ahead", f"planned risk of {constraint}", percent="y")
    drawn = _draw_over_horizon(axes, study, constraint, PLANNED_RISK, "o:", ", worst case")
    _draw_over_horizon(axes, study, constraint, PLANNED_RATE, ".-", ", observed")
    draw_limits(axes, [study.allowed(name, constraint) for name in drawn], "allowed")
    axes.set_ylim(bottom=0)
    tick_whole_steps(axes)
    spaces = {
        study[name].settings.get("space", "margin") for name in study if study[name].certified is not None
    }
    if spaces:
        places = ",\nor ".join(map(set_place, sorted(spaces)))
        axes.set_title(f"with the set {places}", fontsize="small")
    return axes


def plot_backoffs(study: StudyData, constraint: str, axes: "Axes | None" = None) -> "Axes":
    """How far the limit was moved at each step of the horizon, as a mean over all plans.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        constraint: Its name. Each controller that certifies it gets a line.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If no controller has this constraint.
    """
    _check_constraint(study, constraint)
    axes = prepared(axes, "steps ahead", labelled(f"back-off of {constraint}", study.margin_unit(constraint)))
    _draw_over_horizon(axes, study, constraint, PLANNED_BACKOFF, "o-")
    largest = axes.dataLim.ymax
    axes.set_ylim(min(0.0, axes.dataLim.ymin), _HEADROOM * largest if largest > 0 else None)
    tick_whole_steps(axes)
    return axes


def plot_cost_against_risk(study: StudyData, axes: "Axes | None" = None) -> "Axes":
    """Each controller's mean cost and violation rate, with their 95% intervals.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        axes: Where to draw. By default a new figure is made.
    """
    axes = prepared(axes, "steps with a violation", "cost per episode", percent="x")
    for name, simulation in study.items():
        rate = simulation.violation_rate()
        cost = simulation.cost()
        axes.errorbar(
            rate.value,
            cost.value,
            xerr=_error_bar(rate),
            yerr=_error_bar(cost),
            fmt="o",
            color=colour(study, name),
            label=literal(name),
        )
    axes.set_xlim(left=0)
    if any(simulation.by_blocks for simulation in study.values()):
        axes.set_title("with approximate intervals", fontsize="small")
    return axes


def _error_bar(interval: Interval) -> list[list[float]]:
    """The lengths below and above the value. Matplotlib refuses one that round-off has made negative."""
    return [[max(interval.value - interval.lower, 0.0)], [max(interval.upper - interval.value, 0.0)]]


def plot_times(study: StudyData, axes: "Axes | None" = None) -> "Axes":
    """For each controller, the share of steps that took no longer than a given time.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        axes: Where to draw. By default a new figure is made.
    """
    axes = prepared(axes, "time per step (ms)", "share of steps", percent="y")
    shares = np.linspace(0, 1, _TIME_QUANTILES)
    for name, simulation in study.items():
        milliseconds = 1e3 * simulation.times[simulation.times > 0]
        if len(milliseconds):
            axes.semilogx(
                np.quantile(milliseconds, shares), shares, color=colour(study, name), label=literal(name)
            )
    if axes.lines:  # Whole decades, so that plain numbers suffice as labels
        low, high = np.log10(axes.dataLim.intervalx)
        axes.set_xlim(10.0 ** math.floor(low), 10.0 ** (math.floor(high) + 1))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    return axes
