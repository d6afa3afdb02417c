"""Costs and constraints over a horizon."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import as_array, count, finite_array, known_names
from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.types import Array, Indices, Mask, Parameters, Values
from drmpc.modeling.blocks import blocks_over, given_blocks
from drmpc.modeling.constraints import Constraint, Row
from drmpc.modeling.dead_time import read_past
from drmpc.modeling.expressions.compiled import Compiled, symbolic
from drmpc.modeling.expressions.layout import by_name, interval, spread
from drmpc.modeling.expressions.symbols import UserFunction, closed_function, concatenated, depends
from drmpc.modeling.expressions.tape import Program
from drmpc.modeling.influence import Influence
from drmpc.modeling.integer import checked_whole, whole_bounds
from drmpc.modeling.limits import plain_limits, tolerances
from drmpc.modeling.lqr import Riccati
from drmpc.modeling.model import Model
from drmpc.modeling.problem_symbols import ProblemSymbols
from drmpc.modeling.problem_tapes import ProblemTapes
from drmpc.modeling.profiles import Profile, as_profile, look_up
from drmpc.modeling.read_only import read_only, snapshot

MAX_HORIZON = 1_000
Bounds = Sequence[ArrayLike | None] | Array  # (lower, upper)
Value = TypeVar("Value")


class ControlProblem(Frozen):
    """Minimise Σ stage_cost(x_k, u_k) over k = 0..H-1, plus terminal_cost(x_H), subject to constraints.

    A constraint on states alone holds at steps 1..H, and one that involves inputs at steps 0..H-1.
    Constraints are flattened to scalar rows. A row's margin is its left side minus its right side, so above 0
    is a violation. A problem cannot be changed, and threads can share it; `replace` gives a changed copy.

    Args:
        model: The plant.
        horizon: The number of steps, H.
        stage_cost: A function of `v`. There `v.previous` holds the inputs of the step before.
        terminal_cost: A function of `v` without inputs, or a `Riccati`.
        constraints: By name, a function of `v` that returns comparisons, or a `Constraint`.
        input_bounds: By input, (lower, upper), where None is no bound. They are always met, and are no rows.
            Those of an integer input move in to the nearest whole numbers.
        state_bounds: By state, output or algebraic variable, (lower, upper).
        input_rate_costs: By input, the weight of its squared change per step.
        input_rate_bounds: By input, (lower, upper) for its change per step.
        profiles: By parameter, its known values: an array by step, or a function of time.
        initial_input: The input before the first step. By default 0, or the nearest bound.
        past_inputs: For a plant with dead time that is already running, the commands before the first step,
            oldest first: (steps, nu), or sequences by name. Those that are left out are `initial_input`.
        blocks: The lengths of the blocks of steps over which the planned inputs are held, such as [1, 2, 4].
            The last one lasts to the end of the horizon. By default every step has its own input.

    Attributes:
        model: The plant.
        horizon: H.
        blocks: The blocks' lengths, which add up to H. Without move blocking, each is 1.
        block_of_step: (H,), the index of the block that each step is in.
        constraints: As given.
        arguments: Every keyword argument as given, by name.
        profiles: By parameter, a (step, size) array or a function of time.
        imported_profiles: The parameters whose profile an adapter read from another tool. Draws may replace those.
        input_lower: The inputs' lower bounds, (nu,).
        input_upper: Their upper bounds, (nu,).
        initial_input: The input before the first step, (nu,).
        initial_transit: The commands that are on their way at the first step; see `Plan.in_transit`.
        initial_acting: The input that acted in the step before the first, (nu,).
        rows: The rows' names.
        groups: For each row, the name of the constraint that it came from.
        offsets: (row,). Entry j of a row is at step j + its offset, which is 0 or 1.
        enforced: (row, H), the entries that must hold.
        reach: (row,), the first step at which the input that is applied now can move a row. Dead time and a
            relative degree above 1 delay it. For a row that no input moves, its first step.
        lags: (row,), the entry of each row at its `reach`: 0 if the input moves its first one.
        controllable: (row, H), the entries that an input can move. Earlier ones never make a plan infeasible.
        watched: (row, H), entries of a limit that another tool's design leaves out. Certificates show them.
        influence: Which margins an input or a draw can move.
        penalties: (row,), the cost of a unit of violation. Infinite for a hard row.
        tolerances: (row,), the overshoot that is no violation.
        tolerance_given: (row,), whether that is the constraint's own `tolerance`, and not round-off.
        own_tolerances: (row,), the `tolerances` that were given, and 0 for the other rows.
        limits: For each row that is a constant bound on one quantity, (quantity, side, value).
        uses_previous: Whether a cost or a row involves the input of the step before.
        stage_function: The stage cost as a CasADi function of (x, u, p, z, earlier inputs). Those are the
            previous input, followed by the inputs in transit.
        terminal_function: The terminal cost, likewise.
        row_function: The rows' margins, likewise.

    Raises:
        TypeError: If `model` is no `Model`, or a function branches in Python on a symbol.
        ValueError: If a name is unknown or taken, bounds are crossed, a constraint is no inequality, the
            terminal cost involves an input, or the blocks add up to more than the horizon.

    Example:
        >>> problem = dr.ControlProblem(
        ...     dr.Model.linear(A=1, B=1),
        ...     horizon=10,
        ...     stage_cost=lambda v: (v.x - 2) ** 2,
        ...     constraints={"wall": lambda v: v.x <= 1},
        ...     input_rate_bounds={"u": (-0.5, 0.5)},
        ... )
        >>> problem.rows
        ('wall', 'u_rate_lower', 'u_rate_upper')
        >>> problem.margins(x=[0.5], u=[0.75], x_next=[1.25])
        array([ 0.25, -1.25,  0.25])
    """

    @symbolic
    def __init__(
        self,
        model: Model,
        horizon: int,
        *,
        stage_cost: UserFunction | None = None,
        terminal_cost: UserFunction | Riccati | None = None,
        constraints: Mapping[str, Constraint | UserFunction] | None = None,
        input_bounds: Mapping[str, Bounds] | None = None,
        state_bounds: Mapping[str, Bounds] | None = None,
        input_rate_costs: Mapping[str, ArrayLike] | None = None,
        input_rate_bounds: Mapping[str, Bounds] | None = None,
        profiles: Parameters | None = None,
        initial_input: Values | None = None,
        past_inputs: Values | None = None,
        blocks: Sequence[int] | Indices | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a drmpc.Model, got {type(model).__name__}")
        self.model = model
        self.horizon = count("horizon", horizon, most=MAX_HORIZON)
        blocks = given_blocks(blocks)
        self.blocks = blocks_over(self.horizon, blocks)
        self.block_of_step = read_only(np.repeat(np.arange(len(self.blocks)), self.blocks))
        self.constraints = FrozenDict(by_name("constraints", constraints))
        input_bounds = _named("input_bounds", input_bounds, model.inputs)
        state_bounds = _named("state_bounds", state_bounds, [*model.states, *model.algebraic, *model.outputs])
        input_rate_costs = _named("input_rate_costs", input_rate_costs, model.inputs)
        input_rate_bounds = _named("input_rate_bounds", input_rate_bounds, model.inputs)
        profiles = _named("profiles", profiles, model.parameters)
        self.arguments: Mapping[str, Any] = FrozenDict(
            stage_cost=stage_cost,
            terminal_cost=terminal_cost,
            constraints=self.constraints,
            input_bounds=snapshot(input_bounds),
            state_bounds=snapshot(state_bounds),
            input_rate_costs=snapshot(input_rate_costs),
            input_rate_bounds=snapshot(input_rate_bounds),
            profiles=snapshot(profiles),
            initial_input=snapshot(initial_input),
            past_inputs=snapshot(past_inputs),
            blocks=blocks,
        )
        self.profiles = FrozenDict(
            (name, as_profile(f"profiles[{name!r}]", value, model.parameters.width(name)))
            for name, value in model.parameters.flat_profiles("profiles", profiles).items()
        )
        self.imported_profiles: frozenset[str] = frozenset()
        self._nominal_steps = np.tile(model.nominal, (self.horizon + 1, 1))

        self.input_lower, self.input_upper = _input_bounds(model, input_bounds)
        self._set_history(initial_input, past_inputs)

        symbols = ProblemSymbols(model)
        self.stage_function = symbols.stage_function(stage_cost, input_rate_costs)
        self.terminal_function = symbols.terminal_function(terminal_cost, self.stage_function)
        self._set_rows(symbols.rows(self.constraints, state_bounds, input_rate_bounds), symbols)
        per_step = ca.vertcat(self.stage_function(*symbols.arguments), self.row_function(*symbols.arguments))
        self.uses_previous = depends(per_step, symbols.previous)
        self._uses_acting = model.dead_time.size > 0 and (
            model.algebraic.size > 0 or depends(per_step, symbols.in_transit)
        )

        self.parameters_at(0)  # A profile that fails should do so here, and not in the first plan.
        self._compiled = Compiled()
        self._freeze()

    def _set_history(self, initial_input: Values | None, past_inputs: Values | None) -> None:
        inputs = self.model.inputs
        dead_time = self.model.dead_time
        at_rest = np.clip(0.0, self.input_lower, self.input_upper)
        given = {} if initial_input is None else initial_input
        earlier = self.whole_inputs("initial_input", inputs.flatten("initial_input", given, default=at_rest))
        past = read_past(past_inputs, inputs, earlier, int(dead_time.delays.max()) + 1)
        past = read_only(self.whole_inputs("past_inputs", past))
        self.initial_input = past[-1]
        self.initial_transit = read_only(past[-dead_time.lags, dead_time.entries])
        self.initial_acting = read_only(past[-1 - dead_time.delays, np.arange(inputs.size)])

    def _set_rows(self, rows: list[Row], symbols: ProblemSymbols) -> None:
        margins = [row.left - row.right for row in rows]
        offsets = [0 if symbols.involves_input(margin) else 1 for margin in margins]
        self.rows = tuple(row.name for row in rows)
        self.groups = tuple(row.group for row in rows)
        self.row_function = closed_function("constraints", symbols.arguments, concatenated(margins))
        self.offsets = read_only(np.array(offsets, dtype=int))
        enforced = np.empty((len(rows), self.horizon), dtype=bool)
        for index, row in enumerate(rows):
            enforced[index] = row.options.enforced(row.name, self.horizon, offsets[index])
        self.enforced = read_only(enforced)
        self.watched = read_only(np.zeros_like(enforced))
        self.influence = Influence(self.model.dynamics, self.model.dead_time, self.row_function, self.offsets)
        self.controllable = read_only(np.logical_or.accumulate(self.influence.of_input(self.horizon), axis=1))
        self.lags = read_only(self.controllable.argmax(axis=1))
        self.reach = read_only(self.lags + self.offsets)
        self.penalties = read_only(np.array([row.options.soft or np.inf for row in rows]))
        self.limits = FrozenDict(plain_limits(rows, symbols.quantities))
        self.tolerance_given = read_only(np.array([row.options.tolerance is not None for row in rows], bool))
        self.tolerances = read_only(tolerances(rows, symbols.arguments, self.parameters_at(0, 1)[0]))
        self.own_tolerances = read_only(self.tolerances * self.tolerance_given)

    def __repr__(self) -> str:
        return f"ControlProblem({self.model!r}, horizon={self.horizon}, rows={list(self.rows)})"

    def _how_to_change(self, name: str) -> str:
        if name in ("model", "horizon", *self.arguments):
            return f"problem.replace({name}=...) gives a changed copy"
        return "problem.replace(...) gives a copy with other arguments"

    def replace(self, **changes: object) -> "ControlProblem":
        """A copy with other arguments. To add a constraint: `constraints={**problem.constraints, name: ...}`.

        Args:
            **changes: Any arguments of `ControlProblem`.

        Raises:
            ValueError: If a name is none of them.
        """
        arguments = {"model": self.model, "horizon": self.horizon, **self.arguments}
        known_names("replace", changes, arguments)
        arguments.update(changes)
        return ControlProblem(**arguments)

    def with_imported_profiles(self, profiles: Mapping[str, Profile]) -> "ControlProblem":
        """A copy that also follows the profiles that an adapter read from another tool's design.

        None of them is called here, since they may read a sensor. The problem's own profiles come first.

        Args:
            profiles: By parameter name, a function of time or a (step, size) array.
        """
        known_names("profiles", profiles, self.model.parameters)
        merged = snapshot({**profiles, **self.profiles})
        return self._with(
            profiles=merged,
            imported_profiles=frozenset(profiles),
            arguments=FrozenDict(self.arguments, profiles=merged),
        )

    def with_round_off(self, round_off: Mapping[str, float]) -> "ControlProblem":
        """A copy with other default tolerances, for an adapter whose solver meets limits less closely.

        Args:
            round_off: By row or constraint name, the overshoot that is round-off. A row whose constraint
                has a `tolerance` keeps that.
        """
        self._check_row_names("round_off", round_off)
        changed = self.tolerances.copy()
        for index, name in self._names_for_rows(round_off).items():
            if not self.tolerance_given[index]:
                changed[index] = round_off[name]
        return self._with(tolerances=read_only(changed))

    def with_watched(self, watched: Mask) -> "ControlProblem":
        """A copy whose certificates also show entries that are not enforced, for an adapter.

        Args:
            watched: (row, H), those entries.
        """
        return self._with(watched=read_only(watched & ~self.enforced))

    def _with(self, **attributes: object) -> "ControlProblem":
        problem = copy.copy(self)
        vars(problem).update(attributes, _compiled=Compiled())
        return problem

    def compiled(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """What `build` makes for this problem, built once. Threads that share the problem share it.

        Args:
            key: Names the result, together with all that it depends on besides the problem.
            build: Makes the result, while it holds the lock on symbolic work.
        """
        return self._compiled.get(key, build)

    def parameters_at(
        self, step: int, length: int | None = None, overrides: Parameters | None = None
    ) -> Array:
        """The known parameters from a step on, (length, np).

        Args:
            step: The first step, on the clock that the profiles follow.
            length: How many steps. By default H + 1.
            overrides: By name, values in place of the profiles: a number, an array that starts at `step`, or
                a function of time.

        Raises:
            ValueError: If an override has an unknown name or is too short, or a value is not finite.
        """
        model = self.model
        known = self._nominal_steps.copy() if length is None else model.nominal[None].repeat(length, axis=0)
        if not self.profiles and overrides is None:
            return known
        length = len(known)
        steps = np.arange(step, step + length)
        overrides = {} if overrides is None else _named("parameters", overrides, model.parameters)
        for name, profile in self.profiles.items():
            if name not in overrides:
                look_up(f"profiles[{name!r}]", profile, steps, model.dt, known[:, model.parameters[name]])
        for name, value in model.parameters.flat_profiles("parameters", overrides).items():
            argument = f"parameters[{name!r}]"
            target = known[:, model.parameters[name]]
            profile = as_profile(argument, value, target.shape[1])
            if not callable(profile) and 1 < len(profile) < length - 1:
                raise ValueError(f"{argument} must cover the {length - 1} steps ahead, got {len(profile)}")
            look_up(argument, profile, steps if callable(profile) else steps - step, model.dt, target)
        return known

    def by_row(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """The values by row name. Rows that have none are left out.

        Args:
            values: By row or constraint name. A row's own name comes first.
        """
        return {self.rows[index]: values[name] for index, name in self._names_for_rows(values).items()}

    def _names_for_rows(self, names: Collection[str]) -> dict[int, str]:
        """By row index, the one of `names` that stands for it: its own, or else its constraint's."""
        found = {}
        for index, row in enumerate(self.rows):
            name = row if row in names else self.groups[index]
            if name in names:
                found[index] = name
        return found

    def _check_row_names(self, argument: str, names: Collection[str]) -> None:
        known_names(argument, names, dict.fromkeys(self.rows + self.groups))

    def whole_inputs(self, argument: str, inputs: Array) -> Array:
        """Inputs that come from elsewhere, without round-off in those that are integers.

        Args:
            argument: What they are, for the error.
            inputs: (..., nu).

        Raises:
            ValueError: If an integer input has a fraction.
        """
        model = self.model
        return checked_whole(argument, inputs, model.integer_mask, model.inputs) if model.integer else inputs

    def backoff_array(self, backoff: Values | None) -> Array:
        """A back-off as a new (row, H) array.

        Args:
            backoff: None, such an array, or by row or constraint name a number or one for each step.

        Raises:
            ValueError: If a name is unknown, a shape does not fit, or a value is not finite.
        """
        array = np.zeros(self.enforced.shape)
        if backoff is None:
            return array
        if isinstance(backoff, Mapping):
            self._check_row_names("backoff", backoff)
            for index, name in self._names_for_rows(backoff).items():
                argument = f"backoff[{name!r}]"
                array[index] = spread(argument, finite_array(argument, backoff[name]), self.horizon)
        else:
            given = finite_array("backoff", backoff)
            if given.shape != array.shape:
                raise ValueError(f"backoff must have shape (row, horizon) = {array.shape}, got {given.shape}")
            array[:] = given
        return array

    def margins(
        self,
        x: Values,
        u: Values,
        x_next: Values,
        p: Values | None = None,
        p_next: Values | None = None,
        last_input: Values | None = None,
        acting_input: Values | None = None,
    ) -> Array:
        """The margins of one transition, (row,) or (row, n). One that is not finite becomes +inf.

        Args:
            x: The state at its start: (nx,), (nx, n) for n samples, or a mapping by name.
            u: The commanded input, likewise.
            x_next: The state at its end, where the rows on states alone are read.
            p: The parameters at its start. By default the nominal ones.
            p_next: The parameters at its end. By default `p`.
            last_input: The input of the step before. By default `initial_input`.
            acting_input: Under dead time, the input that acts in this step. Outputs and algebraic variables use it.

        Raises:
            ValueError: If `acting_input` is needed and missing.
        """
        previous = self.initial_input if last_input is None else last_input
        end = self.model.batch(x_next, previous, p if p_next is None else p_next)
        start = self.model.batch(x, u, p)
        margins = self._compiled.get("margins", self._tapes.margins)(
            *start, *end, self._arriving(acting_input)
        )
        return np.where(np.isfinite(margins), margins, np.inf)

    def stage_cost(
        self,
        x: Values,
        u: Values,
        p: Values | None = None,
        last_input: Values | None = None,
        acting_input: Values | None = None,
    ) -> Array:
        """The cost of one step, as a number or (n,). Input rates are part of it, and soft penalties are not.

        Args:
            x: As in `margins`.
            u: As in `margins`.
            p: As in `margins`.
            last_input: As in `margins`.
            acting_input: As in `margins`.
        """
        _, previous, _ = self.model.batch(x, self.initial_input if last_input is None else last_input, p)
        cost = self._compiled.get("stage cost", self._tapes.stage_cost)
        return cost(*self.model.batch(x, u, p), previous, self._arriving(acting_input))[0]

    def terminal_cost(self, x: Values, p: Values | None = None, in_transit: ArrayLike | None = None) -> Array:
        """The cost of the last state, as a number or (n,).

        Args:
            x: As in `margins`.
            p: As in `margins`.
            in_transit: As `Plan.in_transit`, or with a column for each sample. Only a `Riccati` cost uses it.
                By default `initial_transit`.

        Raises:
            ValueError: If a shape does not fit.
        """
        waiting = self.initial_transit if in_transit is None else as_array("in_transit", in_transit)
        if waiting.shape[:1] != self.initial_transit.shape:
            raise ValueError(f"in_transit must have {len(self.initial_transit)} entries, got {waiting.shape}")
        point = self.model.batch(x, self.initial_input, p)
        return self._compiled.get("terminal cost", self._tapes.terminal_cost)(*point, waiting)[0]

    def _arriving(self, acting_input: Values | None) -> Array:
        """The delayed entries of the input that acts."""
        delayed = self.model.dead_time.delayed
        if acting_input is not None and len(delayed):
            return self.model.batch(np.zeros(self.model.nx), acting_input)[1][delayed]
        if self._uses_acting:
            raise ValueError("this problem's outputs depend on a delayed input: pass acting_input=")
        return self.initial_acting[delayed]

    def transition_margins(self, program: Program, start: list[ca.SX], x_next: ca.SX, p_next: ca.SX) -> ca.SX:
        """`margins` in symbols, for solvers.

        Args:
            program: Takes the loop that finds the algebraic variables at the end.
            start: (x, u, p, z, earlier inputs).
            x_next: The state at the end.
            p_next: The parameters at the end.
        """
        return self._tapes.transition_margins(program, start, x_next, p_next)

    @property
    def _tapes(self) -> ProblemTapes:
        return ProblemTapes(
            self.model, self.stage_function, self.terminal_function, self.row_function, self.offsets
        )


def _input_bounds(model: Model, bounds: Mapping[str, Bounds]) -> tuple[Array, Array]:
    inputs = model.inputs
    lower = np.full(inputs.size, -np.inf)
    upper = np.full(inputs.size, np.inf)
    for name, pair in bounds.items():
        place = inputs[name]
        lower[place], upper[place] = interval(f"input_bounds[{name!r}]", pair, inputs.width(name))
    lower, upper = whole_bounds(lower, upper, model.integer_mask, inputs)
    return read_only(lower), read_only(upper)


def _named(argument: str, value: Mapping[str, Value] | None, known: Collection[str]) -> dict[str, Value]:
    named = by_name(argument, value)
    known_names(argument, named, known)
    return named
