"""A certificate's worst case, as an uncertainty that a plant can be run on."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count, known_names
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Indices
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Plan
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.uncertainty import JointDraws
from drmpc.risk.losses.regions import Box
from drmpc.risk.worst_case.probability import worst_case_probability
from drmpc.shifts.shifted import Seed

_STRETCHES = 200  # Candidate outcomes along each of the two most extreme samples.
_REACH = 4.0  # They lie up to this many times as far from the mean.
_LEAST_SAMPLES = 100
_MOST_SAMPLES = 100_000


def worst_case_shift(
    controller: CertifiedMPC, plan: Plan, constraint: str | None = None, *, samples: int = 5000, seed: int = 0
) -> "WorstShift":
    """The uncertainty within the controller's ambiguity set under which this plan's first step violates most.

    The certificate's worst case is a distribution of the margin. Here it is restricted to margins that some
    disturbance really causes, so its `risk` can be lower.

    Args:
        controller: Gives the uncertainty, the ambiguity set and the support.
        plan: Whose first step is attacked.
        constraint: The row to violate; by default the one most at risk.
        samples: How many draws the set is centred on, from 100 to 100,000.
        seed: Fixes those draws.

    Returns:
        An uncertainty for `simulate`, with the chance of the violation as its `risk`.

    Raises:
        TypeError: If `controller` is no `CertifiedMPC`.
        ValueError: If the first step has no such constraint, diverges or is not reached by any uncertainty, or
            if constants are uncertain together with noise.

    Example:
        >>> model = dr.Model.discrete(
        ...     lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0}
        ... )
        >>> problem = dr.ControlProblem(
        ...     model, 1, stage_cost=lambda v: (v.u - 0.8) ** 2, state_bounds={"x": (None, 1)}
        ... )
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> safe = dr.CertifiedMPC(dr.ScenarioMPC(problem), noise, ambiguity=dr.KLBall(0.01), max_risk=0.1)
        >>> worst = dr.worst_case_shift(safe, safe.plan([0.0]))
        >>> worst.constraint, round(worst.risk, 2)
        ('x_upper', 0.05)
    """
    if not isinstance(controller, CertifiedMPC):
        raise TypeError(f"controller must be a CertifiedMPC, got {type(controller).__name__}")
    problem = plan.problem
    base = controller.uncertainty
    if base.constant and (base.per_step or base.initial_state):
        raise ValueError(
            "this worst case cannot be realised: it ties a constant, which is drawn once, to noise that is drawn "
            "at every step. Certify the two apart, or use drmpc.shift"
        )
    rows = [row for row, enforced in zip(problem.rows, problem.enforced[:, 0], strict=True) if enforced]
    if constraint is not None:
        known_names("constraint", [constraint], rows)
        rows = [constraint]

    samples = count("samples", samples, least=_LEAST_SAMPLES, most=_MOST_SAMPLES)
    drawn = base.draw(problem.model, samples, 1, seed)
    first_step = plan.rollout(drawn, steps=1).margins[:, 0]
    margins = dict(zip(problem.rows, first_step, strict=True))
    movable = [row for row in rows if np.ptp(margins[row]) > 0]
    if not movable or not np.isfinite(first_step).all():
        raise ValueError(
            "this worst case cannot be realised: the first step diverges, or no uncertainty reaches it"
        )
    shifts = [_realised(controller, plan, drawn, margins[row], row) for row in movable]
    return max(shifts, key=lambda shift: shift.risk)


def _realised(controller: CertifiedMPC, plan: Plan, drawn: Draws, margins: Array, row: str) -> "WorstShift":
    """Solve the finite program on the samples, and on the two most extreme ones stretched about the mean."""
    problem = plan.problem
    index = problem.rows.index(row)
    outcomes = _with_stretched_extremes(drawn, margins)
    tolerance = problem.tolerances[index] * problem.tolerance_given[index]
    reached = plan.rollout(outcomes, steps=1).margins[index, 0] - tolerance

    is_stretched = np.arange(outcomes.count) >= drawn.count
    is_possible = np.isfinite(reached)
    support = _support(controller, row, problem.groups[index])
    if support is not None:
        is_possible &= ~is_stretched | ((reached >= support.lower) & (reached <= support.upper))
    worst = worst_case_probability(
        reached[~is_stretched], controller.ambiguity, support=reached[is_stretched & is_possible]
    )

    possible = np.flatnonzero(is_possible)
    atoms = possible[_nearest(reached[possible], worst.points)]
    weights = worst.weights / worst.weights.sum()
    return WorstShift(outcomes.select(atoms), weights, row, risk=float(weights @ (reached[atoms] > 0)))


def _with_stretched_extremes(drawn: Draws, margins: Array) -> Draws:
    """The draws, followed by those with the least and the greatest margin at many distances from the mean."""
    extremes = np.repeat([margins.argmin(), margins.argmax()], _STRETCHES)
    factors = np.tile(np.linspace(0, _REACH, _STRETCHES), 2)

    def extended(values: Array) -> Array:
        centre = values.mean(axis=-1, keepdims=True)
        return np.concatenate([values, centre + factors * (values.take(extremes, axis=-1) - centre)], axis=-1)

    return replace(
        drawn,
        initial_state=extended(drawn.initial_state),
        constant=extended(drawn.constant),
        per_step=extended(drawn.per_step),
        rows={},
    )


def _support(controller: CertifiedMPC, row: str, constraint: str) -> Box | None:
    if isinstance(controller.support, Mapping):
        return controller.support.get(row, controller.support.get(constraint))
    return controller.support


def _nearest(values: Array, targets: Array) -> Indices:
    """For each target, the index of the nearest of the `values`."""
    order = np.argsort(values)
    ordered = values[order]
    return order[np.searchsorted((ordered[1:] + ordered[:-1]) / 2, targets)]


class WorstShift(Uncertainty, Frozen):
    """An uncertainty that draws whole outcomes of one step by their weights. `worst_case_shift` makes it.

    Args:
        outcomes: Draws of one step.
        weights: The probability of each.
        constraint: The row that they are worst for.
        risk: The chance that they violate it at the plan's first step.

    Attributes:
        outcomes: Draws of one step.
        weights: The probability of each.
        constraint: The row that they are worst for.
        risk: The chance that they violate it at the plan's first step.
    """

    def __init__(self, outcomes: Draws, weights: Array, constraint: str, risk: float) -> None:
        super().__init__()
        self.outcomes = outcomes
        self.weights = weights.copy()
        self.weights.flags.writeable = False
        self.constraint = constraint
        self.risk = risk
        self._freeze()

    def __repr__(self) -> str:
        return f"the worst case for {self.constraint!r}, with a first-step risk of {self.risk:.3g}"

    def draw(
        self,
        model: Model,
        count: int,
        steps: int,
        rng: Seed = None,
        *,
        rows: Mapping[str, ArrayLike] | None = None,
    ) -> Draws:
        """Samples in which each step is one of the outcomes, independently of the other steps.

        Args:
            model: The model that the samples are for.
            count: How many samples.
            steps: The length of each.
            rng: A seed or a generator.
            rows: Not used, since nothing is recorded.

        Raises:
            ValueError: If the model has another number of states than the plan had.
        """
        outcomes = self.outcomes
        if len(outcomes.initial_state) != model.nx:
            raise ValueError("this worst case was made for a model with other states")
        picked = np.random.default_rng(rng).choice(outcomes.count, (max(steps, 1), count), p=self.weights)
        errors = outcomes.initial_state[:, picked].transpose(1, 0, 2).copy()
        per_step = outcomes.per_step[0][:, picked].transpose(1, 0, 2).copy()
        return JointDraws(
            initial_state=errors[0],
            constant=outcomes.constant[:, picked[0]],
            per_step=per_step[:steps],
            constant_index=outcomes.constant_index,
            per_step_index=outcomes.per_step_index,
            errors=errors,
        )
