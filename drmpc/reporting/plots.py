"""Plots of a study. Each function takes axes and returns them."""

from typing import Any

import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f6a55", "#8e63ce", "#555555")
LIMIT = "#c0262d"
_MOST_POINTS = 1_000


def colour(study: StudyData, name: str) -> str:
    return COLOURS[list(study).index(name) % len(COLOURS)]


def literal(text: str) -> str:
    """A user's name as a label: no mathematics between dollar signs, and no hiding by a leading underscore."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def prepared(axes: Any, x: str, y: str, percent: str = "") -> Any:
    from matplotlib.ticker import PercentFormatter

    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(layout="constrained")[1]
    axes.set(xlabel=literal(x), ylabel=literal(y))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.5)
    if percent:
        getattr(axes, f"{percent}axis").set_major_formatter(PercentFormatter(1.0))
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
        held = np.pad(
            simulation.inputs[:, :, index], ((0, 0), (0, 1)), mode="edge"
        )  # Until the last step ends.
        return held, limits + [e for e in simulation.input_bounds[index] if e is not None]
    return simulation.margins[:, :, margins.index(quantity)], [0.0]


def plot_fan(study: StudyData, name: str, quantity: str, axes: Any = None) -> Any:
    """The median over episodes, the middle 90% and the whole range, against the limits."""
    simulation, shade = study[name], colour(study, name)
    values, limits = _series(simulation, quantity)
    axes = prepared(axes, "time", quantity)
    values = np.where(np.abs(values) < 1e150, values, np.nan)
    values = values[:, : np.count_nonzero(np.isfinite(values).any(axis=0))]
    if not values.size:
        return axes
    # A long run is drawn in stretches, each with its own extremes, so that no peak is lost.
    starts = np.arange(0, values.shape[1], -(-values.shape[1] // _MOST_POINTS))
    low, high = (f.reduceat(f.reduce(values, axis=0), starts) for f in (np.fmin, np.fmax))
    inner_low, median, inner_high = np.nanquantile(values[:, starts], [0.05, 0.5, 0.95], axis=0)
    time = starts * simulation.dt
    style = {"color": shade, "linewidth": 0, "step": "post" if quantity in simulation.input_names else None}
    axes.fill_between(time, low, high, alpha=0.15, label="all episodes", **style)
    axes.fill_between(time, inner_low, inner_high, alpha=0.35, label="middle 90%", **style)
    axes.plot(
        time, median, color=shade, label="median", drawstyle="steps-post" if style["step"] else "default"
    )
    span = high.max() - low.min()
    for limit in limits:
        if low.min() - span / 2 <= limit <= high.max() + span / 2:  # A distant limit would flatten the plot.
            axes.axhline(limit, color=LIMIT, linestyle="--", linewidth=1, label="limit")
    return axes


def _allowed(axes: Any, risks: set[float | None], line: str = "axhline") -> None:
    for risk in risks - {None}:
        getattr(axes, line)(risk, color=LIMIT, linestyle="--", linewidth=1, label="allowed")


def _by_step(values: Array, dt: float, offset: int = 0) -> tuple[Array, Array]:
    """Times and means of (episode, step) values, skipping NaN, in stretches if the run is long."""
    starts = np.arange(0, values.shape[1], -(-values.shape[1] // 100))
    sums, counts = (
        np.add.reduceat(part.sum(axis=0), starts) for part in (np.nan_to_num(values), ~np.isnan(values))
    )
    return (starts + offset) * dt, sums / np.where(counts, counts, np.nan)


def plot_risk_by_step(study: StudyData, constraint: str, axes: Any = None) -> Any:
    """The share of episodes that violate at each step, beside the risk that was certified for that step."""
    axes = prepared(axes, "time", f"risk of {constraint}", "y")
    concerned = {name: simulation for name, simulation in study.items() if constraint in simulation.rows}
    for name, simulation in concerned.items():
        shade, certified = colour(study, name), simulation.certified_risk(constraint)
        # A limit on states is met or not at the end of a step.
        clock = (
            simulation.dt,
            dict(zip(simulation.planned_rows, simulation.planned_offsets, strict=True)).get(constraint, 1),
        )
        axes.plot(*_by_step(simulation.violated(constraint), *clock), color=shade, label=literal(name))
        if not np.isnan(certified).all():
            axes.plot(*_by_step(certified, *clock), ":", color=shade, label=literal(f"{name}, certified"))
    _allowed(axes, {study.allowed(name, constraint) for name in concerned})
    axes.set_ylim(bottom=0)
    return axes


def _over_horizon(study: StudyData, constraint: str, field: str) -> dict[str, tuple[Array, Array]]:
    curves = {}
    for name, simulation in study.items():
        if (values := getattr(simulation, field)) is not None and constraint in simulation.planned_rows:
            row = simulation.planned_rows.index(constraint)
            steps, means = _by_step(values[:, row], 1.0)
            curves[name] = steps + simulation.planned_offsets[row], means
    return curves


def plot_risk_over_horizon(study: StudyData, constraint: str, axes: Any = None) -> Any:
    """The certificates' worst case beside the rate on their own samples, as a mean over all plans."""
    axes = prepared(axes, "steps ahead", f"planned risk of {constraint}", "y")
    for field, style, label in (("horizon_risk", "o:", "worst case"), ("horizon_observed", ".-", "observed")):
        for name, curve in (curves := _over_horizon(study, constraint, field)).items():
            axes.plot(
                *curve, style, color=colour(study, name), markersize=4, label=literal(f"{name}, {label}")
            )
    _allowed(axes, {study.allowed(name, constraint) for name in curves})
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return axes


