"""Design files: plain Python modules that name controllers and the conditions to run them in."""

import hashlib
import inspect
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, overload

from drmpc._shared.checks import known_names
from drmpc.control import Controller
from drmpc.io.files import Location
from drmpc.modeling import ControlProblem, Model, Uncertainty
from drmpc.studies.setup import named_controllers, read_controllers
from drmpc.studies.starts import Starts

DEFAULT_EPISODES = 100
_REQUIRED = ("controllers", "uncertainty", "x0", "steps")
_ARGUMENTS = (
    "x0",
    "steps",
    "episodes",
    "seed",
    "true_plant",
    "true_problem",
    "forecasts",
    "measure",
    "estimator",
    "on_failure",
    "max_risk",
    "max_joint_risk",
)
_NO_DEFAULT = object()

Default = TypeVar("Default")


@dataclass(frozen=True, eq=False)
class Design:
    """What a design file defines. `simulate(design.controllers, design.uncertainty, **design.arguments)` runs it.

    Attributes:
        controllers: By name.
        uncertainty: The true plant's.
        arguments: The other arguments of `simulate` that it defines. Its `true_plant` is their `plant`, and
            its `true_problem` their `problem`.
        module: Every top-level name of the file.
        digest: The SHA-256 of the file.
    """

    controllers: dict[str, Controller]
    uncertainty: Uncertainty | None
    arguments: dict[str, Any]  # Whatever the user's file holds. `simulate` checks it.
    module: SimpleNamespace
    digest: str

    @property
    def x0(self) -> Starts:
        """The first state, in any form that `simulate` takes."""
        return self.arguments["x0"]

    @property
    def steps(self) -> int:
        """The length of each episode."""
        return self.arguments["steps"]

    @property
    def episodes(self) -> int:
        """The number of episodes; 100 unless the file says otherwise."""
        return self.arguments["episodes"]


@dataclass(frozen=True)
class _Options:
    """The values that were `given` for the file that is being run, and the names that it has `asked` for.

    Those that are `offered` are made only if it asks, and it need not.
    """

    given: Mapping[str, object]
    offered: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)


_OPTIONS: ContextVar[_Options] = ContextVar("options")


@overload
def option(name: str, *, help: str = "") -> str: ...
@overload
def option(name: str, default: Default, *, help: str = "") -> Default: ...
def option(name: str, default: object = _NO_DEFAULT, *, help: str = "") -> object:
    """In a design file: the value given by `--set name=value`, or by an argument of `load_design`.

    Args:
        name: The option's name. `--data PATH` sets the one called "data".
        default: The value if none is given. If it is a number or a truth value, given text is read in its type.
        help: What the option is, for the error if it is missing.

    Raises:
        ValueError: If it has neither a value nor a default, or its text is not of the default's type.

    Example:
        >>> dr.option("horizon", 10)
        10
    """
    options = _OPTIONS.get(_Options({}))
    options.asked.add(name)
    if name in options.given:
        return _in_type_of(default, name, options.given[name])
    if name in options.offered:
        return options.offered[name]()
    if default is not _NO_DEFAULT:
        return default
    meaning = f" ({help})" if help else ""
    if name == "log":
        raise ValueError(
            "the design asks for a log to fit: run it with drmpc backtest DESIGN LOG, or --set log=PATH"
        )
    flag = "--data PATH" if name == "data" else f"--set {name}=VALUE"
    raise ValueError(f"the design needs the option {name!r}{meaning}: pass {flag}")


def _in_type_of(default: object, name: str, value: object) -> object:
    if not isinstance(value, str) or not isinstance(default, int | float):
        return value
    try:
        if isinstance(default, bool):
            return {"true": True, "false": False}[value.lower()]
        return type(default)(value)
    except (KeyError, ValueError):
        hint = f". For decimals, write its default as {default}.0" if type(default) is int else ""
        raise ValueError(
            f"the option {name!r} must be a value like {default!r}, got {value!r}{hint}"
        ) from None


