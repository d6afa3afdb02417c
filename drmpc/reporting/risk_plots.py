"""Plots of a worst case. Each function takes axes and returns them."""

from typing import Any

import numpy as np

from drmpc.reporting.plots import COLOURS, LIMIT, prepared
from drmpc.risk.losses.regions import Box
from drmpc.risk.worst_case.radius import RiskCurve
from drmpc.risk.worst_case.result import WorstCase

_NEAR = 0.6  # The view reaches this share of the samples' range beyond them.


def plot_worst_case(worst: WorstCase, axes: Any = None) -> Any:
    """The worst distribution over the samples, with the dual function above the loss. In 1 or 2 dimensions."""
    samples = worst.samples.points
    if samples.shape[1] > 2:
        raise ValueError(f"only one or two dimensions can be drawn, got {samples.shape[1]}")
    points = worst.points.reshape(-1, samples.shape[1])
    low, high = np.quantile(samples, [0.002, 0.998], axis=0)
    reach = _NEAR * np.where(high > low, high - low, worst.samples.scales)
    heavy = np.concatenate([points[worst.weights > 0.002], [low, high]])
    view = Box(np.minimum(low - reach, heavy.min(axis=0)), np.maximum(high + reach, heavy.max(axis=0)))
    if isinstance(worst.support, Box):
        view = Box(worst.support.clip(view.lower), worst.support.clip(view.upper))
    seen = view.contains(points)
    beyond = worst.weights[~seen].sum()
    label = "worst case" + (f" ({beyond:.1%} lies far outside)" if beyond > 5e-4 else "")
    draw = _on_the_line if samples.shape[1] == 1 else _in_the_plane
    axes = draw(worst, view, points[seen], worst.weights[seen], label, axes)
    axes.set_title(
        f"worst-case {worst.quantity} between {worst.lower:.4g} and {worst.upper:.4g}", fontsize="medium"
    )
    return axes


def _on_the_line(worst: WorstCase, view: Box, points: Any, weights: Any, label: str, axes: Any) -> Any:
    axes, line = prepared(axes, "outcome", "probability"), np.linspace(view.lower, view.upper, 1000)
    bars = {"bins": 40, "range": (view.lower[0], view.upper[0]), "weights": worst.samples.weights}
    axes.hist(worst.samples.points[:, 0], color="0.82", label="samples", **bars)
    axes.vlines(points[:, 0], 0, weights, color=COLOURS[1], linewidth=1.5)
    axes.plot(points[:, 0], weights, "o", color=COLOURS[1], markersize=3.5, label=label)
    axes.set_ylim(0, 1.6 * axes.get_ylim()[1])
    handles = axes.get_legend_handles_labels()[0]
    if worst.loss is not None:
        right = axes.twinx()
        right.spines[["top", "left"]].set_visible(False)
        handles += right.plot(line, worst.loss(line), color=LIMIT, label="loss")
        if worst.dual is not None and np.isfinite(worst.upper):
            handles += right.plot(line, worst.dual(line), color=COLOURS[0], label="dual function")
        low, high = right.get_ylim()
        right.set(ylabel="loss", ylim=(low, low + 1.35 * (high - low)))
    axes.legend(handles=handles, loc="upper center", ncols=2, frameon=False, fontsize="small")
    return axes


def _in_the_plane(worst: WorstCase, view: Box, points: Any, weights: Any, label: str, axes: Any) -> Any:
    axes = prepared(axes, "first coordinate", "second coordinate")
    across, up = np.meshgrid(*np.linspace(view.lower, view.upper, 200).T)
    grid = np.column_stack([across.ravel(), up.ravel()])
    if worst.loss is not None:
        axes.contourf(across, up, worst.loss(grid).reshape(up.shape), levels=8, cmap="Reds", alpha=0.25)
    if worst.dual is not None and np.isfinite(worst.upper) and np.ptp(values := worst.dual(grid)):
        lines = axes.contour(
            across, up, values.reshape(up.shape), levels=5, colors=COLOURS[0], linewidths=0.8
        )
        axes.clabel(lines, fontsize="x-small")
        axes.plot([], [], color=COLOURS[0], linewidth=0.8, label="dual function")
    axes.plot(*worst.samples.points[:5000].T, ".", color="0.5", markersize=2, label="samples")
    axes.scatter(
        *points.T,
        s=4 + 200 * weights / weights.max(initial=1e-9),
        color=COLOURS[1],
        alpha=0.7,
        linewidths=0,
        label=label,
    )
    axes.set(xlim=(view.lower[0], view.upper[0]), ylim=(view.lower[1], view.upper[1]))
    axes.legend(loc="upper left", fontsize="small")
    return axes


def plot_risk_curve(curve: RiskCurve, axes: Any = None, *, label: str = "worst case") -> Any:
    """The proven bound against the radius, shaded down to the attained value."""
    axes = prepared(axes, "radius", "probability of violation", "y")
    (line,) = axes.plot(
        curve.radii, curve.upper, marker=".", color=COLOURS[len(axes.collections) % len(COLOURS)], label=label
    )
    axes.fill_between(curve.radii, curve.lower, curve.upper, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.legend(frameon=False, fontsize="small")
    return axes
