"""Design files: plain Python modules that name controllers and the conditions to run them in."""

import hashlib
import runpy
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from drmpc._shared.checks import known_names
from drmpc.control import Controller
from drmpc.io.files import Location
from drmpc.modeling import Uncertainty
from drmpc.studies.setup import named_controllers

_REQUIRED = ("controllers", "uncertainty", "x0", "steps")
_OPTIONAL = ("episodes", "seed", "true_plant", "measure", "estimator", "on_failure", "max_risk")
DEFAULT_EPISODES = 100
_NO_DEFAULT: Any = object()
_options: ContextVar[tuple[dict[str, Any], set[str]]] = ContextVar("options")


@dataclass(frozen=True, eq=False)
class Design:
    """`simulate(design.controllers, design.uncertainty, **design.arguments)` runs it."""

    controllers: dict[str, Controller]
    uncertainty: Uncertainty | None
    arguments: dict[str, Any]
    module: SimpleNamespace  # Every top-level name of the file.
    digest: str  # The SHA-256 of the file.

    @property
    def x0(self) -> Any:
        return self.arguments["x0"]

    @property
    def steps(self) -> int:
        return self.arguments["steps"]

    @property
    def episodes(self) -> int:
        return self.arguments["episodes"]


def option(name: str, default: Any = _NO_DEFAULT, *, help: str = "") -> Any:
    """In a design file: the value given by `--set name=value`, in the type of `default`."""
    given, asked = _options.get(({}, set()))
    asked.add(name)
    if name not in given:
        if default is _NO_DEFAULT:
            flag = "--data PATH" if name == "data" else f"--set {name}=VALUE"
            raise ValueError(
                f"the design needs the option {name!r}{f' ({help})' if help else ''}: pass {flag}"
            )
        return default
    value = given[name]
    if not isinstance(value, str) or not isinstance(default, int | float):
        return value
    try:
        return (
            {"true": True, "false": False}[value.lower()]
            if isinstance(default, bool)
            else type(default)(value)
        )
    except (KeyError, ValueError):
        hint = f". For decimals, write its default as {default}.0" if type(default) is int else ""
        raise ValueError(
            f"the option {name!r} must be a value like {default!r}, got {value!r}{hint}"
        ) from None


def load_design(path: Location, /, **options: Any) -> Design:
    """Run a design file, which is Python code that you trust. `options` are what its `option` calls return.

    It can import from its own folder, from the folder above, and from the current one.
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"no such design file: {path}")
    if path.suffix != ".py":
        raise ValueError(f"a design file is a Python module that ends in .py, got {path}")
    folder = path.resolve().parent
    # Appended, so that a design called control.py hides no installed package. Workers inherit the path.
    sys.path += [root for root in map(str, (folder, folder.parent, Path.cwd())) if root not in sys.path]
    asked: set[str] = set()
    token = _options.set((options, asked))
    try:
        names = runpy.run_path(str(path), run_name="drmpc_design")
    finally:
        _options.reset(token)
    known_names(f"the options of {path}", options, sorted(asked))
    if missing := [name for name in _REQUIRED if name not in names]:
        raise ValueError(f"{path} must define {', '.join(missing)} at its top level")
    arguments = {"episodes": DEFAULT_EPISODES}
    arguments |= {
        name.removeprefix("true_"): names[name] for name in ("x0", "steps", *_OPTIONAL) if name in names
    }
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    controllers = named_controllers(names["controllers"])
    return Design(controllers, names["uncertainty"], arguments, SimpleNamespace(**names), digest)
