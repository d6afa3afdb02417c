"""Plots of the accounts of an `AdaptiveMPC` in a study. Each function takes axes and returns them."""

from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import known_names
from drmpc.reporting.style import colour, labelled, literal, prepared
from drmpc.reporting.timeline import times_on
from drmpc.results.accounts import AccountLog
from drmpc.results.study import StudyData

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_account(study: StudyData, constraint: str, axes: "Axes | None" = None) -> "Axes":
    """The violations so far against their bound, in the episode that has most.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        constraint: Its name. Each controller that keeps an account of it gets its lines.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If none does.
    """
    logs = _logs(study, constraint)
    axes = prepared(axes, "time", f"violations of {constraint}")
    for name, log in logs.items():
        episode = np.nanargmax(log.totals.violations)
        time = times_on(axes, study[name])[:-1]
        shade = colour(study, name)
        axes.step(time, log.violations[episode], where="post", color=shade, label=literal(name))
        most = log.bound[episode] + log.apart[episode]
        axes.plot(time, most, ":", color=shade, label=literal(f"{name}, bound and those apart"))
    axes.set_ylim(bottom=0)
    return axes


def plot_adaptive_backoff(study: StudyData, constraint: str, axes: "Axes | None" = None) -> "Axes":
    """The back-off that an account asks for over time: its median over the episodes, and their middle 90%.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        constraint: Its name. Each controller that keeps an account of it gets a line.
        axes: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If none does.
    """
    logs = _logs(study, constraint)
    axes = prepared(axes, "time", labelled(f"back-off of {constraint}", study.margin_unit(constraint)))
    for name, log in logs.items():
        steps = np.flatnonzero(np.isfinite(log.backoff).any(axis=0))
        low, median, high = np.nanquantile(log.backoff[:, steps], [0.05, 0.5, 0.95], axis=0)
        time = times_on(axes, study[name])[steps]
        shade = colour(study, name)
        axes.fill_between(time, low, high, color=shade, alpha=0.25, linewidth=0)
        axes.plot(time, median, color=shade, label=literal(name))
    axes.set_ylim(bottom=0)
    return axes


def _logs(study: StudyData, constraint: str) -> dict[str, AccountLog]:
    known = dict.fromkeys(row for simulation in study.values() for row in simulation.accounted_rows)
    known_names("constraint with an account", [constraint], known)
    return {name: run.account(constraint) for name, run in study.items() if constraint in run.accounted_rows}
