"""What is measured, and with which noise."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from drmpc._shared.checks import known_names, number
from drmpc._shared.types import Array
from drmpc.modeling import Model, Uncertainty
from drmpc.modeling.expressions.layout import Layout, by_name


class Sensor:
    """`measure` maps states and outputs to their noise: a standard deviation, or any per-step source."""

    def __init__(self, model: Model, measure: Mapping[str, Any]) -> None:
        measure = by_name("measure", measure)
        if not measure:
            raise ValueError("measure must name at least one state or output")
        layouts = {
            name: layout for layout in (model.states, model.outputs, model.algebraic) for name in layout
        }
        known_names("measure", measure, layouts)
        self.model = model
        self.layout = Layout("measure", {name: layouts[name].width(name) for name in measure})
        self.noise = Uncertainty(
            per_step={name: self._source(name, given) for name, given in measure.items()}
        )
        # Uncertainty draws a model's parameters, so the noise gets a model of its own.
        self._carrier = Model.discrete(
            lambda v: {" x": v[" x"]},
            states=[" x"],
            inputs=[" u"],
            parameters={name: np.zeros(self.layout.width(name)) for name in measure},
        )

    def _source(self, name: str, given: Any) -> Any:
        if not isinstance(given, Real):
            return given
        spread, width = number(f"measure[{name!r}]", given, least=0), self.layout.width(name)
        return lambda rng, count: spread * rng.standard_normal((count, width))

    def draw(self, count: int, steps: int, rng: Any) -> Array:
        """The noise, (step, measured, count)."""
        return self.noise.draw(self._carrier, count, steps, rng).per_step

    def read(self, x: Array, u: Array, p: Array) -> Array:
        """The measured quantities without noise, (measured, n). `u` is the input still in force."""
        values = {name: x[place] for name, place in self.model.states.items()}
        if any(name not in values for name in self.layout):
            values |= self.model.observe(x, u, p)
        return np.concatenate([values[name] for name in self.layout])

    def named(self, y: Array) -> dict[str, Array]:
        """One reading by name."""
        return {name: y[place].copy() for name, place in self.layout.items()}
