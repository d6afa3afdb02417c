"""Takes independent samples from a log: its runs, or windows cut from them."""

from drmpc._shared.types import Array
from drmpc.audits.logs.windows import IF_REUSED, MAX_STEPS, Margins, check_windows, cut, window_advice
from drmpc.risk.statistics.independence import LEAST_SAMPLES, find_dependence


def runs_as_samples(margins: Margins, *, tested: bool, vouched: bool) -> str:
    """Check that each run can be one sample, and return the certificate's note on that.

    Args:
        margins: Those of each run.
        tested: Whether to test independence, which only a confidence needs.
        vouched: Whether the user says that the runs are independent and their order means nothing.
    """
    runs, steps = next(iter(margins.values())).shape
    if runs == 1:
        raise _needs_windows(f"one run of {steps:,} steps is", margins)
    if steps > MAX_STEPS:
        raise _needs_windows(f"runs past the limit of {MAX_STEPS:,} steps are", margins)
    if tested:
        for limit, values in margins.items():
            _check_runs(limit, values, vouched)
    return "Each logged run is one sample."


def windows_as_samples(margins: Margins, size: int, *, tested: bool) -> tuple[Margins, str]:
    """The margins of windows of `size` steps, and the certificate's note on them."""
    runs, steps = next(iter(margins.values())).shape
    if size > steps:
        raise ValueError(f"a window of {size:,} steps is longer than a run of {steps:,}")
    total = runs * (steps // size)
    if tested and total < LEAST_SAMPLES:
        raise ValueError(
            f"a window of {size:,} steps leaves {total} samples, but {LEAST_SAMPLES} are needed to "
            f"test their independence: {window_advice(margins)}"
        )

    note = f"The log is cut into {total:,} windows of {size:,} steps, and steps count from a window's start."
    if tested:
        check_windows(margins, size)
        note += " The windows show no dependence, and the confidence assumes that they have none."
    left_over = runs * (steps % size)
    if left_over:
        note += f" The {left_over:,} steps left over are merged into the last window, whichever is worse."
    return {limit: cut(values, size) for limit, values in margins.items()}, note


def _needs_windows(subject: str, margins: Margins) -> ValueError:
    return ValueError(
        f"{subject} no set of independent samples. If it holds several runs, set run to their column. "
        f"Otherwise cut it into windows: {window_advice(margins)}"
    )


def _check_runs(limit: str, margins: Array, vouched: bool) -> None:
    dependence = find_dependence(margins, "run", ordered=not vouched, are_margins=True)
    if dependence is None:
        return
    advice = (
        "if the rows are steps, set rows to 'steps'. If the runs are pieces of one series, join them and set "
        "window. Only if they were made independently and sorted afterwards, set independent"
    )
    if dependence.reused:
        advice = IF_REUSED
    raise ValueError(f"for {limit!r}, {dependence.evidence}, so they are no independent samples: {advice}")
