"""The colours, labels and axes that all plots share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from drmpc.results.study import StudyData

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The first five are Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f6a55", "#8e63ce", "#555555")
LIMIT = "#c0262d"
_PLACES = {"margin": "on each margin as a whole", "draws": "on each draw"}
MARKER_SIZE = 4
_MOST_PERCENT_TICKS = 5  # More would touch on a narrow panel.


def colour(study: StudyData, name: str) -> str:
    """A controller has the same colour in every plot."""
    return COLOURS[list(study).index(name) % len(COLOURS)]


def literal(text: str) -> str:
    """A user's name as a label: no mathematics between dollar signs, and no hiding by a leading underscore."""
    escaped = text.replace("$", r"\$")
    return f" {escaped}" if text.startswith("_") else escaped


def prepared(axes: "Axes | None", x: str, y: str, *, percent: Literal["x", "y"] | None = None) -> "Axes":
    """`axes`, or those of a new figure, with the labels `x` and `y`. The axis `percent` shows shares as such."""
    from matplotlib.ticker import PercentFormatter

    if axes is None:
        from matplotlib import pyplot

        _, axes = pyplot.subplots(layout="constrained")
    axes.set(xlabel=literal(x), ylabel=literal(y))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.5)
    if percent is not None:
        axis = axes.xaxis if percent == "x" else axes.yaxis
        axis.set_major_formatter(PercentFormatter(xmax=1.0))
    if percent == "x":
        axes.locator_params(axis="x", nbins=_MOST_PERCENT_TICKS)
    return axes


def draw_limits(axes: "Axes", levels: Iterable[float | None], label: str) -> None:
    """A dashed line at each distinct level. None is skipped."""
    for level in dict.fromkeys(levels):
        if level is not None:
            axes.axhline(level, color=LIMIT, linestyle="--", linewidth=1, label=label)


def tick_whole_steps(axes: "Axes") -> None:
    """Put the ticks of the x axis at whole numbers, even if there is only one."""
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)


def set_place(space: str) -> str:
    """Where an ambiguity set sits, in words."""
    return _PLACES.get(space, f"on the {space}")


def labelled(words: str, unit: str) -> str:
    """A label with its unit, if it has one."""
    return f"{words} [{unit}]" if unit else words


def quoted(names: Iterable[str]) -> str:
    """Users' names in a sentence."""
    return ", ".join(f"“{name}”" for name in names)
