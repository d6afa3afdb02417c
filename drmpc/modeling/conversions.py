"""Models that exist in another form: matrices, python-control systems and CasADi functions."""

from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import finite_array, known_names
from drmpc._shared.types import Array
from drmpc.modeling.expressions.layout import Layout, Names
from drmpc.modeling.expressions.symbols import UserFunction


def call_casadi(function: ca.Function, symbols: list[ca.SX]) -> ca.SX:
    """The stacked results of a function of (x, u), (x, u, p) or (x, u, p, z), SX or MX."""
    x, _, _, z = symbols
    sizes = [function.numel_in(index) for index in range(function.n_in())]
    wanted = [symbol.numel() for symbol in symbols][: 4 if z.numel() else max(2, min(len(sizes), 3))]
    if sizes != wanted:
        raise ValueError(
            f"the CasADi function must take ({', '.join('xupz'[: len(wanted)])}) with sizes {wanted}, got "
            f"{sizes}. "
            "For another signature, call it yourself: lambda v: {'x': function(v.x, ...)}"
        )
    if function.is_a("MXFunction"):
        try:
            function = function.expand()
        except RuntimeError:  # What has no scalar form stays a call, which CasADi evaluates.
            function = function.wrap_as_needed({"never_inline": True})
    result = ca.densify(ca.veccat(*function.call(symbols[: len(sizes)])))
    if result.numel() != x.numel() + z.numel():
        raise ValueError(
            f"the CasADi function must return {x.numel() + z.numel()} entries, one for each state and "
            f"algebraic variable, got {result.numel()}"
        )
    return result


def _matrix(name: str, value: Any, rows: int) -> Array:
    matrix = finite_array(name, value)
    matrix = matrix.reshape(-1, 1) if matrix.ndim < 2 and matrix.size == rows else np.atleast_2d(matrix)
    if matrix.ndim != 2 or len(matrix) != rows:
        raise ValueError(f"{name} must be a matrix with {rows} rows, got shape {matrix.shape}")
    return matrix


def _layout(argument: str, names: Names | None, default: str, size: int) -> Layout:
    layout = Layout(argument, ({default: size} if size else {}) if names is None else names)
    if layout.size != size:
        raise ValueError(f"{argument} must name {size} entries to fit the matrices, got {layout.size}")
    return layout


def from_matrices(
    A: Any,
    B: Any,
    E: Any,
    *,
    C: Any = None,
    D: Any = None,
    F: Any = None,
    dt: float | None = None,
    states: Names | None = None,
    inputs: Names | None = None,
    disturbances: Names | None = None,
    outputs: Names | None = None,
) -> tuple[UserFunction, dict[str, Any]]:
    """The equations A x + B u + E w with outputs C x + D u + F w, and the other arguments of a model."""
    A = np.atleast_2d(finite_array("A", A))
    if A.ndim != 2 or A.shape[0] != A.shape[1]:
        raise ValueError(f"A must be a square matrix, got shape {A.shape}")
    B, E = _matrix("B", B, len(A)), np.zeros((len(A), 0)) if E is None else _matrix("E", E, len(A))
    C = np.zeros((0, len(A))) if C is None else np.atleast_2d(finite_array("C", C))
    D = np.zeros((len(C), B.shape[1])) if D is None else _matrix("D", D, len(C))
    F = np.zeros((len(C), E.shape[1])) if F is None else _matrix("F", F, len(C))
    for name, matrix, partner in (("C", C, A), ("D", D, B), ("F", F, E)):
        if matrix.shape[1:] != partner.shape[1:]:
            raise ValueError(f"{name} must have {partner.shape[1]} columns, got shape {matrix.shape}")
    x, u = _layout("states", states, "x", len(A)), _layout("inputs", inputs, "u", B.shape[1])
    w, y = _layout("disturbances", disturbances, "w", E.shape[1]), _layout("outputs", outputs, "y", len(C))

    def product(matrix: Array) -> UserFunction:
        return lambda v: ca.sparsify(ca.DM(matrix)) @ ca.vertcat(*(v[name] for name in (*x, *u, *w)))

    def equations(v: Any) -> dict[str, ca.SX]:
        result = product(np.hstack([A, B, E]))(v)
        return {name: result[place] for name, place in x.items()}

    arguments: dict[str, Any] = {
        "states": {name: x.width(name) for name in x},
        "inputs": {name: u.width(name) for name in u},
        "parameters": {name: np.zeros(w.width(name)) for name in w},
        "outputs": {name: product(np.hstack([C, D, F])[place]) for name, place in y.items()},
    }
    return equations, arguments if dt is None else arguments | {"dt": dt}


def _grouped(labels: list[str], default: str) -> Names:
    """python-control's default labels "x[0]", "x[1]" as one vector."""
    return (
        {default: len(labels)}
        if labels and labels == [f"{default}[{i}]" for i in range(len(labels))]
        else labels
    )


def system_matrices(system: Any, dt: float | None, disturbances: Names) -> dict[str, Any]:
    """The arguments of `Model.linear` for a python-control state-space system."""
    if not all(hasattr(system, name) for name in ("A", "B", "C", "D", "dt", "input_labels")):
        raise TypeError(
            f"system must be a python-control StateSpace, got {type(system).__name__}. Convert it with "
            "control.ss"
        )
    own_dt = None if system.dt is True else system.dt
    if own_dt and dt is not None and not np.isclose(dt, own_dt, rtol=1e-9, atol=0):
        raise ValueError(f"dt is {dt}, but the system is sampled at {own_dt}; leave dt out")
    labels, names = list(system.input_labels), list(Layout("disturbances", disturbances))
    known_names("disturbances", names, labels)
    kept = [index for index, label in enumerate(labels) if label not in names]
    moved = [labels.index(name) for name in names]
    states = _grouped(list(system.state_labels), "x")
    # An output that carries a state's name would hide it.
    shown = [index for index, label in enumerate(system.output_labels) if label not in states]
    return {
        "A": system.A,
        "B": system.B[:, kept],
        "E": system.B[:, moved],
        "C": system.C[shown],
        "D": system.D[shown][:, kept],
        "F": system.D[shown][:, moved],
        "continuous": not system.dt,
        "dt": own_dt or dt,
        "states": states,
        "inputs": _grouped([labels[index] for index in kept], "u"),
        "disturbances": names,
        "outputs": _grouped([system.output_labels[index] for index in shown], "y"),
    }
