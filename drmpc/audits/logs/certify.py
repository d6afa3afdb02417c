"""`certify_log`: limits as text, judged on logged runs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Unpack

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array, Json, Mask
from drmpc.audits.logs.axes import check_guess
from drmpc.audits.logs.layout import arrange
from drmpc.audits.logs.limit_parser import mentioned, parse
from drmpc.audits.logs.runs import Runs
from drmpc.audits.logs.sampling import runs_as_samples, windows_as_samples
from drmpc.audits.logs.windows import MAX_STEPS, Margins
from drmpc.audits.result import Audit
from drmpc.io.logs.options import LogOptions, Options
from drmpc.io.logs.sources import Log, open_source
from drmpc.io.logs.tags import find_tags
from drmpc.io.table import Table
from drmpc.risk.certificates.certify import certify
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.sets.base import AmbiguitySet


def certify_log(
    log: Log,
    limits: str | Sequence[str],
    ambiguity: AmbiguitySet,
    *,
    max_risk: float | None = None,
    max_joint_risk: float | None = None,
    confidence: float | None = 0.95,
    run: str | None = None,
    step: str | None = None,
    rows: str | None = None,
    window: int | None = None,
    missing: str = "refuse",
    independent: bool = False,
    **options: Unpack[LogOptions],
) -> Audit:
    """The closed-loop risk at each step of logged runs, with one sample for each run.

    Args:
        log: A text, Excel, Parquet, NumPy or MATLAB file, a DataFrame, or arrays by name.
        limits: Text such as "temperature <= 140" or "0 <= level - target <= 0.2", or a list of such texts.
        ambiguity: The shifts of each margin's distribution that the risk must cover.
        max_risk: The allowed probability of violating each limit at each step.
        max_joint_risk: The allowed probability of any violation in a whole run or window.
        confidence: The chance, over the runs, that the bounds are right. None takes the runs as the whole
            distribution, and does not test their independence.
        run: The column that tells runs apart, if it is not called "run".
        step: The column of step numbers or times, if it holds no dates and has no usual name.
        rows: What the rows of a wide table or of arrays are, "runs" or "steps". Arrays that leave it in doubt are
            refused without it.
        window: Cuts a long log into samples of this many steps. Windows are refused if they depend on each other,
            or average over a cycle or over unlike steps of the runs.
        missing: "refuse" a missing value or a run that ends early, or count it as a "violation".
        independent: Vouches for runs that were made independently and look dependent because they are sorted.
        **options: Those of `read_log`, such as `timezone` or `sheet`. With `interval`, each step is judged by
            the worst of its readings.

    Returns:
        An audit, whose certificate names each limit by its text.

    Raises:
        FileNotFoundError: If there is no such file.
        TypeError: If `log` or a limit is of another type.
        ValueError: If the log or a limit cannot be read, a value is missing, or the samples are plainly not
            independent.

    Example:
        >>> log = {"temperature": np.random.default_rng(0).normal(135, 1, (200, 3))}  # (run, step)
        >>> dr.certify_log(log, "temperature <= 140", dr.KLBall(0.01), max_risk=0.1).holds
        True
    """
    texts = _texts(limits)
    # Bad options are refused before a large file is read.
    Requirement.read(["limit"], ambiguity, max_risk, confidence, None, "closed_loop", max_joint_risk)
    known_names("missing", [missing], ("refuse", "violation"))
    known_names("rows", [rows or "runs"], ("runs", "steps"))
    if window is not None:
        window = count("window", window, most=MAX_STEPS)

    if step is not None:
        if options.get("time") not in (None, step):
            raise ValueError("step and time name the same column; give only one")
        options["time"] = step
    reading = Options.read(options)

    names = [name for text in texts for name in mentioned(text)]
    source = open_source(log, [run or "run", "step", *names], reading)
    tags = find_tags(source, names, reading) if isinstance(source, Table) else None
    parsed = [limit for text in texts for limit in parse(text, (tags or source).names)]
    quantities = list(dict.fromkeys(name for limit in parsed for name in limit.quantities))
    runs = arrange(source, tags, quantities, run, rows, reading)

    margins: Margins = {limit.text: runs.worst(limit.margins) for limit in parsed}
    tested = confidence is not None
    try:
        notes = [*runs.notes, *_check_gaps(runs, missing)]
        if window is None:
            samples = margins
            sample_note = runs_as_samples(margins, tested=tested, vouched=independent)
        else:
            samples, sample_note = windows_as_samples(margins, window, tested=tested)
        if runs.guess is not None:
            notes.append(check_guess(runs.guess, margins, is_joint=max_joint_risk is not None))
    except ValueError as error:
        raise ValueError(f"{source.label}: {error}") from None

    certificate = certify(
        samples,
        ambiguity,
        max_risk=max_risk,
        max_joint_risk=max_joint_risk,
        confidence=confidence,
        scope="closed_loop",
    )
    if window is None:
        steps = {name: np.arange(len(at)) + runs.first_step for name, at in certificate.steps.items()}
        certificate = replace(certificate, steps=steps)
    settings: dict[str, Json] = {
        "run": run,
        "step": step,
        "rows": rows,
        "window": window,
        "missing": missing,
        "independent": independent,
        **reading.record(),
        "layout": runs.layout,
        "runs": len(runs.lengths),
        "steps": int(runs.lengths.max()),
        "log": _file_identity(log),
    }
    return Audit(
        "log",
        certificate.with_notes(*notes, sample_note),
        limits={limit.text: {"text": limit.text} for limit in parsed},
        requirement=certificate.requirement,
        settings=settings,
    )


def _texts(limits: str | Sequence[str]) -> list[str]:
    texts = [limits] if isinstance(limits, str) else list(limits)
    if isinstance(limits, Mapping) or not texts:
        raise ValueError('limits must be one text or a list of them, such as "temperature <= 140"')
    return texts


def _check_gaps(runs: Runs, missing: str) -> list[str]:
    """Refuse missing values, or return a note on them. A run that ends early may have tripped."""
    absent = runs.worst(_is_absent)
    longest = absent.shape[1]
    total = absent.sum()
    if not total:
        return []
    if missing == "violation":
        return [f"{total:,} steps have a missing value, and count as violations of the limits that need it."]

    run, step = divmod(int(absent.argmax()), longest)
    remedy = "set missing to 'violation' to count it as one"
    if step >= runs.lengths[run]:
        fact = f"ends after {runs.lengths[run]} of the {longest} steps"
        remedy += (
            "; or, if no run was stopped by a trip, cut them all to one length or join them into one series"
        )
    else:
        lacking = (repr(name) for name, values in runs.values.items() if not np.isfinite(values[run, step]))
        fact = f"has no value of {next(lacking, 'one reading')} at step {step + runs.first_step}"
    problem = f"run {runs.names[run]} {fact}; {total:,} steps are missing in all."
    raise ValueError(" ".join([problem, f"A gap could hide a violation: {remedy}.", *runs.notes]))


def _is_absent(values: Mapping[str, Array]) -> Mask:
    return np.logical_or.reduce([~np.isfinite(array) for array in values.values()])


def _file_identity(log: Log) -> dict[str, str] | None:
    if not isinstance(log, str | PathLike):
        return None
    path = Path(log)
    with path.open("rb") as file:
        return {"file": path.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
