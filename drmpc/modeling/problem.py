"""Costs and constraints over a horizon."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

import casadi as ca
import numpy as np

from drmpc._shared.checks import count, finite_array, known_names
from drmpc._shared.types import Array
from drmpc.modeling.constraints import Constraint, Row, flatten
from drmpc.modeling.expressions.compiled import Compiled
from drmpc.modeling.expressions.layout import by_name, interval, spread
from drmpc.modeling.expressions.symbols import (
    Quantities,
    UserFunction,
    call,
    closed_function,
    column,
    depends,
    split,
)
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.limits import plain_limits, tolerances
from drmpc.modeling.lqr import Riccati, riccati_cost
from drmpc.modeling.model import Model
from drmpc.modeling.profiles import Profile, as_profile, look_up

MAX_HORIZON = 1_000
Built = TypeVar("Built")


class ControlProblem:
    """Minimise Σ stage_cost(x_k, u_k) over k = 0..H-1, plus terminal_cost(x_H), subject to constraints.

    A constraint on states alone holds at steps 1..H, and one that involves inputs at steps 0..H-1.
    Constraints are flattened to scalar `rows`; entry j of a row is at step j + `offsets[row]` and holds where
    `enforced`. `profiles` gives parameters known values: an array by step, or a function of time.
    `v.previous` holds the inputs of the step before; `initial_input` is their value before the first step, by
    default 0 or the nearest bound. `input_rate_costs` weighs the squared change per step and
    `input_rate_bounds` limits it.
    """

    # Profiles that an adapter read from another tool's design. A draw may replace these.
    imported_profiles: frozenset[str] = frozenset()

    def __init__(
        self,
        model: Model,
        horizon: int,
        *,
        stage_cost: UserFunction | None = None,
        terminal_cost: UserFunction | Riccati | None = None,
        constraints: Mapping[str, Constraint | UserFunction] | None = None,
        input_bounds: Mapping[str, Any] | None = None,
        state_bounds: Mapping[str, Any] | None = None,
        input_rate_costs: Mapping[str, Any] | None = None,
        input_rate_bounds: Mapping[str, Any] | None = None,
        profiles: Mapping[str, Any] | None = None,
        initial_input: Any = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a drmpc.Model, got {type(model).__name__}")
        self.model, self.horizon = model, count("horizon", horizon, most=MAX_HORIZON)
        self.constraints = by_name("constraints", constraints)
        self.arguments: dict[str, Any] = {
            "stage_cost": stage_cost,
            "terminal_cost": terminal_cost,
            "constraints": self.constraints,
            "input_bounds": _named("input_bounds", input_bounds, model.inputs),
            "state_bounds": _named(
                "state_bounds", state_bounds, [*model.states, *model.algebraic, *model.outputs]
            ),
            "input_rate_costs": _named("input_rate_costs", input_rate_costs, model.inputs),
            "input_rate_bounds": _named("input_rate_bounds", input_rate_bounds, model.inputs),
            "profiles": _named("profiles", profiles, model.parameters),
            "initial_input": initial_input,
        }
        self.profiles = {
            name: as_profile(f"profiles[{name!r}]", value, model.parameters.width(name))
            for name, value in self.arguments["profiles"].items()
        }
        self.input_lower, self.input_upper = np.full(model.nu, -np.inf), np.full(model.nu, np.inf)
        for name, bounds in self.arguments["input_bounds"].items():
            place, size = model.inputs[name], model.inputs.width(name)
            self.input_lower[place], self.input_upper[place] = interval(
                f"input_bounds[{name!r}]", bounds, size
            )
        rest = np.clip(0.0, self.input_lower, self.input_upper)
        given = {} if initial_input is None else initial_input
        self.initial_input = model.inputs.flatten("initial_input", given, default=rest)

        x, u, p, z = model.symbols()
        before = ca.SX.sym("previous", model.nu)
        values = model.quantities(x, u, p, z) | {"previous": Quantities(split(model.inputs, before))}
        symbols = [x, u, p, z, before]
        acting = ca.vertcat(u, before, *(z[i] for i in np.flatnonzero(model.dynamics.algebraic_inputs)))
        self._set_costs(values, symbols, acting)
        self._set_rows(self._flatten(values), values, symbols, acting)
        self.uses_previous = depends(
            ca.vertcat(self.stage_function(*symbols), self.row_function(*symbols)), before
        )
        self.tapes: dict[
            Any, Any
        ] = {}  # What other layers compile for this problem, so that it is done once.
        self._compiled = Compiled()
        self.parameters_at(0)

    def _set_costs(self, values: dict[str, Any], symbols: list[ca.SX], acting: ca.SX) -> None:
        stage = _cost("stage_cost", self.arguments["stage_cost"], values)
        for name, weight in self.arguments["input_rate_costs"].items():
            argument = f"input_rate_costs[{name!r}]"
            weights = spread(argument, finite_array(argument, weight), values[name].numel())
            if (weights < 0).any():
                raise ValueError(f"{argument} must not be negative, got {weight}")
            stage = stage + ca.dot(ca.SX(weights), (values[name] - values["previous"][name]) ** 2)
        # CasADi functions of (x, u, p, z, previous input).
        self.stage_function = closed_function("stage_cost", symbols, stage)
        given = self.arguments["terminal_cost"]
        if isinstance(given, Riccati):
            terminal = riccati_cost(given, self.model, self.stage_function, symbols, values)
        else:
            terminal = _cost("terminal_cost", given, values)
        if depends(terminal, acting):
            raise ValueError(
                "terminal_cost involves an input, but the last step has none; move it to stage_cost"
            )
        self.terminal_function = closed_function("terminal_cost", symbols, terminal)

    def _flatten(self, values: dict[str, Any]) -> list[Row]:
        rows = [row for name, given in self.constraints.items() for row in flatten(name, given, values)]
        for argument, suffix in (("state_bounds", ""), ("input_rate_bounds", "_rate")):
            for name, bounds in self.arguments[argument].items():
                value = values[name] - values["previous"][name] if suffix else values[name]
                lower, upper = interval(f"{argument}[{name!r}]", bounds, value.numel())
                limited = Constraint(attrgetter("value"), lower=lower, upper=upper)
                rows += flatten(name + suffix, limited, {"value": value})
        names = [row.name for row in rows]
        if len(set(names)) < len(names):
            raise ValueError(f"two constraints are both named {max(names, key=names.count)!r}; rename one")
        return rows

    def _set_rows(self, rows: list[Row], values: dict[str, Any], symbols: list[ca.SX], acting: ca.SX) -> None:
        margins = [row.left - row.right for row in rows]
        self.rows = tuple(row.name for row in rows)
        self.groups = tuple(row.group for row in rows)  # The constraint that each row came from.
        self.row_function = closed_function("constraints", symbols, ca.vertcat(ca.SX(0, 1), *margins))
        self.offsets = np.array([0 if depends(margin, acting) else 1 for margin in margins], dtype=int)
        masks = [r.options.enforced(r.name, self.horizon, k) for r, k in zip(rows, self.offsets, strict=True)]
        self.enforced = np.array(masks, dtype=bool).reshape(len(rows), self.horizon)
        self.penalties = np.array([row.options.soft or np.inf for row in rows])  # Infinite for a hard row.
        self.limits = plain_limits(
            rows, {name: value for name, value in values.items() if name != "previous"}
        )
        self.tolerance_given = np.array([row.options.tolerance is not None for row in rows], dtype=bool)
        self.tolerances = tolerances(rows, symbols, self.parameters_at(0, 1)[0])

    def __repr__(self) -> str:
        return f"ControlProblem({self.model!r}, horizon={self.horizon}, rows={list(self.rows)})"

    def replace(self, **changes: Any) -> "ControlProblem":
        """A copy with other arguments.

        To add a constraint: `constraints={**problem.constraints, name: ...}`.
        """
        arguments = {"model": self.model, "horizon": self.horizon, **self.arguments}
        known_names("replace", changes, arguments)
        return ControlProblem(**arguments | changes)

    def with_imported_profiles(self, profiles: Mapping[str, Profile]) -> "ControlProblem":
        """A copy that also follows the profiles that an adapter read from another tool's design.

        None of them is called here, since they may read a sensor. The problem's own profiles come first.

        Args:
            profiles: By parameter name, a function of time or a (step, size) array.
        """
        known_names("profiles", profiles, self.model.parameters)
        merged = {**profiles, **self.profiles}
        return self._with(
            profiles=merged,
            imported_profiles=frozenset(profiles),
            arguments=self.arguments | {"profiles": merged},
        )

    def with_round_off(self, round_off: Mapping[str, float]) -> "ControlProblem":
        """A copy with other default tolerances, for an adapter whose solver meets limits less closely.

        Args:
            round_off: By row or constraint name, the overshoot that is round-off. A row whose constraint
                has a `tolerance` keeps that.
        """
        known_names("round_off", round_off, dict.fromkeys(self.rows + self.groups))
        by_row = self.by_row(round_off)
        tolerances = self.tolerances.copy()
        for index, row in enumerate(self.rows):
            if row in by_row and not self.tolerance_given[index]:
                tolerances[index] = by_row[row]
        return self._with(tolerances=tolerances)

    def _with(self, **attributes: object) -> "ControlProblem":
        problem = copy.copy(self)
        vars(problem).update(attributes, _compiled=Compiled(), tapes={})
        return problem

    def compiled(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """What `build` makes for this problem, built once. Threads that share the problem share it.

        Args:
            key: Names the result, together with all that it depends on besides the problem.
            build: Makes the result, while it holds the lock on symbolic work.
        """
        return self._compiled.get(key, build)

    def parameters_at(
        self, step: int, length: int | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Array:
        """The known parameters at `length` steps from `step` on, (length, np); by default H + 1 steps.

        Profiles run on the clock. An array in `overrides` starts at `step`, and a function gets the time.
        """
        model = self.model
        length = self.horizon + 1 if length is None else length
        known = np.empty((length, model.np))
        known[:] = model.nominal
        if not self.profiles and overrides is None:
            return known
        steps = np.arange(step, step + length)
        overrides = {} if overrides is None else _named("parameters", overrides, model.parameters)
        for name, profile in self.profiles.items():
            if name not in overrides:
                look_up(f"profiles[{name!r}]", profile, steps, model.dt, known[:, model.parameters[name]])
        for name, value in overrides.items():
            argument, target = f"parameters[{name!r}]", known[:, model.parameters[name]]
            profile = as_profile(argument, value, target.shape[1])
            if not callable(profile) and 1 < len(profile) < length - 1:
                raise ValueError(f"{argument} must cover the {length - 1} steps ahead, got {len(profile)}")
            look_up(argument, profile, steps if callable(profile) else steps - step, model.dt, target)
        return known

    def by_row(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values by row or constraint name as values by row. A row's own name comes first."""
        names = zip(self.rows, self.groups, strict=True)
        return {
            row: values.get(row, values.get(group))
            for row, group in names
            if row in values or group in values
        }

    def backoff_array(self, backoff: Any) -> Array:
        """A back-off as a new (row, H) array, from None, an array, or a mapping by row or constraint name."""
        array = np.zeros(self.enforced.shape)
        if isinstance(backoff, Mapping):
            known_names("backoff", backoff, dict.fromkeys(self.rows + self.groups))
            for index, (row, group) in enumerate(zip(self.rows, self.groups, strict=True)):
                name = row if row in backoff else group
                if name in backoff:
                    argument = f"backoff[{name!r}]"
                    array[index] = spread(argument, finite_array(argument, backoff[name]), self.horizon)
        elif backoff is not None:
            given = finite_array("backoff", backoff)
            if given.shape != array.shape:
                raise ValueError(f"backoff must have shape (row, horizon) = {array.shape}, got {given.shape}")
            array[:] = given
        return array

    def transition_margins(self, program: Program, start: list[ca.SX], x_next: ca.SX, p_next: ca.SX) -> ca.SX:
        """Each row at its end of a transition from `start`, which is (x, u, p, z, previous input)."""
        u = start[1]
        z_next = self.model.dynamics.algebraic(program, x_next, u, p_next)
        ends = self.row_function(*start), self.row_function(x_next, u, p_next, z_next, u)
        return ca.vertcat(ca.SX(0, 1), *(ends[offset][row] for row, offset in enumerate(self.offsets)))

    @cached_property
    def _margin_tape(self) -> Tape:
        program, (x, u, p, _), (x_next, before, p_next, _) = (
            Program(),
            self.model.symbols(),
            self.model.symbols(),
        )
        start = [x, u, p, self.model.dynamics.algebraic(program, x, u, p), before]
        return Tape(
            [x, u, p, x_next, before, p_next],
            self.transition_margins(program, start, x_next, p_next),
            program,
        )

    @cached_property
    def _cost_tape(self) -> Tape:
        program, (x, u, p, _), before = Program(), self.model.symbols(), ca.SX.sym("previous", self.model.nu)
        point = [x, u, p, self.model.dynamics.algebraic(program, x, u, p), before]
        return Tape(
            [x, u, p, before],
            ca.vertcat(self.stage_function(*point), self.terminal_function(*point)),
            program,
        )

    def margins(
        self, x: Any, u: Any, x_next: Any, p: Any = None, p_next: Any = None, last_input: Any = None
    ) -> Array:
        """The margins of one transition, (row,) or (row, n). NaN becomes +inf. `p_next` defaults to `p`."""
        before = self.initial_input if last_input is None else last_input
        end = self.model.batch(x_next, before, p if p_next is None else p_next)
        margins = self._margin_tape(*self.model.batch(x, u, p), *end)
        return np.where(np.isfinite(margins), margins, np.inf)

    def stage_cost(self, x: Any, u: Any, p: Any = None, last_input: Any = None) -> Array:
        """The cost of one step, input rates included, as a number or (n,).

        Soft penalties are no part of it.
        """
        before = self.model.batch(x, self.initial_input if last_input is None else last_input, p)[1]
        return self._cost_tape(*self.model.batch(x, u, p), before)[0]

    def terminal_cost(self, x: Any, p: Any = None) -> Array:
        """The cost of the last state, as a number or (n,)."""
        return self._cost_tape(*self.model.batch(x, self.initial_input, p), self.initial_input)[1]


def _cost(argument: str, function: UserFunction | None, values: Mapping[str, Any]) -> ca.SX:
    return ca.SX(0) if function is None else column(argument, call(argument, function, values), 1)


def _named(argument: str, value: Any, known: Any) -> dict[str, Any]:
    named = by_name(argument, value)
    known_names(argument, named, known)
    return named
