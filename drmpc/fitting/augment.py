"""The user's problem with the fitted process in its model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import casadi as ca

from drmpc.fitting.process.process import Process, innovation_name
from drmpc.fitting.process.signals import CLOCK, Kind, State
from drmpc.fitting.rows import ending_constraints
from drmpc.fitting.sources.source import Source
from drmpc.modeling import ControlProblem, Model
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.expressions.symbols import Quantities, UserFunction, concatenated, split
from drmpc.modeling.problem_symbols import CarriedCost


class _Own(NamedTuple):
    """The arguments of the user's own model."""

    x: ca.SX
    u: ca.SX
    p: ca.SX
    z: ca.SX


@dataclass(frozen=True, eq=False)
class Augmentation:
    """Builds the model's and the problem's functions of `v` from the user's own.

    Attributes:
        source: Ties the process to the user's model.
        process: What is added.
        first_step: The clock's count at step 0 of the problem.
    """

    source: Source
    process: Process
    first_step: float

    def problem(self, own: ControlProblem) -> ControlProblem:
        """The same costs, constraints and options, on the model with the added states."""
        constraints = dict(own.constraints)
        state_bounds = dict(own.arguments["state_bounds"])
        for name, constraint in ending_constraints(own, self.source.replaced).items():
            constraints[name] = replace(constraint, function=partial(self._at_end, constraint.function))
            state_bounds.pop(name, None)
        profiles = {name: one for name, one in own.profiles.items() if name not in self.source.replaced}
        imported = {name: profiles.pop(name) for name in own.imported_profiles if name in profiles}
        if self.process.periods:
            profiles[CLOCK] = self._clock
        problem = own.replace(
            model=self.model(),
            terminal_cost=CarriedCost(partial(self._terminal_cost, own.terminal_function)),
            constraints=constraints,
            state_bounds=state_bounds,
            profiles=profiles,
        )
        problem = problem.with_round_off(dict(zip(own.rows, own.tolerances.tolist(), strict=True)))
        problem = problem.with_watched(own.watched[[own.rows.index(row) for row in problem.rows]])
        return problem.with_imported_profiles(imported) if imported else problem

    def model(self) -> Model:
        own = self.source.model
        replaced = self.source.replaced
        parameters = {
            name: own.nominal[place] for name, place in own.parameters.items() if name not in replaced
        }
        added = {
            label: self.process.means[label]
            for label in self.process.known
            if label not in own.parameters.labels
        }
        added |= dict.fromkeys(map(innovation_name, self.process.channels), 0.0)
        if self.process.periods:
            added[CLOCK] = self.first_step
        states = dict.fromkeys((state.name for state in self.process.states), 1)
        layouts = (own.states, own.inputs, own.parameters, own.algebraic, own.outputs)
        if taken := [name for name in (*added, *states) if any(name in layout for layout in layouts)]:
            raise ValueError(
                f"the fit adds {taken}, which the model has already. Fit the plant's own problem, or rename them"
            )

        outputs: dict[str, UserFunction] = {name: partial(self._disturbance, name) for name in replaced}
        outputs |= {name: partial(self._output, name) for name in own.outputs}
        model = Model(
            self._equations,
            states=own.states.widths() | states,
            inputs=own.inputs.widths(),
            parameters={**parameters, **added},
            algebraic={name: own.dynamics.guess[place] for name, place in own.algebraic.items()},
            outputs=outputs,
            dt=own.dt,
            method="auto" if own.method == "exact" else own.method,
            substeps=None if own.refines or own.integrator is None else own.substeps,
            accuracy=own.accuracy,
            integer=own.integer,
            delay=own.delay,
            units=own.units,
            increment=None if own.method == "discrete" else self._increment,
        )
        for kind in ("states", "inputs", "parameters", "algebraic"):  # Those of another tool may be matrices.
            vars(model)[kind] = vars(model)[kind].with_matrices(vars(own)[kind].matrices)
        return model

    def _clock(self, time: float) -> float:
        return self.first_step + round(time / self.source.model.dt)

    def _step(self, v: Quantities) -> tuple[dict[str, ca.SX], dict[str, ca.SX]]:
        """The series' values by label, and the next added states by name."""
        own = self.source.model.parameters
        signals = dict(vars(v))
        for name, place in own.items():
            if name not in self.source.replaced:
                signals.update(zip(own.labels[place], ca.vertsplit(v[name]), strict=True))
        return self.process.step(signals)

    def _last(self, v: Quantities) -> ca.SX:
        """The series' values in the step that has just ended, or 0 if no state holds them."""
        if not self.process.keeps_last:
            return ca.SX.zeros(len(self.source.labels))
        means = self.process.means
        return concatenated(v[State(label, Kind.LAG, 1).name] + means[label] for label in self.source.labels)

    def _own(self, v: Quantities, *, at_end: bool = False) -> _Own:
        """With the disturbances of the step that begins, or with those of the one that has ended."""
        model = self.source.model
        values = vars(v)
        if at_end and self.process.keeps_last and self.source.replaced:
            widths = {name: model.parameters.width(name) for name in self.source.replaced}
            values = values | split(Layout("names", widths), self._last(v))
        layouts = (model.states, model.inputs, model.parameters, model.algebraic)
        return _Own(*(concatenated(values[name] for name in layout) for layout in layouts))

    def _disturbance(self, name: str, v: Quantities) -> ca.SX:
        parameters = self.source.model.parameters
        values, _ = self._step(v)
        return concatenated(values[label] for label in parameters.labels[parameters[name]])

    def _output(self, name: str, v: Quantities) -> ca.SX:
        own = self._own(v)
        return (self.source.model.quantities(*own) | self.source.readings(own.x, own.p, self._last(v)))[name]

    def _equations(self, v: Quantities) -> dict[str, ca.SX]:
        model = self.source.model
        own = self._own(v)
        own = own._replace(x=own.x + self.source.offset(self._last(v)))
        residuals = split(model.algebraic, model.dynamics.g(*own))
        if model.method != "discrete":
            at_rest = {state.name: ca.SX(0) for state in self.process.states}
            return split(model.states, model.dynamics.f(*own)) | at_rest | residuals
        values, following = self._step(v)
        x_next = model.dynamics.f(*own) + self.source.correction(concatenated(values.values()))
        return split(model.states, x_next) | following | residuals

    def _increment(self, v: Quantities) -> dict[str, ca.SX]:
        """The rates act on the state plus its offset, so that is added at the end too."""
        values, following = self._step(v)
        change = self.source.offset(self._last(v)) + self.source.correction(concatenated(values.values()))
        return split(self.source.model.states, change) | {
            name: one - v[name] for name, one in following.items()
        }

    def _at_end(self, function: UserFunction, v: Quantities) -> object:
        return function(Quantities(vars(v) | self.source.model.quantities(*self._own(v, at_end=True))))

    def _terminal_cost(self, function: ca.Function, v: Quantities, earlier: ca.SX) -> ca.SX:
        return function(*self._own(v, at_end=True), earlier)
