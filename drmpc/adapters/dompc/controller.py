"""A do-mpc MPC behind the `Controller` protocol."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from drmpc._shared.types import Array, Parameters, Values
from drmpc.adapters.dompc import listing, notes
from drmpc.adapters.dompc.forecasts import Forecast
from drmpc.adapters.dompc.limits import Limit
from drmpc.adapters.dompc.model import built, flat
from drmpc.adapters.dompc.nlp import Nlp, NlpSolution, check_supported
from drmpc.adapters.dompc.reader import ACCURACY, Additions, DesignReader
from drmpc.control import BaseController, Plan, Status
from drmpc.control.plan import clock
from drmpc.modeling import Uncertainty
from drmpc.modeling.expressions.layout import by_name


def from_do_mpc(
    mpc: Any,
    *,
    noise: Iterable[str] = (),
    limits: Mapping[str, Any] | None = None,
    constraints: Mapping[str, Any] | None = None,
    tolerances: Mapping[str, Any] | None = None,
    profiles: Mapping[str, Any] | None = None,
    algebraic: Mapping[str, Any] | None = None,
    accuracy: float = ACCURACY,
) -> "DoMPCController":
    """A controller from a do-mpc `MPC`, or from a function that builds one. Print it to see its constraints.

    The design is read once, and the user's object is never changed. Bounds are named `<state>_lower` and
    `<state>_upper`, and `nl_cons` keep their names.

    `noise` names states that get a parameter `<state>_noise`, added to their right-hand side. `limits` gives
    the real limit by name, where the design has none or already keeps a distance. `constraints` adds others,
    as in `ControlProblem`; they are certified but cannot be tightened. `tolerances` gives the overshoot that
    counts as none. `profiles` replaces values of `tvp_fun` and `p_fun`. `algebraic` has guesses for the
    algebraic variables, and `accuracy` is that of each step of the rollouts.
    """
    return DoMPCController(
        mpc, Additions(noise, limits, constraints, tolerances, profiles, algebraic, accuracy)
    )


class DoMPCController(BaseController):
    """See `from_do_mpc`. Without a back-off, its inputs are those of `make_step`, bit for bit."""

    def __init__(self, mpc: Any, additions: Additions) -> None:
        self._recipe = (mpc, additions) if callable(mpc) else None
        check_supported(mpc := built(mpc))
        program, last = Nlp(mpc), flat(mpc.opt_p_num)
        self._tvp = Forecast(mpc, "tvp_fun", last[program.tvp])
        self._p = Forecast(mpc, "p_fun", last[program.p])
        self.design = DesignReader(mpc, program, np.r_[self._tvp.first[0], self._p.first[0]], additions)
        self.problem = self.design.problem
        self._overriding = copy(self.problem)  # It has only the profiles that the user gave.
        self._attach_profiles()

    def _attach_profiles(self) -> None:
        """Profiles are set afterwards because a new problem would call them ahead of their time."""
        profiles = {
            name: schedule.profile(place)
            for schedule, kind in ((self._tvp, "tvp"), (self._p, "p"))
            for name, place in self.design.variables.layouts[kind].items()
            if not schedule.constant
        }
        self.problem.imported_profiles = frozenset(profiles)
        self.problem.profiles = profiles | self.problem.profiles
        self.problem.arguments = self.problem.arguments | {"profiles": self.problem.profiles}

    @property
    def constraints(self) -> dict[str, Limit]:
        """The limits that were found, each with the steps at which it is `enforced` and `judged`."""
        return {limit.name: limit for limit in self.design.limits}

    @property
    def combinations(self) -> Uncertainty:
        """The parameter values of the design's scenario tree, one recorded row for each combination."""
        values, layout = self._p.at(0), self.design.variables.layouts["p"]
        return Uncertainty(constant={name: values[:, place] for name, place in layout.items()})

    def forecast(self, step: int) -> Array:
        """What `tvp_fun` gives at this step, (H + 1, n_tvp)."""
        return self._tvp.at(step).copy()

    def plan(
        self,
        x: Any,
        *,
        previous: Plan | None = None,
        parameters: Mapping[str, Any] | None = None,
        backoff: Any = None,
        guess: Plan | None = None,
    ) -> Plan:
        """Solve the design's own program. `guess` is an earlier plan of this step to start from."""
        problem, program = self.problem, self.design.program
        x = x.master if hasattr(x, "master") else x  # A structure of do-mpc's, such as mpc.x0
        x, (step, before) = problem.model.states.flatten("x", x), clock(problem, previous)
        given, known = self._parameters(x, before, step, by_name("parameters", parameters))
        backoff = problem.backoff_array(backoff)
        lower, upper = self.design.bounds(backoff)
        if (lower > upper).any():
            fields: dict[str, Any] = {
                "known": known,
                "backoff": backoff,
                "message": self._crossed(lower, upper),
            }
            return Plan.create(problem, x, None, Status.INFEASIBLE, previous=previous, **fields)
        starts = (plan.warm_start for plan in (guess, previous) if plan is not None)
        start = next((s for s in starts if isinstance(s, NlpSolution) and self._fits(s)), None)
        solution = program.solve(given, lower, upper, start)
        return self.design.plan(solution, known, previous=previous, backoff=backoff, annotate=self._annotate)

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        return self.plan(x, previous=previous, parameters=parameters, backoff=backoff, guess=guess)

    def _fits(self, solution: NlpSolution) -> bool:
        return sum(map(len, solution.multipliers.values())) == len(self.design.program.lower)

    def _parameters(
        self, x: Array, before: Array, step: int, overrides: dict[str, Any]
    ) -> tuple[Array, Array]:
        """The program's parameter vector, and the (H + 1, np) known values."""
        design, program, model = self.design, self.design.program, self.problem.model
        given = program.given(x, before, self._tvp.at(step), self._p.at(step))
        known, replaced = design.known(given), self._overriding.parameters_at(step, overrides=overrides)
        for name in (*self._overriding.profiles, *overrides):
            known[:, model.parameters[name]] = values = replaced[:, model.parameters[name]]
            if place := design.variables.layouts["p"].get(name):
                if (values != values[0]).any():
                    raise ValueError(f"do-mpc holds {name!r} constant over the horizon; give it one value")
                given[program.p[:, place]] = values[0]
        given[program.tvp] = known[:, design.tvp]
        return given, known

    def _crossed(self, lower: Array, upper: Array) -> str:
        for limit in self.design.limits:
            for step, places in limit.places.items():
                if (gap := (lower - upper)[places].max(initial=0) * limit.scale) > 0:
                    return (
                        f"the back-off takes {limit.name!r} and its opposite {gap:.3g} across at step {step}"
                    )
        return "a lower bound of the design is above its upper bound"

    def discretisation(self, plan: Plan) -> dict[str, Array]:
        """By constraint and step, how far the design's prediction is too hopeful with no uncertainty."""
        return dict(zip(self.problem.rows, self.design.discretisation(plan), strict=True))

    def _annotate(self, plans: Sequence[Plan], steps: int | None) -> list[str]:
        return notes.notes(self.design, plans, steps)

    def backoff_code(self, backoff: Any) -> str:
        """Lines for the user's own script that have the effect of `plan(x, backoff=backoff)`."""
        return listing.code(self.design, self.problem.backoff_array(backoff))

    def __getstate__(self) -> dict[str, Any]:
        if self._recipe and not (self._tvp.copyable and self._p.copyable):
            return {"_recipe": self._recipe}
        return self.__dict__ | {"_recipe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rebuilt = DoMPCController(*state["_recipe"]).__dict__ if state["_recipe"] else {}
        self.__dict__.update(rebuilt | state)

    def __repr__(self) -> str:
        program = self.design.program
        paths = f", {program.counts[-1]} scenarios" if program.counts[-1] > 1 else ""
        scope = "first-step" if program.has_recourse else "plan"
        title = f"do-mpc design: horizon {program.horizon}{paths}, certified on {scope} risk"
        return "\n".join(
            [title, listing.table(self.design.limits, self.problem), *notes.caveats(self.design)]
        )
