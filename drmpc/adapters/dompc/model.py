"""A do-mpc model as a `Model`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array
from drmpc.modeling import Model
from drmpc.modeling.expressions.layout import Layout, by_name
from drmpc.modeling.expressions.symbols import UserFunction

KINDS = ("x", "u", "z", "tvp", "p", "w")  # In the order of the arguments of do-mpc's functions.


def flat(value: Any) -> Array:
    """A CasADi matrix or a do-mpc structure as a new vector."""
    return np.array(getattr(value, "cat", value), dtype=float).ravel(order="F")


def is_do_mpc(value: Any, name: str) -> bool:
    """Whether `value` is an instance of do-mpc's class of this name."""
    return any(c.__name__ == name and c.__module__.startswith("do_mpc") for c in type(value).__mro__)


def built(design: Any, argument: str = "mpc") -> Any:
    """The design itself, or what a function builds."""
    if isinstance(design, type):
        raise TypeError(f"{argument} must be an object or a function that builds one, got the class itself")
    return design() if callable(design) else design


def scalar_form(function: ca.Function) -> ca.Function:
    """A function that can be called on SX symbols."""
    try:
        return function.expand() if function.is_a("MXFunction") else function
    except RuntimeError:
        return function.wrap_as_needed({"never_inline": True})


class Variables:
    """do-mpc's variables under names that are unique across kinds, which do-mpc does not require.

    Parameters are the time-varying ones, the constant ones, the declared noise and the added noise, in order.
    """

    def __init__(self, source: Any, noise: Iterable[str] = ()) -> None:
        if isinstance(noise, str):
            raise TypeError(f"noise must be a list of states' names, got {noise!r}")
        self.layouts: dict[str, Layout] = {}
        self.original: dict[str, str] = {"previous": "previous"}
        for kind in (*KINDS, "aux"):
            self.layouts[kind] = Layout(kind, dict(self._renamed(kind, getattr(source, kind))))
        states, noise = self.layouts["x"], list(noise)
        known_names("noise takes the model's states", noise, states)
        self.noisy = [name for name in dict.fromkeys(noise) if f"{name}_noise" not in self.layouts["w"]]
        if taken := [name for name in self.noisy if f"{name}_noise" in self.original]:
            raise ValueError(f"noise: the model already has a quantity named '{taken[0]}_noise'")

    def _renamed(self, kind: str, structure: Any) -> Iterable[tuple[str, int]]:
        for name in structure.keys():  # noqa: SIM118 (a CasADi structure, not a dict)
            if size := structure[name].numel():
                unique = name if name not in self.original else f"{name}_{kind}"
                self.original[unique] = name
                yield unique, size

    def sizes(self, kind: str) -> dict[str, int]:
        """Name -> size, for one kind."""
        return {name: self.layouts[kind].width(name) for name in self.layouts[kind]}

    def stacked(self, v: Any, kind: str) -> ca.SX:
        """do-mpc's vector of one kind, from the `v` of a user's function."""
        if kind == "previous":
            return self.stacked(v.previous, "u")
        return ca.vertcat(ca.SX(0, 1), *(v[name] for name in self.layouts[kind]))

    def bind(self, function: ca.Function, kinds: Iterable[str] = KINDS[:5]) -> UserFunction:
        """A CasADi function of do-mpc's vectors as a function of `v`."""
        scalar = scalar_form(function)
        return lambda v: ca.vec(ca.densify(scalar(*(self.stacked(v, kind) for kind in kinds))))


def convert_model(
    source: Any,
    variables: Variables,
    *,
    dt: float,
    known: Array,
    guess: Array,
    algebraic: Mapping[str, Any] | None,
    accuracy: float,
) -> Model:
    """`known` has the nominal tvp and p. `guess` has the algebraic variables that `algebraic` omits."""
    x, z, aux = (variables.layouts[kind] for kind in ("x", "z", "aux"))
    rhs, residuals = variables.bind(source._rhs_fun, KINDS), variables.bind(source._alg_fun, KINDS)
    expressions = variables.bind(source._aux_expression_fun)

    def equations(v: Any) -> dict[str, ca.SX]:
        rates, errors = rhs(v), residuals(v)
        named = {name: rates[place] for name, place in x.items()}
        named |= {name: named[name] + v[f"{name}_noise"] for name in variables.noisy}
        return named | {name: errors[place] for name, place in z.items()}

    supplied = Layout("parameters", variables.sizes("tvp") | variables.sizes("p"))
    noise = variables.sizes("w") | {f"{name}_noise": x.width(name) for name in variables.noisy}
    guess = z.flatten("algebraic", by_name("algebraic", algebraic), default=guess)
    arguments: dict[str, Any] = {
        "states": variables.sizes("x"),
        "inputs": variables.sizes("u"),
        "dt": dt,
        "parameters": {name: known[place] for name, place in supplied.items()}
        | {name: np.zeros(size) for name, size in noise.items()},
        "algebraic": {name: guess[place] for name, place in z.items()},
        "outputs": {name: part(expressions, place) for name, place in aux.items() if name != "default"},
    }
    if source.model_type == "discrete":
        return Model.discrete(equations, **arguments)
    return Model.continuous(equations, accuracy=accuracy, **arguments)


def part(function: UserFunction, place: slice | int) -> Callable[[Any], ca.SX]:
    """Some entries of a vector function."""
    return lambda v: function(v)[place]


def interior(guess: Array, lower: Array, upper: Array) -> Array:
    """`guess` strictly inside its bounds, which usually single out one root of the algebraic equations."""
    with np.errstate(invalid="ignore"):
        reach = np.minimum((upper - lower) / 2, np.maximum(1.0, np.minimum(np.abs(lower), np.abs(upper))))
        return np.where(guess <= lower, lower + reach, np.where(guess >= upper, upper - reach, guess))
