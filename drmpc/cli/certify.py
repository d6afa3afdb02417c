"""`drmpc certify`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import drmpc as dr
from drmpc.audits.result import count_in, overall_outcome, to_json
from drmpc.cli.auditing import audit_design, audit_log
from drmpc.cli.exits import Exit
from drmpc.cli.log_flags import LogFlags
from drmpc.cli.options import REPORT, Data, Flag, Options, Settings, given
from drmpc.io.files import check_free, write_atomically

RECORD = "audit.json"
_FURTHER_REPORT = "report-{}.html"
# File descriptors, to which compiled solvers and workers write past sys.stdout
_STDOUT = 1
_STDERR = 2
_BALLS = {"mmd": dr.MMDBall, "kl": dr.KLBall, "wasserstein": dr.WassersteinBall, "tv": dr.TotalVariationBall}
_EXITS = {"holds": Exit.DONE, "undecided": Exit.UNDECIDED, "fails": Exit.DOES_NOT_HOLD}
_LOGS = Parameter(group="For logs")
_DESIGNS = Parameter(group="For designs")
Texts = Annotated[list[str] | None, Parameter(negative=(), allow_leading_hyphen=True)]


def certify(
    file: Path,
    /,
    *,
    radius: float | None = None,
    max_risk: float | None = None,
    max_joint_risk: float | None = None,
    ambiguity: Literal["mmd", "kl", "wasserstein", "tv"] | None = None,
    mean: float | None = None,
    spread: float | None = None,
    outliers: float | None = None,
    confidence: float | None = None,
    out: Path | None = None,
    json: Flag = False,
    overwrite: Flag = False,
    limit: Annotated[Texts, _LOGS] = None,
    run: Annotated[str | None, _LOGS] = None,
    step: Annotated[str | None, _LOGS] = None,
    rows: Annotated[Literal["runs", "steps"] | None, _LOGS] = None,
    window: Annotated[int | None, _LOGS] = None,
    missing: Annotated[Literal["refuse", "violation"] | None, _LOGS] = None,
    independent: Annotated[Flag, _LOGS] = False,
    reading: LogFlags | None = None,
    controller: Annotated[Texts, _DESIGNS] = None,
    episodes: Annotated[int | None, _DESIGNS] = None,
    steps: Annotated[int | None, _DESIGNS] = None,
    states: Annotated[int | None, _DESIGNS] = None,
    no_proposal: Annotated[Flag, _DESIGNS] = False,
    seed: Annotated[int | None, _DESIGNS] = None,
    workers: Annotated[int | None, _DESIGNS] = None,
    data: Annotated[Data, _DESIGNS] = None,
    settings: Annotated[Settings, _DESIGNS] = None,
) -> Exit:
    """Bound the risk of a design or of logged runs.

    Exits with 0 if it holds, 1 if not, 3 if a solve failed, and 4 if the samples are too few to tell.

    Parameters
    ----------
    file
        A design (.py), or a log: a text, Excel, Parquet, NumPy or MATLAB file.
    radius
        How far the distribution may shift; 0 for not at all. A design may state its own.
    max_risk
        The probability of a violation that is allowed at each step, such as 0.05.
    max_joint_risk
        The probability of any violation that is allowed in a whole run or window.
    ambiguity
        What the radius measures; mmd by default.
    mean
        In place of a radius: the drift that is covered, in standard deviations.
    spread
        Likewise, the largest factor on the spread.
    outliers
        Likewise, the share of outliers of any size.
    confidence
        The probability with which each bound holds; 0.95 unless the design states its own.
    out
        A folder for audit.json and the report.
    json
        Print the JSON record in place of the table.
    overwrite
        Replace earlier results in the folder.
    limit
        Such as "temperature <= 140" or "abs(level - target) <= 0.2". May be repeated.
    run
        The column that tells runs apart, if it is not called run.
    step
        The column of steps or times, if it holds no dates and has no usual name.
    rows
        What the rows of a wide table or of arrays are.
    window
        Cut one long log into samples of this many steps.
    missing
        Count missing values and runs that end early as violations. By default they are refused.
    independent
        Vouch for runs that look dependent because they are sorted.
    controller
        Audit only this one of the design's controllers. May be repeated.
    episodes
        By default they are doubled until the audit is decided.
    steps
        Replaces the design's number of steps.
    states
        Certify single plans at this many states of the design's region, in place of episodes.
    no_proposal
        Do not search for back-offs when the risk is too high.
    seed
        Replaces the design's seed, which is 0 by default.
    workers
        The number of processes for episodes, or -1 for one per core.
    """
    for_logs = given(limit=limit, run=run, step=step, rows=rows, window=window, missing=missing)
    for_logs |= given(independent=independent) | (reading or LogFlags()).given()
    for_designs = given(controller=controller, episodes=episodes, steps=steps, states=states, seed=seed)
    for_designs |= given(no_proposal=no_proposal, workers=workers, data=data, set=settings)
    is_design = file.suffix == ".py"
    if is_design:
        _refuse(for_logs, f"is for logs, but {file} is a design")
    else:
        _refuse(for_designs, f"is for designs, but {file} is a log")
    sizes = given(mean=mean, spread=spread, outliers=outliers)
    asked = given(max_risk=max_risk, max_joint_risk=max_joint_risk)
    asked |= given(ambiguity=_set(ambiguity, radius, sizes), confidence=confidence)
    if out is not None:
        for path in (out / RECORD, out / REPORT, *out.glob(_FURTHER_REPORT.format("[0-9]"))):
            check_free(path, overwrite)

    with _diverted() if json else nullcontext():
        audits = audit_design(file, asked, for_designs) if is_design else [audit_log(file, asked, for_logs)]
    print(to_json(audits) if json else "\n\n\n".join(map(str, audits)))
    if out is not None:
        written = _write(audits, out, overwrite)
        print(f"\nWritten: {', '.join(map(str, written))}", file=sys.stderr if json else sys.stdout)
    if any(audit.failed_solves for audit in audits):
        return Exit.SOLVER_FAILED
    return _EXITS[overall_outcome(audits)]


def _refuse(options: Options, reason: str) -> None:
    """Raise an error for the first of `options`, if there is one."""
    if options:
        flag = next(iter(options)).replace("_", "-")
        raise ValueError(f"--{flag} {reason}")


def _set(kind: str | None, radius: float | None, sizes: Options) -> dr.AmbiguitySet | None:
    if sizes:
        _refuse(given(radius=radius, ambiguity=kind), "cannot go with --mean, --spread or --outliers")
        return dr.ShiftSet(**sizes)
    if radius is not None:
        return _BALLS[kind or "mmd"](radius)
    if kind is not None:
        raise ValueError("--ambiguity needs --radius")
    return None


def _write(audits: list[dr.Audit], folder: Path, overwrite: bool) -> list[Path]:
    """One record of all the audits, and a report of each."""
    if overwrite:  # No report outlives its record, even if the new ones are never finished.
        for path in _reports(folder, count_in(folder / RECORD)):
            path.unlink(missing_ok=True)
    written = [write_atomically(folder / RECORD, to_json(audits).encode(), overwrite=overwrite)]
    for audit, path in zip(audits, _reports(folder, len(audits)), strict=True):
        written.append(audit.report(path, overwrite=overwrite))
    return written


def _reports(folder: Path, count: int) -> list[Path]:
    """Those of so many audits."""
    return [folder / (_FURTHER_REPORT.format(index + 1) if index else REPORT) for index in range(count)]


@contextmanager
def _diverted() -> Iterator[None]:
    """What a design, its solver or a worker prints goes to standard error, and does not spoil the JSON."""
    sys.stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, _STDOUT)
        os.close(saved)
