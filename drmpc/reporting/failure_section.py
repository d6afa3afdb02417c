"""The section of a report that says when solves failed, and when plans were not certified."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.text import percent
from drmpc.reporting import assumptions, figures
from drmpc.reporting.section import Section
from drmpc.reporting.style import colour, labelled, literal, prepared
from drmpc.reporting.tables import Table, number, table_of
from drmpc.reporting.timeline import MOST_POINTS, Timeline
from drmpc.results.failures import Trouble, failed_solves, uncertified_plans
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLE = "Failed solves"
_LISTED = 5  # For each controller
_MOST_STATES = 6  # In one cell


def failure_section(study: StudyData) -> Section:
    """How often and when, by kind, and the first ones with their state."""
    troubles = {name: failed_solves(run) + uncertified_plans(run) for name, run in study.items()}
    cells = [_trouble_cells(study[name], trouble) for name, kinds in troubles.items() for trouble in kinds]
    if not cells:
        certifies = any(run.verdicts is not None for run in study.values())
        return Section(
            _TITLE, items=[f"No solve failed{', and every certificate met the allowed risk' * certifies}."]
        )
    has_failed = any(run.failed.any() for run in study.values())
    text = assumptions.failure_rule(study) if has_failed else "No solve failed."
    text += " “Violating” is the share of those same steps with a violation."
    title = _TITLE
    if any(map(uncertified_plans, study.values())):
        title += " and uncertified plans"
        text += (
            " A plan that was not certified was applied all the same, and its certified risk counts as it is."
        )
    if has_failed:
        text += " The last table has the first failed solves. study.replay(name, episode) gives their plans."
    has_course = any(kind.steps.any(axis=0).sum() > 1 for kinds in troubles.values() for kind in kinds)
    panels = [partial(plot_failures, study)] if has_course else []
    tables = [table_of("Failures", cells, labels=2), _first_failures(study)]
    return Section(title, text, figures.grid(panels), tables)


def plot_failures(study: StudyData, axes: "Axes | None" = None) -> "Axes":
    """The failed solves up to each step, and the plans that were not certified, summed over all episodes.

    Args:
        study: The result of `drmpc.simulate`, a backtest or `drmpc.load`.
        axes: Where to draw. By default a new figure is made.
    """
    axes = prepared(axes, "time", "number so far, in all episodes")
    for name, run in study.items():
        timeline = Timeline(run, axes, run.steps, MOST_POINTS)
        lines = [("failed", "-", failed_solves(run)), ("not certified", ":", uncertified_plans(run))]
        for label, style, kinds in lines:
            if kinds:
                by_step = np.sum([kind.steps.sum(axis=0) for kind in kinds], axis=0)
                so_far = timeline.line(np.add.reduceat(by_step, timeline.starts).cumsum().astype(float))
                entry = literal(f"{name}, {label}")
                axes.plot(*so_far, style, color=colour(study, name), drawstyle="steps-post", label=entry)
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="y", integer=True)
    return axes


def _time(simulation: Simulation, step: int) -> str:
    time = simulation.step_times[step]
    return f"{time:.10g}" if isinstance(time, float) else str(time)


def _time_header(simulation: Simulation, words: str) -> str:
    return labelled(words, simulation.time_unit)


def _trouble_cells(simulation: Simulation, trouble: Trouble) -> dict[str, str]:
    steps = np.flatnonzero(trouble.steps.any(axis=0))
    return {
        "controller": simulation.name,
        "what happened": trouble.words,
        "steps": f"{trouble.steps.sum():,}",
        "episodes": f"{trouble.steps.any(axis=1).sum():,}",
        _time_header(simulation, "first at"): _time(simulation, steps[0]),
        _time_header(simulation, "last at"): _time(simulation, steps[-1]),
        "violating": percent(simulation.violated()[trouble.steps].mean()),
    }


def _first_failures(study: StudyData) -> Table:
    """Each controller's first failed solve in each of the first episodes that have one."""
    cells = []
    for name, run in study.items():
        failed = run.failed
        for episode in np.flatnonzero(failed.any(axis=1))[:_LISTED]:
            step = int(failed[episode].argmax())
            values = zip(run.state_names[:_MOST_STATES], run.states[episode, step], strict=False)
            state = [f"{label} = {number(value)}" for label, value in values]
            cells.append(
                {
                    "controller": name,
                    "true state": ", ".join(state + ["…"] * (len(run.state_names) > _MOST_STATES)),
                    "episode": str(episode),
                    _time_header(run, "first failed at"): _time(run, step),
                    "failed in it": f"{failed[episode].sum():,}",
                }
            )
    return table_of("First failed solves", cells, labels=2)