def plot_backoffs(study: StudyData, constraint: str, axes: Any = None) -> Any:
    """How far the limit was moved at each step of the horizon, as a mean over all plans."""
    axes = prepared(axes, "steps ahead", f"back-off of {constraint}")
    for name, curve in _over_horizon(study, constraint, "horizon_backoff").items():
        axes.plot(*curve, "o-", color=colour(study, name), markersize=4, label=literal(name))
    axes.set_ylim(min(0.0, axes.dataLim.ymin), 1.1 * max(0.0, axes.dataLim.ymax) or None)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return axes


def plot_cost_against_risk(study: StudyData, axes: Any = None) -> Any:
    """Each controller's mean cost and violation rate, with their intervals."""
    axes = prepared(axes, "steps with a violation", "cost per episode", "x")
    for name, simulation in study.items():
        rate, cost = simulation.violation_rate(), simulation.cost()
        across, up = ([[max(i.value - i.lower, 0.0)], [max(i.upper - i.value, 0.0)]] for i in (rate, cost))
        axes.errorbar(rate.value, cost.value, up, across, "o", color=colour(study, name), label=literal(name))
    axes.set_xlim(left=0)
    return axes


def plot_times(study: StudyData, axes: Any = None) -> Any:
    """The share of steps that took no longer than a given time."""
    axes = prepared(axes, "time per step (ms)", "share of steps", "y")
    shares = np.linspace(0, 1, 201)
    for name, simulation in study.items():
        if len(times := simulation.times[simulation.times > 0]):
            axes.semilogx(
                1e3 * np.quantile(times, shares), shares, color=colour(study, name), label=literal(name)
            )
    return axes


def plot_certificate(certificate: Any, constraint: str, axes: Any = None) -> Any:
    """One certificate's worst case beside the observed rate."""
    axes, steps = prepared(axes, "step", f"risk of {constraint}", "y"), certificate.steps[constraint]
    axes.plot(steps, certificate.risk[constraint], "o:", color=COLOURS[0], markersize=4, label="worst case")
    axes.plot(steps, certificate.empirical[constraint], ".-", color=COLOURS[0], label="observed")
    _allowed(axes, {certificate.allowed[constraint]})
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return axes
