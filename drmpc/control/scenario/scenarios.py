"""The scenarios that a controller plans with."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count, finite_array
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Indices
from drmpc.control.planning_data import PlanningData, UsedRows
from drmpc.modeling import ControlProblem, Draws, Uncertainty
from drmpc.modeling.recorded import SCENARIO

MAX_SCENARIOS = 100_000
_FRESH_SHARE = 3  # Fresh draws take one in this many recorded rows, which leaves the others for certificates.
# These keep the streams apart from each other, and from a certifier's or a simulator's with the same seed.
_OWN_STREAM = 0x5CE7A
_EXTRA_STREAM = 0xE87A


class Scenarios(ABC):
    """Weighted scenarios: the same at every step, or if `fresh` drawn from the seed and the clock.

    Attributes:
        weights: Their weights in the cost, (count,).
        planning_data: Every recorded row that can ever be drawn.
    """

    weights: Array
    planning_data: PlanningData

    def __init__(self, first: Draws, fresh: bool) -> None:
        self.fresh = fresh
        self._first = _own_copy(first)
        _make_read_only(self._first)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _make_read_only(self._first)  # Arrays come out of a pickle writable.

    def at(self, step: int) -> Draws:
        """The scenarios of the plan at `step`. Those that are kept are read-only."""
        return self._draw(step) if self.fresh and step else self._first

    @abstractmethod
    def _draw(self, step: int) -> Draws:
        """New draws for this step."""


class Sampled(Scenarios):
    """`total` samples of an uncertainty, or of none."""

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty | None,
        total: int,
        weights: ArrayLike | None,
        fresh: bool,
        seed: int | None,
    ) -> None:
        self.problem = problem
        self.count = count("scenarios", total, most=MAX_SCENARIOS)
        self.entropy = np.random.SeedSequence(seed).entropy
        self._source = Uncertainty() if uncertainty is None else uncertainty
        self.weights = _checked_weights(weights, self.count, self._source)
        rng = self._generator()
        if fresh:
            rows = self._reserve_rows(rng)
            self._source = self._source.take(rows)
        first = self._sample(rng)
        super().__init__(first, fresh)
        self.planning_data = ()
        if uncertainty is not None:
            self.planning_data = (UsedRows(uncertainty, rows if fresh else first.rows),)

    def _generator(self, *step: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.entropy, spawn_key=(_OWN_STREAM, *step)))

    def _reserve_rows(self, rng: np.random.Generator) -> dict[str, Indices]:
        """The recorded rows that fresh draws may take."""
        reserved = {}
        for kind, recorded in self._source.row_counts.items():
            needed = self.count if kind == SCENARIO else self.count * self.problem.horizon
            reserved[kind] = np.sort(rng.permutation(recorded)[: max(needed, recorded // _FRESH_SHARE)])
        return reserved

    def _sample(self, rng: np.random.Generator) -> Draws:
        # With more scenarios than rows, a random choice would still leave some rows out.
        recorded = self._source.row_counts.get(SCENARIO, self.count)
        rows = {SCENARIO: np.arange(self.count) % recorded} if recorded < self.count else None
        return self._source.draw(self.problem.model, self.count, self.problem.horizon, rng, rows=rows)

    def _draw(self, step: int) -> Draws:
        return self._sample(self._generator(step))


class Widened(Scenarios):
    """Samples followed by extra scenarios of weight 0, to which only a worst case can move mass."""

    def __init__(self, samples: Sampled, extra: object) -> None:
        source = extra
        total = samples.count
        if isinstance(extra, tuple) and len(extra) == 2:
            source, total = extra
        if not isinstance(source, Uncertainty):
            raise TypeError(f"extra_scenarios must be an Uncertainty or (Uncertainty, count), got {extra!r}")
        stream = np.random.SeedSequence(samples.entropy, spawn_key=(_EXTRA_STREAM,))
        seed = int(stream.generate_state(1)[0])
        self._samples = samples
        self._extra = Sampled(
            samples.problem, source, count("extra_scenarios", total), None, samples.fresh, seed
        )
        self.weights = np.append(samples.weights, np.zeros(self._extra.count))
        self.planning_data = (*samples.planning_data, *self._extra.planning_data)
        super().__init__(self._draw(0), samples.fresh)

    def _draw(self, step: int) -> Draws:
        own = self._samples.at(step)
        extra = self._extra.at(step)
        constant = extra.constant[_order(extra.constant_index, own.constant_index)]
        per_step = extra.per_step[:, _order(extra.per_step_index, own.per_step_index)]
        return Draws(
            _joined(own.initial_state, extra.initial_state),
            _joined(own.constant, constant),
            _joined(own.per_step, per_step),
            own.constant_index,
            own.per_step_index,
        )


def checked_seed(seed: int | np.random.Generator | None) -> int | None:
    """A generator gives one number, so that the controller holds no stream that could move on."""
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**63))
    return None if seed is None else count("seed", seed, least=0)


def _order(given: tuple[int, ...], wanted: tuple[int, ...]) -> list[int]:
    """Where each of the `wanted` parameters lies among the `given` ones."""
    if sorted(given) != sorted(wanted):
        raise ValueError(
            "extra_scenarios must draw the same constant and per_step parameters as the uncertainty"
        )
    return [given.index(parameter) for parameter in wanted]


def _joined(own: Array, extra: Array) -> Array:
    return np.ascontiguousarray(np.concatenate([own, extra], axis=-1))


def _own_copy(draws: Draws) -> Draws:
    """A user's drawing function may return an array that it goes on using."""
    return replace(
        draws,
        initial_state=draws.initial_state.copy(),
        constant=draws.constant.copy(),
        per_step=draws.per_step.copy(),
        rows=FrozenDict({kind: used.copy() for kind, used in draws.rows.items()}),
    )


def _make_read_only(draws: Draws) -> None:
    for array in (draws.initial_state, draws.constant, draws.per_step, *draws.rows.values()):
        array.flags.writeable = False


def _checked_weights(weights: ArrayLike | None, total: int, uncertainty: Uncertainty) -> Array:
    if weights is None:
        return np.full(total, 1 / total)
    array = finite_array("weights", weights)
    if array.shape != (total,):
        raise ValueError(
            f"weights must have one entry for each of the {total} scenarios, got shape {array.shape}"
        )
    if (array < 0).any() or not array.any():
        raise ValueError("weights must not be negative, nor all zero")
    rows = uncertainty.row_counts.get(SCENARIO, total)
    if rows != total:
        raise ValueError(
            f"weights belong to recorded rows in their order, so give {rows} of them, got {total}"
        )
    return array / array.sum()
