"""`drmpc certify`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import drmpc as dr
from drmpc._shared.checks import known_names
from drmpc.audits.result import to_json
from drmpc.cli.exits import Exit
from drmpc.cli.options import Data, Settings, open_design
from drmpc.cli.simulate import REPORT, Flag
from drmpc.io.files import check_free, write_atomically

RECORD = "audit.json"
_BALLS = {"mmd": dr.MMDBall, "kl": dr.KLBall, "wasserstein": dr.WassersteinBall, "tv": dr.TotalVariationBall}
_LOGS, _DESIGNS = Parameter(group="For logs"), Parameter(group="For designs")
Texts = Annotated[list[str] | None, Parameter(negative=(), allow_leading_hyphen=True)]


def certify(
    file: Path,
    /,
    *,
    radius: float | None = None,
    max_risk: float | None = None,
    ambiguity: Literal["mmd", "kl", "wasserstein", "tv"] | None = None,
    confidence: float = 0.95,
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
    decimal: Annotated[str | None, _LOGS] = None,
    encoding: Annotated[str | None, _LOGS] = None,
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
    """Bound the risk of a design or of logged runs. Exits with 0 if it holds, 1 if not, 3 if a solve failed.

    Parameters
    ----------
    file
        A design (.py), or a log: CSV, .npz, .npy or .mat.
    radius
        How far the distribution may shift; 0 for not at all. A design may state its own.
    max_risk
        The probability of a violation that is allowed at each step, such as 0.05.
    ambiguity
        What the radius measures; mmd by default.
    confidence
        The probability with which each bound holds.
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
        The column of steps or times, if it is not called step.
    rows
        What the rows of a wide table or of arrays are.
    window
        Cut one long log into samples of this many steps.
    missing
        Count missing values and runs that end early as violations. By default they are refused.
    independent
        Vouch for runs that look dependent because they are sorted.
    decimal
        The decimal mark, where 1,234 could mean either.
    encoding
        Of a text file that is not UTF-8.
    controller
        Audit only this one of the design's controllers. May be repeated.
    episodes
        By default enough for the allowed risk, from 200 to 5,000.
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
    for_logs = _given(limit=limit, run=run, step=step, rows=rows, window=window, missing=missing)
    for_logs |= _given(independent=independent, decimal=decimal, encoding=encoding)
    for_designs = _given(controller=controller, episodes=episodes, steps=steps, states=states, seed=seed)
    for_designs |= _given(no_proposal=no_proposal, workers=workers, data=data, set=settings)
    is_design = file.suffix == ".py"
    if stray := next(iter(for_logs if is_design else for_designs), None):
        kinds = ("logs", "a design") if is_design else ("designs", "a log")
        raise ValueError(f"--{stray.replace('_', '-')} is for {kinds[0]}, but {file} is {kinds[1]}")
    if ambiguity and radius is None:
        raise ValueError("--ambiguity needs --radius")
    asked = _given(
        max_risk=max_risk, ambiguity=None if radius is None else _BALLS[ambiguity or "mmd"](radius)
    )
    for path in (out / RECORD, out / REPORT, *out.glob("report-*.html")) if out else ():
        check_free(path, overwrite)

    with _diverted() if json else nullcontext():
        if is_design:
            audits = _audit_design(file, asked, confidence, for_designs)
        else:
            audits = [_audit_log(file, asked, confidence, for_logs)]
    print(to_json(audits) if json else "\n\n\n".join(map(str, audits)))
    if out is not None:
        written = [write_atomically(out / RECORD, to_json(audits).encode(), overwrite=overwrite)]
        for number, audit in enumerate(audits, start=1):
            name = REPORT if number == 1 else REPORT.replace(".", f"-{number}.")
            written.append(audit.report(out / name, overwrite=overwrite))
        print(f"\nWritten: {', '.join(map(str, written))}", file=sys.stderr if json else sys.stdout)
    if any(audit.failed_solves for audit in audits):
        return Exit.SOLVER_FAILED
    return Exit.DONE if all(audit.holds for audit in audits) else Exit.DOES_NOT_HOLD


@contextmanager
def _diverted() -> Iterator[None]:
    """What a design, its solver or a worker prints goes to standard error, and does not spoil the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _complete(asked: dict[str, Any]) -> dict[str, Any]:
    for name, flag in (
        ("ambiguity", "--radius, such as 0.01, or 0 for no shift"),
        ("max_risk", "--max-risk, such as 0.05"),
    ):
        if name not in asked:
            raise ValueError(f"give {flag}")
    return asked


def _audit_log(file: Path, asked: dict[str, Any], confidence: float, options: dict[str, Any]) -> dr.Audit:
    if "limit" not in options:
        raise ValueError('a log needs at least one --limit, such as --limit "temperature <= 140"')
    return dr.certify_log(file, options.pop("limit"), **_complete(asked), confidence=confidence, **options)


def _audit_design(
    file: Path, asked: dict[str, Any], confidence: float, options: dict[str, Any]
) -> list[dr.Audit]:
    design = open_design(file, options.pop("data", None), settings := options.pop("set", None))
    names = options.pop("controller", design.controllers)
    known_names("--controller", names, design.controllers)
    arguments = {
        name: value for name, value in design.arguments.items() if name not in ("max_risk", "episodes")
    }
    if "states" in options:
        region = getattr(design.module, "region", design.x0)
        arguments = _given(
            x0=dr.Box(*region) if isinstance(region, tuple) else region, seed=arguments.get("seed")
        )
    arguments |= {"propose": not options.pop("no_proposal", False), "confidence": confidence} | options
    origin = {"design": {"file": file.name, "sha256": design.digest, "options": settings or []}}

    audits = []
    for name in dict.fromkeys(names):
        # What is not asked for comes from the design's top level, this controller, or another certified one.
        requirement: dict[str, Any] = {}
        for owner in (*design.controllers.values(), design.controllers[name], design.module):
            requirement |= _given(**{key: getattr(owner, key, None) for key in ("ambiguity", "max_risk")})
        requirement = _complete(requirement | asked)
        audit = dr.audit(
            design.controllers[name], design.uncertainty or dr.Uncertainty(), **requirement, **arguments
        )
        audits.append(replace(audit, name=name, settings=audit.settings | origin))
    return audits
