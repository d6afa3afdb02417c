"""An uncertainty that draws given outcomes by their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Indices
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.draws import JointDraws
from drmpc.modeling.recorded import Key
from drmpc.modeling.uncertainty import Seed


def flatten(draws: Draws) -> Array:
    """(entry, sample): the state errors, the constants, and then each step's draws."""
    return np.concatenate([draws.initial_state, draws.constant, *draws.per_step])


def unflatten(values: Array, like: Draws) -> Draws:
    """The inverse of `flatten`, for any number of samples."""
    ends = np.cumsum([len(like.initial_state), len(like.constant)])
    initial_state, constant, per_step = np.split(np.ascontiguousarray(values, dtype=float), ends)
    per_step = per_step.reshape(*like.per_step.shape[:2], values.shape[1])
    return replace(like, initial_state=initial_state, constant=constant, per_step=per_step, rows={})


def independent_draws(uncertainty: Uncertainty, model: Model, drawn: Draws) -> list[Indices]:
    """The flat entries of each draw. Recorded names that share their rows stay together."""
    places = unflatten(np.arange(len(flatten(drawn)), dtype=float)[:, None], drawn)
    parameters = np.arange(model.np)
    by_name = {
        Key("initial_state", name): places.initial_state[model.states[name]]
        for name in uncertainty.initial_state
    }
    for name in uncertainty.constant:
        by_name[Key("constant", name)] = places.constant[
            np.isin(drawn.constant_index, parameters[model.parameters[name]])
        ]
    for name in uncertainty.per_step:
        is_named = np.isin(drawn.per_step_index, parameters[model.parameters[name]])
        by_name[Key("per_step", name)] = places.per_step[:, is_named]

    tables = [list(table) for table in uncertainty.tables.values()]
    apart = [[key] for key in by_name if not any(key in table for table in tables)]
    draws = []
    for keys in (*tables, *apart):
        group, name = keys[0]
        if group == "per_step" and name not in uncertainty.trajectories:
            draws += list(np.concatenate([by_name[key] for key in keys], axis=1))  # One for each step
        else:
            draws.append(np.concatenate([by_name[key] for key in keys], axis=None))
    return [entries.ravel().astype(np.int64) for entries in draws]


class Reweighted(NamedTuple):
    """The distribution of some flat `entries`: (entry, outcome) `values` with (outcome,) `weights`."""

    entries: Indices
    values: Array
    weights: Array


def sample_parts(parts: Sequence[Reweighted], layout: Draws, count: int, rng: np.random.Generator) -> Array:
    """Flat (entry, count) draws, in which the `parts` are independent. Entries of no part are 0."""
    outcomes = np.zeros((len(flatten(layout)), count))
    for entries, values, weights in parts:
        outcomes[entries] = values[:, rng.choice(len(weights), count, p=weights)]
    return outcomes


class WorstShift(Uncertainty, Frozen):
    """The worst case of a plan, from its first step to a row's reach. `worst_case_shift` makes it.

    Args:
        layout: Draws of those steps. Only their shape is used.
        parts: Independent distributions, each of some of their entries.
        constraint: The row that they are worst for.
        risk: The chance that they violate it at its reach.

    Attributes:
        constraint: The row that it is worst for.
        risk: The chance that the plan violates that row at its reach.
    """

    def __init__(self, layout: Draws, parts: Sequence[Reweighted], constraint: str, risk: float) -> None:
        super().__init__()
        self._layout = layout.select([0])
        self._parts = tuple(parts)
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
        """Samples in which independent copies of the worst case follow each other.

        Args:
            model: The model that the samples are for.
            count: How many samples.
            steps: The length of each.
            rng: A seed or a generator.
            rows: Not used, since nothing is recorded.

        Raises:
            ValueError: If the model has another number of states than the plan had.
        """
        layout = self._layout
        if len(layout.initial_state) != model.nx:
            raise ValueError("this worst case was made for a model with other states")
        length = max(steps, 1)
        outcomes = sample_parts(self._parts, layout, length * count, np.random.default_rng(rng))
        drawn = unflatten(outcomes, layout)
        # Each step has an outcome, for its error of the state. It takes its disturbance from the copy that it is in.
        errors = drawn.initial_state.reshape(model.nx, length, count).transpose(1, 0, 2).copy()
        copies = drawn.per_step.reshape(*layout.per_step.shape[:2], length, count)
        within = np.arange(steps) % layout.steps
        return JointDraws(
            initial_state=errors[0],
            constant=drawn.constant[:, :count].copy(),
            per_step=np.ascontiguousarray(copies[within, :, np.arange(steps) - within]),
            constant_index=layout.constant_index,
            per_step_index=layout.per_step_index,
            errors=errors,
        )
