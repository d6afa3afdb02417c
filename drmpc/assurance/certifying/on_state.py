"""Certificates with the ambiguity set on the state itself, as in the kernel moment problem's first paper."""

from dataclasses import dataclass, fields

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.assurance.certifying.state_regions import StateConstraint
from drmpc.control import Plan
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.rollout import Rollout
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.losses.losses import Violation
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import DIVERGED, Samples
from drmpc.risk.sets.base import AmbiguitySet, MarginBounds, proven_probability


class StateSpace:
    """Each constraint as a safe set of states."""

    def __init__(self, problem: ControlProblem, uncertainty: Uncertainty, requirement: Requirement) -> None:
        if not all(box.whole for box in requirement.support.values()):
            raise ValueError('support is an interval of margins, so it cannot be combined with space="state"')
        model = problem.model
        x, u, p, z = model.symbols()
        margins = problem.row_function(x, u, p, z, 0)
        uncertain = (*uncertainty.constant, *uncertainty.per_step)
        drawn = [p[model.parameters[name]] for name in uncertain if name in model.parameters]
        self._tolerances = problem.own_tolerances
        self._constraints = []
        for index, name in enumerate(problem.rows):
            if problem.offsets[index] == 0 or ca.depends_on(margins[index], ca.vertcat(z, *drawn)):
                raise ValueError(
                    f'space="state" needs constraints on the states alone, but {name!r} involves an input, an '
                    'algebraic or an uncertain quantity; use space="margin"'
                )
            self._constraints.append(StateConstraint(margins[index], x, p, self._tolerances[index]))

    def entries(
        self, margins: MarginTable, plan: Plan, rollout: Rollout, rises: Array | None
    ) -> "StateTable":
        """The table of `margins`, with the states that they come from. The `rises` count as errors of the margins."""
        states = np.nan_to_num(rollout.states[1:], nan=DIVERGED, posinf=DIVERGED, neginf=-DIVERGED)
        inherited = {field.name: vars(margins)[field.name] for field in fields(MarginTable)}
        errors = rollout.errors if rises is None else rollout.errors + rises
        # A sample that violates does so with or without its error.
        errors = np.where(rollout.margins <= self._tolerances[:, None, None], errors, 0.0).max(axis=2)
        return StateTable(
            **inherited,
            states=states,
            errors=errors.ravel(),
            known=plan.parameters[1:],
            constraints=self._constraints,
        )


@dataclass(frozen=True, eq=False)
class StateTable(MarginTable):
    """Entries whose outcomes are states."""

    states: Array  # (step, nx, sample)
    errors: Array  # (entry,): the error of the margin, by which its safe set shrinks
    known: Array  # (step, np)
    constraints: list[StateConstraint]

    def outcomes(self, entry: int) -> Array:
        step = entry % len(self.states)
        return np.ascontiguousarray(self.states[step, :, self.independent(self.strides[entry])].T)

    def on_outcomes(self, ambiguity: AmbiguitySet) -> AmbiguitySet:
        return ambiguity.on_states()

    def on_largest(self, ambiguity: AmbiguitySet) -> AmbiguitySet:
        return ambiguity.on_margins()

    def _uncertain_bounds(
        self, ambiguity: AmbiguitySet, chosen: Indices, samples: slice, shifts: Array, delta: float | None
    ) -> MarginBounds:
        on_states = ambiguity.on_states()
        risks = [
            self._risk(on_states, entry, shift, delta) for entry, shift in zip(chosen, shifts, strict=True)
        ]
        # A state that diverged is a violation, whichever side of the limit its stand-in lies on.
        risk = np.minimum(np.array(risks) + self.summary.diverged[chosen], 1.0)
        return MarginBounds(risk, np.full(len(chosen), np.nan))

    def _risk(self, ambiguity: AmbiguitySet, entry: int, shift: float, delta: float | None) -> float:
        row, step = divmod(entry, len(self.states))
        points = self.outcomes(entry)
        space = Box().sized(points.shape[1], "support")
        loss = Violation(
            self.constraints[row].region(self.known[step], shift - self.errors[entry], points).on(space)
        )
        if delta is None:
            return proven_probability(ambiguity.solve(Samples.even(points), loss, space), loss)
        return ambiguity.confident_bound(points, loss, space, delta)[0]
