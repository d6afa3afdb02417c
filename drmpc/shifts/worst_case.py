"""A certificate's worst case, as an uncertainty that a plant can be run on."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array, Indices
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Plan
from drmpc.modeling import Draws
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.probability import worst_case_probability
from drmpc.shifts.reweighted import (
    Reweighted,
    WorstShift,
    flatten,
    independent_draws,
    sample_parts,
    unflatten,
)
from drmpc.shifts.views import space_of

_STRETCHES = 200  # Candidate outcomes along each of the two most extreme samples.
_MOST_STRETCH = 4.0  # They lie up to this many times as far from the mean.
_LEAST_SAMPLES = 100
_MOST_SAMPLES = 100_000
# Over the draws, each of which answers the others. Further ones gain less than the sampling error.
_SWEEPS = 3
_TRIALS = 100_000  # They count a risk of 5% to within 0.15 points.
# Of two outcomes that are equally likely to violate, the one with the larger margin is worse.
_TIE_BREAK = 1e-9


def worst_case_shift(
    controller: CertifiedMPC, plan: Plan, constraint: str | None = None, *, samples: int = 5000, seed: int = 0
) -> WorstShift:
    """The uncertainty within the controller's ambiguity set under which this plan's first input violates most.

    A row is attacked at its reach, the first step that the input can move. Only disturbances that can really
    occur are used, and with `space="draws"` each draw shifts on its own, blind to the earlier ones. So the `risk`
    can be lower than the certificate's.

    Args:
        controller: Gives the uncertainty, the ambiguity set, where that sits, and the support.
        plan: Whose first input is attacked.
        constraint: The row to violate; by default the one most at risk.
        samples: How many draws the set is centred on, from 100 to 100,000.
        seed: Fixes those draws.

    Returns:
        An uncertainty for `simulate`, with the chance of the violation as its `risk`.

    Raises:
        TypeError: If `controller` is no `CertifiedMPC`.
        ValueError: If no such constraint is imposed at its reach, the plan diverges or is not reached by any
            uncertainty, constants are uncertain together with noise, or the set sits on the state or is a
            `ShiftSet`.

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
    _check_realisable(controller)
    problem = plan.problem
    at_reach = problem.lags
    rows = [row for index, row in enumerate(problem.rows) if problem.enforced[index, at_reach[index]]]
    if constraint is not None:
        known_names("constraint", [constraint], rows)
        rows = [constraint]

    samples = count("samples", samples, least=_LEAST_SAMPLES, most=_MOST_SAMPLES)
    targets = [_Target.of(controller, plan, row, samples, seed) for row in rows]
    margins = [target.margins(flatten(target.drawn)) for target in targets]
    if not np.isfinite(margins).all() or not any(np.ptp(values) for values in margins):
        raise ValueError(
            "this worst case cannot be realised: the plan diverges before its input takes effect, or no "
            "uncertainty reaches a constraint by then"
        )
    attack = _on_draws if space_of(controller) == "draws" else _on_margin
    shifts = [attack(target) for target, values in zip(targets, margins, strict=True) if np.ptp(values)]
    return max(shifts, key=lambda shift: shift.risk)


def _check_realisable(controller: CertifiedMPC) -> None:
    if controller.ambiguity.shift_sizes is not None:
        raise ValueError(
            f"{controller.ambiguity!r} moves the draws, and this search only reweights them. Its members are "
            "drmpc.shift(uncertainty, ...) up to its sizes: run those, or sweep over them with drmpc.sweep"
        )
    base = controller.uncertainty
    if base.constant and (base.per_step or base.initial_state):
        raise ValueError(
            "this worst case cannot be realised: it ties a constant, which is drawn once, to noise that is drawn "
            "at every step. Certify the two apart, or use drmpc.shift"
        )
    if space_of(controller) == "state":
        raise ValueError(
            "this worst case cannot be realised: a set on the state holds states that no disturbance causes. "
            'Attack controller.replace(space="margin"), or use drmpc.shift'
        )


class _Target(NamedTuple):
    """One row of a plan at its reach, with samples of the steps up to there."""

    controller: CertifiedMPC
    plan: Plan
    row: str
    drawn: Draws
    seed: int

    @classmethod
    def of(cls, controller: CertifiedMPC, plan: Plan, row: str, samples: int, seed: int) -> "_Target":
        problem = plan.problem
        index = problem.rows.index(row)
        steps = int(problem.lags[index]) + 1
        if controller.uncertainty.recorded_steps(plan.step, steps) < steps:
            raise ValueError(
                f"the recorded trajectories end before {row!r} is reached from step {plan.step}; record longer "
                "ones, or say after how many steps they start again with Uncertainty(period=...)"
            )
        drawn = controller.uncertainty.from_step(plan.step, steps).draw(problem.model, samples, steps, seed)
        return cls(controller, plan, row, drawn, seed)

    def margins(self, outcomes: Array) -> Array:
        """(outcome,), for flat (entry, outcome) draws."""
        problem = self.plan.problem
        index = problem.rows.index(self.row)
        tolerance = problem.own_tolerances[index]
        rollout = self.plan.rollout(unflatten(outcomes, self.drawn), steps=self.drawn.steps)
        return rollout.margins[index, -1] - tolerance

    def possible(self, margins: Array) -> Indices:
        """The samples, and those of the stretched outcomes after them whose margins lie in the support."""
        is_possible = np.isfinite(margins)
        support = self.controller.support
        if isinstance(support, Mapping):
            support = self.plan.problem.by_row(support).get(self.row)
        if support is not None:
            is_possible &= (margins >= support.lower) & (margins <= support.upper)
        is_possible[: self.drawn.count] = True
        return np.flatnonzero(is_possible)


