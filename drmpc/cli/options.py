"""The options that every command on a design file shares."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import drmpc as dr

Data = Annotated[Path | None, Parameter(help="A data file for the design: short for --set data=PATH.")]
Settings = Annotated[
    list[str] | None,
    Parameter(name="--set", negative=(), help="NAME=VALUE for an option of the design. May be repeated."),
]


def open_design(path: Path, data: Path | None, settings: list[str] | None) -> dr.Design:
    options = {} if data is None else {"data": str(data)}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, got {setting!r}")
        options[name.strip()] = value
    return dr.load_design(path, **options)
