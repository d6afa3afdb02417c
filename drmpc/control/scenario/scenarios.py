"""The scenarios that a controller plans with."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.cache import Cache
from drmpc._shared.checks import count, finite_array
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Indices
from drmpc.control.planning_data import PlanningData, UsedRows
from drmpc.modeling import ControlProblem, Draws, Uncertainty
from drmpc.modeling.recorded import SCENARIO

MAX_SCENARIOS = 100_000
_FRESH_SHARE = 3  # Fresh draws take one in this many recorded rows, which leaves the others for certificates.
_KEPT_STEPS = 2  # Tightening solves one step many times, and the solvers know their draws by identity.
# These keep the streams apart from each other, and from a certifier's or a simulator's with the same seed.
_OWN_STREAM = 0x5CE7A
_EXTRA_STREAM = 0xE87A


class Scenarios(ABC):
    """Weighted scenarios: the same at every step, or if `fresh` drawn from the seed and the clock.

    Recorded trajectories keep their rows, and start at the column of the plan's step.

    Attributes:
        follows_clock: Whether there are such trajectories.
        weights: Their weights in the cost, (count,).
        planning_data: Every recorded row that can ever be drawn.
    """

    follows_clock: bool
    weights: Array
    planning_data: PlanningData

    def __init__(self, first: Draws, fresh: bool) -> None:
        self.fresh = fresh
        self._first = _own_copy(first)
        _make_read_only(self._first)
        self._later: Cache[tuple[int, ...], Draws] = Cache(_KEPT_STEPS)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _make_read_only(self._first)  # Arrays come out of a pickle writable.

    def at(self, step: int) -> Draws:
        """The scenarios of the plan at `step`. Those that are kept are read-only."""
        if self.fresh and step:
            return self._draw(step)
        if not self.follows_clock:
            return self._first
        columns = self.first_columns(step)
        return self._later.get(columns, lambda: self._draw(step)) if any(columns) else self._first

    @abstractmethod
    def first_columns(self, step: int) -> tuple[int, ...]:
        """Where each source's recorded trajectories start for the plan at `step`."""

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
        self._whole = Uncertainty() if uncertainty is None else uncertainty
        self._source = self._whole
        self.follows_clock = bool(self._whole.trajectories)
        self.weights = _checked_weights(weights, self.count, self._source)
        rng = self._generator()
        if fresh:
            self._reserved = self._reserve_rows(rng)
            self._source = self._whole.take(self._reserved)
        first = self._sample(self._source, rng)
        super().__init__(first, fresh)
        self.planning_data = ()
        if uncertainty is not None:
            self.planning_data = (UsedRows(uncertainty, self._reserved if fresh else first.rows),)

    def _generator(self, *step: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.entropy, spawn_key=(_OWN_STREAM, *step)))

    def _reserve_rows(self, rng: np.random.Generator) -> dict[str, Indices]:
        """The recorded rows that fresh draws may take."""
        reserved = {}
        for kind, recorded in self._source.row_counts.items():
            needed = self.count if kind == SCENARIO else self.count * self.problem.horizon
            reserved[kind] = np.sort(rng.permutation(recorded)[: max(needed, recorded // _FRESH_SHARE)])
        return reserved

    def _sample(self, source: Uncertainty, rng: np.random.Generator) -> Draws:
        # With more scenarios than rows, a random choice would still leave some rows out.
        recorded = source.row_counts.get(SCENARIO, self.count)
        rows = {SCENARIO: np.arange(self.count) % recorded} if recorded < self.count else None
        return source.draw(self.problem.model, self.count, self.problem.horizon, rng, rows=rows)

    def first_columns(self, step: int) -> tuple[int, ...]:
        return (self._whole.first_column(step, self.problem.horizon),)

    def _draw(self, step: int) -> Draws:
        # The whole record decides the columns, as it does for a certificate. A few rows would pass as stationary.
        ahead = self._whole.from_step(step, self.problem.horizon)
        if not self.fresh:
            return self._with_trajectories_of(ahead)
        source = self._source if ahead is self._whole else ahead.take(self._reserved)
        return self._sample(source, self._generator(step))

    def _with_trajectories_of(self, ahead: Uncertainty) -> Draws:
        """The first scenarios, with the same rows of these trajectories. Every other draw stays as it is."""
        model = self.problem.model
        first = self._first
        later = ahead.draw(model, self.count, self.problem.horizon, self._generator(), rows=first.rows)
        is_recorded = np.zeros(model.np, dtype=bool)
        for name in ahead.trajectories:
            is_recorded[model.parameters[name]] = True
        is_replaced = is_recorded[list(first.per_step_index), None]
        return replace(first, per_step=np.where(is_replaced, later.per_step, first.per_step))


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
        self.follows_clock = samples.follows_clock or self._extra.follows_clock
        super().__init__(self._draw(0), samples.fresh)

    def first_columns(self, step: int) -> tuple[int, ...]:
        return self._samples.first_columns(step) + self._extra.first_columns(step)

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
