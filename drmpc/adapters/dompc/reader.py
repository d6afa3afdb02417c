"""Everything that is read from a finished MPC, and the plans that its solutions stand for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array
from drmpc.adapters.dompc.limits import by_entry, find_limits, names_of
from drmpc.adapters.dompc.model import Variables, convert_model, flat, interior, scalar_form
from drmpc.adapters.dompc.nlp import Nlp, NlpSolution
from drmpc.control import Plan, Status
from drmpc.modeling import ControlProblem, Model, Uncertainty
from drmpc.modeling.expressions.layout import by_name

ACCURACY = 1e-6  # Fine enough that what is left between prediction and rollout is the design's own error.


@dataclass(frozen=True)
class Additions:
    """What users add to a design. See `from_do_mpc`."""

    noise: Iterable[str] = ()
    limits: Mapping[str, Any] | None = None
    constraints: Mapping[str, Any] | None = None
    tolerances: Mapping[str, Any] | None = None
    profiles: Mapping[str, Any] | None = None
    algebraic: Mapping[str, Any] | None = None
    accuracy: float = ACCURACY


class DesignReader:
    """`nominal` has the first values of the time-varying and the constant parameters."""

    def __init__(self, mpc: Any, program: Nlp, nominal: Array, additions: Additions) -> None:
        self.program, self.variables = program, Variables(mpc.model, additions.noise)
        model = convert_model(
            mpc.model,
            self.variables,
            dt=program.settings["t_step"],
            known=nominal,
            guess=interior(program.first_algebraic, flat(mpc._z_lb), flat(mpc._z_ub)),
            algebraic=additions.algebraic,
            accuracy=additions.accuracy,
        )
        self.limits = find_limits(mpc, program, self.variables, model, by_name("limits", additions.limits))
        self.problem = self._problem(mpc, model, additions)
        for row, limit in enumerate(self.limits):
            if not self.problem.tolerance_given[row]:
                self.problem.tolerances[row] = limit.round_off
        self.tvp = slice(0, mpc.model.n_tvp)  # Where do-mpc's parameters stand among the model's.
        self.p = slice(mpc.model.n_tvp, mpc.model.n_tvp + mpc.model.n_p)

    def _problem(self, mpc: Any, model: Model, additions: Additions) -> ControlProblem:
        variables, tolerances = self.variables, by_name("tolerances", additions.tolerances)
        known_names("tolerances", tolerances, names_of(self.limits))
        found = {x.name: x.constraint(by_entry("tolerances", tolerances, x)) for x in self.limits}
        added = by_name("constraints", additions.constraints)
        if twice := sorted(found.keys() & added.keys()):
            raise ValueError(f"constraints: the design already has {twice[0]!r}. To move it, use limits=")

        # do-mpc weighs the change of the scaled input, and hands a custom rterm the scaled previous input.
        scale, lower, upper = flat(mpc._u_scaling), flat(mpc._u_lb), flat(mpc._u_ub)
        weights, stage = ca.DM(flat(mpc.rterm_factor) / scale**2), variables.bind(mpc.lterm_fun)
        rate = mpc.flags["rterm_fun"] and scalar_form(mpc.rterm_fun)

        def stage_cost(v: Any) -> Any:
            x, u, before, *others = (variables.stacked(v, k) for k in ("x", "u", "previous", "z", "tvp", "p"))
            return stage(v) + (
                rate(x, u, before / scale, *others) if rate else ca.dot(weights, (u - before) ** 2)
            )

        return ControlProblem(
            model,
            self.program.horizon,
            stage_cost=stage_cost,
            terminal_cost=variables.bind(mpc.mterm_fun, ("x", "tvp", "p")),
            constraints=found | added,
            input_bounds={name: (lower[place], upper[place]) for name, place in model.inputs.items()},
            profiles=additions.profiles,
            initial_input=self.program.first_input,
        )

    def known(self, given: Array) -> Array:
        """The (H + 1, np) parameters of the first combination, with no noise."""
        known = np.zeros((self.program.horizon + 1, self.problem.model.np))
        known[:, self.tvp], known[:, self.p] = given[self.program.tvp], given[self.program.p[0]]
        return known

    def plan(self, solution: NlpSolution, known: Array, **fields: Any) -> Plan:
        """A solution as a plan. Its inputs are those of the first path through the scenario tree."""
        program, problem, stats = self.program, self.problem, solution.stats
        x, before = solution.given[program.start], solution.given[program.before]
        fields |= {"known": known, "last_input": before, "iterations": max(stats.get("iter_count", 0), 0)}
        fields |= {"solver": "do-mpc", "scope": "first_step" if program.has_recourse else "plan"}
        if solution.status is not Status.SOLVED:
            message = (
                f"do-mpc's solver ended with {stats.get('return_status')}{self._broken(solution, known)}"
            )
            return Plan.create(problem, x, None, solution.status, message=message, **fields)
        states, inputs, _ = program.paths(solution)
        self._check_root(solution, x, inputs[0, 0], known[0])
        transitions = self._transitions(solution, known)
        replayed = slice(None) if not program.has_recourse else slice(states.shape[1])
        return Plan.create(
            problem,
            x,
            inputs[:, 0],
            states=states.mean(axis=1),
            cost=solution.cost,
            margins=self._margins(transitions).max(axis=2),
            substeps=problem.model.substeps_for(*(transitions[i][:, replayed] for i in (0, 1, 3))),
            warm_start=solution,
            **fields,
        )

    def _transitions(self, solution: NlpSolution, known: Array) -> list[Array]:
        """The arguments of `problem.margins` for each step of each path, (entry, step × leaf)."""
        states, inputs, p = self.program.paths(solution)
        now, later = (np.repeat(at[:, None], p.shape[1], axis=1) for at in (known[:-1], known[1:]))
        now[..., self.p] = later[..., self.p] = p
        before = np.concatenate(
            [np.broadcast_to(solution.given[self.program.before], inputs[:1].shape), inputs]
        )
        parts = states[:-1], inputs, states[1:], now, later, before[:-1]
        return [values.reshape(p.shape[0] * p.shape[1], values.shape[2]).T for values in parts]

    def _margins(self, transitions: list[Array]) -> Array:
        return self.problem.margins(*transitions).reshape(
            *self.problem.enforced.shape, self.program.counts[-1]
        )

    def _broken(self, solution: NlpSolution, known: Array) -> str:
        """The hard limit that the state breaks now, or else that the last iterate presses against."""
        transitions, rows = self._transitions(solution, known), self.problem.rows
        x, u, p = solution.given[self.program.start], transitions[1][:, 0], known[0]
        hard = [(rows.index(one.name), one) for one in self.limits if one.penalty is None and one.enforced]
        now, tolerances = self.problem.margins(x, u, x, p), self.problem.tolerances
        for row, limit in hard:
            if limit.offset and limit.kind in ("bound", "nl_cons") and tolerances[row] < now[row] < np.inf:
                return f": the state already breaks {limit.name!r} by {now[row]:.3g} at step 0"
        # IPOPT keeps to bounds and gives up the dynamics, so the cause shows when its inputs are replayed.
        if solution.status is Status.INFEASIBLE and np.isfinite(solution.variables).all():
            inputs = self.program.paths(solution)[1][:, 0]
            margins = self._replayed(Plan.create(self.problem, x, inputs, known=known), self.problem.horizon)
            for step in range(self.problem.horizon):
                for row, limit in hard:
                    if (
                        step + limit.offset in limit.enforced
                        and tolerances[row] < margins[row, step] < np.inf
                    ):
                        where = f"by {margins[row, step]:.3g} at step {step + limit.offset}"
                        return f": its last inputs break {limit.name!r} {where}"
        return ""

    def _replayed(self, plan: Plan, steps: int) -> Array:
        return plan.rollout(Uncertainty().draw(self.problem.model, 1, steps, 0), steps=steps).margins[..., 0]

    def _check_root(self, solution: NlpSolution, x: Array, u: Array, p: Array) -> None:
        """Rollouts on another root of the algebraic equations would certify another plant."""
        model, places = self.problem.model, self.program.z[0, 0, 0]
        if not len(places):
            return
        scale, ours = self.program.scaling[places], model.observe(x, u, p)
        theirs = solution.variables[places] * scale
        for name, place in model.algebraic.items():
            if not np.allclose(ours[name], theirs[place], rtol=1e-2, atol=1e-2 * scale[place]):
                raise ValueError(
                    f"do-mpc has {name} = {theirs[place]}, but Newton's method reaches {ours[name]} from its "
                    f"guess. Pass algebraic={{{name!r}: {theirs[place].round(6).tolist()}}}"
                )

    def discretisation(self, plan: Plan) -> Array:
        """The margins of an accurate rollout with no uncertainty less the predicted ones, (row, step)."""
        steps = 1 if plan.scope == "first_step" else self.problem.horizon
        assert isinstance(plan.warm_start, NlpSolution)
        accurate = self._replayed(plan, steps)
        predicted = self._margins(self._transitions(plan.warm_start, plan.parameters))[:, :steps, 0]
        return np.where(self.problem.enforced[:, :steps], accurate - predicted, 0.0)

    def bounds(self, backoff: Array) -> tuple[Array, Array]:
        """The program's lower and upper bounds under a (row, H) back-off."""
        lower, upper = self.program.lower.copy(), self.program.upper.copy()
        for limit, amounts in zip(self.limits, backoff, strict=False):  # Added constraints come last.
            limit.move(upper if limit.sign > 0 else lower, amounts)
        return lower, upper
