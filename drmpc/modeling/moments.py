"""The means and standard deviations of an uncertainty, in which its shifts are measured."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.draws import Draws
from drmpc.modeling.model import Model
from drmpc.modeling.recorded import SCENARIO
from drmpc.modeling.uncertainty import Uncertainty

MOMENT_SAMPLES = 50_000  # A mean is then right to about 0.005 standard deviations.
_LEAST_TRAJECTORIES = 100  # However long they are, since their steps may depend on each other.
# One recorded row in this many. Fewer give poor moments, and more leave little to certify.
_SET_ASIDE_PART = 5
_SET_ASIDE_STREAM = 7_000_011  # No controller's seed shares it.


class Moments(NamedTuple):
    """Of each row of one group of draws."""

    mean: Array
    deviation: Array


def moments(uncertainty: Uncertainty, model: Model, group: str) -> Moments:
    """Those of "constant", "per_step" or "initial_state". The seed is fixed, so they are always the same."""
    values = pooled_samples(uncertainty, model, group, MOMENT_SAMPLES)
    return Moments(values.mean(axis=1), values.std(axis=1))


def rows_for_moments(uncertainty: Uncertainty) -> dict[str, Indices]:
    """By kind of table, the recorded rows that give the moments where the others must have no say in them."""
    rng = np.random.default_rng(_SET_ASIDE_STREAM)
    return {
        kind: np.sort(rng.permutation(total)[: min(max(total // _SET_ASIDE_PART, 2), MOMENT_SAMPLES)])
        for kind, total in uncertainty.row_counts.items()
    }


def pooled_samples(uncertainty: Uncertainty, model: Model, group: str, count: int) -> Array:
    """About `count` samples of one group, (entry, sample), pooled over the steps of recorded trajectories."""
    if group != "per_step":
        return group_values(uncertainty.draw(model, max(count, _LEAST_TRAJECTORIES), 0, rng=0), group)
    recorded = uncertainty.tables.get(SCENARIO, {})
    steps = min((data.shape[1] for (kind, _), data in recorded.items() if kind == group), default=1)
    draws = uncertainty.draw(model, max(count // steps, _LEAST_TRAJECTORIES), steps, rng=0)
    return np.concatenate(list(draws.per_step), axis=1)


def group_values(draws: Draws, group: str) -> Array:
    """The field of that name."""
    groups = {"constant": draws.constant, "per_step": draws.per_step, "initial_state": draws.initial_state}
    return groups[group]


def group_places(uncertainty: Uncertainty, model: Model, draws: Draws, group: str) -> dict[str, list[int]]:
    """The rows of each name in the group's array of draws."""
    if group == "initial_state":
        return {name: model.states.entries([name]) for name in uncertainty.initial_state}
    names = uncertainty.constant if group == "constant" else uncertainty.per_step
    drawn = draws.constant_index if group == "constant" else draws.per_step_index
    return {name: [drawn.index(entry) for entry in model.parameters.entries([name])] for name in names}
