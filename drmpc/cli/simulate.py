"""`drmpc simulate` and `drmpc report`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import drmpc as dr
from drmpc.cli.exits import Exit, complain
from drmpc.cli.options import REPORT, Data, Flag, Options, Settings, given, open_design
from drmpc.io.files import check_free, write_atomically
from drmpc.reporting.figures import png
from drmpc.results.storage import STUDY_FILE

PLOT = "overview.png"


def simulate(
    design: Path,
    /,
    *,
    out: Path | None = None,
    data: Data = None,
    settings: Settings = None,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    workers: int = 1,
    overwrite: Flag = False,
) -> Exit:
    """Run a design's controllers in closed loop, and report their violations and cost.

    Parameters
    ----------
    design
        A Python file that defines controllers, uncertainty, x0, steps and episodes.
    out
        A folder for the results, a plot and the report. The same command resumes an interrupted study.
    episodes
        Replaces the design's number of episodes.
    steps
        Replaces the design's number of steps.
    seed
        Replaces the design's seed, which is 0 by default.
    workers
        The number of processes, or -1 for one per core. The results do not depend on it.
    overwrite
        Replace other results in the folder.
    """
    check_outputs(out, overwrite)
    loaded = open_design(design, data, settings)
    replaced = given(episodes=episodes, steps=steps, seed=seed)
    command = ["drmpc", "simulate", str(design), *([] if data is None else ["--data", str(data)])]
    origin = design_origin(command, design, loaded.digest, settings, replaced)
    run = partial(
        dr.simulate,
        loaded.controllers,
        loaded.uncertainty,
        **loaded.arguments | replaced,
        workers=workers,
        out=out,
        overwrite=overwrite,
        origin=origin,
    )
    return presented(run, out, overwrite)


def check_outputs(out: Path | None, overwrite: bool) -> None:
    """Refuse a folder that holds a plot or a report without its study, before anything is run."""
    if out is not None and not (out / STUDY_FILE).exists():
        for name in (REPORT, PLOT):
            check_free(out / name, overwrite)


def presented(run: Callable[[], dr.Study], out: Path | None, overwrite: bool) -> Exit:
    """Run a study, print it, and leave its plot and its report in the folder."""
    try:
        study = run()
    except KeyboardInterrupt:
        if out is None:
            complain("interrupted. Pass --out to keep episodes as they end.")
        else:
            complain("interrupted. The same command resumes the study.")
        return Exit.INTERRUPTED
    if out is not None and overwrite:  # Should drawing be cut off, these must not pass for the new study's.
        for name in (PLOT, REPORT):
            (out / name).unlink(missing_ok=True)
    print(study)
    if out is not None:
        # What stands here shows this same study, since another was refused above. The user may have edited it.
        plot = out / PLOT
        page = out / REPORT
        if not plot.exists():
            write_atomically(plot, png(study.plot()))
        if not page.exists():
            study.report(page)
        print(f"\nPlot: {plot}\nReport: {page}")
    stranded = [name for name, simulation in study.items() if simulation.stranded.any()]
    if stranded:
        names = ", ".join(map(repr, stranded))
        complain(f"a solve failed at the first step, or with no plan to fall back on, for {names}")
        return Exit.SOLVER_FAILED
    return Exit.DONE


def design_origin(
    command: list[str], design: Path, digest: str, settings: list[str] | None, replaced: Options | None = None
) -> Options:
    """The design, and the words of the command without the options that leave the results as they are."""
    words = list(command)
    for setting in settings or ():
        words += ["--set", setting]
    for name, value in (replaced or {}).items():
        words += [f"--{name}", str(value)]
    return {
        "command": words,
        "design": {"file": design.name, "sha256": digest, "options": sorted(settings or ())},
    }


def report(study: Path, /, *, out: Path | None = None, overwrite: Flag = False) -> Exit:
    """Print a saved study, and write its report.

    Parameters
    ----------
    study
        The folder or file of a saved study.
    out
        The HTML file to write.
    overwrite
        Replace that file if it exists.
    """
    loaded = dr.load(study)
    print(loaded)
    if out is not None:
        print(f"\nReport: {loaded.report(out, overwrite=overwrite)}")
    return Exit.DONE
