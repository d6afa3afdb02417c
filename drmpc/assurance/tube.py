"""A linear plant with a feedback gain: back-offs found once, and one nominal QP at each step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared import checks
from drmpc._shared.types import Array, Json
from drmpc.assurance.certifying.coverage import step_labels
from drmpc.assurance.certifying.requirement import read_requirement, recorded_settings
from drmpc.assurance.certifying.verdict import judge
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.assurance.holdout.rows import LEAST_SAMPLES
from drmpc.assurance.tightening.quantile_rule import needed_shifts
from drmpc.assurance.tube_sets import Affine, invariant_set, linear_parts, steady_state
from drmpc.control import BaseController, Plan, verdict
from drmpc.control.plan import clock
from drmpc.control.planning_data import declare
from drmpc.control.scenario.gain import checked_gain, gain_at
from drmpc.control.scenario.mpc import ScenarioMPC
from drmpc.modeling import Constraint, ControlProblem, Model, Uncertainty
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import MOST_MARGINS
from drmpc.risk.sets.base import AmbiguitySet

_CAUTION = 3.0
_MOST_RESERVE = 0.3  # Of an input's range, on each side


class TubeMPC(BaseController):
    """Splits the state as x = z + e. A QP steers the nominal z, and u = v + sat(gain · e) holds the error e.

    The error then evolves on its own, so its worst-case quantiles are found once, before the first step. They
    back z off from the limits, and z ends each horizon in an invariant set. If the first step is feasible, so
    is every later one, whatever the disturbances do, and the inputs stay within their bounds. `certificate`
    bounds the closed-loop risk of each constraint at each of the first `steps` steps.

    The plant and the constraints must be linear and time-invariant, the disturbances additive, and the state
    measured.

    Args:
        problem: The linear plant, with its costs and constraints.
        uncertainty: The disturbances.
        ambiguity: As in `CertifiedMPC`.
        max_risk: As in `CertifiedMPC`.
        gain: The feedback on the error, (nu, nx). By default the LQR gain.
        steps: How many steps of the closed loop are certified.
        samples: As in `CertifiedMPC`.
        confidence: As in `CertifiedMPC`.
        seed: As in `CertifiedMPC`.

    Raises:
        ValueError: If an assumption fails, or the disturbances leave no steady state inside the limits.

    Example:
        >>> problem = dr.ControlProblem(
        ...     dr.Model.linear(A=1, B=1, E=1), 3, stage_cost=lambda v: v.x**2 + v.u**2, state_bounds={"x": (-1, 1)}
        ... )
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> dr.TubeMPC(problem, noise, ambiguity=dr.MMDBall(0.01), max_risk=0.05, steps=5).certificate.holds
        True
    """

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty,
        *,
        ambiguity: AmbiguitySet,
        max_risk: float | Mapping[str, float],
        gain: Any = None,
        steps: int = 100,
        samples: int = 5000,
        confidence: float | None = 0.95,
        seed: int = 0,
    ) -> None:
        if not isinstance(problem, ControlProblem):
            raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(problem).__name__}")
        self.problem, self.uncertainty, self.ambiguity, self.max_risk = (
            problem,
            uncertainty,
            ambiguity,
            max_risk,
        )
        self._requirement = replace(
            read_requirement(problem, uncertainty, ambiguity, max_risk, confidence, space="margin"),
            scope="closed_loop",
        )
        model, (self._step, self._margins) = problem.model, linear_parts(problem, uncertainty)
        given = None if gain is None else checked_gain(problem, gain)
        self.gain = gain_at(problem, given, np.zeros(model.nx), problem.initial_input, model.nominal)
        self._closed_loop = self._step.on_state + self._step.on_input @ self.gain
        if (largest := np.abs(np.linalg.eigvals(self._closed_loop)).max()) >= 1:
            raise ValueError(
                f"gain must make the plant stable, but A + B gain has an eigenvalue of size {largest:.4g}"
            )

        steps = checks.count("steps", steps, most=10_000)
        samples = checks.count(
            "samples",
            samples,
            least=LEAST_SAMPLES,
            most=MOST_MARGINS // (steps * max(len(problem.rows), model.np)),
        )
        check_independent(uncertainty)
        holdout = Holdout(
            uncertainty, problem, (), samples=samples, seed=checks.count("seed", seed, least=0), tuning=True
        )
        self.planning_data = (holdout.tuning_data,)
        self.reserve = np.full(
            model.nu, np.inf
        )  # The part of each input's range that is kept for the feedback
        effort = self._errors(holdout.tuning(0, steps))[1]
        self.reserve = np.minimum(
            np.where(np.isinf(problem.input_lower) & np.isinf(problem.input_upper), np.inf, effort),
            _MOST_RESERVE * (problem.input_upper - problem.input_lower),
        )
        self.backoff = self._backoffs(self._errors(holdout.tuning(0, steps))[0])  # (row, steps)
        errors = self._errors(holdout.certifying(0, steps))[0]
        entries = replace(errors, values=errors.values - self.backoff.reshape(-1, 1))
        self.certificate = Certificate.assess(
            entries,
            step_labels(problem, steps),
            self._requirement,
            self._requirement.delta,
        )
        self._by_age: dict[int, Certificate] = {}
        self._nominal = ScenarioMPC(self._nominal_problem())
        self._freeze()

    def settings(self) -> dict[str, Json]:
        return super().settings() | recorded_settings(self._requirement, self.uncertainty)

    def __repr__(self) -> str:
        return f"TubeMPC({self.ambiguity!r}, max_risk={self.max_risk}, horizon={self.problem.horizon})"

    def _errors(self, samples: SampleSet) -> tuple[MarginTable, Array]:
        """What the error adds to each margin at each step, and the feedback that is seldom exceeded."""
        problem, model, draws, margins = self.problem, self.problem.model, samples.draws, self._margins
        error, effort = np.zeros((model.nx, draws.count)), np.zeros(model.nu)
        values = np.empty((len(problem.rows), draws.steps, draws.count))
        for step in range(draws.steps):
            feedback = np.clip(self.gain @ error, -self.reserve[:, None], self.reserve[:, None])
            effort = np.maximum(effort, np.quantile(np.abs(feedback), 0.995, axis=1))
            following = (
                model.step(error, feedback, draws.parameters(model.nominal, step))
                - self._step.offset[:, None]
            )
            at_start = margins.on_state @ error + margins.on_input @ feedback
            values[:, step], error = (
                np.where(problem.offsets[:, None], margins.on_state @ following, at_start),
                following,
            )
        flat = np.where(np.isfinite(values), values, np.inf).reshape(-1, draws.count)
        certain = np.outer(
            problem.offsets == 0, np.arange(draws.steps) == 0
        ).ravel()  # The error starts at 0.
        ends = self._requirement.ends(dict.fromkeys(problem.rows, draws.steps))
        return MarginTable(flat, ends, np.tile(samples.strides, len(problem.rows)), certain), effort

    def _backoffs(self, errors: MarginTable) -> Array:
        rows, requirement = self.problem.rows, self._requirement
        allowed = np.repeat([requirement.allowed[row] for row in rows], len(errors.values) // len(rows))
        shifts = needed_shifts(errors, np.ones(len(allowed), bool), requirement, allowed, _CAUTION, None)[0]
        # They never fall, so the last one can stand for all later steps and for the terminal set.
        return np.maximum.accumulate(np.maximum(shifts, 0).reshape(len(rows), -1), axis=1)

    def _nominal_problem(self) -> ControlProblem:
        """Limits act on the nominal state; the cost on the expected one, which includes the decaying error."""
        problem, model, step, margins, gain = (
            self.problem,
            self.problem.model,
            self._step,
            self._margins,
            self.gain,
        )
        reserve = np.where(np.isinf(self.reserve), 0.0, self.reserve)
        lower, upper = problem.input_lower + reserve, problem.input_upper - reserve
        identity, ends = (
            np.eye(model.nu),
            np.concatenate([margins.offset + self.backoff[:, -1], -upper, lower]),
        )
        limits = Affine(
            np.vstack([margins.on_state, np.zeros((2 * model.nu, model.nx))])[ends > -np.inf],
            np.vstack([margins.on_input, identity, -identity])[ends > -np.inf],
            ends[ends > -np.inf],
        )
        self.steady_state, rest = steady_state(problem, step, limits)
        faces, room = invariant_set(
            self._closed_loop, limits.on_state + limits.on_input @ gain, -limits(self.steady_state, rest)
        )
        self.terminal_set = faces, room + faces @ self.steady_state  # H and h of H z ≤ h

        def expected(v: Any, action: Any) -> tuple[Any, ...]:
            return v.nominal + v.error, action, model.nominal, ca.SX(0, 1), action

        def row(index: int) -> Any:
            return lambda v: (
                problem.row_function(v.nominal, v.input, model.nominal, ca.SX(0, 1), v.input)[index] <= 0
            )

        both = Model.discrete(
            lambda v: {"nominal": step(v.nominal, v.input), "error": self._closed_loop @ v.error},
            states={"nominal": model.nx, "error": model.nx},
            inputs={"input": model.nu},
            dt=model.dt,
        )
        terminal = Constraint(lambda v: faces @ v.nominal - self.terminal_set[1] <= 0, terminal=True)
        return ControlProblem(
            both,
            horizon=problem.horizon,
            stage_cost=lambda v: problem.stage_function(*expected(v, v.input + gain @ v.error)),
            terminal_cost=lambda v: problem.terminal_function(*expected(v, np.zeros(model.nu))),
            constraints={name: row(index) for index, name in enumerate(problem.rows)}
            | {"terminal set": terminal},
            input_bounds={"input": (lower, upper)},
        )

    def _certificate_at(self, age: int) -> Certificate:
        """The part of `certificate` that is about the step which follows so many others."""
        if age not in self._by_age:
            whole, steps = self.certificate.entries, self.backoff.shape[1]
            at = np.arange(age, len(whole.values), steps)
            part = MarginTable(whole.values[at], whole.ends[at], whole.strides[at], whole.certain[at])
            self._by_age[age] = Certificate.assess(
                part,
                step_labels(self.problem, 1),
                self._requirement,
                self._requirement.delta,
                notes=self.certificate.notes,
            )
        return self._by_age[age]

    def plan(
        self,
        x: Any,
        *,
        previous: Plan | None = None,
        parameters: Mapping[str, Any] | None = None,
        backoff: Any = None,
    ) -> Plan:
        """Unless the input of `previous` was applied, the tube and its certificate start anew.

        Args:
            x: The state, as a flat array or a mapping by name.
            previous: The plan of the step before.
            parameters: Refused, since the tube has fixed them.
            backoff: Likewise, unless it is 0.
        """
        if parameters or (backoff is not None and self.problem.backoff_array(backoff).any()):
            raise ValueError(
                "TubeMPC has fixed its parameters and back-offs; build another one to change them"
            )
        problem, nx = self.problem, self.problem.model.nx
        x, (step, last_input) = problem.model.states.flatten("x", x), clock(problem, previous)
        followed = previous is not None and previous.solved and np.allclose(last_input, previous.u, 1e-9, 0)
        earlier = previous.memory if previous and followed and isinstance(previous.memory, Plan) else None
        nominal, age = (x, 0) if earlier is None else (earlier.states[1, :nx], earlier.step + 1)
        ahead = self.backoff[:, np.minimum(age + np.arange(problem.horizon), self.backoff.shape[1] - 1)]
        backoffs = dict(zip(problem.rows, ahead, strict=True))
        inner = self._nominal.plan(np.concatenate([nominal, x - nominal]), previous=earlier, backoff=backoffs)

        errors, policy = inner.states[:, nx:], inner.policy
        if policy is not None:
            inputs = policy.inputs + np.clip(errors[:-1] @ self.gain.T, -self.reserve, self.reserve)
            policy = replace(policy, inputs=np.clip(inputs, problem.input_lower, problem.input_upper))
        plan = Plan(
            problem,
            x,
            inner.status,
            policy,
            step,
            last_input,
            problem.parameters_at(step),
            backoffs,
            inner.states[:, :nx] + errors,
            inner.cost,
            inner.message,
            scope="first_step",
            solver=inner.solver,
            planning_data=declare(self.planning_data),
            memory=inner,
        )
        if inner.solved and age >= self.backoff.shape[1]:
            reason = (
                f"the certificate covers {self.backoff.shape[1]} steps, and they have passed; raise steps"
            )
            return replace(plan, verdict=verdict.Verdict(verdict.EXPIRED, reason))
        certificate = self._certificate_at(age) if inner.solved else None
        return replace(plan, certificate=certificate, verdict=judge(plan, certificate, verdict.MET, ""))
