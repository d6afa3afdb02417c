"""A problem's costs and constraints as CasADi expressions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter

import casadi as ca
import numpy as np

from drmpc._shared.checks import finite_array
from drmpc.modeling.constraints import Constraint, Row, flatten
from drmpc.modeling.expressions.layout import interval, spread
from drmpc.modeling.expressions.symbols import (
    Quantities,
    UserFunction,
    call,
    closed_function,
    column,
    depends,
    split,
)
from drmpc.modeling.lqr import Riccati, riccati_cost
from drmpc.modeling.model import Model


@dataclass(frozen=True)
class CarriedCost:
    """The terminal cost of another problem. Like a `Riccati`, it may price the inputs in transit.

    Attributes:
        function: Takes `v` and the earlier inputs.
    """

    function: Callable[[Quantities, ca.SX], ca.SX]


class ProblemSymbols:
    """The symbols of one step, on which a user's costs and constraints are called.

    Attributes:
        arguments: (x, u, p, z, earlier inputs), which each of the problem's CasADi functions takes.
        previous: The first of the earlier inputs: those of the step before.
        in_transit: The others, which a dead time holds back.
        quantities: The model's quantities by name, as expressions in them.
    """

    def __init__(self, model: Model) -> None:
        x, u, p, z = model.symbols()
        self.previous = ca.SX.sym("previous", model.nu)
        self.in_transit = ca.SX.sym("in_transit", model.dead_time.size)
        earlier = ca.vertcat(self.previous, self.in_transit)
        self.arguments = [x, u, p, z, earlier]
        acting = model.dead_time.acting(self.in_transit, u)
        self.quantities = model.quantities(x, acting, p, z) | split(model.inputs, u)
        self._model = model
        self._previous_inputs = split(model.inputs, self.previous)
        self._values = self.quantities | {"previous": Quantities(self._previous_inputs)}
        set_by_inputs = [z[index] for index in np.flatnonzero(model.dynamics.algebraic_inputs)]
        self._inputs = ca.vertcat(u, earlier, *set_by_inputs)

    def involves_input(self, expression: ca.SX) -> bool:
        """Whether it needs an input, and so has no value at the last step."""
        return depends(expression, self._inputs)

    def stage_function(self, cost: UserFunction | None, rate_costs: Mapping[str, object]) -> ca.Function:
        """cost(v) + Σ weight × (input - previous input)²."""
        stage = self._cost("stage_cost", cost)
        for name, weight in rate_costs.items():
            argument = f"input_rate_costs[{name!r}]"
            weights = spread(argument, finite_array(argument, weight), self._model.inputs.width(name))
            if (weights < 0).any():
                raise ValueError(f"{argument} must not be negative, got {weight}")
            stage = stage + ca.dot(ca.SX(weights), self._change(name) ** 2)
        return closed_function("stage_cost", self.arguments, stage)

    def terminal_function(
        self, cost: UserFunction | Riccati | CarriedCost | None, stage: ca.Function
    ) -> ca.Function:
        """The terminal cost. A `Riccati` takes its weights from the `stage` function."""
        if isinstance(cost, Riccati):
            terminal = riccati_cost(cost, self._model, stage, self.arguments, self._values)
            return closed_function("terminal_cost", self.arguments, terminal)
        if isinstance(cost, CarriedCost):
            terminal = cost.function(Quantities(self._values), self.arguments[-1])
            return closed_function("terminal_cost", self.arguments, terminal)
        terminal = self._cost("terminal_cost", cost)
        if self.involves_input(terminal):
            raise ValueError(
                "terminal_cost involves an input, but the last step has none; move it to stage_cost"
            )
        return closed_function("terminal_cost", self.arguments, terminal)

    def rows(
        self,
        constraints: Mapping[str, Constraint | UserFunction],
        state_bounds: Mapping[str, object],
        rate_bounds: Mapping[str, object],
    ) -> list[Row]:
        """The scalar rows of all three, in this order."""
        rows: list[Row] = []
        for name, constraint in constraints.items():
            rows += flatten(name, constraint, self._values)
        for name, bounds in state_bounds.items():
            rows += _bound_rows(f"state_bounds[{name!r}]", name, self.quantities[name], bounds)
        for name, bounds in rate_bounds.items():
            rows += _bound_rows(f"input_rate_bounds[{name!r}]", f"{name}_rate", self._change(name), bounds)
        names = [row.name for row in rows]
        if len(set(names)) < len(names):
            raise ValueError(f"two constraints are both named {max(names, key=names.count)!r}; rename one")
        return rows

    def _cost(self, argument: str, function: UserFunction | None) -> ca.SX:
        if function is None:
            return ca.SX(0)
        return column(argument, call(argument, function, self._values), 1)

    def _change(self, name: str) -> ca.SX:
        return self.quantities[name] - self._previous_inputs[name]


def _bound_rows(argument: str, name: str, value: ca.SX, bounds: object) -> list[Row]:
    lower, upper = interval(argument, bounds, value.numel())
    constraint = Constraint(attrgetter("value"), lower=lower, upper=upper)
    return list(flatten(name, constraint, {"value": value}))
