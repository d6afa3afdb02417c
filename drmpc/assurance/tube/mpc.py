"""The tube's controller, which certifies each plan and the run as a whole."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.text import percent
from drmpc._shared.types import Array, Json, Parameters, Values
from drmpc.assurance.certifying.certifier import Certifier
from drmpc.assurance.certifying.requirement import read_requirement, recorded_settings
from drmpc.assurance.certifying.verdict import judge
from drmpc.assurance.holdout.holdout import Holdout, most_samples
from drmpc.assurance.holdout.rows import LEAST_SAMPLES
from drmpc.assurance.tube.error import ErrorLoop
from drmpc.assurance.tube.linear_plant import LinearPlant
from drmpc.assurance.tube.nominal import NominalProgram
from drmpc.assurance.tube.steering import Memory, Steering
from drmpc.assurance.tube.whole_run import certify_run, find_backoffs
from drmpc.control import BaseController, Plan, verdict
from drmpc.control.planning_data import PlanningData, declare, merged
from drmpc.control.scenario.gain import checked_gain, gain_at
from drmpc.modeling import ControlProblem, Draws, Uncertainty
from drmpc.modeling.read_only import read_only
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.requirement import MOST_MARGINS
from drmpc.risk.sets.base import AmbiguitySet

_MOST_STEPS = 10_000  # The size limit then still leaves thousands of samples.


class TubeMPC(BaseController):
    """Splits the state as x = z + e. A QP steers the nominal z, and u = v + sat(gain · e) holds the error e.

    The error evolves on its own, so its worst-case quantiles are found once, and back z off from the limits. If
    the error grows beyond what the feedback can hold, a new tube starts from the measured state. Where none
    fits, plain MPC steers until one does.

    Each plan's certificate and verdict are about its input, given the measured state. With uncertain constants
    or recorded trajectories a plan has neither, since that state says something of the draws to come.

    The plant and the constraints must be linear and time-invariant, the disturbances additive, and the state
    measured exactly. The arguments are read-only attributes of the same names.

    Args:
        problem: The linear plant, with its costs and constraints.
        uncertainty: The disturbances.
        ambiguity: As in `CertifiedMPC`.
        max_risk: As in `CertifiedMPC`.
        gain: The feedback on the error, (nu, nx). By default the LQR gain.
        steps: How many steps of the closed loop `certificate` covers.
        samples: As in `CertifiedMPC`.
        confidence: As in `CertifiedMPC`.
        space: "draws" or "margin", as in `CertifiedMPC`. On the draws, a set's price grows with every step.
        seed: As in `CertifiedMPC`.

    Attributes:
        certificate: The risk at each step of a run whose first plan is solved, as seen from its start. A run in
            which the tube starts anew counts as violating from then on.
        backoff: What z keeps from each limit, by the tube's age, (row, steps).
        reserve: The size at which the feedback saturates, (nu,).
        width: The size of each state's error beyond which the tube starts anew, (nx,).
        steady_state: The cheapest equilibrium within the back-offs, (nx,).
        terminal_set: H and h of the invariant set H z ≤ h around it, in which each horizon ends.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an assumption fails, recorded rows are too few or not independent, or the disturbances
            leave no steady state inside the limits.

    Example:
        >>> problem = dr.ControlProblem(
        ...     dr.Model.linear(A=1, B=1, E=1), 3, stage_cost=lambda v: v.x**2 + v.u**2, state_bounds={"x": (-1, 1)}
        ... )
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> tube = dr.TubeMPC(problem, noise, ambiguity=dr.MMDBall(0.01), max_risk=0.05, steps=5)
        >>> print(tube.certificate.holds, tube.plan([0.5]).verdict)
        True met
    """

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty,
        *,
        ambiguity: AmbiguitySet,
        max_risk: float | Mapping[str, float],
        gain: ArrayLike | None = None,
        steps: int = 100,
        samples: int = 5000,
        confidence: float | None = 0.95,
        space: str | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(problem, ControlProblem):
            raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(problem).__name__}")
        requirement = read_requirement(problem, uncertainty, ambiguity, max_risk, confidence, space=space)
        if requirement.space == "state":
            raise ValueError(
                'TubeMPC puts the set on the "draws" or the "margin"; use CertifiedMPC for "state"'
            )
        if requirement.space == "draws" and ambiguity.shift_sizes is not None:
            raise ValueError(
                f"a tube's whole run cannot be proven for {ambiguity!r}, since a shift may restart the tube. Use "
                "dr.CertifiedMPC(dr.ScenarioMPC(problem), ..., tighten=True) with it, or give the tube a KLBall for "
                "drift or a TotalVariationBall for outliers"
            )
        model = problem.model

        self.problem = problem
        self.uncertainty = uncertainty
        self.ambiguity = ambiguity
        self.max_risk = FrozenDict(max_risk) if isinstance(max_risk, Mapping) else max_risk
        self.steps = checks.count("steps", steps, most=_MOST_STEPS)
        most = min(most_samples(problem), MOST_MARGINS // (self.steps * max(len(problem.rows), model.np)))
        self.samples = checks.count("samples", samples, least=LEAST_SAMPLES, most=most)
        self.confidence = confidence
        self.space = space
        self.seed = checks.count("seed", seed, least=0)
        self._certifier = Certifier(
            problem, uncertainty, requirement, scope="first_step", samples=self.samples, seed=self.seed
        )

        plant = LinearPlant.read(problem, uncertainty)
        given = None if gain is None else checked_gain(problem, gain)
        self.gain = read_only(
            gain_at(problem, given, np.zeros(model.nx), problem.initial_input, model.nominal)
        )
        self._design(plant)
        self._freeze()

    def _design(self, plant: LinearPlant) -> None:
        """Sizes the tube on some samples, and certifies it on others."""
        problem = self.problem
        requirement = self._certifier.requirement
        # The certifier splits recorded rows in the same way, but its holdout would keep these long samples alive.
        self.uncertainty.check_whole_run(self.steps)
        holdout = Holdout(self.uncertainty, problem, (), samples=self.samples, seed=self.seed, tuning=True)
        tuning = holdout.tuning(0, self.steps)
        loop, runs = ErrorLoop.fit(plant, self.gain, tuning.draws)
        backoff = find_backoffs(problem, requirement, self._raised(loop, tuning.draws, runs.margins), tuning)
        program = NominalProgram(loop, backoff[:, -1], runs.peaks)

        fresh = holdout.certifying(0, self.steps)
        margins = self._raised(loop, fresh.draws, loop.sample(fresh.draws).margins)
        allowance = self._certifier.allowance
        notes = [] if allowance is None else [allowance.note]
        self.certificate = certify_run(problem, requirement, margins, fresh, backoff, program.imposed, notes)
        self.planning_data = (holdout.tuning_data,)
        self.backoff = read_only(backoff)
        self.reserve = read_only(loop.reserve)
        self.width = read_only(loop.width)
        self.steady_state = read_only(program.steady_state)
        self.terminal_set = tuple(read_only(part) for part in program.terminal_set)
        self._steering = Steering(loop, program, backoff)

    def _raised(self, loop: ErrorLoop, draws: Draws, margins: Array) -> Array:
        """The `margins` of the error's runs, and what a fit's error adds. A run meets all states, so it is typical."""
        allowance = self._certifier.allowance
        if allowance is None:
            return margins
        return margins + allowance.rises(
            allowance.typical, self.problem.model, draws, margins, lambda moved: loop.sample(moved).margins
        )

    def settings(self) -> dict[str, Json]:
        """What the record of a study or an audit says of it."""
        requirement = self._certifier.requirement
        own: dict[str, Json] = {} if requirement.space == "margin" else {"space": requirement.space}
        return super().settings() | recorded_settings(requirement, self.uncertainty) | own

    def __repr__(self) -> str:
        return f"TubeMPC({self.ambiguity!r}, max_risk={self.max_risk}, horizon={self.problem.horizon})"

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
    ) -> Plan:
        """The plan from a measured state, with its `certificate` and `verdict`. If it failed, its `recovery` has them.

        The first plan of a run fails if no tube fits. A later one fails only if plain MPC does.

        Args:
            x: The state, as a flat array or a mapping by name.
            previous: The plan of the step before. Unless its input was applied, a new run starts.
            parameters: Refused, since the tube has fixed them.
            backoff: What z keeps on top of the tube's own back-offs: a (row, horizon) array, or a mapping by
                name. The plan's `margins` are those of z too.

        Raises:
            ValueError: If `parameters` is given, or a back-off is negative.
        """
        if parameters:
            raise ValueError("TubeMPC has fixed its parameters; build another one to change them")
        given = self.problem.backoff_array(backoff)
        if (given < 0).any():
            raise ValueError("a negative back-off would void the tube's certificate; raise max_risk instead")
        plan = self._steering.plan(self.problem.model.states.flatten("x", x), previous, given)
        # The state follows from earlier plans, so what those rest on is held out too.
        data = merged(self.planning_data, () if previous is None else previous.planning_data)
        return self._certified(plan, declare(data))

    def _certified(self, plan: Plan, data: PlanningData) -> Plan:
        if not plan.solved:
            recovery = None if plan.recovery is None else self._certified(plan.recovery, data)
            return replace(
                plan, planning_data=data, verdict=judge(plan, None, verdict.NO_PLAN), recovery=recovery
            )
        if self.uncertainty.lasting:
            return replace(plan, planning_data=data)
        certificate = self._certifier.certify(plan, lambda own: own.holdout((), tuning=True, also_used=data))
        return replace(
            plan, planning_data=data, certificate=certificate, verdict=self._verdict(plan, certificate)
        )

    def _verdict(self, plan: Plan, certificate: Certificate) -> verdict.Verdict:
        memory = plan.memory
        assert isinstance(memory, Memory)
        judged = judge(plan, certificate, verdict.MET)
        if judged == verdict.MET and memory.elapsed >= self.steps:
            return verdict.Verdict(
                verdict.EXPIRED,
                f"this plan's certificate holds, but the run's covers {self.steps} steps, and they have passed; "
                "raise steps",
            )
        if judged == verdict.OUT_OF_ROUNDS and memory.is_short:
            name, step, risk = certificate.worst
            return verdict.Verdict(
                verdict.INFEASIBLE,
                f"the risk of {name!r} at step {step} is up to {percent(risk)}, and "
                f"{percent(certificate.allowed[name])} is allowed. From this state, only a part of the back-off fits.",
            )
        return judged
