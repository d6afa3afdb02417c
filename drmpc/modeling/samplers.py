"""Draws from SciPy distributions and users' functions, as (step, size, sample) arrays."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array

Sampler = Callable[[np.random.Generator, int, int, int], Array]
_DIRECT = {
    "norm_gen": "standard_normal",
    "uniform_gen": "random",
}  # SciPy's argument handling costs more than these.


def as_sampler(label: str, source: Any) -> Sampler | None:
    """A function (rng, steps, size, count) that draws from `source`, or None if it is data."""
    if hasattr(source, "rvs"):
        if callable(source):
            raise TypeError(
                f"{label} is a family of distributions; give its parameters, as in stats.norm(0, 1)"
            )
        return _Univariate(label, source) if hasattr(source, "dist") else _Function(label, source, "rvs")
    if hasattr(source, "sample") and hasattr(source, "icdf"):
        return _Function(label, source, "sample")
    if not callable(source):
        return None
    try:
        inspect.signature(source).bind(None, None)
    except TypeError:
        raise TypeError(
            f"{label} must take a generator and a count, as in lambda rng, count: rng.normal(size=count)"
        ) from None
    return _Function(label, source, "call")


class _Univariate:
    """A frozen SciPy distribution.

    The entries of a vector are independent, and may have their own parameters.
    """

    def __init__(self, label: str, distribution: Any) -> None:
        self.label, self.distribution = label, distribution
        ends = np.asarray(distribution.support())
        self.shape = ends.shape[1:]
        self.direct = _DIRECT.get(type(distribution.dist).__name__)
        if self.direct:
            given = {"loc": 0.0, "scale": 1.0} | dict(zip(("loc", "scale"), distribution.args, strict=False))
            self.loc, self.scale = (
                finite_array(f"{label}: {name}", value).reshape(-1, 1)
                for name, value in (given | distribution.kwds).items()
            )
        if (self.scale < 0).any() if self.direct else np.isnan(ends).any():
            raise ValueError(f"{label} has invalid parameters: {distribution.args} {distribution.kwds or ''}")

    def __call__(self, rng: np.random.Generator, steps: int, size: int, count: int) -> Array:
        if self.shape not in ((), (1,), (size,)):
            raise ValueError(f"{self.label} has size {size}, but its distribution has shape {self.shape}")
        if not self.direct:
            values = self.distribution.rvs(size=(steps, count, size), random_state=rng)
            return finite_array(f"the draws of {self.label}", values).transpose(0, 2, 1)
        values = getattr(rng, self.direct)((steps, size, count))
        values *= self.scale
        values += self.loc
        return values


@dataclass(frozen=True)
class _Function:
    """A source that gives `count` independent draws at a time."""

    label: str
    source: Any
    protocol: str

    def __call__(self, rng: np.random.Generator, steps: int, size: int, count: int) -> Array:
        total = steps * count
        if not total:
            return np.empty((steps, size, count))
        if self.protocol == "rvs":
            drawn = np.reshape(self.source.rvs(size=total, random_state=rng), (total, -1))
        elif self.protocol == "sample":
            drawn = self.source.sample((total,) if np.ndim(self.source.median()) else (total, size), rng=rng)
        else:
            drawn = self.source(rng, total)
        values = finite_array(f"the draws of {self.label}", drawn)
        if values.shape != (total, size) and (size > 1 or values.shape != (total,)):
            wanted = f"({total},)" if size == 1 else f"({total}, {size})"
            raise ValueError(f"{self.label} was asked for draws of shape {wanted}, but gave {values.shape}")
        return values.reshape(steps, count, size).transpose(0, 2, 1).copy()
