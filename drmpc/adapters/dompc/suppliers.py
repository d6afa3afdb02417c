"""Where a design's known parameters come from: functions of time, or functions of the running controller."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc import notes
from drmpc.adapters.dompc.following import Follower, History
from drmpc.adapters.dompc.forecasts import read_forecast
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.isolation import Builder
from drmpc.adapters.dompc.nlp import Nlp
from drmpc.adapters.dompc.solution import NlpSolution
from drmpc.adapters.dompc.stand_in import Step
from drmpc.control import Plan, Status

if TYPE_CHECKING:
    from do_mpc.controller import MPC


class Supplied(NamedTuple):
    """What `tvp_fun` and `p_fun` give at one step."""

    tvp: Array  # (H + 1, n_tvp)
    p: Array  # (combination, n_p)
    history: History | None = None


class ByClock:
    """Functions of time.

    Attributes:
        forecasts: The two functions, under "tvp" and "p".
        nominal: The first values of tvp and p.
    """

    def __init__(self, mpc: "MPC", nlp: Nlp, builder: Builder | None) -> None:
        latest = flat(mpc.opt_p_num)
        self.forecasts = {
            "tvp": read_forecast(mpc, "tvp_fun", latest[nlp.tvp], builder),
            "p": read_forecast(mpc, "p_fun", latest[nlp.p], builder),
        }
        self.nominal = np.concatenate([forecast.first[0] for forecast in self.forecasts.values()])

    def at(self, step: int, before: Array, previous: Plan | None) -> Supplied:
        return Supplied(self.forecasts["tvp"].at(step), self.forecasts["p"].at(step))


class ByHistory:
    """Functions that read the running controller. An episode's history travels on its plans.

    Attributes:
        follower: Calls them.
        nominal: The first values of tvp and p.
    """

    def __init__(self, mpc: "MPC", nlp: Nlp) -> None:
        self.follower = Follower(mpc, nlp)
        self.nominal = self.follower.start().present

    def at(self, step: int, before: Array, previous: Plan | None) -> Supplied:
        history = self.follower.start() if previous is None else self._after(previous, before)
        return Supplied(history.values["tvp_fun"].copy(), history.values["p_fun"].copy(), history)

    def _after(self, previous: Plan, applied: Array) -> History:
        plan = notes.original(previous)
        history = plan.memory
        if (
            not isinstance(history, History)
            or history.given is None
            or len(history.past.rows) != previous.step
        ):
            raise ValueError(
                "the design's tvp_fun or p_fun reads the running controller, so previous must be the design's own "
                "plan of the step before. To apply another input, pass that plan's applied(u)"
            )
        solution = plan.warm_start if isinstance(plan.warm_start, NlpSolution) else None
        u = plan.u if plan.solved else applied
        step = Step(history.given, solution, u, applied, success=previous.status is Status.SOLVED)
        return self.follower.after(history, step)
