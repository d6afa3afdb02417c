"""What is not known: distributions, drawing functions and recorded data."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.checks import known_names
from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.types import Array, Indices
from drmpc.modeling import recorded
from drmpc.modeling.draws import Draws
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.fit_error import FitError
from drmpc.modeling.model import Model
from drmpc.modeling.recorded import SCENARIO, STEP, Key
from drmpc.modeling.samplers import Sampler, as_sampler

MAX_VALUES = 500_000_000  # In one set of draws, which is 4 GB.
Seed = int | np.random.Generator | None


class Uncertainty(Frozen):
    """Parameters that are drawn once per scenario or at each step, and the error of the initial state.

    A source is a SciPy distribution, a function `(rng, count)` that returns (count,) or (count, size) draws,
    or recorded data. Rows of recorded data stay together across names, and pandas data is paired by its index.
    A draw replaces the parameter's value.

    Args:
        constant: By parameter name, a source that is drawn once per scenario. Data is (sample,) or
            (sample, size).
        per_step: By parameter name, a source that is drawn at each step. Data is (sample,) independent draws,
            or (sample, step) or (sample, step, size) trajectories.
        initial_state: By state name, a source of the true state minus the one that the controller is given.
            Data is as for `constant`.
        period: Recorded trajectories follow the clock: column k is step k of a run. With a period they start
            again after so many steps, as 24 does for days of hourly data; further columns look ahead. With 1,
            the first column is always the next step, as for errors by lead time.
        fit_error: If `per_step` holds the innovations of a fit, its `fit.uncertainty.fit_error`. Certificates then
            pay for the error of the fitted mean and spread. It changes no draw.

    Attributes:
        constant: The sources by name, with data as a read-only copy.
        per_step: Likewise.
        initial_state: Likewise.
        period: As given, like `fit_error`.
        trajectories: The names in `per_step` whose data are trajectories.
        lasting: Those and the constants: what is drawn once, and then acts on a whole run.
        tables: The recorded data by (group, name): under "step" the independent draws of `per_step`, and
            under "scenario" all other data.
        row_counts: The number of rows in each of those tables.

    Raises:
        TypeError: If a source is none of the three kinds, or `fit_error` is not that of a fit.
        ValueError: If a parameter is both constant and per step, or data is not finite or differs in its
            number of rows or its index.

    Example:
        >>> model = dr.Model.linear(A=1, B=1, E=1)
        >>> uncertainty = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)}, initial_state={"x": [-0.1, 0.1]})
        >>> uncertainty.draw(model, count=100, steps=5, rng=0).per_step.shape
        (5, 1, 100)
    """

    def __init__(
        self,
        *,
        constant: Mapping[str, object] | None = None,
        per_step: Mapping[str, object] | None = None,
        initial_state: Mapping[str, object] | None = None,
        period: int | None = None,
        fit_error: FitError | None = None,
    ) -> None:
        self._samplers: dict[Key, Sampler] = {}
        self._records: dict[Key, Array] = {}
        self._keys: list[Key] = []  # In the order in which they are drawn.
        labels = recorded.RowLabels()
        self.constant = self._read("constant", constant, labels)
        self.per_step = self._read("per_step", per_step, labels)
        self.initial_state = self._read("initial_state", initial_state, labels)
        both = sorted(set(self.constant) & set(self.per_step))
        if both:
            raise ValueError(f"{both} cannot be both constant and per_step; use two parameters and add them")
        tables: dict[str, dict[Key, Array]] = {}
        for key, data in self._records.items():
            tables.setdefault(recorded.table_kind(key, data), {})[key] = data
        self.tables: Mapping[str, Mapping[Key, Array]] = FrozenDict(
            {kind: FrozenDict(table) for kind, table in tables.items()}
        )
        self.row_counts = FrozenDict(
            {kind: recorded.count_rows(kind, table) for kind, table in tables.items()}
        )
        lengths = {
            key.name: data.shape[1]
            for key, data in self._records.items()
            if recorded.is_trajectory(key, data)
        }
        self.trajectories = tuple(lengths)
        self.lasting = (*self.constant, *self.trajectories)
        self._length = min(lengths.values(), default=None)
        if period is not None and self._length is None:
            raise ValueError("period is that of recorded (sample, step) trajectories, and there are none")
        self.period = None if period is None else checks.count("period", period, most=self._length)
        if fit_error is not None:
            if not isinstance(fit_error, FitError):
                raise TypeError(
                    f"fit_error must be fit.uncertainty.fit_error, got {type(fit_error).__name__}"
                )
            known_names("per_step must hold the innovations of fit_error", fit_error.names, self.per_step)
        self.fit_error = fit_error
        self._freeze()

    def _read(
        self, group: str, given: Mapping[str, object] | None, labels: recorded.RowLabels
    ) -> Mapping[str, object]:
        sources = by_name(group, given)
        for name, source in sources.items():
            key = Key(group, name)
            self._keys.append(key)
            sampler = as_sampler(key.label, source)
            if sampler is None:
                self._records[key] = labels.aligned(key, source, recorded.read_records(key, source))
                sources[name] = self._records[key]
            else:
                self._samplers[key] = sampler
        return FrozenDict(sources)

    def _groups(self) -> dict[str, Mapping[str, object]]:
        return {"constant": self.constant, "per_step": self.per_step, "initial_state": self.initial_state}

    def __repr__(self) -> str:
        groups = [f"{group}={list(sources)}" for group, sources in self._groups().items() if sources]
        return f"Uncertainty({', '.join(groups)})"

    def take(self, rows: Mapping[str, ArrayLike]) -> "Uncertainty":
        """A copy that keeps only some of the recorded rows.

        Args:
            rows: Under "scenario" or "step", the rows of that table to keep. A table that is left out stays whole.

        Raises:
            ValueError: If there is no such table.
        """
        known_names("rows", rows, self.tables)
        kept: dict[Key, Any] = {key: rows[kind] for kind in rows for key in self.tables[kind]}
        return self._with_records(lambda key, data: data[kept[key]] if key in kept else data, self.period)

    def first_column(self, step: int, steps: int) -> int:
        """The column of the recorded trajectories at which a plan starts; 0 if there are none.

        Args:
            step: The plan's clock.
            steps: How many steps it needs. Trajectories whose columns are all alike say nothing of the clock, so
                they start again where they would end too soon.
        """
        if self._length is None:
            return 0
        if self.period is not None:
            return step % self.period
        if step + steps > self._length and self.is_stationary:
            return 0
        return step

    def recorded_steps(self, step: int, steps: int, least: int | None = None) -> int:
        """How many of a plan's steps the recorded trajectories cover; all if there are none.

        Args:
            step: The plan's clock.
            steps: How many steps it has.
            least: How many it cannot do without. By default all.
        """
        if self._length is None:
            return steps
        return min(max(self._length - self.first_column(step, least or steps), 0), steps)

    @cached_property
    def is_stationary(self) -> bool:
        """Whether all columns of its recorded trajectories, if it has any, can pass as alike."""
        return all(recorded.is_stationary(self._records[Key("per_step", name)]) for name in self.trajectories)

    def check_whole_run(self, steps: int) -> None:
        """Refuse to stand for a run that outlasts the period: no row tells how one period follows another.

        Args:
            steps: The length of the run.
        """
        if self.period is not None and steps > self.period:
            raise ValueError(
                f"the recorded trajectories start again after {self.period} steps, so they are no record of a run "
                f"of {steps}. Run at most {self.period} steps, or give the true uncertainty as whole runs with no "
                "period, or as a flat series"
            )

    def from_step(self, step: int, steps: int) -> "Uncertainty":
        """The uncertainty as a plan at a later step meets it. Only recorded trajectories differ.

        Args:
            step: The plan's clock, which becomes their first column.
            steps: How many steps they must cover. Past `recorded_steps` they start again, which will do to plan
                with, but is no record of those steps.
        """
        first = self.first_column(step, steps)
        if first == 0:
            return self

        def ahead(key: Key, data: Array) -> Array:
            if not recorded.is_trajectory(key, data):
                return data
            columns = first + np.arange(steps)
            return data[
                :, np.where(columns < data.shape[1], columns, columns % (self.period or data.shape[1]))
            ]

        return self._with_records(ahead, period=None)

    def _with_records(self, change: Callable[[Key, Array], Array], period: int | None) -> "Uncertainty":
        """A copy with other recorded data. A subclass that wraps an uncertainty passes the call on."""
        groups = {group: dict(sources) for group, sources in self._groups().items()}
        for key, data in self._records.items():
            groups[key.group][key.name] = change(key, data)
        return Uncertainty(**groups, period=period, fit_error=self.fit_error)

    def draw(
        self,
        model: Model,
        count: int,
        steps: int,
        rng: Seed = None,
        *,
        rows: Mapping[str, ArrayLike] | None = None,
    ) -> Draws:
        """Samples of everything uncertain. Recorded rows are taken without replacement while they suffice.

        Args:
            model: Gives the quantities' sizes and places.
            count: The number of samples.
            steps: The number of steps that they cover.
            rng: A seed or a NumPy generator.
            rows: Picks the recorded rows: (count,) indices under "scenario", and (steps, count) under "step".

        Raises:
            ValueError: If the model lacks a name, a size does not fit, recorded trajectories are too short, or
                the draws would be too large.
        """
        count = checks.count("count", count)
        steps = checks.count("steps", steps, least=0)
        if count * (steps * model.np + model.nx) > MAX_VALUES:
            raise ValueError(
                f"draws are limited to {MAX_VALUES:,} values; {count:,} samples of {steps} steps is more"
            )
        rng = np.random.default_rng(rng)
        used = self._rows(count, steps, rng, rows or {})
        initial_state = np.zeros((model.nx, count))
        blocks: dict[str, list[Array]] = {"constant": [], "per_step": []}
        index: dict[str, list[int]] = {"constant": [], "per_step": []}
        for key in self._keys:
            group, name = key
            layout = model.states if group == "initial_state" else model.parameters
            known_names(f"{group} takes the model's {layout.kind}", [name], layout)
            length = steps if group == "per_step" else 1
            if key in self._samplers:
                values = self._samplers[key](rng, length, layout.shape(name), count)
            else:
                values = recorded.values_at(key, self._records[key], used, length, layout.width(name))
            if group == "initial_state":
                initial_state[layout[name]] = values[0]
            else:
                blocks[group].append(values)
                index[group] += layout.entries([name])
        return Draws(
            initial_state,
            _joined(blocks["constant"], 1, count)[0],
            _joined(blocks["per_step"], steps, count),
            tuple(index["constant"]),
            tuple(index["per_step"]),
            used,
        )

    def _rows(
        self, count: int, steps: int, rng: np.random.Generator, given: Mapping[str, ArrayLike]
    ) -> dict[str, Indices]:
        known_names("rows", given, self.tables)
        shapes = {SCENARIO: (count,), STEP: (steps, count)}
        used = {}
        for kind, total in self.row_counts.items():
            if kind in given:
                used[kind] = recorded.given_rows(kind, given[kind], total, shapes[kind])
            else:
                used[kind] = recorded.choose_rows(total, shapes[kind], rng)
        return used


def _joined(blocks: list[Array], steps: int, count: int) -> Array:
    """The blocks, each (steps, size, count), as one contiguous array."""
    if not blocks:
        return np.empty((steps, 0, count))
    joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)
    return np.ascontiguousarray(joined)
