"""Models that exist in another form: matrices, python-control systems and CasADi functions."""

import math
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array, known_names
from drmpc._shared.types import Array
from drmpc.modeling.expressions.layout import Layout, Names
from drmpc.modeling.expressions.symbols import Quantities, UserFunction, split

if TYPE_CHECKING:
    from control import StateSpace

_SAME_DT = 1e-9  # Two sampling times within this relative distance differ by round-off.


def is_same_dt(first: float, second: float) -> bool:
    """Whether two sampling times differ by no more than round-off."""
    return math.isclose(first, second, rel_tol=_SAME_DT)


def scalar_form(function: ca.Function) -> ca.Function:
    """A function that can be called on SX symbols."""
    try:
        return function.expand() if function.is_a("MXFunction") else function
    except RuntimeError:  # Some MX operations, such as a lookup table, have no scalar form.
        return function.wrap_as_needed({"never_inline": True})


def call_casadi(function: ca.Function, symbols: list[ca.SX]) -> ca.SX:
    """The stacked results of a function of (x, u), (x, u, p) or (x, u, p, z), SX or MX."""
    x, u, p, z = symbols
    if z.numel():
        arguments = [x, u, p, z]
    elif function.n_in() > 2:
        arguments = [x, u, p]
    else:
        arguments = [x, u]
    sizes = [function.numel_in(index) for index in range(function.n_in())]
    wanted = [argument.numel() for argument in arguments]
    if sizes != wanted:
        names = ", ".join("xupz"[: len(wanted)])
        raise ValueError(
            f"the CasADi function must take ({names}) with sizes {wanted}, got {sizes}. "
            "For another signature, call it yourself: lambda v: {'x': function(v.x, ...)}"
        )
    result = ca.densify(ca.veccat(*scalar_form(function).call(arguments)))
    if result.numel() != x.numel() + z.numel():
        raise ValueError(
            f"the CasADi function must return {x.numel() + z.numel()} entries, one for each state and "
            f"algebraic variable, got {result.numel()}"
        )
    return result


class Matrices(NamedTuple):
    """The dynamics A x + B u + E w, and the outputs C x + D u + F w."""

    A: Array
    B: Array
    E: Array
    C: Array
    D: Array
    F: Array


def read_matrices(
    A: ArrayLike,
    B: ArrayLike,
    E: ArrayLike | None,
    C: ArrayLike | None,
    D: ArrayLike | None,
    F: ArrayLike | None,
) -> Matrices:
    """A user's matrices, checked. Those that are left out become empty or zero."""
    A = np.atleast_2d(dense("A", A))
    if A.ndim != 2 or A.shape[0] != A.shape[1]:
        raise ValueError(f"A must be a square matrix, got shape {A.shape}")
    B = _matrix("B", B, len(A))
    E = np.zeros((len(A), 0)) if E is None else _matrix("E", E, len(A))
    C = np.zeros((0, len(A))) if C is None else np.atleast_2d(dense("C", C))
    D = np.zeros((len(C), B.shape[1])) if D is None else _matrix("D", D, len(C))
    F = np.zeros((len(C), E.shape[1])) if F is None else _matrix("F", F, len(C))
    for name, matrix, partner in (("C", C, A), ("D", D, B), ("F", F, E)):
        if matrix.shape[1:] != partner.shape[1:]:
            raise ValueError(f"{name} must have {partner.shape[1]} columns, got shape {matrix.shape}")
    return Matrices(A, B, E, C, D, F)


def dense(name: str, value: object) -> Array:
    """A finite array. SciPy's sparse matrices are recognised by `toarray`, so they need not be imported."""
    return finite_array(name, value.toarray() if hasattr(value, "toarray") else value)


def _matrix(name: str, value: ArrayLike, rows: int) -> Array:
    matrix = dense(name, value)
    is_column = matrix.ndim < 2 and matrix.size == rows
    matrix = matrix.reshape(-1, 1) if is_column else np.atleast_2d(matrix)
    if matrix.ndim != 2 or len(matrix) != rows:
        raise ValueError(f"{name} must be a matrix with {rows} rows, got shape {matrix.shape}")
    return matrix


class ModelQuantities(TypedDict):
    """The arguments of a `Model` that name its quantities."""

    states: dict[str, int]
    inputs: dict[str, int]
    parameters: dict[str, Array]
    outputs: dict[str, UserFunction]


