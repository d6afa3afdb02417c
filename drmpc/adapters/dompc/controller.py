"""A do-mpc MPC behind the `Controller` protocol."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array, Parameters, Values
from drmpc.adapters.dompc import listing, notes
from drmpc.adapters.dompc.followed import followed_problems
from drmpc.adapters.dompc.following import reads_running_state
from drmpc.adapters.dompc.foreign import MpcOrBuilder, built, check_supported
from drmpc.adapters.dompc.isolation import Builder
from drmpc.adapters.dompc.limits import Limit
from drmpc.adapters.dompc.nlp import Nlp
from drmpc.adapters.dompc.plans import Solve, as_plan, failed_plan
from drmpc.adapters.dompc.prediction import discretisation_error
from drmpc.adapters.dompc.reader import ACCURACY, Additions, DesignReader, read_additions
from drmpc.adapters.dompc.recovery import Recovery
from drmpc.adapters.dompc.solution import NlpSolution
from drmpc.adapters.dompc.suppliers import ByClock, ByHistory
from drmpc.control import BaseController, Plan, Status
from drmpc.control.plan import clock
from drmpc.modeling import Constraint, Uncertainty
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.expressions.symbols import UserFunction

if TYPE_CHECKING:
    from do_mpc.controller import MPC


def from_do_mpc(
    mpc: MpcOrBuilder,
    *,
    noise: Iterable[str] = (),
    limits: Mapping[str, ArrayLike] | None = None,
    constraints: Mapping[str, Constraint | UserFunction] | None = None,
    tolerances: Mapping[str, ArrayLike] | None = None,
    profiles: Parameters | None = None,
    true_profiles: Parameters | None = None,
    algebraic: Mapping[str, ArrayLike] | None = None,
    accuracy: float = ACCURACY,
    units: Mapping[str, str] | None = None,
) -> "DoMPCController":
    """A controller from a do-mpc design. Print it to see its constraints.

    The design is read once, and your object is never changed. Bounds are named `<state>_lower` and
    `<state>_upper`, and `nl_cons` keep their names.

    Args:
        mpc: An `MPC` that is set up, or a function that builds one.
        noise: States that get a parameter `<state>_noise`, which is added to their right-hand side.
        limits: The real limit by name, where the design has none or already keeps a distance. `inf` drops one.
        constraints: Others, as in `ControlProblem`. They are certified but cannot be tightened.
        tolerances: By name, the overshoot that counts as none.
        profiles: Values that replace those of `tvp_fun` and `p_fun`, as in `ControlProblem`.
        true_profiles: What the plant of a study takes for parameters whose function reads the running controller.
            The design keeps using its function.
        algebraic: Guesses that pick the root of a DAE. By default `mpc.z0`, moved inside its bounds.
        accuracy: The relative error of each step of the rollouts.
        units: For reports and plots, as in `Model.continuous`.

    Raises:
        TypeError: If `mpc` is no do-mpc `MPC`.
        ValueError: If it is not set up, scales a parameter or has reordered rows, or if a name is unknown, or
            if `tvp_fun` or `p_fun` reads something that no episode can have a copy of.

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
        >>> design = dr.from_do_mpc(mpc)
        >>> design.plan([0.0], backoff={"x_upper": 0.25}).u.round(3)
        array([0.75])
    """
    additions = read_additions(
        noise=noise,
        limits=limits,
        constraints=constraints,
        tolerances=tolerances,
        profiles=profiles,
        algebraic=algebraic,
        accuracy=accuracy,
        units=units,
    )
    return DoMPCController(mpc, additions, true_profiles)


class DoMPCController(BaseController):
    """A do-mpc design as a controller, from `from_do_mpc`. Threads can share it.

    It calls the design's own solver, and a back-off moves that solver's bounds. Without one, its inputs are
    those of `make_step`, bit for bit.

    Args:
        mpc: An `MPC` that is set up, or a function that builds one.
        additions: The options of `from_do_mpc`.
        true_profiles: As in `from_do_mpc`.

    Attributes:
        problem: The design's model, costs and constraints. Its profiles follow `tvp_fun` and `p_fun`.
        design: What was read from the MPC.
        supplier: Calls its `tvp_fun` and `p_fun`.
    """

    def __init__(
        self, mpc: MpcOrBuilder, additions: Additions, true_profiles: Parameters | None = None
    ) -> None:
        builder = Builder(mpc) if callable(mpc) else None
        finished: MPC = built(mpc)
        check_supported(finished)
        nlp = Nlp(finished)
        true_profiles = by_name("true_profiles", true_profiles)
        self.supplier = (
            ByHistory(finished, nlp) if reads_running_state(finished) else ByClock(finished, nlp, builder)
        )
        self.design = DesignReader(finished, nlp, self.supplier.nominal, additions)
        layouts = self.design.variables.layouts
        known_names("true_profiles", true_profiles, [*layouts["tvp"], *layouts["p"]])
        if isinstance(self.supplier, ByHistory):
            self._planned, self.problem = followed_problems(
                self.supplier.follower, self.design, true_profiles
            )
        elif true_profiles:
            raise ValueError(
                "true_profiles is for a tvp_fun or p_fun that reads the running controller, and these do not. "
                "For a plant with other values, give the study a problem="
            )
        else:
            self.problem = self.design.problem.with_imported_profiles(self._live_profiles(self.supplier))
            self._planned = self.problem
        self._recovery = Recovery(self.design)
        self._freeze()

    def _live_profiles(self, supplier: ByClock) -> dict[str, Callable[[float], Array]]:
        """By name, the present value that `tvp_fun` or `p_fun` gives a parameter, as a function of time."""
        profiles: dict[str, Callable[[float], Array]] = {}
        for kind, forecast in supplier.forecasts.items():
            if forecast.varies:
                layout = self.design.variables.layouts[kind]
                profiles |= {name: forecast.profile(place) for name, place in layout.items()}
        return profiles

    @property
    def constraints(self) -> dict[str, Limit]:
        """The limits that were found, each with the steps at which it is `enforced` and `judged`."""
        return {limit.name: limit for limit in self.design.limits}

    @property
    def combinations(self) -> Uncertainty:
        """The parameter values of the design's scenario tree, one recorded row for each combination."""
        values = self.supplier.at(0, self.problem.initial_input, None).p
        layout = self.design.variables.layouts["p"]
        return Uncertainty(constant={name: values[:, place] for name, place in layout.items()})

    def forecast(self, step: int) -> Array:
        """What `tvp_fun` gives at one step, (H + 1, n_tvp).

        Args:
            step: The clock, which is 0 at `mpc.t0`.

        Raises:
            ValueError: After step 0, if the design's functions read the running controller.
        """
        step = count("step", step, least=0)
        if step and isinstance(self.supplier, ByHistory):
            raise ValueError("the design's functions read the running controller; see each plan's parameters")
        return self.supplier.at(step, self.problem.initial_input, None).tvp

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
        guess: Plan | None = None,
    ) -> Plan:
        """Solve the design's own nonlinear program.

        Args:
            x: The state, as a flat array, a mapping by name, or a structure such as `mpc.x0`.
            previous: The plan of the step before. It carries the clock, the last input, the warm start, and the
                history that `tvp_fun` and `p_fun` may read.
            parameters: Known values that replace those of `tvp_fun` and `p_fun` for this call.
            backoff: The distance to keep from the limits: a (row, horizon) array, or a mapping by name.
                It is left out at the steps that no input can move.
            guess: An earlier plan of this step to start from.

        Returns:
            A plan whose inputs are those of the first path through the scenario tree. A failed solve shows
            in its `status` and `message`, and has a `recovery`: the design's plan without the limits that no input
            can move, or else the plan that violates least.

        Raises:
            ValueError: If a `_p` parameter is given values that vary over the horizon, or if the rollouts
                would take another root of the algebraic equations than the design.
        """
        solve = self._read(x, previous, parameters, backoff)
        plan = self._solved(solve, self._start(guess) or self._start(previous))
        if plan.solved or plan.recovery is not None:
            return plan
        return replace(plan, recovery=self._recovery.least_violation(solve, previous))

    def replan(
        self, guess: Plan, x: Values, *, previous: Plan | None, parameters: Parameters | None, backoff: Values
    ) -> Plan:
        solve = self._read(x, previous, parameters, backoff)
        return self._solved(solve, self._start(guess) or self._start(previous))

    def _read(
        self, x: Values, previous: Plan | None, parameters: Parameters | None, backoff: Values | None
    ) -> Solve:
        problem = self._planned
        model = problem.model
        x = model.states.flatten("x", getattr(x, "master", x))  # A structure keeps its values there.
        step, before = clock(problem, previous)
        overrides = by_name("parameters", parameters)
        tvp, p, history = self.supplier.at(step, before, previous)
        given, known = self._overridden(self.design.nlp.given(x, before, tvp, p), step, overrides)
        if history is not None:
            history = replace(history, given=given)
        return Solve(self.design, problem, given, known, step, problem.backoff_array(backoff), history)

    def _solved(self, solve: Solve, start: NlpSolution | None) -> Plan:
        """The design's own plan. If it fails only on limits that no input can move, it has a recovery."""
        lower, upper = self.design.bounds(solve.backoff)
        if (lower > upper).any():
            plan = failed_plan(solve, Status.INFEASIBLE, self._crossing(lower - upper))
        else:
            plan = as_plan(solve, self.design.nlp.solve(solve.given, lower, upper, start))
        if plan.solved:
            return plan
        return replace(plan, recovery=self._recovery.within_control(solve, start))

    def _start(self, plan: Plan | None) -> NlpSolution | None:
        solution = None if plan is None else plan.warm_start
        if isinstance(solution, NlpSolution) and self.design.nlp.can_start_from(solution):
            return solution
        return None

    def _overridden(self, given: Array, step: int, overrides: Parameters) -> tuple[Array, Array]:
        """The nonlinear program's parameter vector, and the (H + 1, np) known values."""
        design = self.design
        known = design.known(given)
        replacements = design.problem.parameters_at(step, overrides=overrides)
        constants = design.variables.layouts["p"]
        for name in (*design.problem.profiles, *overrides):
            place = design.problem.model.parameters[name]
            values = replacements[:, place]
            known[:, place] = values
            if name in constants:
                if (values != values[0]).any():
                    raise ValueError(f"do-mpc holds {name!r} constant over the horizon; give it one value")
                given[design.nlp.p[:, constants[name]]] = values[0]
        given[design.nlp.tvp] = known[:, design.tvp]
        return given, known

    def _crossing(self, overlaps: Array) -> str:
        """Which limit has crossed its opposite. `overlaps` has the lower bounds less the upper ones."""
        for limit in self.design.limits:
            for step, places in limit.places.items():
                gap = overlaps[places].max(initial=0) * limit.scale
                if gap > 0:
                    return (
                        f"the back-off takes {limit.name!r} and its opposite {gap:.3g} across at step {step}"
                    )
        return "a lower bound of the design is above its upper bound"

    def discretisation(self, plan: Plan) -> dict[str, Array]:
        """By constraint and step, how far the design's prediction is too hopeful with no uncertainty.

        Args:
            plan: A solved plan of this design, which may have passed through wrappers.

        Raises:
            ValueError: If it is none.
        """
        errors = discretisation_error(self.design, notes.original(plan))
        return dict(zip(self.problem.rows, errors, strict=True))

    def backoff_code(self, backoff: Values) -> str:
        """Lines for your own do-mpc script that have the effect of `plan(x, backoff=backoff)`.

        Args:
            backoff: As in `plan`.
        """
        return listing.code(self.design, self.problem.backoff_array(backoff))

    def __repr__(self) -> str:
        nlp = self.design.nlp
        scenarios = f", {nlp.leaves} scenarios" if nlp.leaves > 1 else ""
        scope = "first-step" if nlp.has_recourse else "plan"
        title = f"do-mpc design: horizon {nlp.horizon}{scenarios}, certified on {scope} risk"
        return "\n".join([title, *listing.table(self.design), *notes.caveats(self.design)])
