"""What a sample's margins pay for the error of a fitted mean and spread.

With both errors at their confidence limits m and s, an innovation w becomes (1 + s) w ± m, at all steps alike. A
sample is replayed with either sign, and pays the larger rise of each margin. The rises of several disturbances add.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.control import Plan
from drmpc.modeling import Draws, Model
from drmpc.modeling.fit_error import FitError

# A state's errors are rounded to the typical ones times a power of this, so that a few calibrations serve all states.
_RUNG = 1.2
_NOTE = (
    "Each sample's margins include what an error of the fitted mean and spread would add, at {:.3g} standard errors "
    "each. The figures are proven for the margins so raised. That the plant is within those errors is an "
    "approximation: it takes the fit's form to be about right, and later steps to err like the first."
)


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

    def limits(self, plan: Plan) -> Array:
        """m and s at the plan's first step. They are never under the typical ones, which its later steps will meet."""
        errors = self._error.at(plan.problem.model, plan.x, plan.parameters[0])
        typical = self._error.typical
        ratios = np.divide(errors, typical, out=np.ones_like(errors), where=errors > typical)
        return np.asarray(self.typical * _RUNG ** np.round(np.log(ratios) / np.log(_RUNG)))

    def rises(
        self, limits: Array, model: Model, draws: Draws, margins: Array, replay: Callable[[Draws], Array]
    ) -> Array:
        """What is added to the `margins`, which `replay` gives for these `draws`."""
        rises = np.zeros_like(margins)
        for name, (mean, spread) in zip(self._error.names, limits.T, strict=True):
            is_named = np.equal(draws.per_step_index, model.parameters[name].start)[:, None]
            highest = margins
            for shift in (mean, -mean):
                moved = np.where(is_named, (1 + spread) * draws.per_step + shift, draws.per_step)
                highest = np.maximum(highest, replay(replace(draws, per_step=moved)))
            rises += np.subtract(highest, margins, out=np.zeros_like(margins), where=np.isfinite(margins))
        return rises
