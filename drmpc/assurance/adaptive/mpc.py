"""A controller that backs off by what really happens."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from drmpc._shared import checks
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Json, Parameters, Values
from drmpc.assurance.adaptive import stored
from drmpc.assurance.adaptive.bookkeeper import Bookkeeper, after_gap
from drmpc.assurance.adaptive.feasible import BackoffSearch
from drmpc.assurance.bands import find_bands
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.certifying.requirement import by_row
from drmpc.assurance.wrapping import Covariance, Wrapping, unwrapped, with_error
from drmpc.control import BaseController, Controller, Plan, as_controller, clock
from drmpc.control.account import Account
from drmpc.modeling import ControlProblem
from drmpc.modeling.expressions.layout import by_name


class AdaptiveMPC(Wrapping):
    """Wraps any controller that takes a back-off, and sets that from the errors of its own predictions.

    It needs no distribution. Whatever the disturbances do, any T steps in a row hold at most

        max_risk × T + 18 + lag

    violations of a row, besides those that `plan.account` counts apart: at steps whose back-off the plant could not
    keep, and by errors that more than double in an alarm. The lag is 0 without dead time. This bounds a rate, and
    not the probability at each step. Margins are read from the states that `plan` is given and the known
    parameters, so with an estimated state it is the estimate's violations that are bounded.

    Args:
        controller: Anything with `problem` and a `plan` that takes `backoff`.
        max_risk: The share of steps that may violate; one for each row, or a mapping by constraint.

    Attributes:
        controller: What it wraps.
        max_risk: By row. One that is imposed only after its reach, as a terminal one is, has no account.

    Raises:
        TypeError: If `controller` cannot plan, or follows no back-off.
        ValueError: If no constraint is imposed at its reach, or `max_risk` leaves one out or is no probability.

    Example:
        >>> model = dr.Model.linear(A=1, B=1, E=1)  # x⁺ = x + u + w
        >>> problem = dr.ControlProblem(model, 3, stage_cost=lambda v: (v.x - 2) ** 2, state_bounds={"x": (None, 1)})
        >>> adaptive = dr.AdaptiveMPC(dr.ScenarioMPC(problem), max_risk=0.05)
        >>> x, plan = [0.0], None
        >>> for w in 0.1 * np.sin(np.arange(200) ** 2):
        ...     plan = adaptive.plan(x, previous=plan)
        ...     x = model.step(x, plan.u, [w])
        >>> row = plan.account["x_upper"]
        >>> print(row.steps, row.violations <= row.bound(), round(row.backoff, 1))
        199 True 0.1
    """

    def __init__(self, controller: Controller, max_risk: float | Mapping[str, float] = 0.05) -> None:
        inner = as_controller("controller", controller)
        if not inner.follows_backoff:
            raise TypeError(
                "AdaptiveMPC needs a controller whose plan() takes backoff=, a (row, horizon) array, and follows it"
            )
        self.controller = inner
        self.problem = inner.problem
        self.max_risk = FrozenDict(_read_max_risk(inner.problem, max_risk))
        self.takes_parameters = inner.takes_parameters
        self.planning_data = inner.planning_data
        self._bookkeeper = Bookkeeper(inner.problem, self.max_risk)
        self._bands = find_bands(inner.problem)
        self._freeze()

    def around(self, controller: BaseController) -> "AdaptiveMPC":
        """The same wrapper around another controller.

        Args:
            controller: One of the same problem.
        """
        wrapper = copy.copy(self)
        vars(wrapper)["controller"] = controller
        return wrapper

    def settings(self) -> dict[str, Json]:
        """What the record of a study or an audit says of it."""
        return super().settings() | {"max_risk": dict(self.max_risk), "wraps": self.controller.settings()}

    def backoff_code(self, backoff: Mapping[str, float]) -> str:
        """The line for your own script that keeps a least distance. Moving a limit would move its account too.

        Args:
            backoff: That distance, by row name.
        """
        return super().backoff_code(backoff).splitlines()[0]

    def __repr__(self) -> str:
        return f"AdaptiveMPC({self.controller!r}, max_risk={self.max_risk})"

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
        covariance: Covariance | None = None,
    ) -> Plan:
        """The controller's plan under the present back-offs, with its `account`. A `recovery` has that too.

        Where the back-offs are not feasible, the plan keeps as much of them as is. It fails only if it would without.

        Args:
            x: The state, as a flat array or a mapping by name.
            previous: The plan of the step before, which carries the account. Without one, a new account starts.
            parameters: Known values that override the problem's for this call.
            backoff: The least back-off, as a (row, horizon) array or by name. It is raised where it is too little.
            covariance: For a `CertifiedMPC` inside; see its `plan`.

        Raises:
            TypeError: If `covariance` has no certificate to go to, or the controller keeps an account of its own.
            ValueError: If `backoff` is negative, or the account of `previous` has other rows or risks.
        """
        if covariance is None:
            return self._plan(x, previous, parameters, backoff, None)
        if not isinstance(unwrapped(self), CertifiedMPC):
            raise TypeError(
                "covariance is for certificates, and this AdaptiveMPC wraps no CertifiedMPC. Leave it out, or write "
                "AdaptiveMPC(CertifiedMPC(...))"
            )
        return with_error(self, covariance).plan(x, previous=previous, parameters=parameters, backoff=backoff)

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        """`plan` once more in the same step, as a wrapper calls it. If it fails, it may leave out `recovery`.

        Args:
            guess: An earlier plan of this step, from which a solver may start.
            x: As in `plan`.
            previous: As in `plan`.
            parameters: As in `plan`.
            backoff: As in `plan`.
        """
        return self._plan(x, previous, parameters, backoff, guess)

    def _plan(
        self,
        x: Values,
        previous: Plan | None,
        parameters: Parameters | None,
        backoff: Values | None,
        first_guess: Plan | None,
    ) -> Plan:
        bookkeeper = self._bookkeeper
        step, _ = clock(self.problem, previous)
        values = getattr(x, "master", x)  # A do-mpc structure keeps them there.
        state = self.problem.model.states.flatten("x", values)
        least = self.problem.backoff_array(backoff)
        if (least < 0).any():
            raise ValueError("backoff is the least distance that AdaptiveMPC keeps, and cannot be negative")
        if parameters and not self.takes_parameters:
            raise TypeError("parameters needs a wrapped controller whose plan() takes parameters=")

        def solve(backoff: Array, guess: Plan | None) -> Plan:
            guess = guess or first_guess
            if guess is None:
                return self.controller.plan(state, previous=previous, parameters=parameters, backoff=backoff)
            return self.controller.replan(
                guess, state, previous=previous, parameters=parameters, backoff=backoff
            )

        def plan_for(account: Account) -> Plan:
            distances = bookkeeper.distances(account, least)
            search = BackoffSearch(solve, bookkeeper.foreseen, self._bands, bookkeeper.at_reach)
            plan, given = search.run(bookkeeper.backoff(account, distances, least), least)
            if plan.account is not None and plan.account.step == step:
                raise TypeError("the wrapped controller keeps an account already; use one AdaptiveMPC only")
            return bookkeeper.entered(plan, account, distances, given)

        if previous is None or previous.account is None:
            return plan_for(bookkeeper.new_account)
        bookkeeper.check(previous.account)
        if previous.account.step != previous.step:
            return plan_for(after_gap(previous.account, _unseen(previous, previous.account)))

        known = self._known_now(previous, parameters)
        margins = bookkeeper.margins(previous, state, known)
        plan = plan_for(bookkeeper.settled(previous.account, previous, margins))
        if np.array_equal(plan.parameters[0], known):
            return plan
        # The controller has its own source of parameters. If that has moved a limit, the last step is judged anew.
        corrected = bookkeeper.margins(previous, state, plan.parameters[0])
        if np.array_equal(corrected, margins):
            return plan
        return plan_for(bookkeeper.settled(previous.account, previous, corrected))

    def _known_now(self, previous: Plan, parameters: Parameters | None) -> Array:
        """The parameters at this step, without a call of any profile, since that may read a sensor."""
        forecast = previous.parameters[1]
        if not parameters:
            return forecast
        layout = self.problem.model.parameters
        profiles = {name: forecast[None, layout[name]] for name in self.problem.profiles}
        return self.problem.parameters_at(previous.step + 1, 1, profiles | by_name("parameters", parameters))[
            0
        ]

    def skip(self, plan: Plan, steps: int) -> Plan:
        """What to pass as `previous` after a gap. Nothing in the gap is judged, and all that was learnt is kept.

        Args:
            plan: The last plan before the gap. Its input is taken as held; if not, call `applied` on the result.
            steps: How many calls of `plan` were left out. With 0 the clock goes on, but the next state does not
                follow from this one, as when a new batch starts.

        Raises:
            ValueError: If `plan` has no account.
        """
        account = self._account_of(plan)
        steps = checks.count("steps", steps, least=0)
        dead_time = self.problem.model.dead_time
        _, held = clock(self.problem, plan)
        in_transit = plan.in_transit
        for _ in range(min(steps, dead_time.size)):
            in_transit = dead_time.following(in_transit, held)
        return replace(
            plan,
            step=plan.step + steps,
            last_input=held if steps else plan.last_input,
            in_transit=in_transit,
            account=after_gap(account, _unseen(plan, account) + steps),
        )

    def save(self, plan: Plan) -> str:
        """The plan's account as versioned JSON, with its state, its input and the clock. `restore` reads it.

        Args:
            plan: What would be passed as `previous` next.

        Raises:
            ValueError: If it has no account.
        """
        return stored.to_json(plan, self._account_of(plan))

    def restore(self, text: str | bytes) -> Plan:
        """What to pass as `previous` after a restart. If steps have passed since `save`, `skip` them too.

        The account goes on exactly as it would have. The wrapped controller has no warm start, and no `memory`.

        Args:
            text: From `save`.

        Raises:
            ValueError: If it is damaged, from a later version, or for another model, other rows or other risks.
        """
        plan = stored.from_json(self.problem, text)
        self._account_of(plan)
        return plan

    def _account_of(self, plan: Plan) -> Account:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a drmpc.Plan, got {type(plan).__name__}")
        if plan.account is None:
            raise ValueError("this plan has no account; pass one that an AdaptiveMPC made")
        self._bookkeeper.check(plan.account)
        return plan.account


def _unseen(plan: Plan, account: Account) -> int:
    """The steps from the account's own up to that of `plan`, if a gap starts now."""
    return 0 if account.step is None else max(plan.step - account.step, 0) + 1


def _read_max_risk(problem: ControlProblem, max_risk: float | Mapping[str, float]) -> dict[str, float]:
    """By row, for those that the applied input has to meet."""
    is_imposed = problem.enforced[np.arange(len(problem.rows)), problem.lags]
    rows = [row for row, imposed in zip(problem.rows, is_imposed, strict=True) if imposed]
    if not rows:
        raise ValueError(
            "no constraint is imposed at the first step that an input can move, so there is nothing to adapt. "
            "Add one that holds at every step"
        )
    given = by_row(problem, "max_risk", max_risk)
    risks = given if isinstance(given, Mapping) else dict.fromkeys(rows, given)
    if missing := [row for row in rows if row not in risks]:
        raise ValueError(f"max_risk must name every constraint, but lacks {missing}")
    return {row: checks.probability("max_risk", risks[row]) for row in rows}
