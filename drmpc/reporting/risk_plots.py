"""Plots of a certificate and of a worst case. Each function takes axes and returns them."""

from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.text import percent, round_down, round_up
from drmpc._shared.types import Array
from drmpc.reporting.style import (
    COLOURS,
    LIMIT,
    MARKER_SIZE,
    draw_limits,
    prepared,
    set_place,
    tick_whole_steps,
)
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.losses.regions import Box
from drmpc.risk.worst_case.radius import RiskCurve
from drmpc.risk.worst_case.result import WorstCase

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BOUND_COLOUR = COLOURS[0]
_WORST_COLOUR = COLOURS[1]
_NEAR = 0.6  # The view reaches this share of the samples' range beyond them.
# So little mass, in a tail of the samples or on one worst-case point, may fall outside the view.
_LIGHT = 0.002
_WORTH_A_NOTE = 5e-4  # The legend tells of more mass than this outside the view.
_TITLE_DIGITS = 4
_LINE_POINTS = 1000
_GRID_POINTS = 200  # Along each axis of the plane
_MOST_DOTS = 5000  # More samples only darken the cloud.
# The axes of the probabilities and of the loss grow by these factors, which leaves room for the legend.
_MASS_HEADROOM = 1.6
_LOSS_HEADROOM = 1.35


def plot_certificate(certificate: Certificate, constraint: str, axes: "Axes | None" = None) -> "Axes":
    """One certificate's worst case beside the observed rate, step by step.

    Args:
        certificate: Such as `plan.certificate`, or the result of `drmpc.certify`.
        constraint: Its name.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If the certificate has no such constraint.

    Example:
        >>> from matplotlib.figure import Figure
        >>> margins = np.random.default_rng(0).normal([-4, -3, -2], 1, size=(500, 3))
        >>> certificate = dr.certify({"wall": margins}, dr.KLBall(0.01), max_risk=0.05)
        >>> dr.reporting.plot_certificate(certificate, "wall", Figure().subplots()).get_ylabel()
        'risk of wall'
    """
    known_names("constraint", [constraint], certificate.steps)
    axes = prepared(axes, "step", f"risk of {constraint}", percent="y")
    steps = certificate.steps[constraint]
    risk = certificate.risk[constraint]
    axes.plot(steps, risk, "o:", color=_BOUND_COLOUR, markersize=MARKER_SIZE, label="worst case")
    axes.plot(steps, certificate.empirical[constraint], ".-", color=_BOUND_COLOUR, label="observed")
    if constraint in certificate.between:
        between = certificate.between[constraint]
        axes.plot(steps, between, "x:", color=_WORST_COLOUR, label="worst case, between instants too")
    axes.set_title(f"with the set {set_place(certificate.space)}", fontsize="small")
    draw_limits(axes, [certificate.allowed[constraint]], "allowed")
    axes.set_ylim(bottom=0)
    tick_whole_steps(axes)
    return axes


def plot_worst_case(worst: WorstCase, axes: "Axes | None" = None) -> "Axes":
    """The worst distribution over the samples, with the dual function above the loss.

    Args:
        worst: The result of `drmpc.worst_case_probability` or one of its kin, in one or two dimensions.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If the samples have more dimensions.
    """
    dimension = worst.samples.points.shape[1]
    if dimension > 2:
        raise ValueError(f"only one or two dimensions can be drawn, got {dimension}")
    points = worst.points.reshape(-1, dimension)
    view = _view(worst, points)
    seen = view.contains(points)
    beyond = worst.weights[~seen].sum()
    label = f"worst case ({percent(beyond)} lies far outside)" if beyond > _WORTH_A_NOTE else "worst case"
    draw = _on_the_line if dimension == 1 else _in_the_plane
    axes = draw(worst, view, points[seen], worst.weights[seen], label, axes)
    lower = round_down(worst.lower, _TITLE_DIGITS)
    upper = round_up(worst.upper, _TITLE_DIGITS)
    axes.set_title(f"worst-case {worst.quantity} between {lower:g} and {upper:g}", fontsize="medium")
    return axes


