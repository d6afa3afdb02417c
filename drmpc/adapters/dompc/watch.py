"""Certifies the plans of a `make_step` loop that the user keeps."""

import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from drmpc._shared.types import Parameters, Values
from drmpc.adapters.dompc.forecasts import is_constant
from drmpc.adapters.dompc.foreign import check_supported, flat, is_builder
from drmpc.adapters.dompc.nlp import Nlp, read_bounds
from drmpc.adapters.dompc.plans import Solve, as_plan, unpredicted_plan
from drmpc.adapters.dompc.reader import Additions, DesignReader, read_additions
from drmpc.adapters.dompc.solution import last_solution
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import BaseController, Plan
from drmpc.modeling import Uncertainty
from drmpc.risk.sets.base import AmbiguitySet

if TYPE_CHECKING:
    from do_mpc.controller import MPC

_LAST_ITERATE = "these inputs are its last iterate, whose first make_step returned"


def watch_do_mpc(
    mpc: "MPC",
    uncertainty: Uncertainty,
    *,
    ambiguity: AmbiguitySet,
    max_risk: float | Mapping[str, float],
    **options: Any,
) -> "Watch":
    """A function to call after each `mpc.make_step(x)`. It returns that plan with `certificate` and `verdict`.

    It only reads: it solves nothing and calls none of your functions. It follows bounds that your loop moves.

    Args:
        mpc: The `MPC` that your loop calls.
        uncertainty: What the certificate samples.
        ambiguity: The shifts that are covered, such as `MMDBall(radius=0.01)`.
        max_risk: The probability of violation that is allowed at each step; one, or one per constraint.
        **options: Any other of `CertifiedMPC` or of `from_do_mpc`, except `tighten` and `profiles`.

    Raises:
        TypeError: If `mpc` is no do-mpc `MPC`, or an option would change the plan.
        ValueError: Where `from_do_mpc` or `CertifiedMPC` does.

    Example:
        >>> import do_mpc
        >>> model = do_mpc.model.Model("discrete")
        >>> x = model.set_variable("_x", "x")
        >>> model.set_rhs("x", x + model.set_variable("_u", "u"))
        >>> model.setup()
        >>> mpc = do_mpc.controller.MPC(model)
        >>> mpc.set_param(n_horizon=3, t_step=1.0)
        >>> mpc.settings.supress_ipopt_output()
        >>> mpc.set_objective(lterm=(x - 2) ** 2, mterm=(x - 2) ** 2)
        >>> mpc.set_rterm(u=0.0)
        >>> mpc.bounds["upper", "_x", "x"] = 1.0
        >>> mpc.setup()
        >>> mpc.set_initial_guess()
        >>> gusts = dr.Uncertainty(per_step={"x_noise": stats.norm(0, 0.1)})
        >>> check = dr.watch_do_mpc(mpc, gusts, noise=["x"], ambiguity=dr.KLBall(0.01), max_risk=0.05)
        >>> u = mpc.make_step(np.array([0.0]))
        >>> check().verdict == "exceeded"  # The plan runs along its limit.
        True
    """
    if is_builder(mpc):
        raise TypeError("watch_do_mpc needs the MPC that your loop calls, not a function that builds one")
    for name in ("tighten", "profiles"):
        if name in options:
            raise TypeError(f"{name} would change the plan; use CertifiedMPC(from_do_mpc(mpc), ...) for that")
    check_supported(mpc)
    added = {field.name: options.pop(field.name) for field in fields(Additions) if field.name in options}
    last_plan = _LastPlan(mpc, read_additions(**added))
    return Watch(
        last_plan, CertifiedMPC(last_plan, uncertainty, ambiguity=ambiguity, max_risk=max_risk, **options)
    )


class _LastPlan(BaseController):
    """A controller whose plan is the last one that the user's MPC made, whatever it is asked."""

    def __init__(self, mpc: "MPC", additions: Additions) -> None:
        nlp = Nlp(mpc)
        latest = flat(mpc.opt_p_num)
        p = flat(mpc.p_fun(0))[: mpc.model.n_p] if is_constant(mpc.p_fun) else latest[nlp.p[0]]
        self._mpc = mpc
        self._additions = additions
        self._design = DesignReader(mpc, nlp, np.concatenate([latest[nlp.tvp[0]], p]), additions)
        model = self._design.problem.model
        # Any parameter may be a forecast of the design's. Plans bring its values, so these are only a mark.
        nominal = {name: model.nominal[None, place] for name, place in model.parameters.items()}
        self.problem = self._design.problem.with_imported_profiles(nominal)
        self._freeze()

    def up_to_date(self) -> "_LastPlan":
        """Itself, or a new reading of the MPC if a bound has moved."""
        lower, upper = read_bounds(self._mpc)
        if np.array_equal(lower, self._design.nlp.lower) and np.array_equal(upper, self._design.nlp.upper):
            return self
        return _LastPlan(self._mpc, self._additions)

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        solution = last_solution(self._mpc)
        step = max(len(self._mpc.data["_time"]) - 1, 0)
        known = self._design.known(solution.given)
        solve = Solve(
            self._design, self.problem, solution.given, known, step, self.problem.backoff_array(None)
        )
        plan = as_plan(solve, solution)
        if plan.solved:
            return plan
        inputs = self._design.nlp.paths(solution).inputs[:, 0]
        if not np.isfinite(inputs[0]).all() or not np.isfinite(solution.given).all():
            return plan
        inputs = np.where(np.isfinite(inputs), inputs, inputs[0])
        return replace(plan, recovery=unpredicted_plan(solve, inputs, _LAST_ITERATE))


class Watch:
    """What `watch_do_mpc` returns. Call it after each `make_step`, in the thread that made that step."""

    def __init__(self, last_plan: _LastPlan, certified: CertifiedMPC) -> None:
        self._last_plan = last_plan
        self._certified = certified

    def __call__(self) -> Plan:
        """The plan that the MPC has just made, with its `certificate` and `verdict`.

        A solve that failed gives a `RuntimeWarning`, and a failed plan. Its `recovery` has the input that
        `make_step` returned, with the certificate of that input, unless it is not finite.

        Raises:
            ValueError: If the MPC has made no plan yet.
        """
        last_plan = self._last_plan.up_to_date()
        if last_plan is not self._last_plan:
            self._certified = self._certified.replace(controller=last_plan)
            self._last_plan = last_plan
        plan = self._certified.plan(())
        if not plan.solved:
            risk = "is not certified" if plan.recovery is None else "has its certificate in plan.recovery"
            text = f"the input of step {plan.step} comes from a failed solve and {risk}: {plan.message}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return plan
