"""A plant's equations, with named states, inputs, parameters and outputs."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count, number, unknown_name
from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.types import Array, Values
from drmpc.modeling import conversions, model_tapes
from drmpc.modeling.adaptive import AdaptiveIntegrator
from drmpc.modeling.dead_time import DeadTime, read_delay
from drmpc.modeling.doubling import fixed_step, refine, refined_step
from drmpc.modeling.dynamics import METHODS, Dynamics, has_no_jumps
from drmpc.modeling.expressions.compiled import Compiled, symbolic
from drmpc.modeling.expressions.layout import Layout, Names, by_name
from drmpc.modeling.expressions.symbols import (
    UserFunction,
    call,
    closed_function,
    column,
    concatenated,
    split,
    stack,
)
from drmpc.modeling.expressions.tape import Tape
from drmpc.modeling.integer import read_integer
from drmpc.modeling.integrators import MAX_SUBSTEPS
from drmpc.modeling.model_arguments import check_distinct, read_batch, read_units, with_values

if TYPE_CHECKING:
    from control import StateSpace

ACCURACY = 1e-4
LENIENCE = 10.0  # A discretisation that a plan has settled on is kept until it is this much too coarse.
_FINEST_ACCURACY = 1e-12  # Below this, round-off hides the error of a step.
_WHOLE_STEPS = 1e-9  # Relative. It allows for the round-off of a ratio of two sampling times.


class Model(Frozen):
    """A plant. Build one with `Model.continuous`, `Model.discrete`, `Model.linear` or `Model.from_system`.

    Each function that describes it takes `v`, whose attributes are the quantities as CasADi expressions.
    A model cannot be changed, and threads can share it.

    Args:
        equations: The `rhs` of `Model.continuous`, or the `step` of `Model.discrete`.
        states: As in `Model.continuous`.
        inputs: As in `Model.continuous`.
        parameters: As in `Model.continuous`.
        algebraic: As in `Model.continuous`.
        outputs: As in `Model.continuous`.
        dt: As in `Model.continuous`.
        method: As in `Model.continuous`, or "discrete".
        substeps: As in `Model.continuous`.
        accuracy: As in `Model.continuous`.
        integer: As in `Model.continuous`.
        delay: As in `Model.continuous`.
        units: As in `Model.continuous`.
        increment: For a continuous model with states that change only at the sampling instants: a function of `v`
            at a step's start, which returns by name what is added to each state at its end.

    Attributes:
        states: Maps each state's name to its slice of the flat vector x. Its `labels` name the entries.
        inputs: Likewise for u.
        parameters: Likewise for p.
        algebraic: Likewise for z.
        outputs: Likewise for the outputs.
        integer: The names of the inputs that take whole numbers only.
        integer_mask: Which entries of u those are, (nu,).
        dead_time: The inputs' delays as a shift register, for solvers and simulations.
        units: By an entry's label, the units that were given.
        output_function: The outputs as a CasADi function of (x, u, p, z).
        nx: The length of x.
        nu: The length of u.
        np: The length of p.
        nominal: The parameters' nominal values, (np,).
        dt: The length of a step.
        method: "discrete", "exact", "rk4" or "implicit".
        accuracy: The relative error that a step may have.
        refines: Whether substeps are doubled until a step has that accuracy.
        substeps: The number of substeps, if they are not.
        dynamics: The equations and their discretisation in symbols, for solvers.
        integrator: What `true_step` integrates with, or None if the model is discrete or exact.

    Example:
        >>> tank = dr.Model.continuous(
        ...     lambda v: {"level": v.pump - v.valve * v.level},
        ...     states=["level"], inputs=["pump"], parameters={"valve": 0.5}, dt=1.0,
        ... )
        >>> tank.step([1.0], [0.0]).round(3)
        array([0.607])
    """

    @symbolic
    def __init__(
        self,
        equations: UserFunction | ca.Function,
        *,
        states: Names,
        inputs: Names,
        parameters: Mapping[str, ArrayLike] | None,
        algebraic: Mapping[str, ArrayLike] | None,
        outputs: Mapping[str, UserFunction] | None,
        dt: float,
        method: str,
        substeps: int | None = None,
        accuracy: float = ACCURACY,
        integer: Iterable[str] = (),
        delay: Mapping[str, int] | None = None,
        units: Mapping[str, str] | None = None,
        increment: UserFunction | None = None,
    ) -> None:
        self.dt = number("dt", dt, above=0)
        self.accuracy = number("accuracy", accuracy, least=_FINEST_ACCURACY)
        self.states = Layout("states", states)
        self.inputs = Layout("inputs", inputs)
        self.integer, self.integer_mask = read_integer(integer, self.inputs)
        self.dead_time = read_delay(delay, self.inputs)
        self.parameters, self.nominal = with_values("parameters", parameters)
        self.algebraic, guess = with_values("algebraic", algebraic)
        self.nx = self.states.size
        self.nu = self.inputs.size
        self.np = self.parameters.size
        if not self.nx or not self.nu:
            raise ValueError("a model needs at least one state and one input")
        outputs = by_name("outputs", outputs)
        check_distinct([*self.states, *self.inputs, *self.parameters, *self.algebraic, *outputs])

        symbols = self.symbols()
        values = self._named(*symbols)
        for name, output in outputs.items():  # Each output may use the earlier ones.
            argument = f"outputs[{name!r}]"
            values[name] = column(argument, call(argument, output, values))
        self.outputs = Layout("outputs", {name: values[name].numel() for name in outputs})
        self.output_function = closed_function(
            "outputs", symbols, concatenated(values[name] for name in outputs)
        )
        self.units = read_units(
            units, [self.states, self.inputs, self.parameters, self.algebraic, self.outputs]
        )

        f, g = self._trace(equations, symbols, values)
        added = None
        if increment is not None:
            if method == "discrete":
                raise ValueError("a discrete model takes no increment: add it in its step")
            changes = stack("increment", call("increment", increment, values), self.states)
            added = closed_function("increment", symbols[:3], changes)
        self.dynamics = Dynamics(f, g, guess, self.dt, method, self.nominal, self.accuracy, added)
        self.method = self.dynamics.method
        is_numerical = self.method in ("rk4", "implicit")
        self.integrator = AdaptiveIntegrator(self.dynamics, self.accuracy) if is_numerical else None
        self.refines = substeps is None and is_numerical
        self.substeps = 1 if substeps is None else count("substeps", substeps, most=MAX_SUBSTEPS)
        self._compiled = Compiled()
        self._freeze()

    def _trace(
        self, equations: UserFunction | ca.Function, symbols: list[ca.SX], values: dict[str, ca.SX]
    ) -> tuple[ca.Function, ca.Function]:
        """The states' equations f and the algebraic ones g, as functions of (x, u, p, z)."""
        if isinstance(equations, ca.Function):
            both = conversions.call_casadi(equations, symbols)
        else:
            kind = "states and algebraic variables" if self.algebraic else "states"
            unknowns = Layout(kind, self.states.widths() | self.algebraic.widths())
            both = stack("the model", call("the model", equations, values), unknowns)
        f, g = ca.vertsplit(both, [0, self.nx, both.numel()])
        return closed_function("the model", symbols, f), closed_function("the model", symbols, g)

    @classmethod
    def continuous(
        cls,
        rhs: UserFunction | ca.Function,
        *,
        states: Names,
        inputs: Names,
        dt: float,
        parameters: Mapping[str, ArrayLike] | None = None,
        algebraic: Mapping[str, ArrayLike] | None = None,
        outputs: Mapping[str, UserFunction] | None = None,
        method: str = "auto",
        substeps: int | None = None,
        accuracy: float = ACCURACY,
        integer: Iterable[str] = (),
        delay: Mapping[str, int] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> "Model":
        """x' = rhs(v), with inputs and parameters held over each step.

        Args:
            rhs: Takes `v`, and returns each state's rate by name. Or a CasADi function of (x, u[, p[, z]]).
            states: Their names, or a mapping from name to size.
            inputs: Likewise.
            dt: The length of a step.
            parameters: The nominal value of every other quantity, by name: a number or a vector.
            algebraic: A guess for each algebraic variable of an index-1 DAE, by name. Under the same names
                `rhs` returns the residuals that must be 0.
            outputs: Functions of `v` by name. Equations, costs and constraints can use their results.
            method: "rk4", "implicit", or "auto", which is exact for a plant that is linear in its state and
                otherwise goes by stiffness.
            substeps: Fixes the number of substeps of plans and of `step`, and turns the check of their accuracy
                off. Rollouts and `true_step` stay accurate.
            accuracy: Substeps are doubled until a step's relative error is below this, wherever the model
                is used.
            integer: The inputs that take whole numbers only, by name or by an entry's label, as "valve[1]".
                An on/off input is one with the bounds (0, 1).
            delay: Dead time: by an input's name or an entry's label, the steps that pass before a command acts.
                Equations and outputs see the input that acts. Costs and constraints see the commanded one.
            units: By a quantity's name or an entry's label, its unit, and under "time" that of `dt`. They label
                reports and plots, and nothing is converted. Only `fit_disturbances` checks a log's dates against
                the unit of "time".

        Raises:
            TypeError: If a function branches in Python on a symbol, or returns no expression.
            ValueError: If a name is unknown, missing or used twice, a size does not fit, or the index is above 1.
        """
        if method not in METHODS:
            raise ValueError(f"method: {unknown_name(method, METHODS)}")
        return cls(
            rhs,
            states=states,
            inputs=inputs,
            parameters=parameters,
            algebraic=algebraic,
            outputs=outputs,
            dt=dt,
            method=method,
            substeps=substeps,
            accuracy=accuracy,
            integer=integer,
            delay=delay,
            units=units,
        )

    @classmethod
    def discrete(
        cls,
        step: UserFunction | ca.Function,
        *,
        states: Names,
        inputs: Names,
        dt: float = 1.0,
        parameters: Mapping[str, ArrayLike] | None = None,
        algebraic: Mapping[str, ArrayLike] | None = None,
        outputs: Mapping[str, UserFunction] | None = None,
        integer: Iterable[str] = (),
        delay: Mapping[str, int] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> "Model":
        """x⁺ = step(v).

        Args:
            step: Takes `v`, and returns each state's next value by name. Or a CasADi function of
                (x, u[, p[, z]]).
            states: Their names, or a mapping from name to size.
            inputs: Likewise.
            dt: The time between steps, which sets the clock for profiles and plots.
            parameters: The nominal value of every other quantity, by name: a number or a vector.
            algebraic: A guess for each algebraic variable, by name. Under the same names `step` returns the
                residuals that must be 0.
            outputs: Functions of `v` by name. Equations, costs and constraints can use their results.
            integer: As in `Model.continuous`.
            delay: As in `Model.continuous`.
            units: As in `Model.continuous`.

        Raises:
            TypeError: If a function branches in Python on a symbol, or returns no expression.
            ValueError: If a name is unknown, missing or used twice, or a size does not fit.

        Example:
            >>> stock = dr.Model.discrete(lambda v: {"x": 0.5 * v.x + v.order}, states=["x"], inputs=["order"])
            >>> stock.step({"x": 4}, {"order": 1})
            array([3.])
        """
        return cls(
            step,
            states=states,
            inputs=inputs,
            parameters=parameters,
            algebraic=algebraic,
            outputs=outputs,
            dt=dt,
            method="discrete",
            integer=integer,
            delay=delay,
            units=units,
        )

    @classmethod
    def linear(
        cls,
        A: ArrayLike,
        B: ArrayLike,
        E: ArrayLike | None = None,
        *,
        C: ArrayLike | None = None,
        D: ArrayLike | None = None,
        F: ArrayLike | None = None,
        continuous: bool = False,
        dt: float | None = None,
        states: Names | None = None,
        inputs: Names | None = None,
        disturbances: Names | None = None,
        outputs: Names | None = None,
        integer: Iterable[str] = (),
        delay: Mapping[str, int] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> "Model":
        """x⁺ = A x + B u + E w, with the outputs y = C x + D u + F w.

        Args:
            A: (nx, nx).
            B: (nx, nu). A flat array is one column.
            E: (nx, nw). The disturbances w become parameters, with the nominal value 0.
            C: (ny, nx). Without it there are no outputs.
            D: (ny, nu). By default 0.
            F: (ny, nw). By default 0.
            continuous: Whether the matrices give x' in place of x⁺. It is discretised exactly.
            dt: The length of a step. A continuous model needs it, and for a discrete one it defaults to 1.
            states: Their names, or a mapping from name to size. By default the vector "x".
            inputs: Likewise, by default "u".
            disturbances: Likewise, by default "w".
            outputs: Likewise, by default "y".
            integer: As in `Model.continuous`.
            delay: As in `Model.continuous`.
            units: As in `Model.continuous`.

        Raises:
            TypeError: If a continuous model has no `dt`.
            ValueError: If the matrices and names do not fit each other.

        Example:
            >>> cart = dr.Model.linear([[0, 1], [0, 0]], [0, 1], continuous=True, dt=1, states=["place", "speed"])
            >>> cart.step([0, 0], [1]).round(6)
            array([0.5, 1. ])
        """
        equations, quantities = conversions.from_matrices(
            conversions.read_matrices(A, B, E, C, D, F),
            states=states,
            inputs=inputs,
            disturbances=disturbances,
            outputs=outputs,
        )
        if not continuous:
            return cls.discrete(
                equations,
                **quantities,
                dt=1.0 if dt is None else dt,
                integer=integer,
                delay=delay,
                units=units,
            )
        if dt is None:
            raise TypeError("a continuous model needs its sampling time: pass dt=")
        return cls.continuous(equations, **quantities, dt=dt, integer=integer, delay=delay, units=units)

    @classmethod
    def from_system(
        cls,
        system: "StateSpace",
        *,
        dt: float | None = None,
        disturbances: Names = (),
        integer: Iterable[str] = (),
        delay: Mapping[str, int] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> "Model":
        """A python-control system, with its signal names.

        Args:
            system: A `StateSpace`, continuous or discrete.
            dt: The length of a step, unless the system has its own.
            disturbances: The names of its inputs that the controller does not set. They become parameters.
            integer: As in `Model.continuous`.
            delay: As in `Model.continuous`.
            units: As in `Model.continuous`.

        Raises:
            TypeError: If `system` is no `StateSpace`, or is continuous and `dt` is missing.
            ValueError: If `dt` is not the system's own, or a disturbance is none of its inputs.
        """
        return cls.linear(
            **conversions.system_matrices(system, dt, disturbances), integer=integer, delay=delay, units=units
        )

    def __repr__(self) -> str:
        names = [f"{layout.kind}={list(layout)}" for layout in (self.states, self.inputs, self.parameters)]
        if self.integer:
            names.append(f"integer={list(self.integer)}")
        if self.delay:
            names.append(f"delay={dict(self.delay)}")
        return f"Model({', '.join(names)}, dt={self.dt:g}, method={self.method!r})"

    @property
    def delay(self) -> Mapping[str, int]:
        """The dead time in steps, by the label of each input that has one."""
        delays = zip(self.inputs.labels, self.dead_time.delays.tolist(), strict=True)
        return FrozenDict({label: steps for label, steps in delays if steps})

    def resampled(self, dt: float) -> "Model":
        """The same continuous plant with another sampling time. A dead time lasts as long as before.

        Args:
            dt: The new length of a step.

        Raises:
            ValueError: If the model is discrete or has fitted disturbances, or a dead time is no whole number of
                the new steps.
        """
        if self.method != "discrete" and self.dynamics.increment is not None:
            raise ValueError(
                "this model has states that change at its sampling instants, as fitted disturbances do. "
                "Resample the plant's own model, and fit again on a log with that step"
            )
        return self.between_instants(dt)

    def between_instants(self, dt: float) -> "Model":
        """`resampled` without the `increment`, to follow a continuous plant inside one of its own steps.

        Args:
            dt: The length of a part of that step.
        """
        if self.method == "discrete":
            raise ValueError("a discrete model says nothing about the time between its steps")
        dt = number("dt", dt, above=0)
        delays = self.dead_time.delays * self.dt / dt
        if not np.allclose(delays, delays.round(), rtol=_WHOLE_STEPS, atol=0):
            raise ValueError(
                f"the delays {dict(self.delay)}, in steps of {self.dt:g}, are no whole numbers of steps of {dt:g}"
            )
        model = copy.copy(self)
        vars(model).update(dead_time=DeadTime(delays.round().astype(np.int64)))
        dynamics = self.dynamics.resampled(dt)
        integrator = None if self.integrator is None else self.integrator.resampled(dynamics)
        vars(model).update(dt=dt, dynamics=dynamics, integrator=integrator, _compiled=Compiled())
        return model

    def step(self, x: Values, u: Values, p: Values | None = None, *, substeps: int | None = None) -> Array:
        """The next state. A sample's result does not depend on the others.

        Args:
            x: The state: (nx,), (nx, n) for n samples, or a mapping by name.
            u: The input that acts, likewise. Under dead time that is `plan.acting_input`, and not `plan.u`.
            p: The parameters, likewise. Those that are left out have their nominal value.
            substeps: The discretisation to start from. With a plan's `substeps`, an undisturbed plant follows
                the plan exactly.

        Returns:
            (nx,), or (nx, n) if an argument has samples. A sample that runs away is not finite.

        Raises:
            ValueError: If a shape or a name does not fit, or `substeps` is under 1.
        """
        first = self._substeps(substeps)
        arguments = self.batch(x, u, p)
        tape = self.step_tape
        if self.integrator is None:
            return tape(*arguments)
        points = tape.stack(*arguments)
        if self.refines:
            accuracy = self.accuracy * LENIENCE if substeps else self.accuracy
            result = refined_step(tape, self.integrator, points, first, accuracy)
        else:
            result = fixed_step(self.integrator, points, self.substeps)
        return result if any(argument.ndim == 2 for argument in arguments) else result[:, 0]

    def true_step(self, x: Values, u: Values, p: Values | None = None) -> Array:
        """The next state of a simulated plant, which does not share a controller's discretisation error.

        Each sample is integrated with its own step sizes, to about 1e-9 of each state's movement, or to a
        thousandth of `accuracy` if that is less. A fixed `substeps` plays no part.

        Args:
            x: As in `step`.
            u: As in `step`.
            p: As in `step`.

        Returns:
            (nx,), or (nx, n) if an argument has samples. A sample that runs away is not finite.

        Raises:
            ValueError: If a shape or a name does not fit.

        Example:
            >>> fire = dr.Model.continuous(lambda v: {"x": v.x**2 + v.u}, states=["x"], inputs=["u"], dt=1)
            >>> fire.true_step([[0.5, 2.0]], [0.0]).round(9)
            array([[ 1., nan]])
        """
        arguments = self.batch(x, u, p)
        if self.integrator is None:
            return self.step_tape(*arguments)
        result = self.integrator.step(self.step_tape.stack(*arguments))
        return result if any(argument.ndim == 2 for argument in arguments) else result[:, 0]

    def observe(self, x: Values, u: Values, p: Values | None = None) -> dict[str, Array]:
        """The outputs and algebraic variables by name, each (size,) or (size, n).

        Args:
            x: As in `step`.
            u: As in `step`.
            p: As in `step`.
        """
        values = self._compiled.get(
            "outputs", partial(model_tapes.outputs, self.dynamics, self.output_function)
        )(*self.batch(x, u, p))
        z = values[self.outputs.size :]
        outputs = {name: values[place] for name, place in self.outputs.items()}
        return outputs | {name: z[place] for name, place in self.algebraic.items()}

    def substeps_for(self, x: Values, u: Values, p: Values | None = None) -> int:
        """The number of substeps that is accurate at all of these points.

        Args:
            x: As in `step`.
            u: As in `step`.
            p: As in `step`.
        """
        if self.integrator is None or not self.refines:
            return self.substeps
        points = self.step_tape.stack(*self.batch(x, u, p))
        return refine(self.step_tape, self.integrator, points, 1, self.accuracy)[1]

    def batch(self, x: Values, u: Values, p: Values | None = None) -> list[Array]:
        """x, u and p as checked arrays, each (size,) or (size, n).

        Args:
            x: As in `step`.
            u: As in `step`.
            p: As in `step`.

        Raises:
            ValueError: If a shape or a name does not fit.
        """
        return [
            read_batch("x", x, self.states),
            read_batch("u", u, self.inputs),
            self.nominal if p is None else read_batch("p", p, self.parameters, self.nominal),
        ]

    def step_function(self, substeps: int | None = None) -> ca.Function:
        """The CasADi function (x, u, p) -> next state.

        Args:
            substeps: How many it takes; by default the model's. `substeps_for` tells how many a point needs.
        """
        return self.step_tape.function(self._substeps(substeps))

    def _substeps(self, given: int | None) -> int:
        return self.substeps if given is None else count("substeps", given)

    def rhs_function(self) -> ca.Function | None:
        """The CasADi function (x, u, p) -> x', or None for a discrete model."""
        if self.method == "discrete":
            return None
        return self._compiled.get("rate", partial(model_tapes.rate, self.dynamics)).function()

    @symbolic
    def symbols(self) -> list[ca.SX]:
        """Fresh CasADi symbols for x, u, p and the algebraic variables z."""
        return model_tapes.symbols([self.nx, self.nu, self.np, self.algebraic.size])

    @symbolic
    def quantities(self, x: ca.SX, u: ca.SX, p: ca.SX, z: ca.SX) -> dict[str, ca.SX]:
        """Every named quantity, outputs included, as an expression.

        Args:
            x: The states, as from `symbols`.
            u: The inputs.
            p: The parameters.
            z: The algebraic variables.
        """
        return self._named(x, u, p, z) | split(self.outputs, self.output_function(x, u, p, z))

    @symbolic
    def is_affine_in(self, parameters: Iterable[str]) -> bool:
        """Whether its equations and outputs are affine in the states and some parameters together.

        Args:
            parameters: Their names.
        """
        x, _, p, z = symbols = self.symbols()
        unknowns = ca.vertcat(x, z, *(p[self.parameters[name]] for name in parameters))
        functions = [self.dynamics.f, self.dynamics.g, self.output_function]
        if self.dynamics.increment is not None:
            functions.append(ca.Function("increment", symbols, [self.dynamics.increment(*symbols[:3])]))
        return all(
            has_no_jumps(function) and not ca.depends_on(ca.jacobian(function(*symbols), unknowns), unknowns)
            for function in functions
        )

    def _named(self, x: ca.SX, u: ca.SX, p: ca.SX, z: ca.SX) -> dict[str, ca.SX]:
        return (
            split(self.states, x)
            | split(self.inputs, u)
            | split(self.parameters, p)
            | split(self.algebraic, z)
        )

    @property
    def step_tape(self) -> Tape:
        """(x, u, p) -> the next state, at any number of substeps and with no check."""
        return self._compiled.get("step", partial(model_tapes.step, self.dynamics))

    @property
    def jacobian_tape(self) -> Tape:
        """(x, u, p) -> the step's Jacobian by (x, u), column after column."""
        return self._compiled.get("jacobian", partial(model_tapes.jacobian, self.dynamics))
