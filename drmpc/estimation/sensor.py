"""What is measured, and with which noise."""

from collections.abc import Mapping
from numbers import Real

import numpy as np

from drmpc._shared.checks import known_names, number
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array
from drmpc.modeling import Model, Uncertainty
from drmpc.modeling.expressions.layout import Layout, by_name
from drmpc.modeling.samplers import is_normal

# The noise of each measured state or output: a standard deviation, or any per-step source of `Uncertainty`.
Measure = Mapping[str, object]


class Sensor(Frozen):
    """Reads some states and outputs of a model.

    Attributes:
        model: The model.
        layout: Where each measured quantity stands in a reading.
        noise: The noise of each, as `per_step` sources.
        is_normal: Whether all of it is known to be normal.
    """

    def __init__(self, model: Model, measure: Measure) -> None:
        measure = by_name("measure", measure)
        if not measure:
            raise ValueError("measure must name at least one state or output")
        layouts = (model.states, model.outputs, model.algebraic)
        widths = {name: layout.width(name) for layout in layouts for name in layout}
        known_names("measure", measure, widths)
        self.model = model
        self.layout = Layout("measure", {name: widths[name] for name in measure})
        self.noise = Uncertainty(
            per_step={name: _source(name, measure[name], widths[name]) for name in measure}
        )
        self.is_normal = all(isinstance(noise, Real) or is_normal(noise) for noise in measure.values())
        # Uncertainty draws a model's parameters, so the noise gets a model of its own. The spaces keep its
        # names apart from the user's.
        self._carrier = Model.discrete(
            lambda v: {" x": v[" x"]},
            states=[" x"],
            inputs=[" u"],
            parameters={name: np.zeros(widths[name]) for name in measure},
        )
        self._freeze()

    def draw(self, count: int, steps: int, rng: np.random.Generator | int) -> Array:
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


def _source(name: str, noise: object, width: int) -> object:
    """A standard deviation as a source of normal noise. Anything else is a source already."""
    if not isinstance(noise, Real):
        return noise
    deviation = number(f"measure[{name!r}]", noise, least=0)
    return lambda rng, count: deviation * rng.standard_normal((count, width))