def _on_margin(target: _Target) -> WorstShift:
    """Solve the finite program on the samples, and on the two most extreme ones stretched about the mean."""
    drawn = flatten(target.drawn)
    outcomes = _with_stretched_extremes(drawn, target.margins(drawn))
    margins = target.margins(outcomes)
    possible = target.possible(margins)
    sampled, stretched = np.split(margins[possible], [target.drawn.count])
    worst = worst_case_probability(sampled, target.controller.ambiguity, support=stretched)

    atoms = possible[_nearest(margins[possible], worst.points)]
    weights = worst.weights / worst.weights.sum()
    whole = Reweighted(np.arange(len(drawn)), outcomes[:, atoms], weights)
    return WorstShift(target.drawn, [whole], target.row, risk=float(weights @ (margins[atoms] > 0)))


def _on_draws(target: _Target) -> WorstShift:
    """Give each draw in turn the worst distribution in its own ball, against those that the others have.

    The search takes the margin for a sum of the draws' effects. The risk is then counted on true rollouts.
    """
    drawn = flatten(target.drawn)
    centre = drawn.mean(axis=1, keepdims=True)
    at_centre = target.margins(centre)[0]

    def margins_by(entries: Indices, values: Array) -> Array:
        outcomes = np.repeat(centre, values.shape[1], axis=1)
        outcomes[entries] = values
        return target.margins(outcomes)

    parts = []
    effects = []
    for entries in independent_draws(target.controller.uncertainty, target.plan.problem.model, target.drawn):
        values = _with_stretched_extremes(drawn[entries], margins_by(entries, drawn[entries]))
        margins = margins_by(entries, values)
        possible = target.possible(margins)
        unshifted = (possible < target.drawn.count) / target.drawn.count
        parts.append(Reweighted(entries, values[:, possible], unshifted))
        effects.append(margins[possible] - at_centre)

    rng = np.random.default_rng(target.seed)
    trials = np.array(
        [rng.choice(effect, _TRIALS, p=part.weights) for effect, part in zip(effects, parts, strict=True)]
    )
    moving = [index for index, effect in enumerate(effects) if np.ptp(effect) > 0]
    for index in _SWEEPS * moving:
        rest = at_centre + np.delete(trials, index, axis=0).sum(axis=0)
        weights = _worst_weights(target.controller.ambiguity, effects[index], rest, target.drawn.count)
        parts[index] = parts[index]._replace(weights=weights)
        trials[index] = rng.choice(effects[index], _TRIALS, p=weights)

    outcomes = sample_parts(parts, target.drawn, _TRIALS, rng)
    return WorstShift(target.drawn, parts, target.row, risk=float((target.margins(outcomes) > 0).mean()))


def _worst_weights(ambiguity: AmbiguitySet, effects: Array, rest: Array, sampled: int) -> Array:
    """The weights in the set around the first `sampled` outcomes that make effect + rest > 0 most likely.

    A set that sits on draws sees only which outcomes differ, so their numbers serve as its points.
    """
    chances = 1 - np.searchsorted(np.sort(rest), -effects, side="right") / len(rest)
    losses = chances + _TIE_BREAK * effects / np.ptp(effects)
    numbers = np.arange(len(effects), dtype=float)[:, None]
    loss = FunctionLoss(lambda points: losses[points[:, 0].astype(int)], provable=False)
    worst = ambiguity.solve(Samples.even(numbers[:sampled]), loss, numbers[sampled:]).distribution
    weights = np.bincount(worst.points[:, 0].astype(int), worst.weights, minlength=len(effects))
    return weights / weights.sum()


def _with_stretched_extremes(values: Array, margins: Array) -> Array:
    """(entry, sample) values, and then those with the least and greatest margin at many distances from the mean."""
    extremes = np.repeat([margins.argmin(), margins.argmax()], _STRETCHES)
    factors = np.tile(np.linspace(0, _MOST_STRETCH, _STRETCHES), 2)
    centre = values.mean(axis=1, keepdims=True)
    return np.hstack([values, centre + factors * (values[:, extremes] - centre)])


def _nearest(values: Array, targets: Array) -> Indices:
    """For each target, the index of the nearest of the `values`."""
    order = np.argsort(values)
    ordered = values[order]
    return order[np.searchsorted((ordered[1:] + ordered[:-1]) / 2, targets)]
