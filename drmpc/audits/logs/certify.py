"""`certify_log`: limits as text, judged on logged runs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array
from drmpc.audits.logs.layout import Runs, arrange
from drmpc.audits.logs.limit_parser import TextLimit, mentioned, parse
from drmpc.audits.logs.readers import open_source
from drmpc.audits.result import Audit
from drmpc.risk.certificates.certify import certify
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.statistics import independence

MAX_STEPS = 100_000


def certify_log(
    log: Any,
    limits: str | Sequence[str],
    ambiguity: AmbiguitySet,
    *,
    max_risk: float,
    confidence: float | None = 0.95,
    run: str | None = None,
    step: str | None = None,
    rows: str | None = None,
    window: int | None = None,
    missing: str = "refuse",
    independent: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Audit:
    """The closed-loop risk at each step of logged runs, with one sample for each run.

    Args:
        log: A CSV, .npz, .npy or .mat file, a DataFrame, or arrays by name.
        limits: Text such as "temperature <= 140" or "0 <= level - target <= 0.2".
        run, step: The columns that tell runs and steps apart, if they are not called so.
        rows: What the rows of a wide table or of arrays are, "runs" or "steps".
        window: Cuts a long log into samples of this many steps. Windows that depend on each other are refused.
        missing: "refuse" a missing value or a run that ends early, or count it as a "violation".
        independent: Vouches for runs that look dependent because they are sorted.
        decimal, encoding: As in `read_table`.
    """
    if isinstance(limits, Mapping) or not (texts := [limits] if isinstance(limits, str) else list(limits)):
        raise ValueError('limits must be one text or a list of them, such as "temperature <= 140"')
    Requirement.read(["limit"], ambiguity, max_risk, confidence, None, "closed_loop")
    known_names("missing", [missing], ("refuse", "violation"))
    known_names("rows", [rows or "runs"], ("runs", "steps"))
    window = None if window is None else count("window", window, most=MAX_STEPS)
    expected = [run or "run", step or "step", *(name for text in texts for name in mentioned(text))]
    source = open_source(log, expected, gaps=missing == "violation", decimal=decimal, encoding=encoding)
    parsed = [limit for text in texts for limit in parse(text, source.names)]
    quantities = list(dict.fromkeys(name for limit in parsed for name in limit.quantities))
    runs = arrange(source, quantities, run, step, rows)
    try:
        notes = _gaps(runs, missing, whole=window is None)
        margins, how = _samples(runs, parsed, window, checked=confidence is not None, vouched=independent)
    except ValueError as error:
        raise ValueError(f"{source.label}: {error}") from None
    certificate = certify(margins, ambiguity, max_risk=max_risk, confidence=confidence, scope="closed_loop")
    if window is None:
        steps = {name: np.arange(len(at)) + runs.first_step for name, at in certificate.steps.items()}
        certificate = replace(certificate, steps=steps)
    settings: dict[str, Any] = {"run": run, "step": step, "rows": rows, "window": window, "missing": missing}
    settings |= {"independent": independent, "decimal": decimal, "encoding": encoding, "layout": runs.layout}
    settings |= {"runs": len(runs.lengths), "steps": int(runs.lengths.max()), "log": _identity(log)}
    return Audit(
        "log",
        certificate.with_notes(*notes, *how),
        limits={limit.text: {"text": limit.text} for limit in parsed},
        requirement=certificate.requirement,
        settings=settings,
    )


def _gaps(runs: Runs, missing: str, whole: bool) -> list[str]:
    """`whole` runs must all last to the end: one that stops early may have tripped."""
    absent = np.logical_or.reduce([~np.isfinite(values) for values in runs.values.values()])
    if not whole:
        absent &= np.arange(absent.shape[1]) < runs.lengths[:, None]
    if not absent.any():
        return []
    if missing == "violation":
        return [
            f"{absent.sum():,} steps have a missing value, and count as violations of the limits that need it."
        ]
    run, step = np.unravel_index(absent.argmax(), absent.shape)
    name = next(name for name, values in runs.values.items() if not np.isfinite(values[run, step]))
    fact = f"has no value of {name!r} at step {step + runs.first_step}"
    if step >= runs.lengths[run]:
        fact = f"ends after {runs.lengths[run]} of the {absent.shape[1]} steps"
    raise ValueError(
        f"run {runs.names[run]} {fact}; {absent.sum():,} steps are missing in all. A gap could hide a violation: "
        "fill it in, or set missing to 'violation'"
    )


def _samples(
    runs: Runs, limits: list[TextLimit], window: int | None, checked: bool, vouched: bool
) -> tuple[dict[str, Array], list[str]]:
    """The (sample, step) margins by limit, and a note on what a sample is."""
    margins = {limit.text: limit.margins(runs.values) for limit in limits}
    if window is not None:
        return _windows(margins, runs.lengths, window, checked)
    if len(runs.lengths) == 1 or runs.lengths.max() > MAX_STEPS:
        size = (
            f"one run of {runs.lengths[0]:,} steps is"
            if len(runs.lengths) == 1
            else f"runs past the limit of {MAX_STEPS:,} steps are"
        )
        raise ValueError(
            f"{size} no set of independent samples. If it holds several runs, set run to their column. "
            f"Otherwise cut it into windows: {_advice(margins, runs.lengths, 1)}"
        )
    for name, values in margins.items() if checked and not vouched else ():
        if evidence := independence.run_dependence(values):
            raise ValueError(
                f"for {name!r}, {evidence}, so they are no independent samples. If the rows are steps, set rows "
                "to 'steps'. If the runs are independent and merely sorted, set independent"
            )
    return margins, ["Each logged run is one sample."]


def _windows(
    margins: dict[str, Array], lengths: np.ndarray, window: int, checked: bool
) -> tuple[dict[str, Array], list[str]]:
    total = int((lengths // window).sum())
    if window > lengths.min():
        raise ValueError(f"a window of {window:,} steps is longer than a run of {lengths.min():,}")
    if checked and total < independence.LEAST_WINDOWS:
        raise ValueError(
            f"a window of {window:,} steps leaves {total} samples, but {independence.LEAST_WINDOWS} are needed to "
            f"test their independence: {_advice(margins, lengths, 1)}"
        )
    cut = {name: independence.windows(values, lengths, window) for name, values in margins.items()}
    for name, values in cut.items() if checked else ():
        if evidence := independence.window_dependence(values):
            raise ValueError(
                f"for {name!r}, {evidence}, so windows of {window:,} steps are no independent samples: "
                f"{_advice(margins, lengths, 2 * window)}"
            )
    note = (
        f"The log is cut into {total:,} windows of {window:,} steps, and steps count from a window's start."
    )
    if checked:
        note += " The windows show no dependence, and the confidence assumes that they have none."
    if left := int((lengths % window).sum()):
        note += f" The {left:,} steps left over are merged into the last window, whichever is worse."
    return cut, [note]


def _advice(margins: dict[str, Array], lengths: np.ndarray, least: int) -> str:
    if size := independence.shortest_window(list(margins.values()), lengths, least):
        return f"set window to {size} or more"
    return "no window is long enough, because the log drifts, has a cycle or is too short for its memory"


def _identity(log: Any) -> dict[str, str] | None:
    if not isinstance(log, str | PathLike):
        return None
    with Path(log).open("rb") as file:
        return {"file": Path(log).name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
