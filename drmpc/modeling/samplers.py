"""Draws from SciPy distributions and users' functions, as (step, size, sample) arrays."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.modeling.expressions.layout import Shape, by_columns, matrix_advice, size_of

if TYPE_CHECKING:
    from scipy.stats import gaussian_kde
    from scipy.stats.distributions import rv_frozen

# (rng, steps, the quantity's shape, count) -> (steps, size, count)
Sampler = Callable[[np.random.Generator, int, Shape, int], Array]

# These families are drawn straight from the generator, since SciPy's argument handling costs more than that.
_STANDARD_DRAWS: dict[str, Callable[[np.random.Generator, tuple[int, ...]], Array]] = {
    "norm_gen": lambda rng, shape: rng.standard_normal(shape),
    "uniform_gen": lambda rng, shape: rng.random(shape),
}
# SciPy builds these from data, so they are complete although they can be called like a family.
_FROM_DATA = frozenset({"rv_histogram", "rv_sample"})
# The methods of these modules' objects take a distribution's parameters, and draw from a generator of their own.
_RANDOM_MODULES = ("numpy.random.", "scipy.stats.", "random.")


class FrozenDistribution(Protocol):
    """A SciPy distribution with its parameters, such as `stats.norm(0, 1)`."""

    def rvs(self, *, size: int, random_state: np.random.Generator) -> ArrayLike: ...


class RandomVariable(Protocol):
    """One of SciPy's random variables, such as `stats.Normal(mu=0, sigma=1)`."""

    def sample(self, shape: tuple[int, ...], *, rng: np.random.Generator) -> ArrayLike: ...

    def median(self) -> ArrayLike: ...


DrawingFunction = Callable[[np.random.Generator, int], ArrayLike]


def as_sampler(label: str, source: object) -> Sampler | None:
    """A function that draws from a user's `source`, or None if that is data."""
    if hasattr(source, "rvs"):
        if callable(source) and any(kind.__name__ in _FROM_DATA for kind in type(source).__mro__):
            return _Univariate(label, source())
        if callable(source):
            raise TypeError(
                f"{label} is a family of distributions; give its parameters, as in stats.norm(0, 1)"
            )
        if hasattr(source, "dist"):
            return _Univariate(label, source)
        return _Batches(label, partial(_from_distribution, source))
    if hasattr(source, "sample") and hasattr(source, "icdf"):
        return _Batches(label, partial(_from_variable, cast(RandomVariable, source)))
    if hasattr(source, "resample") and hasattr(source, "covariance_factor"):
        return _Batches(label, partial(_from_density, source))
    if not callable(source):
        return None
    _check_drawing_function(label, source)
    return _Batches(label, partial(_from_function, source))


def _check_drawing_function(label: str, source: Callable[..., object]) -> None:
    owner = type(getattr(source, "__self__", None))
    if f"{owner.__module__}.".startswith(_RANDOM_MODULES):
        raise TypeError(
            f"{label} is a method that draws numbers, which the seed would not control. Give a distribution, "
            "as in stats.norm(0, 1), or a function, as in lambda rng, count: rng.normal(size=count)"
        )
    try:
        inspect.signature(source).bind(None, None)
    except TypeError:
        raise TypeError(
            f"{label} must take a generator and a count, as in lambda rng, count: rng.normal(size=count)"
        ) from None


class _Univariate:
    """A frozen SciPy distribution. The entries of a vector are independent, and may have their own parameters."""

    def __init__(self, label: str, distribution: "rv_frozen") -> None:
        self.label = label
        self.distribution = distribution
        self.family = type(distribution.dist).__name__
        with np.errstate(invalid="ignore"):  # A scale of 0, which holds an entry fixed, times an infinite end
            ends = np.asarray(distribution.support())
        self.shape = ends.shape[1:]
        if self.family in _STANDARD_DRAWS:
            positional = dict(zip(("loc", "scale"), distribution.args, strict=False))
            given = {"loc": 0.0, "scale": 1.0} | positional | distribution.kwds
            self.loc = self._column(finite_array(f"{label}: loc", given["loc"]))
            self.scale = self._column(finite_array(f"{label}: scale", given["scale"]))
            invalid = (self.scale < 0).any()
        else:
            invalid = np.isnan(ends).any()
        if invalid:
            raise ValueError(f"{label} has invalid parameters: {distribution.args} {distribution.kwds or ''}")

    def _column(self, parameter: Array) -> Array:
        return np.broadcast_to(parameter, self.shape).flatten(order="F")[:, None]

    def __call__(self, rng: np.random.Generator, steps: int, shape: Shape, count: int) -> Array:
        size = size_of(shape)
        if self.shape not in ((), (1,), (size,), shape):
            raise ValueError(
                f"{self.label} has size {size}, but its distribution has shape {self.shape}"
                f"{matrix_advice(self.shape, shape)}"
            )
        if self.family not in _STANDARD_DRAWS:
            entries = self.shape if self.shape == shape else (size,)
            drawn = self.distribution.rvs(size=(steps, count, *entries), random_state=rng)
            values = finite_array(f"the draws of {self.label}", drawn)
            return values.reshape(steps, count, size, order="F").transpose(0, 2, 1)
        values = _STANDARD_DRAWS[self.family](rng, (steps, size, count))
        values *= self.scale
        values += self.loc
        return values


@dataclass(frozen=True)
class _Batches:
    """A source that gives independent draws in one batch: `draw(rng, total, size)` has one in each row."""

    label: str
    draw: Callable[[np.random.Generator, int, int], ArrayLike]

    def __call__(self, rng: np.random.Generator, steps: int, shape: Shape, count: int) -> Array:
        size = size_of(shape)
        total = steps * count
        if not total:
            return np.empty((steps, size, count))
        values = finite_array(f"the draws of {self.label}", self.draw(rng, total, size))
        if values.shape[1:] == shape:
            values = by_columns(values)
        if values.shape != (total, size) and (size > 1 or values.shape != (total,)):
            wanted = f"({total},)" if size == 1 else f"({total}, {size})"
            raise ValueError(
                f"{self.label} was asked for draws of shape {wanted}, but gave {values.shape}"
                f"{matrix_advice(values.shape[1:], shape)}"
            )
        return values.reshape(steps, count, size).transpose(0, 2, 1).copy()


def _from_distribution(
    source: FrozenDistribution, rng: np.random.Generator, total: int, size: int
) -> ArrayLike:
    values = np.asarray(source.rvs(size=total, random_state=rng))
    if total == 1 and values.shape[:1] != (1,):  # SciPy drops the first axis of a single draw.
        values = values[None]
    is_matrix = sum(length > 1 for length in values.shape[1:]) > 1
    return values if is_matrix else values.reshape(total, -1)


def _from_variable(source: RandomVariable, rng: np.random.Generator, total: int, size: int) -> ArrayLike:
    is_vector = np.ndim(source.median()) > 0
    return source.sample((total,) if is_vector else (total, size), rng=rng)


def _from_density(source: "gaussian_kde", rng: np.random.Generator, total: int, size: int) -> ArrayLike:
    return source.resample(total, seed=rng).T


def _from_function(source: DrawingFunction, rng: np.random.Generator, total: int, size: int) -> ArrayLike:
    return source(rng, total)


def is_normal(source: object) -> bool:
    """Whether a source is known to be normal. Functions and recorded data are not."""
    family = getattr(source, "dist", source)
    return type(family).__name__ in ("norm_gen", "multivariate_normal_frozen", "Normal", "StandardNormal")