def _view(worst: WorstCase, points: Array) -> Box:
    """The part of the support around the samples and the heavy ones among the worst-case `points`."""
    low, high = np.quantile(worst.samples.points, [_LIGHT, 1 - _LIGHT], axis=0)
    reach = _NEAR * np.where(high > low, high - low, worst.samples.scales)
    shown = np.concatenate([points[worst.weights > _LIGHT], [low - reach, high + reach]])
    view = Box(shown.min(axis=0), shown.max(axis=0))
    if isinstance(worst.support, Box):
        return Box(worst.support.clip(view.lower), worst.support.clip(view.upper))
    return view


def _on_the_line(
    worst: WorstCase, view: Box, points: Array, weights: Array, label: str, axes: "Axes | None"
) -> "Axes":
    axes = prepared(axes, "outcome", "probability")
    axes.hist(
        worst.samples.points[:, 0],
        bins=40,
        range=(view.lower[0], view.upper[0]),
        weights=worst.samples.weights,
        color="0.82",
        label="samples",
    )
    axes.vlines(points[:, 0], 0, weights, color=_WORST_COLOUR, linewidth=1.5)
    axes.plot(points[:, 0], weights, "o", color=_WORST_COLOUR, markersize=3.5, label=label)
    axes.set_ylim(0, _MASS_HEADROOM * axes.get_ylim()[1])
    handles, _ = axes.get_legend_handles_labels()
    if worst.loss is not None:
        line = np.linspace(view.lower, view.upper, _LINE_POINTS)
        right = axes.twinx()
        right.spines[["top", "left"]].set_visible(False)
        handles += right.plot(line, worst.loss(line), color=LIMIT, label="loss")
        if worst.dual is not None and np.isfinite(worst.upper):
            handles += right.plot(line, worst.dual(line), color=_BOUND_COLOUR, label="dual function")
        low, high = right.get_ylim()
        right.set(ylabel="loss", ylim=(low, low + _LOSS_HEADROOM * (high - low)))
    axes.legend(handles=handles, loc="upper center", ncols=2, frameon=False, fontsize="small")
    return axes


def _in_the_plane(
    worst: WorstCase, view: Box, points: Array, weights: Array, label: str, axes: "Axes | None"
) -> "Axes":
    axes = prepared(axes, "first coordinate", "second coordinate")
    _draw_contours(axes, worst, view)
    axes.plot(*worst.samples.points[:_MOST_DOTS].T, ".", color="0.5", markersize=2, label="samples")
    areas = 4 + 200 * weights / weights.max(initial=1e-9)  # In points². The lightest stay visible.
    axes.scatter(
        points[:, 0], points[:, 1], s=areas, color=_WORST_COLOUR, alpha=0.7, linewidths=0, label=label
    )
    axes.set(xlim=(view.lower[0], view.upper[0]), ylim=(view.lower[1], view.upper[1]))
    axes.legend(loc="upper left", fontsize="small")
    return axes


def _draw_contours(axes: "Axes", worst: WorstCase, view: Box) -> None:
    """The loss as shades, and the dual function as lines."""
    across, up = np.meshgrid(*np.linspace(view.lower, view.upper, _GRID_POINTS).T)
    grid = np.column_stack([across.ravel(), up.ravel()])
    if worst.loss is not None:
        axes.contourf(across, up, worst.loss(grid).reshape(up.shape), levels=8, cmap="Reds", alpha=0.25)
    if worst.dual is None or not np.isfinite(worst.upper):
        return
    dual = worst.dual(grid).reshape(up.shape)
    if np.ptp(dual):
        lines = axes.contour(across, up, dual, levels=5, colors=_BOUND_COLOUR, linewidths=0.8)
        axes.clabel(lines, fontsize="x-small")
        axes.plot([], [], color=_BOUND_COLOUR, linewidth=0.8, label="dual function")  # For the legend


def plot_risk_curve(curve: RiskCurve, axes: "Axes | None" = None, *, label: str = "worst case") -> "Axes":
    """The proven bound against the radius, shaded down to the attained value.

    Args:
        curve: The result of `drmpc.risk_curve`.
        axes: Where to draw. Each further curve gets another colour. By default a new figure is made.
        label: The curve's name in the legend.
    """
    axes = prepared(axes, "radius", "probability of violation", percent="y")
    earlier_curves = len(axes.collections)
    shade = COLOURS[earlier_curves % len(COLOURS)]
    axes.plot(curve.radii, curve.upper, marker=".", color=shade, label=label)
    axes.fill_between(curve.radii, curve.lower, curve.upper, color=shade, alpha=0.2, linewidth=0)
    axes.legend(frameon=False, fontsize="small")
    return axes
