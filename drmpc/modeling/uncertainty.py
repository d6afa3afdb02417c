"""What is not known: distributions, drawing functions and recorded data."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.checks import known_names
from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.types import Array, Indices
from drmpc.modeling import recorded
from drmpc.modeling.draws import Draws
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.model import Model
from drmpc.modeling.read_only import read_only
from drmpc.modeling.recorded import SCENARIO, STEP, Key
from drmpc.modeling.samplers import Sampler, as_sampler

GROUPS = ("constant", "per_step", "initial_state")
MAX_VALUES = 500_000_000  # In one set of draws, which is 4 GB.
Seed = int | np.random.Generator | None


class Uncertainty(Frozen):
    """Parameters that are drawn once per scenario or at each step, and the error of the initial state.

    A source is a SciPy distribution, a function `(rng, count)` that returns (count,) or (count, size) draws,
    or recorded data. Rows of recorded data stay together across names. A draw replaces the parameter's value.

    Args:
        constant: By parameter name, a source that is drawn once per scenario. Data is (sample,) or
            (sample, size).
        per_step: By parameter name, a source that is drawn at each step. Data is (sample,) independent draws,
            or (sample, step) or (sample, step, size) trajectories.
        initial_state: By state name, a source of the true state minus the one that the controller is given.
            Data is as for `constant`.

    Attributes:
        constant: The sources by name, with data as a read-only copy.
        per_step: Likewise.
        initial_state: Likewise.
        tables: The recorded data by (group, name): under "step" the independent draws of `per_step`, and
            under "scenario" all other data.
        row_counts: The number of rows in each of those tables.

    Raises:
        TypeError: If a source is none of the three kinds.
        ValueError: If a parameter is both constant and per step, or data is not finite or differs in its
            number of rows.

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
    ) -> None:
        self._samplers: dict[Key, Sampler] = {}
        self._records: dict[Key, Array] = {}
        self._keys: list[Key] = []  # In the order in which they are drawn.
        self.constant = self._read("constant", constant)
        self.per_step = self._read("per_step", per_step)
        self.initial_state = self._read("initial_state", initial_state)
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
        self._freeze()

    def _read(self, group: str, given: Mapping[str, object] | None) -> Mapping[str, object]:
        sources = by_name(group, given)
        for name, source in sources.items():
            key = Key(group, name)
            self._keys.append(key)
            sampler = as_sampler(key.label, source)
            if sampler is None:
                self._records[key] = recorded.read_records(key, source)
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
        groups = {group: dict(sources) for group, sources in self._groups().items()}
        for kind, kept in rows.items():
            for key, data in self.tables[kind].items():
                groups[key.group][key.name] = data[kept]  # type: ignore[index]
        return Uncertainty(**groups)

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
                values = self._samplers[key](rng, length, layout.width(name), count)
            else:
                values = recorded.values_at(key, self._records[key], used, length, layout.width(name))
            place = layout[name]
            if group == "initial_state":
                initial_state[place] = values[0]
            else:
                blocks[group].append(values)
                index[group] += range(place.start, place.stop)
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


@dataclass(frozen=True, eq=False)
class JointDraws(Draws):
    """Draws whose state error at each step belongs with that step's disturbance.

    Attributes:
        errors: The state errors, (steps, nx, count).
    """

    errors: Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.errors is not None:
            vars(self).update(errors=read_only(self.errors))