def load_design(path: Location, /, **options: object) -> Design:
    """Run a design file, which is Python code that you trust.

    It can import from its own folder, from the folder above, and from the current one.

    Args:
        path: A .py file that defines `controllers`, `uncertainty`, `x0` and `steps`. It may also define
            `episodes`, `seed`, `true_plant`, `true_problem`, `forecasts`, `measure`, `estimator`, `on_failure`,
            `max_risk` and `max_joint_risk`.
        **options: What its calls of `option` return, by name.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If it lacks one of the four names, never asks for one of the `options`, or defines a plant, a
            problem or a true uncertainty under a name that is not read.
        TypeError: If one of its controllers cannot plan.
    """
    path = Path(path)
    module = run_design(path, options, _REQUIRED, {})
    names = vars(module)
    problems = [controller.problem for controller in read_controllers(module.controllers).values()]
    _check_nothing_unread(path, names, problems)
    defined = {name.removeprefix("true_"): names[name] for name in _ARGUMENTS if name in names}
    return Design(
        controllers=named_controllers(module.controllers),
        uncertainty=module.uncertainty,
        arguments={"episodes": DEFAULT_EPISODES} | defined,
        module=module,
        digest=file_digest(path),
    )


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _check_nothing_unread(path: Path, names: Mapping[str, object], problems: list[ControlProblem]) -> None:
    """Refuse what looks like an argument of `simulate`, but would be ignored. The controllers' own parts may stay."""
    suspects = {
        "plant": ("true_plant", _is_other_plant(names.get("plant"), problems)),
        "true_model": ("true_plant", _is_other_plant(names.get("true_model"), problems)),
        "problem": ("true_problem", _has_other_limits(names.get("problem"), problems)),
    }
    for name, (wanted, is_unused) in suspects.items():
        if is_unused and wanted not in names:
            raise ValueError(
                f"{path} defines {name}, which is not a controller's own and would be ignored. "
                f"Add {wanted} = {name} to use it, or {wanted} = None to go by each controller's own"
            )
    truth = names.get("true_uncertainty")
    if isinstance(truth, Uncertainty) and truth is not names["uncertainty"]:
        raise ValueError(
            f"{path} defines true_uncertainty, which would be ignored: the plant meets the one called uncertainty. "
            "Assign it to that name, or give it another"
        )


def _is_other_plant(value: object, problems: list[ControlProblem]) -> bool:
    if isinstance(value, Model):
        return all(value is not problem.model for problem in problems)
    if not inspect.isfunction(value):
        return False
    required = value.__code__.co_argcount - len(value.__defaults__ or ())
    return required in (2, 3)  # (x, u) or (x, u, parameters)


def _has_other_limits(value: object, problems: list[ControlProblem]) -> bool:
    if not isinstance(value, ControlProblem):
        return False
    return not any(
        set(value.rows) <= set(problem.rows) and value.limits.items() <= problem.limits.items()
        for problem in problems
    )


def run_design(
    path: Path,
    given: Mapping[str, object],
    required: Sequence[str],
    offered: Mapping[str, Callable[[], object]],
) -> SimpleNamespace:
    """The top-level names of a design file, among which must be the `required` ones."""
    if not path.is_file():
        raise FileNotFoundError(f"no such design file: {path}")
    if path.suffix != ".py":
        raise ValueError(f"a design file is a Python module that ends in .py, got {path}")
    options = _Options(given, offered)
    folder = path.resolve().parent
    # Appended, so that a design called control.py hides no installed package. Workers inherit the path.
    sys.path += [root for root in map(str, (folder, folder.parent, Path.cwd())) if root not in sys.path]
    token = _OPTIONS.set(options)
    try:
        names = runpy.run_path(str(path), run_name="drmpc_design")
    finally:
        _OPTIONS.reset(token)
    known_names(f"the options of {path}", options.given, sorted(options.asked))
    if missing := [name for name in required if name not in names]:
        raise ValueError(f"{path} must define {', '.join(missing)} at its top level")
    return SimpleNamespace(**names)