def from_matrices(
    matrices: Matrices,
    *,
    states: Names | None,
    inputs: Names | None,
    disturbances: Names | None,
    outputs: Names | None,
) -> tuple[UserFunction, ModelQuantities]:
    """The equations of a linear model, and its quantities. Unnamed ones are the vectors x, u, w and y."""
    A, B, E, C, D, F = matrices
    x = _layout("states", states, "x", len(A))
    u = _layout("inputs", inputs, "u", B.shape[1])
    w = _layout("disturbances", disturbances, "w", E.shape[1])
    y = _layout("outputs", outputs, "y", len(C))

    def product(matrix: Array) -> UserFunction:
        return lambda v: ca.sparsify(ca.DM(matrix)) @ ca.vertcat(*(v[name] for name in (*x, *u, *w)))

    def equations(v: Quantities) -> dict[str, ca.SX]:
        return split(x, product(np.hstack([A, B, E]))(v))

    quantities = ModelQuantities(
        states=x.widths(),
        inputs=u.widths(),
        parameters={name: np.zeros(width) for name, width in w.widths().items()},
        outputs={name: product(np.hstack([C, D, F])[place]) for name, place in y.items()},
    )
    return equations, quantities


def _layout(argument: str, names: Names | None, default: str, size: int) -> Layout:
    if names is None:
        names = {default: size} if size else {}
    layout = Layout(argument, names)
    if layout.size != size:
        raise ValueError(f"{argument} must name {size} entries to fit the matrices, got {layout.size}")
    return layout


class LinearArguments(TypedDict):
    """The arguments of `Model.linear`."""

    A: Array
    B: Array
    E: Array
    C: Array
    D: Array
    F: Array
    continuous: bool
    dt: float | None
    states: Names
    inputs: Names
    disturbances: Names
    outputs: Names


def system_matrices(system: "StateSpace", dt: float | None, disturbances: Names) -> LinearArguments:
    """The arguments of `Model.linear` for a python-control state-space system."""
    if not all(hasattr(system, name) for name in ("A", "B", "C", "D", "dt", "input_labels")):
        raise TypeError(
            f"system must be a python-control StateSpace, got {type(system).__name__}. Convert it with "
            "control.ss"
        )
    if system.dt is None:
        raise ValueError(
            "the system has dt=None, which leaves open whether it is continuous or discrete. Build it with dt=0 "
            "if it is continuous, and with its sampling time if it is discrete"
        )
    own_dt = None if system.dt is True else system.dt  # True is python-control's "discrete, at any rate".
    if own_dt and dt is not None and not is_same_dt(dt, own_dt):
        raise ValueError(f"dt is {dt}, but the system is sampled at {own_dt}; leave dt out")
    labels = list(system.input_labels)
    names = list(Layout("disturbances", disturbances))
    known_names("disturbances", names, labels)
    controlled = [index for index, label in enumerate(labels) if label not in names]
    disturbed = [labels.index(name) for name in names]
    states = _grouped(list(system.state_labels), "x")
    shown = _own_outputs(system, Layout("states", states))
    return LinearArguments(
        A=system.A,
        B=system.B[:, controlled],
        E=system.B[:, disturbed],
        C=system.C[shown],
        D=system.D[shown][:, controlled],
        F=system.D[shown][:, disturbed],
        continuous=not system.dt,
        dt=own_dt or dt,
        states=states,
        inputs=_grouped([labels[index] for index in controlled], "u"),
        disturbances=names,
        outputs=_grouped([system.output_labels[index] for index in shown], "y"),
    )


def _own_outputs(system: "StateSpace", states: Layout) -> list[int]:
    """The outputs that need a name of their own. One that is named like a state must be that state."""
    unit_rows = np.eye(states.size)
    own = []
    for index, label in enumerate(system.output_labels):
        if label not in states:
            own.append(index)
        if label in states.labels:
            is_state = np.array_equal(system.C[index], unit_rows[states.labels.index(label)])
        elif label in states:
            is_state = False  # One output cannot be a whole vector.
        else:
            continue
        if not is_state or system.D[index].any():
            raise ValueError(
                f"the output {label!r} is named like a state, but is another quantity. Rename one of the two, "
                "as with system.update_names(outputs=[...])"
            )
    return own


def _grouped(labels: list[str], default: str) -> Names:
    """python-control's default labels "x[0]", "x[1]" as one vector."""
    default_labels = [f"{default}[{index}]" for index in range(len(labels))]
    if labels and labels == default_labels:
        return {default: len(labels)}
    return labels
