"""The random numbers of each episode: the same for every controller, worker count and order of work."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.estimation.sensor import Sensor
from drmpc.modeling import Model, Uncertainty
from drmpc.modeling.uncertainty import SCENARIO, STEP, JointDraws

_BLOCK_STEPS = 4_096  # Episodes are drawn in blocks of about this many steps, whoever asks for them.
_DRAWS, _ERRORS, _NOISE, _STARTS, _ROWS = range(5)


@dataclass(frozen=True, eq=False)
class EpisodeDraws:
    """All that is random in some episodes. The episode axis is last."""

    x0: Array  # (nx, n)
    constant: Array  # (drawn, n)
    per_step: Array  # (step, drawn, n)
    errors: Array  # (step, nx, n): the true state minus the one that the controller is given
    noise: Array  # (step, measured, n)


class EpisodeSampler:
    """Draws the luck of any episode from the seed and the episode's number alone."""

    def __init__(
        self,
        model: Model,
        uncertainty: Uncertainty,
        sensor: Sensor | None,
        x0: Any,
        *,
        steps: int,
        episodes: int,
        seed: int,
    ) -> None:
        self.model, self.uncertainty, self.sensor = model, uncertainty, sensor
        self.steps, self.episodes, self.seed = steps, episodes, seed
        self._block = max(1, _BLOCK_STEPS // steps)
        self._latest: tuple[int, EpisodeDraws] | None = None
        self.starts = self._starts(x0)
        self._rows = {kind: self._order(kind, total) for kind, total in uncertainty.row_counts.items()}
        probe = uncertainty.draw(model, 1, steps, 0)
        self.constant_index, self.per_step_index = probe.constant_index, probe.per_step_index
        self.has_errors = bool(uncertainty.initial_state) or isinstance(probe, JointDraws)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_latest": None}

    def _rng(self, purpose: int, block: int = 0) -> np.random.Generator:
        # The first key sets these streams apart from those of a controller with the same seed.
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(0x51AB, purpose, block)))

    def _starts(self, x0: Any) -> Array:
        states = self.model.states
        if callable(x0):
            rng = self._rng(_STARTS)
            return np.column_stack([states.flatten("x0(rng)", x0(rng)) for _ in range(self.episodes)])
        if any(isinstance(label, str) for label in getattr(x0, "columns", ())):
            if missing := [label for label in states.labels if label not in x0.columns]:
                raise ValueError(f"x0 lacks the columns {missing}; it has {list(x0.columns)}")
            x0 = x0[list(states.labels)].to_numpy()
        named = isinstance(x0, Mapping) or (
            hasattr(x0, "to_dict") and x0.ndim == 1
        )  # A row of a pandas table
        if not named:
            x0 = finite_array("x0", x0)
            if x0.ndim == 2 and x0.size != states.size:
                if x0.shape != (self.episodes, states.size):
                    raise ValueError(
                        f"x0 must be one state, or one for each episode with shape "
                        f"{(self.episodes, states.size)}, got {x0.shape}"
                    )
                return x0.T.copy()
        return np.broadcast_to(states.flatten("x0", x0)[:, None], (states.size, self.episodes))

    def _order(self, kind: str, total: int) -> np.ndarray | None:
        """The order in which recorded rows are used, or None where they are drawn with replacement."""
        if kind == SCENARIO and self.episodes >= total:
            return np.arange(total)
        needed = self.episodes * (self.steps if kind == STEP else 1)
        return (
            self._rng(_ROWS, kind == STEP).choice(total, needed, replace=False) if needed <= total else None
        )

    @property
    def reuses_records(self) -> bool:
        """Whether a recorded row serves twice, so that episodes are no independent samples of its source."""
        tables = self.uncertainty.tables
        errors = any(group == "initial_state" for group, _ in tables.get(SCENARIO, {}))
        needed = {STEP: self.episodes * self.steps, SCENARIO: self.episodes}
        short = any(needed[kind] > total for kind, total in self.uncertainty.row_counts.items())
        return short or (errors and self.steps > 1) or bool(self.sensor and self.sensor.noise.row_counts)

    def _draw(self, block: int) -> EpisodeDraws:
        size, steps, model = self._block, self.steps, self.model
        numbers = np.arange(block * size, (block + 1) * size)
        rng, rows = self._rng(_DRAWS, block), {}
        for kind, order in self._rows.items():
            places = numbers if kind == SCENARIO else numbers * steps + np.arange(steps)[:, None]
            total = self.uncertainty.row_counts[kind]
            rows[kind] = (
                rng.integers(total, size=places.shape) if order is None else order[places % len(order)]
            )
        draws = self.uncertainty.draw(model, size, steps, rng, rows=rows)
        errors = draws.errors if isinstance(draws, JointDraws) else None
        if errors is None:
            errors = np.zeros((steps, model.nx, size))
            if self.uncertainty.initial_state:
                errors = self._errors(self._rng(_ERRORS, block))
            errors[0] = draws.initial_state
        noise = np.empty((steps, 0, size))
        if self.sensor is not None:
            noise = self.sensor.draw(size, steps, self._rng(_NOISE, block))
        return EpisodeDraws(
            self.starts[:, numbers % self.episodes], draws.constant, draws.per_step, errors, noise
        )

    def _errors(self, rng: np.random.Generator) -> Array:
        count, total = self.steps * self._block, self.uncertainty.row_counts.get(SCENARIO)
        rows = {} if total is None else {SCENARIO: rng.integers(total, size=count)}
        drawn = self.uncertainty.draw(self.model, count, 0, rng, rows=rows).initial_state
        return drawn.reshape(-1, self.steps, self._block).transpose(1, 0, 2).copy()

    def take(self, episodes: range) -> EpisodeDraws:
        """The luck of consecutive episodes."""
        parts = []
        for block in range(episodes.start // self._block, (episodes.stop - 1) // self._block + 1):
            latest = self._latest
            if latest is None or latest[0] != block:
                latest = self._latest = block, self._draw(block)
            first = block * self._block
            cut = slice(max(episodes.start - first, 0), episodes.stop - first)
            parts.append([getattr(latest[1], field.name)[..., cut] for field in fields(EpisodeDraws)])
        return EpisodeDraws(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def parameters(self, drawn: EpisodeDraws, known: Array) -> Array:
        """All parameters, (np, step, n), from the `known` ones, (step, np)."""
        values = np.repeat(known.T[:, :, None], drawn.x0.shape[1], axis=2)
        values[list(self.constant_index)] = drawn.constant[:, None]
        values[list(self.per_step_index)] = drawn.per_step.transpose(1, 0, 2)
        return values
