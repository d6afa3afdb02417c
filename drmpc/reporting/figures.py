"""Whole figures, laid out from the plots."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from drmpc.reporting import plots
from drmpc.results.study import StudyData

MOST_PANELS = 6  # Of a larger plant, the quantities nearest to their limits are drawn.
_ROUND_OFF = 1e-11
Panel = Callable[[Any], Any]


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _legend(figure: Any) -> None:
    """One legend for all panels, outside them."""
    unique: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        unique = dict(zip(labels, handles, strict=True)) | unique
    if unique:
        columns = min(len(unique), 4)
        figure.legend(
            unique.values(),
            unique,
            loc="outside lower center",
            ncols=columns,
            fontsize="small",
            frameon=False,
        )


def constraints_by_risk(study: StudyData) -> list[str]:
    """The constraints, those that were violated most first, then those that came closest."""
    ranks: dict[str, tuple[float, float]] = {}
    for simulation in study.values():
        for index, row in enumerate(simulation.rows):
            margins = simulation.margins[:, :, index]
            finite = margins[np.isfinite(margins)]
            closeness = finite.max() / (np.ptp(finite) or 1.0) if len(finite) else 0.0
            ranks[row] = max(ranks.get(row, (0.0, -np.inf)), (simulation.violated(row).mean(), closeness))
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def _quantities(study: StudyData) -> list[str]:
    """Those that every controller has: the constrained ones, then other states and inputs."""
    first = next(iter(study.values()))
    drawn = [*first.state_names, *first.input_names]
    limited = {row: label for row, (label, _, _) in first.limits.items() if label in drawn}
    wanted = [limited.get(row, f"margin:{row}") for row in constraints_by_risk(study)[: MOST_PANELS - 1]]
    wanted += first.state_names[: MOST_PANELS - len(set(wanted)) - 1] + first.input_names
    offered = [{*s.state_names, *s.input_names, *(f"margin:{row}" for row in s.rows)} for s in study.values()]
    return [name for name in dict.fromkeys(wanted) if all(name in names for names in offered)][:MOST_PANELS]


def _fans(figure: Any, study: StudyData, quantities: Sequence[str]) -> None:
    grid = figure.subplots(len(quantities), len(study), sharex=True, sharey="row", squeeze=False)
    for row, quantity in zip(grid, quantities, strict=True):
        for axes, name in zip(row, study, strict=True):
            plots.plot_fan(study, name, quantity, axes).label_outer()
    for axes, name in zip(grid[0], study, strict=True):
        axes.set_title(plots.literal(name))
    _legend(figure)


def trajectories(study: StudyData) -> Any:
    """One column per controller and one row per quantity, or None if they share no quantity."""
    if not (quantities := _quantities(study)):
        return None
    figure = _figure(max(9.0, 2.6 * len(study)), 0.6 + 2.0 * len(quantities))
    _fans(figure, study, quantities)
    return figure


def _fill(figure: Any, panels: Sequence[Panel], columns: int) -> None:
    for index, panel in enumerate(panels):
        panel(figure.add_subplot(-(-len(panels) // columns), columns, index + 1))
    _legend(figure)


def grid(panels: Sequence[Panel]) -> Any:
    """The panels two abreast, or None if there are none."""
    if not panels:
        return None
    figure = _figure(9.0, 0.5 + 2.9 * -(-len(panels) // 2))
    _fill(figure, panels, min(2, len(panels)))
    return figure


def certified_constraints(study: StudyData, field: str = "horizon_risk") -> list[str]:
    """The constraints for which some controller has a figure above 0 in this field."""
    found = {
        row
        for simulation in study.values()
        if (values := getattr(simulation, field)) is not None
        for index, row in enumerate(simulation.planned_rows)
        if (values[:, index] > _ROUND_OFF).any()
    }
    return [row for row in constraints_by_risk(study) if row in found][:MOST_PANELS]


def risky_constraints(study: StudyData) -> list[str]:
    """Those that were violated or had a certified risk; failing that, the one that came closest."""
    ranked, certified = constraints_by_risk(study), certified_constraints(study)
    violated = {
        row for simulation in study.values() for row in simulation.rows if simulation.violated(row).any()
    }
    return [row for row in ranked if row in violated or row in certified] or ranked[:1]


def overview(study: StudyData) -> Any:
    """The most critical quantity against its limits, its risk, and cost against risk."""
    panels: list[Panel] = [
        partial(plots.plot_risk_by_step, study, row) for row in constraints_by_risk(study)[:1]
    ]
    panels += [partial(plots.plot_risk_over_horizon, study, row) for row in certified_constraints(study)[:1]]
    panels.append(partial(plots.plot_cost_against_risk, study))
    figure = _figure(max(11.0, 2.6 * len(study)), 7.2)
    top, bottom = figure.subfigures(2, 1)
    if quantities := _quantities(study)[:1]:
        _fans(top, study, quantities)
    _fill(bottom, panels, len(panels))
    return figure


def png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables beside the plot show the name.
        figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
