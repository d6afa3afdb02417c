"""Shifted versions of an uncertainty, to serve as the true one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from drmpc._shared.checks import finite_array, known_names, number
from drmpc._shared.types import Array
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.description import text
from drmpc.modeling.expressions.layout import by_name, spread
from drmpc.modeling.uncertainty import GROUPS

_MOMENT_SAMPLES = 50_000
Size = float | Mapping[str, Any]


def shift(
    uncertainty: Uncertainty,
    *,
    mean: Size = 0.0,
    spread: Size = 1.0,
    tails: float | None = None,
    outliers: float = 0.0,
    outlier_size: Size = 6.0,
    recorded: Mapping[str, Any] | None = None,
    only: Collection[str] | None = None,
) -> Uncertainty:
    """The uncertainty after a shift. Sizes count standard deviations; each is one number, or one by name.

    Args:
        mean: Moves the mean.
        spread: Multiplies the deviations from the mean.
        tails: Degrees of freedom, above 2. Normal draws become Student's, with the same variance.
        outliers: The share of steps (for constants: of episodes) at which all quantities jump at once.
        outlier_size: How far from the mean an outlier lies. A number has either sign; sizes by name keep theirs.
        recorded: Per-step records by name that replace the sources: (episode, step) runs are replayed in order.
        only: The names to shift; by default all.
    """
    if not isinstance(uncertainty, Uncertainty):
        raise TypeError(f"uncertainty must be a drmpc.Uncertainty, got {type(uncertainty).__name__}")
    if recorded is not None:
        if type(uncertainty) is not Uncertainty:
            raise ValueError("recorded replaces a source, so give it before any other shift")
        known_names("recorded", by_name("recorded", recorded), uncertainty.per_step)
        per_step = {**uncertainty.per_step, **recorded}
        uncertainty = Uncertainty(
            constant=uncertainty.constant, per_step=per_step, initial_state=uncertainty.initial_state
        )
    names = [name for group in GROUPS for name in getattr(uncertainty, group)]
    if not names:
        raise ValueError("the uncertainty is empty, so there is nothing to shift")
    only = names if only is None else [only] if isinstance(only, str) else list(only)
    known_names("only", only, names)
    sizes = {"mean": mean, "spread": spread, "outlier_size": outlier_size}
    for argument, size in sizes.items():
        known_names(argument, size if isinstance(size, Mapping) else (), only)
        for value in size.values() if isinstance(size, Mapping) else [number(argument, size)]:
            if (finite_array(argument, value) < 0).any() and argument == "spread":
                raise ValueError(f"spread must not be negative, got {value}")
    if not 0 <= number("outliers", outliers) <= 1:
        raise ValueError(f"outliers is a share between 0 and 1 (write 1% as 0.01), got {outliers}")
    tails = None if tails is None else number("tails, the degrees of freedom,", tails, above=2)
    return Shifted(uncertainty, only, sizes, tails, outliers)


class Shifted(Uncertainty):
    """Draws from `base` with the same random numbers, then moves them. See `shift`."""

    def __init__(
        self, base: Uncertainty, only: list[str], sizes: dict[str, Any], tails: float | None, outliers: float
    ) -> None:
        super().__init__(constant=base.constant, per_step=base.per_step, initial_state=base.initial_state)
        self._base, self._only, self._sizes, self._tails, self._outliers = base, only, sizes, tails, outliers
        self._whole = base  # Means and spreads stay those of all recorded rows.
        self._moments: dict[str, tuple[Array, Array]] = {}

    def __repr__(self) -> str:
        sizes = self._sizes
        parts = [f"mean moved by {text(sizes['mean'])} sd"] * (sizes["mean"] != 0)
        parts += [f"spread times {text(sizes['spread'])}"] * (sizes["spread"] != 1)
        parts += [f"tails with {self._tails} degrees of freedom"] * (self._tails is not None)
        parts += [f"{100 * self._outliers:g}% outliers at {text(sizes['outlier_size'])} sd"] * (
            self._outliers > 0
        )
        return text(self._base) + (f"; in {', '.join(self._only)}: {', '.join(parts)}" if parts else "")

    def take(self, rows: Mapping[str, Any]) -> Uncertainty:
        part = Shifted(self._base.take(rows), self._only, self._sizes, self._tails, self._outliers)
        part._whole = self._whole
        return part

    def draw(
        self, model: Model, count: int, steps: int, rng: Any = None, *, rows: Mapping[str, Any] | None = None
    ) -> Draws:
        rng = np.random.default_rng(rng)
        draws = self._base.draw(model, count, steps, rng, rows=rows)
        moved: dict[str, Any] = {}
        for group in GROUPS:
            values = moved[group] = getattr(draws, group).copy()
            # Each kind of shift has its own stream, so that a sweep over one leaves the others' draws alone.
            streams = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=2)]
            places = {
                name: at for name, at in _places(model, draws, group, self).items() if name in self._only
            }
            if values.size and places:
                self._move(model, group, values, places, *streams)
        return replace(draws, **moved)

    def _move(self, model: Model, group: str, values: Array, places: dict[str, Any], *streams: Any) -> None:
        shape = (*values.shape[:-2], 1, values.shape[-1])
        stretch = 1.0
        if self._tails is not None:
            stretch = np.sqrt((self._tails - 2) / streams[0].chisquare(self._tails, shape))
        hit, sign = streams[1].random(shape) < self._outliers, streams[1].choice([-1.0, 1.0], shape)
        by_name = isinstance(self._sizes["outlier_size"], Mapping)
        for name, at in places.items():
            centre, deviation = (moment[at, None] for moment in self._moments_of(model, group))
            mean, factor, size = (self._size(key, name, len(at)) for key in self._sizes)
            drawn = values[..., at, :]
            moved = drawn + (factor * stretch - 1) * (drawn - centre) + mean * deviation
            if not by_name or name in self._sizes["outlier_size"]:
                moved = np.where(hit, centre + (1.0 if by_name else sign) * size * deviation, moved)
            values[..., at, :] = moved

    def _size(self, key: str, name: str, width: int) -> Array:
        size = self._sizes[key]
        value = size.get(name, float(key == "spread")) if isinstance(size, Mapping) else size
        return spread(f"{key}[{name!r}]", value, width)[:, None]

    def _moments_of(self, model: Model, group: str) -> tuple[Array, Array]:
        key = f"{group} {model.states.labels} {model.parameters.labels}"
        if key not in self._moments:
            values = pooled_samples(self._whole, model, group, _MOMENT_SAMPLES)
            self._moments[key] = values.mean(axis=1), values.std(axis=1)
        return self._moments[key]


def pooled_samples(uncertainty: Uncertainty, model: Model, group: str, count: int) -> Array:
    """About `count` samples of one group, (entry, sample), pooled over the steps of recorded trajectories."""
    recorded = uncertainty.tables.get("scenario", {})
    steps = min((data.shape[1] for (kind, _), data in recorded.items() if kind == "per_step"), default=1)
    steps = steps if group == "per_step" else 0
    values = getattr(uncertainty.draw(model, max(count // max(steps, 1), 100), steps, 0), group)
    return np.concatenate(list(values), axis=1) if group == "per_step" else values


def _places(model: Model, draws: Draws, group: str, uncertainty: Uncertainty) -> dict[str, list[int]]:
    """The rows of each name in the group's array of draws."""
    names = getattr(uncertainty, group)
    if group == "initial_state":
        return {name: list(range(model.nx))[model.states[name]] for name in names}
    index = getattr(draws, f"{group}_index")
    return {name: [index.index(entry) for entry in range(model.np)[model.parameters[name]]] for name in names}
