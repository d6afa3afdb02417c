"""`drmpc backtest`."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import drmpc as dr
from drmpc.cli.exits import Exit
from drmpc.cli.log_flags import LogFlags
from drmpc.cli.options import Flag, Options, Settings, design_options
from drmpc.cli.simulate import check_outputs, design_origin, presented
from drmpc.studies.design_file import file_digest, run_design

if TYPE_CHECKING:
    import pandas as pd

_REQUIRED = ("fit", "controllers", "x0")
_ARGUMENTS = ("ahead", "on_failure", "max_risk")
_NOT_READ = ("true_plant", "true_problem", "estimator", "max_joint_risk")


def backtest(
    design: Path,
    /,
    log: Annotated[Path, Parameter(alias="--data")],
    *,
    split: str | None = None,
    out: Path | None = None,
    settings: Settings = None,
    workers: int = 1,
    overwrite: Flag = False,
    reading: LogFlags | None = None,
) -> Exit:
    """Fit the first part of a log, and replay the rest in closed loop with a design's controllers.

    Parameters
    ----------
    design
        A Python file that defines fit, controllers and x0. dr.option("log") gives it the rows to fit.
    log
        The plant's log.
    split
        The first time that is replayed, such as 2025-03-01, or the share that is fitted, such as 70%. By default half.
    out
        A folder for the results, a plot and the report. The same command resumes an interrupted backtest.
    workers
        The number of processes, or -1 for one per core. Each controller runs on one.
    overwrite
        Replace other results in the folder.
    """
    check_outputs(out, overwrite)
    if not log.is_file():
        raise FileNotFoundError(f"no such log: {log}")
    flags = (reading or LogFlags()).given()
    whole = cache(partial(dr.read_log, log, **flags))
    fitted = cache(lambda: _before(whole(), split or "50%"))
    offered: dict[str, Callable[[], object]] = {"log": fitted, "data": partial(str, log)}
    names = vars(run_design(design, design_options(None, settings), _REQUIRED, offered))
    _check_design(design, names)
    later = names["later_log"] if "later_log" in names else whole()
    if split is not None and not fitted.cache_info().misses:
        raise ValueError(f'--split would be ignored: {design} does not fit the rows of dr.option("log")')
    if flags and not whole.cache_info().misses:
        raise ValueError(
            f"{design} reads the log itself, so {', '.join(flags)} would be ignored. Use its --set"
        )

    command = ["drmpc", "backtest", str(design), str(log), *(["--split", split] if split else [])]
    run = partial(
        names["fit"].backtest,
        names["controllers"],
        later,
        x0=names.get("own_x0", names["x0"]),
        **{name: names[name] for name in _ARGUMENTS if name in names},
        workers=workers,
        out=out,
        overwrite=overwrite,
        origin=design_origin(command + _words(flags), design, file_digest(design), settings),
    )
    return presented(run, out, overwrite)


def _check_design(design: Path, names: Options) -> None:
    if not isinstance(names["fit"], dr.DisturbanceFit):
        raise TypeError(
            f"{design}: fit must come from dr.fit_disturbances, got {type(names['fit']).__name__}"
        )
    is_simulated_too = "uncertainty" in names
    if not is_simulated_too and (unread := [name for name in _NOT_READ if names.get(name) is not None]):
        raise ValueError(
            f"{design} defines {', '.join(unread)}, which would be ignored: a backtest is one run of fit.problem"
        )


def _before(log: "pd.DataFrame", split: str) -> "pd.DataFrame":
    """The rows before a time, or a share of them."""
    import pandas as pd

    try:
        if split.endswith("%"):
            rows = int(len(log) * float(split[:-1]) / 100)
        elif isinstance(log.index, pd.DatetimeIndex):
            rows = int(log.index.searchsorted(pd.Timestamp(split, tz=log.index.tz)))
        else:
            rows = int(log.index.searchsorted(float(split)))
    except (ValueError, OverflowError):
        raise ValueError(
            f"--split takes a share such as 70%, or a time such as {log.index[len(log) // 2]}, got {split!r}"
        ) from None
    if not 0 < rows < len(log):
        raise ValueError(
            f"--split {split} is not inside the log, which runs from {log.index[0]} to {log.index[-1]}"
        )
    return log.iloc[:rows].copy()


def _words(flags: Options) -> list[str]:
    """The options of `read_log` as they are typed."""
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if value is True:
            words.append(f"--{flag}")
        elif value is False or value == []:
            words.append(f"--no-{flag}")
        else:
            words += [f"--{flag}={one}" for one in (value if isinstance(value, list) else [value])]
    return words
