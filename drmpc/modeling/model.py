"""A plant's equations, with named states, inputs, parameters and outputs."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import as_array, count, finite_array, number, unknown_name
from drmpc._shared.types import Array
from drmpc.modeling import conversions
from drmpc.modeling.dynamics import METHODS, Dynamics
from drmpc.modeling.expressions.layout import Layout, Names, by_name
from drmpc.modeling.expressions.symbols import UserFunction, call, closed_function, column, split, stack
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.integrators import MAX_SUBSTEPS, misfit

ACCURACY = 1e-4
LENIENCE = 10.0  # A discretisation that a plan has settled on is kept until it is this much too coarse.


class Model:
    """A plant. Build one with `Model.continuous`, `Model.discrete`, `Model.linear` or `Model.from_system`.

    `states`, `inputs`, `parameters`, `algebraic` and `outputs` map names to slices of flat vectors.
    """

    def __init__(
        self,
        equations: UserFunction | ca.Function,
        *,
        states: Names,
        inputs: Names,
        parameters: Mapping[str, Any] | None,
        algebraic: Mapping[str, Any] | None,
        outputs: Mapping[str, UserFunction] | None,
        dt: float,
        method: str,
        substeps: int | None = None,
        accuracy: float = ACCURACY,
    ) -> None:
        self.dt = number("dt", dt, above=0)
        self.accuracy = number("accuracy", accuracy, least=1e-12)
        self.states, self.inputs = Layout("states", states), Layout("inputs", inputs)
        self.parameters, self.nominal = _with_values("parameters", parameters)
        self.algebraic, guess = _with_values("algebraic", algebraic)
        self.nx, self.nu, self.np = self.states.size, self.inputs.size, self.parameters.size
        if not self.nx or not self.nu:
            raise ValueError("a model needs at least one state and one input")
        outputs = by_name("outputs", outputs)
        _check_distinct([*self.states, *self.inputs, *self.parameters, *self.algebraic, *outputs])

        symbols = self.symbols()
        values = self._named(*symbols)
        for name, output in outputs.items():
            values[name] = column(f"outputs[{name!r}]", call(f"outputs[{name!r}]", output, values))
        self.outputs = Layout("outputs", {name: values[name].numel() for name in outputs})
        stacked = ca.vertcat(ca.SX(0, 1), *(values[name] for name in outputs))
        self._outputs = closed_function("outputs", symbols, stacked)

        if isinstance(equations, ca.Function):
            both = conversions.call_casadi(equations, symbols)
        else:
            sizes = {name: values[name].numel() for name in (*self.states, *self.algebraic)}
            layout = Layout("states and algebraic variables" if len(guess) else "states", sizes)
            both = stack("the model", call("the model", equations, values), layout)
        f, g = (
            closed_function("the model", symbols, part)
            for part in ca.vertsplit(both, [0, self.nx, both.numel()])
        )
        self.dynamics = Dynamics(f, g, guess, self.dt, method)
        self.dynamics.choose_method(self.nominal, self.accuracy)
        self.method = self.dynamics.method
        self.refines = substeps is None and self.method in ("rk4", "implicit")
        self.substeps = 1 if substeps is None else count("substeps", substeps, most=MAX_SUBSTEPS)

    @classmethod
    def continuous(
        cls,
        rhs: UserFunction | ca.Function,
        *,
        states: Names,
        inputs: Names,
        dt: float,
        parameters: Mapping[str, Any] | None = None,
        algebraic: Mapping[str, Any] | None = None,
        outputs: Mapping[str, UserFunction] | None = None,
        method: str = "auto",
        substeps: int | None = None,
        accuracy: float = ACCURACY,
    ) -> "Model":
        """x' = rhs(v), with inputs and parameters held over each step of length `dt`.

        `rhs` returns each state's rate by name, or is a CasADi function of (x, u[, p[, z]]). `algebraic` maps
        the algebraic variables of an index-1 DAE to a guess; under their names `rhs` returns residuals.
        `method` is "rk4", "implicit" or "auto". Substeps are doubled until a step's relative error is below
        `accuracy`, wherever the model is used. Giving `substeps` fixes their number and turns that check off.
        """
        if method not in METHODS:
            raise ValueError(f"method: {unknown_name(method, METHODS)}")
        names: dict[str, Any] = {"states": states, "inputs": inputs, "parameters": parameters}
        names |= {"algebraic": algebraic, "outputs": outputs}
        return cls(rhs, **names, dt=dt, method=method, substeps=substeps, accuracy=accuracy)

    @classmethod
    def discrete(
        cls,
        step: UserFunction | ca.Function,
        *,
        states: Names,
        inputs: Names,
        dt: float = 1.0,
        parameters: Mapping[str, Any] | None = None,
        algebraic: Mapping[str, Any] | None = None,
        outputs: Mapping[str, UserFunction] | None = None,
    ) -> "Model":
        """x⁺ = step(v). The arguments are those of `Model.continuous`."""
        names: dict[str, Any] = {"states": states, "inputs": inputs, "parameters": parameters}
        return cls(step, **names, algebraic=algebraic, outputs=outputs, dt=dt, method="discrete")

    @classmethod
    def linear(cls, A: Any, B: Any, E: Any = None, *, continuous: bool = False, **options: Any) -> "Model":
        """x⁺ = A x + B u + E w, or x' if `continuous`, which is discretised exactly.

        The options are `dt`, the matrices `C` and `D` of the output y = C x + D u, and names for `states`,
        `inputs`, `disturbances` and `outputs`. By default those are the vectors x, u, w and y.
        """
        equations, arguments = conversions.from_matrices(A, B, E, **options)
        if continuous and "dt" not in arguments:
            raise TypeError("a continuous model needs its sampling time: pass dt=")
        return (cls.continuous if continuous else cls.discrete)(equations, **arguments)

    @classmethod
    def from_system(cls, system: Any, *, dt: float | None = None, disturbances: Names = ()) -> "Model":
        """A python-control `StateSpace` with its signal names. Inputs in `disturbances` become parameters."""
        return cls.linear(**conversions.system_matrices(system, dt, disturbances))

    def __repr__(self) -> str:
        names = (f"{layout.kind}={list(layout)}" for layout in (self.states, self.inputs, self.parameters))
        return f"Model({', '.join(names)}, dt={self.dt:g}, method={self.method!r})"

    def resampled(self, dt: float) -> "Model":
        """The same continuous plant with another sampling time."""
        if self.method == "discrete":
            raise ValueError("a discrete model says nothing about the time between its steps")
        model = copy.copy(self)
        model.__dict__ = {name: value for name, value in vars(self).items() if not isinstance(value, Tape)}
        model.dynamics = copy.copy(self.dynamics)
        model.dt = model.dynamics.dt = number("dt", dt, above=0)
        return model

    def symbols(self) -> list[ca.SX]:
        """Fresh symbols for x, u, p and the algebraic variables z."""
        sizes = (self.nx, self.nu, self.np, self.algebraic.size)
        return [ca.SX.sym(name, size) for name, size in zip("xupz", sizes, strict=True)]

    def _named(self, *vectors: ca.SX) -> dict[str, Any]:
        layouts = (self.states, self.inputs, self.parameters, self.algebraic)
        return {k: v for pair in zip(layouts, vectors, strict=True) for k, v in split(*pair).items()}

    def quantities(self, x: ca.SX, u: ca.SX, p: ca.SX, z: ca.SX) -> dict[str, Any]:
        """Every named quantity, outputs included, as an expression."""
        return self._named(x, u, p, z) | split(self.outputs, self._outputs(x, u, p, z))

    def _tape(self, kind: str) -> Tape:
        program, (x, u, p, _) = Program(), self.symbols()
        z = self.dynamics.algebraic(program, x, u, p)
        if kind in ("step", "jacobian"):
            end = self.dynamics.advance(program, x, u, p, z)
            return Tape(
                [x, u, p], end if kind == "step" else program.jacobian(end, ca.vertcat(x, u)), program
            )
        result = self.dynamics.f(x, u, p, z) if kind == "rate" else ca.vertcat(self._outputs(x, u, p, z), z)
        return Tape([x, u, p], result, program)

    @cached_property
    def step_tape(self) -> Tape:
        """(x, u, p) -> the next state, at any number of substeps and with no check."""
        return self._tape("step")

    @cached_property
    def jacobian_tape(self) -> Tape:
        """(x, u, p) -> the step's Jacobian by (x, u), column after column."""
        return self._tape("jacobian")

    @cached_property
    def _output_tape(self) -> Tape:
        return self._tape("outputs")

    def step_function(self, substeps: int | None = None) -> ca.Function:
        """The CasADi function (x, u, p) -> next state.

        `substeps_for` tells how many substeps a point needs.
        """
        return self.step_tape.function(substeps or self.substeps)

    def rhs_function(self) -> ca.Function | None:
        """The CasADi function (x, u, p) -> x', or None for a discrete model."""
        return None if self.method == "discrete" else self._tape("rate").function()

    def batch(self, x: Any, u: Any, p: Any = None) -> list[Array]:
        """The arguments of `step` as checked arrays. `p` defaults to the nominal parameters."""
        given = {
            "x": (x, self.states),
            "u": (u, self.inputs),
            "p": (self.nominal if p is None else p, self.parameters),
        }
        arrays = []
        for name, (value, layout) in given.items():
            if isinstance(value, Mapping):
                value = layout.samples(name, value, self.nominal if name == "p" else None)
            array = np.atleast_1d(as_array(name, layout.in_order(name, value)))
            if array.ndim > 2 or len(array) != layout.size:
                raise ValueError(
                    f"{name} must have shape ({layout.size},) or ({layout.size}, n), got {array.shape}"
                )
            arrays.append(array)
        return arrays

    def step(self, x: Any, u: Any, p: Any = None, *, substeps: int | None = None) -> Array:
        """The next state.

        Each argument is (size,) or (size, n); a sample's result does not depend on the others.

        Pass a plan's `substeps` to start from its discretisation, so that an undisturbed plant follows it
        exactly.
        """
        arguments = self.batch(x, u, p)
        if not self.refines:
            return self.step_tape(*arguments, substeps=self.substeps)
        result, _ = self._refine(arguments, substeps or 1, self.accuracy * (LENIENCE if substeps else 1))
        return result if any(argument.ndim == 2 for argument in arguments) else result[:, 0]

    def substeps_for(self, x: Any, u: Any, p: Any = None) -> int:
        """The number of substeps that is accurate at all of these points."""
        return self._refine(self.batch(x, u, p), 1, self.accuracy)[1] if self.refines else self.substeps

    def _refine(self, arguments: list[Array], substeps: int, accuracy: float) -> tuple[Array, int]:
        points = self.step_tape.stack(*arguments)
        coarse = result = self.step_tape.evaluate(points, substeps)
        pending = np.arange(points.shape[1])
        while substeps < MAX_SUBSTEPS:
            fine = self.step_tape.evaluate(points, 2 * substeps)
            rough = misfit(points[: self.nx], coarse, fine) > accuracy
            if not rough.any() or not (rough := rough & np.isfinite(points).all(axis=0)).any():
                break
            pending, points, coarse = pending[rough], points.compress(rough, axis=1), fine[:, rough]
            result[:, pending] = coarse
            substeps *= 2
        return result, substeps

    def observe(self, x: Any, u: Any, p: Any = None) -> dict[str, Array]:
        """The outputs and algebraic variables by name, each (size,) or (size, n)."""
        values = self._output_tape(*self.batch(x, u, p))
        named = {name: values[place] for name, place in self.outputs.items()}
        return named | {name: values[self.outputs.size :][place] for name, place in self.algebraic.items()}


def _with_values(argument: str, values: Mapping[str, Any] | None) -> tuple[Layout, Array]:
    arrays = {k: finite_array(f"{argument}[{k!r}]", v) for k, v in by_name(argument, values).items()}
    for name, array in arrays.items():
        if array.size not in (1, *array.shape):
            raise ValueError(f"{argument}[{name!r}] must be a number or a vector, got shape {array.shape}")
    flat = np.concatenate([np.empty(0), *(array.ravel() for array in arrays.values())])
    return Layout(argument, {name: array.size for name, array in arrays.items()}), flat


def _check_distinct(names: list[str]) -> None:
    if "previous" in names:
        raise ValueError("the name 'previous' is taken: v.previous holds the inputs of the step before")
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"each quantity needs its own name, but {twice} appear twice")
