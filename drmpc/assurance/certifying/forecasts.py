"""Refuses a known value on a name that is also drawn. The draw would replace it, and the forecast be lost."""

import numpy as np

from drmpc.assurance.certifying.estimated import estimated_constants
from drmpc.control import Plan
from drmpc.modeling import ControlProblem, Draws, Uncertainty
from drmpc.modeling.drawn_names import WAY_FORWARD, check_not_drawn


def check_profiles(problem: ControlProblem, uncertainty: Uncertainty) -> None:
    """Refuse the problem's own profiles on drawn names."""
    own = set(problem.profiles) - problem.imported_profiles
    check_not_drawn("the problem's profiles", own, uncertainty)


def moved_parameters(plan: Plan) -> tuple[int, ...]:
    """The entries of the parameters whose known values are not the nominal ones at every step of a plan."""
    nominal = plan.problem.model.nominal
    if plan.parameters.tobytes() == nominal.tobytes() * len(plan.parameters):  # The usual case, found faster
        return ()
    return tuple(np.flatnonzero((plan.parameters != nominal).any(axis=0)).tolist())


def check_known_values(plan: Plan, uncertainty: Uncertainty, draws: Draws) -> None:
    """Refuse a plan that was made for other values of the drawn names than the model's nominal ones.

    A do-mpc design needs a forecast of every `_tvp`. Draws of one are then its true values, which is believable
    only while the forecast lies among them.
    """
    model = plan.problem.model
    if set(moved_parameters(plan)).isdisjoint(draws.constant_index + draws.per_step_index):
        return
    known = plan.parameters[: draws.steps]
    for name in (*uncertainty.constant, *uncertainty.per_step):
        place = model.parameters[name]
        if name in estimated_constants(plan) or (known[:, place] == model.nominal[place]).all():
            continue
        if name not in plan.problem.imported_profiles:
            check_not_drawn("the plan's known parameters", [name], uncertainty)
        if name in uncertainty.constant:
            continue  # The design's guess of a constant may well be wrong.
        for step, forecast in enumerate(known[:, place]):
            values = draws.parameters(known[step], step)[place]
            if np.any((forecast < values.min(axis=1)) | (forecast > values.max(axis=1))):
                raise ValueError(
                    f"the design forecasts {forecast} for {name!r} at step {plan.step + step}, outside all of its "
                    f"draws. A draw replaces the forecast, and is not added to it. {WAY_FORWARD}"
                )
