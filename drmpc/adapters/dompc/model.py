"""A do-mpc model as a `Model`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array
from drmpc.modeling import Model
from drmpc.modeling.conversions import scalar_form
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.expressions.symbols import Quantities, UserFunction

if TYPE_CHECKING:
    from casadi.tools.structure import CasadiStructured
    from do_mpc.model import Model as DoMpcModel

# The kinds of variable that do-mpc's functions take, in order.
ARGUMENTS = ("x", "u", "z", "tvp", "p")
_ARGUMENTS_WITH_NOISE = (*ARGUMENTS, "w")


class Variables:
    """do-mpc's variables under names that are unique across kinds, which do-mpc does not require.

    Attributes:
        layouts: By kind, where each variable stands in do-mpc's vector.
        original: do-mpc's name for each unique one.
        noisy: The states that get a parameter `<state>_noise` which the model lacks.
        matrices: The rows and columns of the quantities that are matrices.
    """

    def __init__(self, source: "DoMpcModel", noise: Iterable[str] = ()) -> None:
        self.layouts: dict[str, Layout] = {}
        self.original: dict[str, str] = {"previous": "previous"}  # `v.previous` has taken that name.
        self.matrices: dict[str, tuple[int, int]] = {}
        for kind in (*_ARGUMENTS_WITH_NOISE, "aux"):
            sizes = self._claim_names(kind, getattr(source, kind))
            self.layouts[kind] = Layout(kind, sizes).with_matrices(self.matrices)
        states = dict.fromkeys(noise)
        known_names("noise takes the model's states", states, self.layouts["x"])
        self.noisy = [name for name in states if f"{name}_noise" not in self.layouts["w"]]
        for name in self.noisy:
            if f"{name}_noise" in self.original:
                raise ValueError(f"noise: the model already has a quantity named '{name}_noise'")
            if name in self.matrices:
                self.matrices[f"{name}_noise"] = self.matrices[name]

    def _claim_names(self, kind: str, structure: "CasadiStructured") -> dict[str, int]:
        """Unique name -> size, for the variables that are not empty."""
        sizes = {}
        for name in structure.keys():  # noqa: SIM118 (a CasADi structure, not a dict)
            size = structure[name].numel()
            if size:
                unique = f"{name}_{kind}" if name in self.original else name
                self.original[unique] = name
                sizes[unique] = size
                if not structure[name].is_vector():
                    self.matrices[unique] = structure[name].shape
        return sizes

    def sizes(self, kind: str) -> dict[str, int]:
        """Name -> size, for one kind."""
        return {name: self.layouts[kind].width(name) for name in self.layouts[kind]}

    def stacked(self, v: Quantities, kind: str) -> ca.SX:
        """do-mpc's vector of one kind, from the `v` of a user's function."""
        return ca.vertcat(ca.SX(0, 1), *(v[name] for name in self.layouts[kind]))

    def bind(self, function: ca.Function, kinds: Iterable[str] = ARGUMENTS) -> UserFunction:
        """A CasADi function of do-mpc's vectors as a function of `v`."""
        scalar = scalar_form(function)

        def bound(v: Quantities) -> ca.SX:
            vectors = [self.stacked(v, kind) for kind in kinds]
            return ca.vec(ca.densify(scalar(*vectors)))

        return bound


def convert_model(
    source: "DoMpcModel",
    variables: Variables,
    *,
    dt: float,
    nominal: Array,
    guess: Array,
    algebraic: Mapping[str, ArrayLike],
    accuracy: float,
    integer: Iterable[str],
    units: Mapping[str, str],
) -> Model:
    """The same plant. Its parameters are do-mpc's tvp, its p, its noise and the added noise, in this order.

    `nominal` has the values of tvp and p. `guess` has the algebraic variables that `algebraic` omits.
    `integer` has do-mpc's names.
    """
    states = variables.layouts["x"]
    unknowns = variables.layouts["z"]
    rhs = variables.bind(source._rhs_fun, _ARGUMENTS_WITH_NOISE)
    residuals = variables.bind(source._alg_fun, _ARGUMENTS_WITH_NOISE)
    expressions = variables.bind(_dense_expressions(source))

    def equations(v: Quantities) -> dict[str, ca.SX]:
        rates = rhs(v)
        errors = residuals(v)
        named = {name: rates[place] for name, place in states.items()}
        for name in variables.noisy:
            named[name] += v[f"{name}_noise"]
        return named | {name: errors[place] for name, place in unknowns.items()}

    supplied = Layout("parameters", variables.sizes("tvp") | variables.sizes("p"))
    parameters = {name: nominal[place] for name, place in supplied.items()}
    parameters |= {name: np.zeros(size) for name, size in variables.sizes("w").items()}
    parameters |= {f"{name}_noise": np.zeros(states.width(name)) for name in variables.noisy}
    guess = unknowns.flatten("algebraic", algebraic, default=guess)
    outputs = {name: part(expressions, place) for name, place in variables.layouts["aux"].items()}
    outputs.pop("default", None)  # do-mpc's placeholder
    build = (
        Model.discrete if source.model_type == "discrete" else partial(Model.continuous, accuracy=accuracy)
    )
    model = build(
        equations,
        states=variables.sizes("x"),
        inputs=variables.sizes("u"),
        dt=dt,
        parameters=parameters,
        algebraic={name: guess[place] for name, place in unknowns.items()},
        outputs=outputs,
        integer=[name for name in variables.layouts["u"] if variables.original[name] in integer],
        units=units,
    )
    # drmpc's own models have only vectors, so the constructor takes no shapes.
    for kind in ("states", "inputs", "parameters", "algebraic"):
        vars(model)[kind] = vars(model)[kind].with_matrices(variables.matrices)
    return model


def _dense_expressions(source: "DoMpcModel") -> ca.Function:
    """All entries of the `aux` expressions. do-mpc's own function leaves out the zeros of a sparse one."""
    entries = [ca.vec(ca.densify(source.aux[name])) for name in source.aux.keys()]  # noqa: SIM118 (a structure)
    return ca.Function("aux", source[ARGUMENTS], [ca.vertcat(*entries)])


def part(function: UserFunction, place: slice | int) -> UserFunction:
    """Some entries of a vector function."""
    return lambda v: function(v)[place]


def interior(guess: Array, lower: Array, upper: Array) -> Array:
    """`guess` strictly inside its bounds, which usually single out one root of the algebraic equations."""
    with np.errstate(invalid="ignore"):
        size = np.maximum(1.0, np.minimum(np.abs(lower), np.abs(upper)))
        reach = np.minimum((upper - lower) / 2, size)
        return np.select([guess <= lower, guess >= upper], [lower + reach, upper - reach], guess)
