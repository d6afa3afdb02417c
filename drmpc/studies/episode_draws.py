"""The draws of each episode: the same for every controller, worker count and order of work."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array, Indices
from drmpc.assurance.holdout.shared_rows import used_rows
from drmpc.control.planning_data import PlanningData, UsedRows
from drmpc.estimation.sensor import Sensor
from drmpc.modeling import ControlProblem, Draws, Model
from drmpc.modeling.draws import JointDraws
from drmpc.modeling.recorded import SCENARIO, STEP
from drmpc.studies.conditions import Conditions
from drmpc.studies.starts import first_states

_BLOCK_STEPS = 4_096  # Episodes are drawn in blocks of about this many steps, whoever asks for them.
_STUDY_STREAM = 0x51AB  # Sets a study's streams apart from those of a controller with the same seed.
_DRAWS, _ERRORS, _NOISE, _STARTS, _ROWS = range(5)  # One stream for each purpose
_KEPT_SEARCHES = 8  # One controller needs one or two. A wrapper that switches between several needs more.


class EpisodeDraws(NamedTuple):
    """All that is random in some episodes. The episode axis is last."""

    x0: Array  # (nx, n)
    constant: Array  # (drawn, n)
    per_step: Array  # (step, drawn, n)
    errors: Array  # (step, nx, n): the true state minus the one that the controller is given
    noise: Array  # (step, measured, n)


class EpisodeSampler:
    """Gives the draws of any episode from the seed and the episode's number alone."""

    def __init__(self, model: Model, sensor: Sensor | None, conditions: Conditions) -> None:
        self.model = model
        self.sensor = sensor
        self.uncertainty = conditions.drawn_from
        self.steps = conditions.steps
        self.episodes = conditions.episodes
        self.seed = conditions.seed
        self.forecasts = conditions.forecasts
        self.log = conditions.log
        self.clock = np.arange(self.steps) if self.log is None else self.log.clock
        self.starts = first_states(conditions.x0, model.states, self.episodes, self._rng(_STARTS))
        # A controller's rows are looked up in the whole data: in a part, rounded values would match by chance.
        self._whole = conditions.uncertainty
        self._part = conditions.rows
        self._move = conditions.move
        self._block_size = max(1, _BLOCK_STEPS // self.steps)
        self._orders = {kind: self._order(kind, total) for kind, total in self.uncertainty.row_counts.items()}
        self._latest_block: Cache[int, EpisodeDraws] = Cache(1)
        self._searches: Cache[PlanningData, frozenset[int]] = Cache(_KEPT_SEARCHES)

        self.uncertainty.check_whole_run(self.steps)
        probe = self.uncertainty.draw(model, 1, self.steps, 0)
        self._constant_index = list(probe.constant_index)
        self._per_step_index = list(probe.per_step_index)
        self.has_errors = bool(self.uncertainty.initial_state) or isinstance(probe, JointDraws)

    def take(self, episodes: range) -> EpisodeDraws:
        """The draws of consecutive episodes."""
        parts = []
        for block in self._blocks(episodes):
            first = block * self._block_size
            wanted = slice(max(episodes.start - first, 0), episodes.stop - first)
            parts.append([values[..., wanted] for values in self._block(block)])
        return EpisodeDraws(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def known(self, problem: ControlProblem, episodes: range) -> tuple[Array, Array]:
        """The problem's parameters but for the draws, when each step begins and when it ends: (np, step, n)."""
        layout = problem.model.parameters
        names = [name for name in self.forecasts if name in layout]
        # A profile that a forecast replaces is not called: its own data may end sooner.
        shared = problem.parameters_at(0, int(self.clock[-1]) + 2, dict.fromkeys(names, 0.0)).T[:, :, None]
        shape = (layout.size, self.steps, len(episodes))
        start = np.broadcast_to(shared[:, self.clock], shape)
        end = np.broadcast_to(shared[:, self.clock + 1], shape)
        if names:
            start = start.copy()
            end = end.copy()
        for name in names:
            start[layout[name]], end[layout[name]] = self.forecasts[name].met(episodes, self.clock)
        return start, end

    def first_parameters(self, problem: ControlProblem) -> Array:
        """All parameters at the first step of the first episode, (np, 1)."""
        return self.met(problem, range(1))[:, 0]

    def met(self, problem: ControlProblem, episodes: range) -> Array:
        """All parameters when each step of these episodes begins, (np, step, n)."""
        known, _ = self.known(problem, episodes)
        return self.parameters(self.take(episodes), known)

    def parameters(self, drawn: EpisodeDraws, known: Array) -> Array:
        """All parameters, (np, step, n), from the `known` ones."""
        values = known.copy()
        values[self._constant_index] = drawn.constant[:, None]
        values[self._per_step_index] = drawn.per_step.transpose(1, 0, 2)
        return values

    @property
    def reuses_records(self) -> bool:
        """Whether a recorded row serves twice, so that episodes are no independent samples of its source."""
        too_few = any(self._needed(kind) > total for kind, total in self.uncertainty.row_counts.items())
        recorded_noise = self.sensor is not None and bool(self.sensor.noise.row_counts)
        return too_few or recorded_noise or self._redraws_recorded_errors

    def rows_met(self) -> UsedRows:
        """The recorded rows that any episode meets."""
        return UsedRows(self.uncertainty, self._rows_by_episode())

    def in_sample(self, planning_data: PlanningData) -> frozenset[int]:
        """The episodes that meet a recorded row of `planning_data`."""
        recorded = tuple(use for use in planning_data if use.rows)
        if not recorded or not self._orders:
            return frozenset()
        return self._searches.get(recorded, lambda: self._search(recorded))

    def _search(self, planning_data: PlanningData) -> frozenset[int]:
        found = np.zeros(self.episodes, bool)
        for kind, rows in self._rows_by_episode().items():
            used = used_rows(self._whole, kind, planning_data)
            if kind in self._part:
                used = used[self._part[kind]]
            found |= used[rows].any(axis=0)
        return frozenset(np.flatnonzero(found).tolist())

    def _rows_by_episode(self) -> dict[str, Indices]:
        """By kind of table, the rows that each episode meets, (row, episode)."""
        parts: dict[str, list[Indices]] = {kind: [] for kind in self._orders}
        for block in self._blocks(range(self.episodes)):
            rows = self._rows(block, self._rng(_DRAWS, block))
            if self._redraws_recorded_errors:
                later = self._error_rows(self._rng(_ERRORS, block))[SCENARIO].reshape(self.steps, -1)[1:]
                rows[SCENARIO] = np.vstack([rows[SCENARIO], later])
            for kind, met in rows.items():
                parts[kind].append(np.atleast_2d(met))
        return {kind: np.hstack(blocks)[:, : self.episodes] for kind, blocks in parts.items()}

    @property
    def _redraws_recorded_errors(self) -> bool:
        """Each step after the first draws a recorded error of the state afresh, with replacement."""
        groups = [group for group, _ in self.uncertainty.tables.get(SCENARIO, {})]
        return "initial_state" in groups and self.steps > 1

    def _rng(self, purpose: int, block: int = 0) -> np.random.Generator:
        return np.random.default_rng(
            np.random.SeedSequence(self.seed, spawn_key=(_STUDY_STREAM, purpose, block))
        )

    def _needed(self, kind: str) -> int:
        return self.episodes * (self.steps if kind == STEP else 1)

    def _order(self, kind: str, total: int) -> Indices | None:
        """The order in which recorded rows are used, or None where they are drawn with replacement."""
        if self.log is not None or (kind == SCENARIO and self.episodes >= total):
            return np.arange(total)
        if self._needed(kind) > total:
            return None
        return self._rng(_ROWS, kind == STEP).choice(total, self._needed(kind), replace=False)

    def _blocks(self, episodes: range) -> range:
        return range(episodes.start // self._block_size, (episodes.stop - 1) // self._block_size + 1)

    def _episodes_of(self, block: int) -> Indices:
        return np.arange(block * self._block_size, (block + 1) * self._block_size)

    def _rows(self, block: int, rng: np.random.Generator) -> dict[str, Indices]:
        """The recorded rows of a block, in the shapes that `Uncertainty.draw` takes."""
        episodes = self._episodes_of(block)
        rows = {}
        for kind, order in self._orders.items():
            places = episodes if kind == SCENARIO else episodes * self.steps + np.arange(self.steps)[:, None]
            if order is None:
                rows[kind] = rng.integers(self.uncertainty.row_counts[kind], size=places.shape)
            else:
                rows[kind] = order[places % len(order)]
        return rows

    def _block(self, block: int) -> EpisodeDraws:
        return self._latest_block.get(block, lambda: self._draw(block))

    def _draw(self, block: int) -> EpisodeDraws:
        size = self._block_size
        rng = self._rng(_DRAWS, block)
        draws = self.uncertainty.draw(self.model, size, self.steps, rng, rows=self._rows(block, rng))
        if self._move is not None:
            draws = self._move.applied(self.model, draws)
        if self.sensor is None:
            noise = np.empty((self.steps, 0, size))
        else:
            noise = self.sensor.draw(size, self.steps, self._rng(_NOISE, block))
        starts = self.starts[:, self._episodes_of(block) % self.episodes]
        return EpisodeDraws(starts, draws.constant, draws.per_step, self._errors(block, draws), noise)

    def _errors(self, block: int, draws: Draws) -> Array:
        """The error of the state at each step. The first belongs with the episode's other `draws`."""
        if isinstance(draws, JointDraws) and draws.errors is not None:
            return draws.errors
        errors = np.zeros((self.steps, self.model.nx, self._block_size))
        if self.uncertainty.initial_state:
            rng = self._rng(_ERRORS, block)
            count = self.steps * self._block_size
            drawn = self.uncertainty.draw(self.model, count, 0, rng, rows=self._error_rows(rng)).initial_state
            errors[:] = drawn.reshape(-1, self.steps, self._block_size).transpose(1, 0, 2)
        errors[0] = draws.initial_state
        return errors

    def _error_rows(self, rng: np.random.Generator) -> dict[str, Indices]:
        total = self.uncertainty.row_counts.get(SCENARIO)
        return {} if total is None else {SCENARIO: rng.integers(total, size=self.steps * self._block_size)}
