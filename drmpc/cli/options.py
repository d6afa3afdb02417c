"""The options and file names that the commands share."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import drmpc as dr

REPORT = "report.html"

# Options by name, on their way to a function of the public API, which checks them
Options = dict[str, Any]
Flag = Annotated[bool, Parameter(negative=())]
Data = Annotated[Path | None, Parameter(help="A data file for the design: short for --set data=PATH.")]
Settings = Annotated[
    list[str] | None,
    Parameter(name="--set", negative=(), help="NAME=VALUE for an option of the design. May be repeated."),
]


def given(**options: object) -> Options:
    """Those that were set: not None, and not a flag that is off."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def open_design(path: Path, data: Path | None, settings: list[str] | None) -> dr.Design:
    """Run a design file with the values of `--data` and `--set`."""
    return dr.load_design(path, **design_options(data, settings))


def design_options(data: Path | None, settings: list[str] | None) -> dict[str, str]:
    """Those values by name."""
    options = {} if data is None else {"data": str(data)}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, got {setting!r}")
        options[name.strip()] = value
    return options
