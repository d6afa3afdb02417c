"""What a sample's margins pay for the error of a fitted mean and spread.

With both errors at their confidence limits m and s, an innovation w becomes (1 + s) w ± m or w / (1 + s) ± m, at all
steps alike. A sample is replayed in all four ways, and pays the largest rise of each margin. The rises of several
disturbances add. So a margin that is linear in the innovations is, on every sample, at least that of any plant within
the limits. The narrower spread matters where disturbances offset each other.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.control import Plan
from drmpc.modeling import Draws, Model
from drmpc.modeling.fit_error import FitError

# A plan's errors are rounded up to the typical ones times a power of this, so that a few calibrations serve all plans.
_RUNG = 1.1
_ROUND_OFF = 1e-9  # In rungs. An error that is the same at every state stays on the lowest.
_NOTE = (
    "Each sample's margins include what an error of the fitted mean and spread would add, at {:.3g} standard errors "
    "each. The figures are proven for the margins so raised. That the plant is within those errors is an "
    "approximation: it takes the fit's form to be about right, and the plan's steps to err alike."
)


class Move(NamedTuple):
    """One way in which the fit may be off: each innovation w of the parameter `name` is `stretch` · w + `shift`."""

    name: str
    stretch: float
    shift: float

    def applied(self, model: Model, draws: Draws) -> Draws:
        is_named = np.equal(draws.per_step_index, model.parameters[self.name].start)[:, None]
        moved = self.stretch * draws.per_step + self.shift
        return replace(draws, per_step=np.where(is_named, moved, draws.per_step))


class FitAllowance:
    """Raises the margins of samples.

    Args:
        error: That of the fit.
        delta: The allowed chance of a false bound. For any one margin each error does harm on one side only, and
            the two share this chance.

    Attributes:
        typical: m and s at a typical state, (2, name).
        note: What a certificate says of it.
    """

    def __init__(self, error: FitError, delta: float) -> None:
        standard_errors = -scipy.special.ndtri(delta / 2)
        self._error = error
        self.typical: Array = standard_errors * error.typical
        self.note = _NOTE.format(standard_errors)

    def limits(self, plan: Plan, steps: int) -> Array:
        """The largest m and s over the plan's first `steps`. A surprise may lead to a typical state, so no less."""
        return self.limits_along(plan.problem.model, plan.x, plan.parameters[:steps])

    def limits_along(self, model: Model, x: Array, parameters: Array) -> Array:
        """Likewise from the state `x`, over the steps of the known `parameters`, (step, np)."""
        errors = self._error.along(model, x, parameters)
        typical = self._error.typical
        ratios = np.divide(errors, typical, out=np.ones_like(errors), where=errors > typical)
        return np.asarray(self.typical * _RUNG ** np.ceil(np.log(ratios) / np.log(_RUNG) - _ROUND_OFF))

    def moves(self, limits: Array) -> list[list[Move]]:
        """For each disturbance, the ways in which both its errors are at these `limits`."""
        return [
            [Move(name, *way) for way in product((1 + spread, 1 / (1 + spread)), {mean, -mean})]
            for name, (mean, spread) in zip(self._error.names, limits.T, strict=True)
        ]

    def rises(
        self, limits: Array, model: Model, draws: Draws, margins: Array, replay: Callable[[Draws], Array]
    ) -> Array:
        """What is added to the `margins`, which `replay` gives for these `draws`."""
        rises = np.zeros_like(margins)
        for moves in self.moves(limits):
            highest = margins
            for move in moves:
                highest = np.maximum(highest, replay(move.applied(model, draws)))
            rises += np.subtract(highest, margins, out=np.zeros_like(margins), where=np.isfinite(margins))
        return rises
