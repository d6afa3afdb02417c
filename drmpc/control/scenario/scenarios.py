"""The scenarios that a controller plans with."""

from typing import Any

import numpy as np

from drmpc._shared.checks import count, finite_array
from drmpc._shared.types import Array, Indices
from drmpc.modeling import ControlProblem, Draws, Uncertainty
from drmpc.modeling.uncertainty import SCENARIO

MAX_SCENARIOS = 100_000
_FRESH_SHARE = 3  # Fresh draws take one in this many recorded rows, which leaves the others for certificates.


class Scenarios:
    """`total` weighted scenarios: the same at every step, or if `fresh` drawn from the seed and the clock."""

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty,
        total: int,
        weights: Any,
        fresh: bool,
        seed: Any,
    ) -> None:
        self.problem, self.fresh = problem, fresh
        self.count = count("scenarios", total, most=MAX_SCENARIOS)
        self.weights = _weights(weights, self.count, uncertainty)
        if isinstance(seed, np.random.Generator):
            seed = int(seed.integers(2**63))
        self.entropy = np.random.SeedSequence(None if seed is None else count("seed", seed, least=0)).entropy
        rng = self._generator()
        self.source = uncertainty
        self.rows: dict[str, Indices] = {}  # Every recorded row that can ever be drawn.
        if fresh:
            for kind, rows in uncertainty.row_counts.items():
                needed = self.count * (1 if kind == SCENARIO else problem.horizon)
                self.rows[kind] = np.sort(rng.permutation(rows)[: max(needed, rows // _FRESH_SHARE)])
            self.source = uncertainty.take(self.rows)
        self._first = self._draw(rng)
        if not fresh:
            self.rows = {kind: np.unique(used) for kind, used in self._first.rows.items()}

    def _generator(self, *step: int) -> np.random.Generator:
        # The key keeps this stream apart from a certifier's or a simulator's that was given the same seed.
        return np.random.default_rng(np.random.SeedSequence(self.entropy, spawn_key=(0x5CE7A, *step)))

    def _draw(self, rng: np.random.Generator) -> Draws:
        # With more scenarios than rows, a random choice would still leave some rows out.
        recorded = self.source.row_counts.get(SCENARIO, self.count)
        rows = {SCENARIO: np.arange(self.count) % recorded} if recorded < self.count else None
        return self.source.draw(self.problem.model, self.count, self.problem.horizon, rng, rows=rows)

    def at(self, step: int) -> Draws:
        """The scenarios of the plan at `step`."""
        if not self.fresh or not step:
            return self._first
        return self._draw(self._generator(step))


class Widened:
    """Scenarios followed by extra ones of weight 0, to which only a worst case can move mass."""

    def __init__(self, samples: Scenarios, extra: Any) -> None:
        source, total = extra if isinstance(extra, tuple) and len(extra) == 2 else (extra, samples.count)
        if not isinstance(source, Uncertainty):
            raise TypeError(f"extra_scenarios must be an Uncertainty or (Uncertainty, count), got {extra!r}")
        seed = int(np.random.SeedSequence(samples.entropy, spawn_key=(0xE87A,)).generate_state(1)[0])
        self.samples, self.source = samples, source
        self.extra = Scenarios(
            samples.problem, source, count("extra_scenarios", total), None, samples.fresh, seed
        )
        self.weights = np.append(samples.weights, np.zeros(self.extra.count))
        self._first = self._joined(0)

    def _joined(self, step: int) -> Draws:
        own, extra = self.samples.at(step), self.extra.at(step)
        if (sorted(own.constant_index), sorted(own.per_step_index)) != (
            sorted(extra.constant_index),
            sorted(extra.per_step_index),
        ):
            raise ValueError(
                "extra_scenarios must draw the same constant and per_step parameters as the uncertainty"
            )
        constant = extra.constant[[extra.constant_index.index(index) for index in own.constant_index]]
        per_step = extra.per_step[:, [extra.per_step_index.index(index) for index in own.per_step_index]]
        pairs = ((own.initial_state, extra.initial_state), (own.constant, constant), (own.per_step, per_step))
        initial, constant, per_step = (np.ascontiguousarray(np.concatenate(pair, axis=-1)) for pair in pairs)
        return Draws(initial, constant, per_step, own.constant_index, own.per_step_index)

    def at(self, step: int) -> Draws:
        return self._joined(step) if self.samples.fresh and step else self._first


def _weights(weights: Any, total: int, uncertainty: Uncertainty) -> Array:
    if weights is None:
        return np.full(total, 1 / total)
    array = finite_array("weights", weights)
    if array.shape != (total,):
        raise ValueError(
            f"weights must have one entry for each of the {total} scenarios, got shape {array.shape}"
        )
    if (array < 0).any() or not array.any():
        raise ValueError("weights must not be negative, nor all zero")
    if (rows := uncertainty.row_counts.get(SCENARIO, total)) != total:
        raise ValueError(
            f"weights belong to recorded rows in their order, so give {rows} of them, got {total}"
        )
    return array / array.sum()
