"""What is not known: distributions, drawing functions and recorded data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from drmpc._shared import checks
from drmpc._shared.checks import finite_array, known_names
from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.model import Model
from drmpc.modeling.samplers import Sampler, as_sampler

SCENARIO, STEP = "scenario", "step"  # The kinds of table: one row per scenario, and one row per step.
GROUPS = ("constant", "per_step", "initial_state")
MAX_VALUES = 500_000_000
Key = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Draws:
    """Samples of everything uncertain.

    The sample axis is last. A drawn parameter replaces its known value.
    """

    initial_state: Array  # (nx, count): the true state minus the one that the controller is given
    constant: Array  # (len(constant_index), count)
    per_step: Array  # (steps, len(per_step_index), count)
    constant_index: tuple[int, ...] = ()  # The entries of the flat parameter vector that are drawn.
    per_step_index: tuple[int, ...] = ()
    rows: Mapping[str, Indices] = field(default_factory=dict)  # The recorded rows used, by kind of table.

    @property
    def count(self) -> int:
        return self.initial_state.shape[1]

    @property
    def steps(self) -> int:
        return len(self.per_step)

    def parameters(self, known: Array, step: int) -> Array:
        """All parameters during `step`, (np, count): `known` (np,) with the drawn entries replaced."""
        values = np.empty((len(known), self.count))
        values[:] = known[:, None]
        values[list(self.constant_index)] = self.constant
        values[list(self.per_step_index)] = self.per_step[step]
        return values

    def select(self, samples: Any) -> "Draws":
        """The samples that a slice or an array of indices picks."""
        picked = np.arange(self.count)[samples] if isinstance(samples, slice) else samples
        initial, constant, per_step = (
            a.take(picked, axis=-1) for a in (self.initial_state, self.constant, self.per_step)
        )
        rows = {kind: used.take(picked, axis=-1) for kind, used in self.rows.items()}
        return Draws(initial, constant, per_step, self.constant_index, self.per_step_index, rows)


class Uncertainty:
    """Parameters that are drawn once per scenario or at each step, and the error of the initial state.

    A source is a SciPy distribution, a function `(rng, count)` that returns (count,) or (count, size) draws,
    or recorded data. Data is (sample,) or (sample, size), except that `per_step` takes (sample,) independent
    draws or (sample, step[, size]) trajectories. Rows of recorded data stay together across names.
    """

    def __init__(
        self,
        *,
        constant: Mapping[str, Any] | None = None,
        per_step: Mapping[str, Any] | None = None,
        initial_state: Mapping[str, Any] | None = None,
    ) -> None:
        self._sources: dict[Key, Any] = {}
        self._samplers: dict[Key, Sampler] = {}
        self._tables: dict[str, dict[Key, Array]] = {}
        for group, sources in zip(GROUPS, (constant, per_step, initial_state), strict=True):
            for name, source in by_name(group, sources).items():
                self._add((group, name), source)
        if both := sorted(set(self.constant) & set(self.per_step)):
            raise ValueError(f"{both} cannot be both constant and per_step; use two parameters and add them")
        for kind, table in self._tables.items():
            if len({len(data) for data in table.values()}) > 1:
                counts = ", ".join(f"{_label(key)} has {len(data)}" for key, data in table.items())
                raise ValueError(
                    f"recorded data with one row per {kind} must have equally many rows: {counts}"
                )

    def _add(self, key: Key, source: Any) -> None:
        if sampler := as_sampler(_label(key), source):
            self._sources[key], self._samplers[key] = source, sampler
            return
        data = finite_array(_label(key), source).copy()
        if not 1 <= data.ndim <= (3 if key[0] == "per_step" else 2) or not data.size:
            raise ValueError(
                f"{_label(key)} must be a distribution, a function that draws, or recorded data with one "
                f"row per sample, got shape {data.shape}"
            )
        data.flags.writeable = False
        kind = STEP if key[0] == "per_step" and data.ndim == 1 else SCENARIO
        self._sources[key] = self._tables.setdefault(kind, {})[key] = data

    def _group(self, group: str) -> Mapping[str, Any]:
        return MappingProxyType({name: source for (g, name), source in self._sources.items() if g == group})

    @property
    def constant(self) -> Mapping[str, Any]:
        return self._group("constant")

    @property
    def per_step(self) -> Mapping[str, Any]:
        return self._group("per_step")

    @property
    def initial_state(self) -> Mapping[str, Any]:
        return self._group("initial_state")

    @property
    def tables(self) -> dict[str, dict[Key, Array]]:
        """The recorded data: kind ("scenario" or "step") -> {(group, name): array}."""
        return {kind: dict(table) for kind, table in self._tables.items()}

    @property
    def row_counts(self) -> dict[str, int]:
        """The number of rows in each table."""
        return {kind: len(next(iter(table.values()))) for kind, table in self._tables.items()}

    def __repr__(self) -> str:
        return f"Uncertainty({', '.join(f'{g}={list(self._group(g))}' for g in GROUPS if self._group(g))})"

    def take(self, rows: Mapping[str, Any]) -> "Uncertainty":
        """A copy that keeps only these rows of each table named."""
        known_names("rows", rows, self._tables)
        groups = {group: dict(self._group(group)) for group in GROUPS}
        for kind, kept in rows.items():
            for (group, name), data in self._tables[kind].items():
                groups[group][name] = data[kept]
        return Uncertainty(**groups)

    def draw(
        self, model: Model, count: int, steps: int, rng: Any = None, *, rows: Mapping[str, Any] | None = None
    ) -> Draws:
        """`count` samples over `steps` steps. Rows are taken without replacement while they suffice.

        `rows` picks them instead: (count,) indices for the "scenario" table and (steps, count) for "step".
        """
        count, steps = checks.count("count", count), checks.count("steps", steps, least=0)
        if count * (steps * model.np + model.nx) > MAX_VALUES:
            raise ValueError(
                f"draws are limited to {MAX_VALUES:,} values; {count:,} samples of {steps} steps is more"
            )
        rng = np.random.default_rng(rng)
        used = self._rows({SCENARIO: (count,), STEP: (steps, count)}, rng, rows or {})
        initial = np.zeros((model.nx, count))
        blocks: dict[str, list[Array]] = {"constant": [], "per_step": []}
        index: dict[str, list[int]] = {"constant": [], "per_step": []}
        for key in self._sources:
            group, name = key
            layout = model.states if group == "initial_state" else model.parameters
            known_names(f"{group} takes the model's {layout.kind}", [name], layout)
            length = steps if group == "per_step" else 1
            if key in self._samplers:
                values = self._samplers[key](rng, length, layout.width(name), count)
            else:
                values = self._recorded(key, used, length, layout.width(name))
            if group == "initial_state":
                initial[layout[name]] = values[0]
            else:
                blocks[group].append(values)
                index[group] += range(layout[name].start, layout[name].stop)
        constant, per_step = (
            _joined(blocks["constant"], 1, count)[0],
            _joined(blocks["per_step"], steps, count),
        )
        return Draws(initial, constant, per_step, tuple(index["constant"]), tuple(index["per_step"]), used)

    def _rows(
        self, shapes: dict[str, tuple[int, ...]], rng: np.random.Generator, given: Mapping[str, Any]
    ) -> dict[str, Indices]:
        known_names("rows", given, self._tables)
        used = {}
        for kind, total in self.row_counts.items():
            if kind not in given:
                used[kind] = choose_rows(total, shapes[kind], rng)
                continue
            rows = used[kind] = np.asarray(given[kind])
            if (
                rows.shape != shapes[kind]
                or rows.dtype.kind not in "iu"
                or ((rows < 0) | (rows >= total)).any()
            ):
                raise ValueError(f"rows[{kind!r}] must hold indices below {total} in shape {shapes[kind]}")
        return used

    def _recorded(self, key: Key, used: dict[str, Indices], steps: int, size: int) -> Array:
        data = self._sources[key]
        if key[0] != "per_step":
            values = data.reshape(len(data), -1)[used[SCENARIO]].T[None]
        elif data.ndim == 1:
            values = data[used[STEP]][:, None]
        elif data.shape[1] < steps:
            raise ValueError(
                f"{_label(key)} holds trajectories of {data.shape[1]} steps, but {steps} are needed. "
                "Record longer ones, or pass a flat array for independent draws"
            )
        else:
            values = np.atleast_3d(data)[used[SCENARIO], :steps].transpose(1, 2, 0)
        if values.shape[1] != size:
            shape = f"(sample, step, {size})" if key[0] == "per_step" else f"(sample, {size})"
            raise ValueError(f"{_label(key)} has size {size}, so its data must be {shape}, got {data.shape}")
        return values


def choose_rows(total: int, shape: tuple[int, ...], rng: np.random.Generator) -> Indices:
    """Random rows, each used once while they suffice. Exactly `total` scenarios are the rows in order."""
    needed = int(np.prod(shape))
    if shape == (total,):
        return np.arange(total)
    if needed <= total:
        return rng.choice(total, shape, replace=False)
    if shape[-1] <= total and len(shape) == 2:
        return np.array([rng.choice(total, shape[-1], replace=False) for _ in range(shape[0])])
    return rng.integers(total, size=shape)


def _joined(blocks: list[Array], steps: int, count: int) -> Array:
    if len(blocks) == 1:
        return np.require(blocks[0], float, ["C", "W"])
    return np.ascontiguousarray(np.concatenate([np.empty((steps, 0, count)), *blocks], axis=1))


def _label(key: Key) -> str:
    return f"{key[0]}[{key[1]!r}]"


@dataclass(frozen=True, eq=False)
class JointDraws(Draws):
    """Draws whose state error at each step belongs with that step's disturbance."""

    errors: Array | None = None  # (steps, nx, count)
