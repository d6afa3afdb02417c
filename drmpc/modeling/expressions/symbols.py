"""Calls users' functions on symbols, and turns what goes wrong there into advice."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from threading import RLock
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import known_names, unknown_name
from drmpc.modeling.expressions.layout import Layout

# Hold this while building CasADi expressions or functions: all SX expressions of a process share their
# constants and their reference counts.
SYMBOLIC_LOCK = RLock()

_BRANCH = (
    "{} branches in Python on a symbol (if, and, or, min, max, or a chain such as a <= x <= b). Write "
    "casadi.if_else(condition, a, b), casadi.fmin or casadi.fmax; for two limits write (a <= x, x <= b)"
)
_NOT_FOR_SYMBOLS = (
    "{} applies a function that this release of CasADi does not define for symbols: {}. Write CasADi's own, "
    "such as casadi.fabs for abs"
)
_FLOAT = (
    "{} holds NaN. The math module and float() turn a symbol into NaN: write casadi.sin, casadi.exp and so on"
)


class UnknownQuantity(AttributeError, ValueError):
    """A user's function asked `v` for a name that the model does not have."""


class Quantities:
    """The `v` of users' functions: each quantity is an attribute, and also `v["name"]`."""

    def __init__(self, values: "NamedSymbols") -> None:
        self.__dict__.update(values)

    # These give an expression, or for `previous` another Quantities, which users could not narrow in a lambda.
    def __getattr__(self, name: str) -> Any:
        raise UnknownQuantity(unknown_name(name, list(self.__dict__)))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


NamedSymbols = Mapping[str, "ca.SX | Quantities"]
# It returns expressions, comparisons or a mapping of them, depending on the argument that it is given for.
UserFunction = Callable[[Quantities], Any]


def split(layout: Layout, vector: ca.SX) -> dict[str, ca.SX]:
    """The parts of a vector by name."""
    return {name: vector[place] for name, place in layout.items()}


def call(argument: str, function: UserFunction, values: NamedSymbols) -> object:
    """What `function` returns for these quantities."""
    if not callable(function):
        raise TypeError(f"{argument} must be a function of one argument, lambda v: ..., got {function!r}")
    try:
        with warnings.catch_warnings():
            # The notice says that NumPy's functions give CasADi expressions here, which is what is wanted.
            warnings.filterwarnings("ignore", r"\s*casadi: a numpy function", FutureWarning)
            return function(Quantities(values))
    except UnknownQuantity as error:
        raise UnknownQuantity(f"{argument}: {error}") from None
    except Exception as error:
        if "truth value" in str(error).lower():
            raise TypeError(_BRANCH.format(argument)) from error
        if isinstance(error, TypeError) and ("abs(): 'SX'" in str(error) or "__array_ufunc__" in str(error)):
            raise TypeError(_NOT_FOR_SYMBOLS.format(argument, error)) from error
        if isinstance(error, RuntimeError | NotImplementedError):
            raise ValueError(f"{argument} could not be evaluated on symbols: {error}") from error
        raise


def concatenated(parts: Iterable[ca.SX]) -> ca.SX:
    """One column of expressions, also if there are no parts."""
    return ca.vertcat(ca.SX(0, 1), *parts)


def column(argument: str, value: object, size: int | None = None) -> ca.SX:
    """An expression, a number or a sequence of them as a dense column."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.ravel())
    if isinstance(value, list | tuple):
        value = concatenated(column(argument, entry) for entry in value)
    if isinstance(value, ca.MX):
        raise TypeError(f"{argument} is an MX expression; wrap it in a casadi.Function and call that on v")
    try:
        result = ca.densify(ca.SX(value))
    except (NotImplementedError, RuntimeError, TypeError):
        raise TypeError(f"{argument} must be an expression in v or a number, got {value!r}") from None
    if min(result.shape) > 1 or size not in (None, result.numel()):
        wanted = {None: "be a vector", 1: "be a scalar"}.get(size, f"have {size} entries")
        raise ValueError(f"{argument} must {wanted}, got shape {result.shape}")
    return ca.vec(result)


def stack(argument: str, returned: object, layout: Layout) -> ca.SX:
    """A mapping with one entry for each name of `layout`, as a column."""
    if not isinstance(returned, Mapping):
        example = ", ".join(f"{name!r}: ..." for name in layout)
        raise TypeError(f"{argument} must return a dict, {{{example}}}, got {type(returned).__name__}")
    known_names(argument, returned, layout)
    missing = [name for name in layout if name not in returned]
    if missing:
        raise ValueError(f"{argument} must return an entry for each of the {layout.kind}; add {missing}")
    return concatenated(
        column(f"{argument}[{name!r}]", returned[name], layout.width(name)) for name in layout
    )


def closed_function(argument: str, inputs: list[ca.SX], output: ca.SX) -> ca.Function:
    """A CasADi function of `inputs` alone."""
    function = ca.Function("user", inputs, [output], {"allow_free": True})
    if function.has_free():
        raise ValueError(
            f"{argument} uses symbols that do not come from v: {', '.join(function.get_free())}. "
            "Declare them as parameters"
        )
    for index in range(function.n_instructions()):
        if function.instruction_id(index) == ca.OP_CONST and np.isnan(function.instruction_constant(index)):
            raise ValueError(_FLOAT.format(argument))
    return function


def depends(expression: ca.SX, symbols: ca.SX) -> bool:
    """Whether any entry involves any of the symbols."""
    return bool(symbols.numel() and expression.numel() and ca.depends_on(expression, symbols))
