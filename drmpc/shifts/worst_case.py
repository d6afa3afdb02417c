"""A certificate's worst case, as an uncertainty that a plant can be run on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Plan
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.uncertainty import JointDraws
from drmpc.risk.worst_case.probability import worst_case_probability

_STRETCHES = 400  # Candidate outcomes beyond the samples.
_REACH = 4.0  # They lie up to this many times as far out as the furthest sample.
_FIELDS = ("initial_state", "constant", "per_step")


def worst_case_shift(
    controller: Any, plan: Plan, constraint: str | None = None, *, samples: int = 5000, seed: int = 0
) -> "WorstShift":
    """The uncertainty within the controller's ambiguity set under which this plan's first step violates most.

    The certificate's worst case is a distribution of the margin. Here it is restricted to margins that some
    disturbance really causes, so its `risk` can be lower. `constraint` defaults to the one most at risk.
    """
    if not isinstance(controller, CertifiedMPC):
        raise TypeError(f"controller must be a CertifiedMPC, got {type(controller).__name__}")
    problem, base = plan.problem, controller.uncertainty
    if base.constant and (base.per_step or base.initial_state):
        raise ValueError(
            "this worst case cannot be realised: it ties a constant, which is drawn once, to noise that is drawn "
            "at every step. Certify the two apart, or use drmpc.shift"
        )
    rows = [row for row, enforced in zip(problem.rows, problem.enforced[:, 0], strict=True) if enforced]
    known_names("constraint", [] if constraint is None else [constraint], rows)
    drawn = base.draw(problem.model, count("samples", samples, least=100, most=100_000), 1, seed)
    margins = plan.rollout(drawn, steps=1).margins[:, 0]
    movable = [
        row for row in ([constraint] if constraint else rows) if np.ptp(margins[problem.rows.index(row)]) > 0
    ]
    if not movable or not np.isfinite(margins).all():
        raise ValueError(
            "this worst case cannot be realised: the first step diverges, or no uncertainty reaches it"
        )
    shifts = [_realised(controller, plan, drawn, margins[problem.rows.index(row)], row) for row in movable]
    return max(shifts, key=lambda shift: shift.risk)


def _realised(controller: Any, plan: Plan, drawn: Draws, margins: Array, row: str) -> "WorstShift":
    """Solve the finite program on the samples, and on the two most extreme ones stretched about the mean."""
    extremes = drawn.select(np.repeat([margins.argmin(), margins.argmax()], _STRETCHES // 2))
    factors = np.tile(np.linspace(0, _REACH, _STRETCHES // 2), 2)
    joined: dict[str, Any] = {}
    for field in _FIELDS:
        values = getattr(drawn, field)
        centre = values.mean(axis=-1, keepdims=True)
        joined[field] = np.concatenate(
            [values, centre + factors * (getattr(extremes, field) - centre)], axis=-1
        )
    outcomes = replace(drawn, **joined, rows={})
    index = plan.problem.rows.index(row)
    tolerance = plan.problem.tolerances[index] * plan.problem.tolerance_given[index]
    reached = plan.rollout(outcomes, steps=1).margins[index, 0] - tolerance
    usable = np.flatnonzero(np.isfinite(reached))
    support = (
        controller.support.get(row, controller.support.get(plan.problem.groups[index]))
        if isinstance(controller.support, Mapping)
        else controller.support
    )
    if support is not None:
        usable = usable[
            (usable < drawn.count) | ((reached[usable] >= support.lower) & (reached[usable] <= support.upper))
        ]
    worst = worst_case_probability(
        reached[: drawn.count], controller.ambiguity, support=reached[usable[drawn.count :]]
    )
    order = usable[np.argsort(reached[usable])]
    atoms = order[np.searchsorted((reached[order][1:] + reached[order][:-1]) / 2, worst.points)]
    weights = worst.weights / worst.weights.sum()
    return WorstShift(outcomes.select(atoms), weights, row, float(weights @ (reached[atoms] > 0)))


class WorstShift(Uncertainty):
    """Draws whole outcomes of one step by their weights. `risk` is the chance that they violate `constraint`."""

    def __init__(self, outcomes: Draws, weights: Array, constraint: str, risk: float) -> None:
        super().__init__()
        self.outcomes, self.weights, self.constraint, self.risk = outcomes, weights, constraint, risk

    def __repr__(self) -> str:
        return f"the worst case for {self.constraint!r}, with a first-step risk of {self.risk:.3g}"

    def draw(
        self, model: Model, count: int, steps: int, rng: Any = None, *, rows: Mapping[str, Any] | None = None
    ) -> Draws:
        outcomes = self.outcomes
        if len(outcomes.initial_state) != model.nx:
            raise ValueError("this worst case was made for a model with other states")
        picked = np.random.default_rng(rng).choice(outcomes.count, (max(steps, 1), count), p=self.weights)
        errors, per_step = (
            part[:, picked].transpose(1, 0, 2).copy()
            for part in (outcomes.initial_state, outcomes.per_step[0])
        )
        indices = outcomes.constant_index, outcomes.per_step_index
        return JointDraws(
            errors[0], outcomes.constant[:, picked[0]], per_step[:steps], *indices, errors=errors
        )
