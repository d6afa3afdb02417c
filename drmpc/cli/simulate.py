"""`drmpc simulate` and `drmpc report`."""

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
    if out is not None and not (out / STUDY_FILE).exists():
        for name in (REPORT, PLOT):
            check_free(out / name, overwrite)
    loaded = open_design(design, data, settings)
    replaced = given(episodes=episodes, steps=steps, seed=seed)
    origin = {
        "command": _command(design, data, settings or [], replaced),
        "design": {"file": design.name, "sha256": loaded.digest, "options": sorted(settings or ())},
    }
    try:
        study = dr.simulate(
            loaded.controllers,
            loaded.uncertainty,
            **loaded.arguments | replaced,
            workers=workers,
            out=out,
            overwrite=overwrite,
            origin=origin,
        )
    except KeyboardInterrupt:
        if out is None:
            complain("interrupted. Pass --out to keep episodes as they end.")
        else:
            complain("interrupted. The same command resumes the study.")
        return Exit.INTERRUPTED
    print(study)
    if out is not None:
        # What stands here shows this same study, since another was refused above. The user may have edited it.
        plot = out / PLOT
        page = out / REPORT
        if overwrite or not plot.exists():
            write_atomically(plot, png(study.plot()), overwrite=overwrite)
        if overwrite or not page.exists():
            study.report(page, overwrite=overwrite)
        print(f"\nPlot: {plot}\nReport: {page}")
    stranded = [name for name, simulation in study.items() if simulation.stranded.any()]
    if stranded:
        names = ", ".join(map(repr, stranded))
        complain(f"a solve failed at the first step, or with no plan to fall back on, for {names}")
        return Exit.SOLVER_FAILED
    return Exit.DONE


def _command(design: Path, data: Path | None, settings: list[str], replaced: Options) -> list[str]:
    """The words of the command, without the options that leave the results as they are."""
    words = ["drmpc", "simulate", str(design)]
    if data is not None:
        words += ["--data", str(data)]
    for setting in settings:
        words += ["--set", setting]
    for name, value in replaced.items():
        words += [f"--{name}", str(value)]
    return words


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
