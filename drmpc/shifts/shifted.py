"""Shifted versions of an uncertainty, to serve as the true one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array, known_names, number
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.description import text
from drmpc.modeling.expressions.layout import by_name, spread
from drmpc.modeling.moments import Moments, group_places, group_values, moments
from drmpc.modeling.recorded import Key
from drmpc.modeling.uncertainty import Seed
from drmpc.risk.sets.shift_sizes import Size

_SEED_RANGE = 2**63


def shift(
    uncertainty: Uncertainty,
    *,
    mean: Size = 0.0,
    spread: Size = 1.0,
    tails: float | None = None,
    outliers: float = 0.0,
    outlier_size: Size = 6.0,
    recorded: Mapping[str, ArrayLike] | None = None,
    only: Collection[str] | None = None,
) -> Uncertainty:
    """The uncertainty after a shift. Each size is one number, or one by name.

    Args:
        uncertainty: What is shifted. It may be shifted already.
        mean: Moves the mean by this many standard deviations.
        spread: Multiplies the deviations from the mean.
        tails: Degrees of freedom, above 2. Normal draws become Student's, with the same variance.
        outliers: The share of steps (for constants: of episodes) at which all quantities jump at once.
        outlier_size: How many standard deviations from the mean an outlier lies. A number has either sign;
            sizes by name keep theirs.
        recorded: Per-step records by name that replace the sources: (episode, step) runs are replayed in order.
            They keep the uncertainty's `period`.
        only: The names to shift; by default all.

    Returns:
        An uncertainty that draws the same random numbers as `uncertainty` and then moves them.

    Raises:
        TypeError: If `uncertainty` is no `Uncertainty`, or a size is no number.
        ValueError: If a name is unknown, a size is out of range, the uncertainty is empty, or `recorded` is
            given for one that is shifted already.

    Example:
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> dr.shift(noise, mean=0.5, spread=1.2)
        per step w: norm(0, 0.1); in w: mean moved by 0.5 sd, spread times 1.2
    """
    if not isinstance(uncertainty, Uncertainty):
        raise TypeError(f"uncertainty must be a drmpc.Uncertainty, got {type(uncertainty).__name__}")
    if recorded is not None:
        uncertainty = _with_records(uncertainty, recorded)
    names = _names_to_shift(uncertainty, only)
    if not 0 <= number("outliers", outliers) <= 1:
        raise ValueError(f"outliers is a share between 0 and 1 (write 1% as 0.01), got {outliers}")
    if tails is not None:
        tails = number("tails, the degrees of freedom,", tails, above=2)
    settings = _Shift(
        names=names,
        mean=_read_size("mean", mean, names),
        spread=_read_size("spread", spread, names, signed=False),
        tails=tails,
        outliers=outliers,
        outlier_size=_read_size("outlier_size", outlier_size, names),
    )
    return Shifted(uncertainty, settings, whole=uncertainty)


def _with_records(uncertainty: Uncertainty, recorded: Mapping[str, ArrayLike]) -> Uncertainty:
    if type(uncertainty) is not Uncertainty:
        raise ValueError("recorded replaces a source, so give it before any other shift")
    known_names("recorded", by_name("recorded", recorded), uncertainty.per_step)
    groups = {
        "constant": uncertainty.constant,
        "per_step": {**uncertainty.per_step, **recorded},
        "initial_state": uncertainty.initial_state,
    }
    replaced = Uncertainty(**groups, period=None, fit_error=uncertainty.fit_error)
    # Flat records have no clock to follow.
    if not replaced.trajectories:
        return replaced
    return Uncertainty(**groups, period=uncertainty.period, fit_error=uncertainty.fit_error)


def _names_to_shift(uncertainty: Uncertainty, only: Collection[str] | None) -> tuple[str, ...]:
    names = (*uncertainty.constant, *uncertainty.per_step, *uncertainty.initial_state)
    if not names:
        raise ValueError("the uncertainty is empty, so there is nothing to shift")
    if only is None:
        return names
    chosen = (only,) if isinstance(only, str) else tuple(only)
    known_names("only", chosen, names)
    return chosen


def _read_size(argument: str, size: Size, names: Collection[str], *, signed: bool = True) -> Size:
    values: list[ArrayLike]
    if isinstance(size, Mapping):
        known_names(argument, size, names)
        size = FrozenDict(size)
        values = list(size.values())
    else:
        values = [number(argument, size)]
    for value in values:
        if (finite_array(argument, value) < 0).any() and not signed:
            raise ValueError(f"{argument} must not be negative, got {value!s}")
    return size


@dataclass(frozen=True)
class _Shift:
    """The checked arguments of `shift`."""

    names: tuple[str, ...]
    mean: Size
    spread: Size
    tails: float | None
    outliers: float
    outlier_size: Size

    def changes(self) -> list[str]:
        """What it does, in words."""
        changes = []
        if self.mean != 0:
            changes.append(f"mean moved by {text(self.mean)} sd")
        if self.spread != 1:
            changes.append(f"spread times {text(self.spread)}")
        if self.tails is not None:
            changes.append(f"tails with {self.tails} degrees of freedom")
        if self.outliers > 0:
            changes.append(f"{100 * self.outliers:g}% outliers at {text(self.outlier_size)} sd")
        return changes


class Shifted(Uncertainty):
    """Draws from `base` with the same random numbers, then moves them. See `shift`.

    Means and standard deviations are those of `whole`, which has all recorded rows when `base` has only some.
    """

    def __init__(self, base: Uncertainty, settings: _Shift, whole: Uncertainty) -> None:
        super().__init__(
            constant=base.constant,
            per_step=base.per_step,
            initial_state=base.initial_state,
            period=base.period,
            fit_error=base.fit_error,
        )
        self._base = base
        self._shift = settings
        self._whole = whole
        self._moments: dict[str, Moments] = {}

    def __repr__(self) -> str:
        changes = self._shift.changes()
        if not changes:
            return text(self._base)
        return f"{text(self._base)}; in {', '.join(self._shift.names)}: {', '.join(changes)}"

    def _with_records(self, change: Callable[[Key, Array], Array], period: int | None) -> Uncertainty:
        return Shifted(self._base._with_records(change, period), self._shift, self._whole)

    def draw(
        self,
        model: Model,
        count: int,
        steps: int,
        rng: Seed = None,
        *,
        rows: Mapping[str, ArrayLike] | None = None,
    ) -> Draws:
        rng = np.random.default_rng(rng)
        draws = self._base.draw(model, count, steps, rng, rows=rows)
        return replace(
            draws,
            constant=self._moved(model, draws, "constant", rng),
            per_step=self._moved(model, draws, "per_step", rng),
            initial_state=self._moved(model, draws, "initial_state", rng),
        )

    def _moved(self, model: Model, draws: Draws, group: str, rng: np.random.Generator) -> Array:
        """One group of the draws, shifted. A value x becomes centre + spread · stretch · (x − centre) + mean · sd."""
        settings = self._shift
        values = group_values(draws, group).copy()
        # Each kind of shift has its own stream, so that a sweep over one leaves the others' draws alone.
        tail_rng, outlier_rng = map(np.random.default_rng, rng.integers(_SEED_RANGE, size=2))
        places = {
            name: at for name, at in group_places(self, model, draws, group).items() if name in settings.names
        }
        if not values.size or not places:
            return values

        shape = (*values.shape[:-2], 1, values.shape[-1])  # All entries of a sample share these.
        stretch = _student_stretch(settings.tails, shape, tail_rng)
        is_outlier = outlier_rng.random(shape) < settings.outliers
        sign = outlier_rng.choice([-1.0, 1.0], shape)
        centres, deviations = self._moments_of(model, group)
        for name, at in places.items():
            centre = centres[at, None]
            deviation = deviations[at, None]
            offset = _size_of("mean", settings.mean, name, len(at), default=0.0) * deviation
            factor = _size_of("spread", settings.spread, name, len(at), default=1.0) * stretch
            jump = _size_of("outlier_size", settings.outlier_size, name, len(at), default=0.0) * deviation
            drawn = values[..., at, :]
            moved = drawn + (factor - 1) * (drawn - centre) + offset
            if not isinstance(settings.outlier_size, Mapping):
                moved = np.where(is_outlier, centre + sign * jump, moved)
            elif name in settings.outlier_size:
                moved = np.where(is_outlier, centre + jump, moved)
            values[..., at, :] = moved
        return values

    def _moments_of(self, model: Model, group: str) -> Moments:
        """The mean and the standard deviation of each entry. The seed is fixed, so the cache changes nothing."""
        key = f"{group} {model.states.labels} {model.parameters.labels}"
        if key not in self._moments:
            self._moments[key] = moments(self._whole, model, group)
        return self._moments[key]


def _student_stretch(tails: float | None, shape: tuple[int, ...], rng: np.random.Generator) -> Array | float:
    """The random factor that turns a normal variable into Student's of the same variance."""
    if tails is None:
        return 1.0
    return np.sqrt((tails - 2) / rng.chisquare(tails, shape))


def _size_of(argument: str, size: Size, name: str, width: int, default: float) -> Array:
    """(width, 1): the size for each entry of one name."""
    value = size.get(name, default) if isinstance(size, Mapping) else size
    return spread(f"{argument}[{name!r}]", value, width)[:, None]
