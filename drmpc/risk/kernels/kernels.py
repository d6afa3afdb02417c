"""Kernels. They add with `+` and scale with `*`; a bandwidth left open is taken from the samples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.bandwidth import median_bandwidth
from drmpc.risk.losses.samples import Samples, read_points

_BLOCK = 2_000_000  # Most kernel values held at once
_MATERN = {
    0.5: (1.0, 0.0, 0.0),
    1.5: (math.sqrt(3), math.sqrt(3), 0.0),
    2.5: (math.sqrt(5), math.sqrt(5), 5 / 3),
}


class Kernel(ABC):
    """A positive definite function of two points."""

    def __call__(self, a: ArrayLike, b: ArrayLike) -> Array:
        """The (n, m) matrix of values between n points `a` and m points `b`."""
        first, second = read_points("a", a), read_points("b", b)
        if first.shape[1] != second.shape[1]:
            raise ValueError(f"a and b must have one dimension, got {first.shape[1]} and {second.shape[1]}")
        return self.matrix(first, second)

    def __add__(self, other: "Kernel") -> "Kernel":
        return KernelSum(self.parts + other.parts) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> "Kernel":
        return self if other == 0 else NotImplemented  # So that the built-in `sum` works

    def __mul__(self, factor: float) -> "Kernel":
        factor = checks.number("a kernel's factor", factor, above=0)
        return KernelSum(tuple((factor * weight, part) for weight, part in self.parts))

    __rmul__ = __mul__

    @property
    def parts(self) -> tuple[tuple[float, "Kernel"], ...]:
        """The terms of the kernel as a weighted sum."""
        return ((1.0, self),)

    def fit(self, samples: Samples) -> "Kernel":
        """The kernel with every open bandwidth fixed from `samples`."""
        return self

    def table(self, dimension: int) -> Array | None:
        """The kernel in the form that `gram` evaluates, if it is radial."""
        return None

    @abstractmethod
    def matrix(self, a: Array, b: Array) -> Array:
        """As calling the kernel, for checked (n, d) arrays."""

    def diagonal(self, points: Array) -> Array:
        """k(x, x) at each point."""
        table = self.table(points.shape[1])
        if table is not None:
            return np.full(len(points), table[:, _evaluate.WEIGHT].sum())
        blocks = np.array_split(points, len(points) // 64 + 1)
        return np.concatenate([np.diagonal(self.matrix(block, block)) for block in blocks])

    def expand(self, points: Array, centres: Array, coefficients: Array) -> Array:
        """Σ_i coefficients[i] · k(point, centres[i]) at each point, in bounded memory."""
        table, out = self.table(points.shape[1]), np.zeros(len(points))
        if table is None:
            rows = max(_BLOCK // max(len(centres), 1), 1)
            for row in range(0, len(points), rows):
                out[row : row + rows] = self.matrix(points[row : row + rows], centres) @ coefficients
        else:
            _evaluate.add_expansion(
                table, _evaluate.by_axis(points), np.ascontiguousarray(centres), coefficients, out
            )
        return out


@dataclass(frozen=True, repr=False)
class RadialKernel(Kernel):
    """A function of the distance in bandwidths.

    `bandwidth` is a length, one length per axis, None for the median distance between distinct samples over
    √2, or "per_axis" for that rule after each axis is divided by its own median distance, which suits axes in
    unlike units. `scale` multiplies a bandwidth that is taken from the samples.
    """

    bandwidth: float | Sequence[float] | str | None = None
    _: KW_ONLY
    scale: float = 1.0

    def __post_init__(self) -> None:
        checks.number("scale", self.scale, above=0)
        if isinstance(self.bandwidth, str):
            checks.known_names("bandwidth", [self.bandwidth], ["per_axis"])
        elif self.bandwidth is not None:
            widths = checks.finite_array("bandwidth", self.bandwidth)
            if widths.ndim > 1 or widths.size == 0 or widths.min() <= 0:
                raise ValueError(f"bandwidth must be a positive length or one per axis, got {self.bandwidth}")
            if self.scale != 1:
                raise ValueError("scale applies to a median bandwidth; multiply the given bandwidth instead")
            object.__setattr__(
                self, "bandwidth", widths.item() if widths.size == 1 else tuple(widths.tolist())
            )

    @property
    @abstractmethod
    def shape(self) -> tuple[float, float, float]:
        """Rate, linear and square coefficient, as `gram` defines them."""

    @property
    def is_open(self) -> bool:
        return self.bandwidth is None or isinstance(self.bandwidth, str)

    def fit(self, samples: Samples) -> "Kernel":
        if not self.is_open:
            return self
        units = np.ones(1)
        if self.bandwidth == "per_axis":
            units = np.array([median_bandwidth(axis[:, None], samples.weights) for axis in samples.points.T])
            units = np.where(units > 0, units, 1e-6 * samples.scales)
        width = median_bandwidth(samples.points / units, samples.weights)
        # With no spread the rule's limit is a kernel that tells all points apart.
        widths = self.scale * (width * units if width > 0 else 1e-6 * samples.scales)
        return replace(self, bandwidth=tuple(widths), scale=1.0)

    def table(self, dimension: int) -> Array:
        if self.is_open:
            raise ValueError(f"{self!r} takes its bandwidth from samples; give it a bandwidth to evaluate it")
        if np.size(self.bandwidth) not in (1, dimension):  # type: ignore[arg-type]
            raise ValueError(f"bandwidth {self.bandwidth} does not fit points of dimension {dimension}")
        table = np.empty((1, _evaluate.AXES + dimension))
        table[0, : _evaluate.AXES] = (1.0, *self.shape)
        table[0, _evaluate.AXES :] = 1 / np.asarray(self.bandwidth)
        return table

    def matrix(self, a: Array, b: Array) -> Array:
        out = np.empty((len(a), len(b)))
        _evaluate.fill_matrix(self.table(a.shape[1]), np.ascontiguousarray(a), _evaluate.by_axis(b), out)
        return out

    def _options(self) -> list[str]:
        if self.is_open:
            return [f"bandwidth={self.bandwidth!r}"] * bool(self.bandwidth) + [f"scale={self.scale:g}"] * (
                self.scale != 1
            )
        text = ", ".join(f"{width:.4g}" for width in np.atleast_1d(np.asarray(self.bandwidth)))
        return [f"bandwidth=({text})" if isinstance(self.bandwidth, tuple) else f"bandwidth={text}"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._options())})"


class GaussianKernel(RadialKernel):
    """exp(−r² / 2), with r the distance in bandwidths. See `RadialKernel` for the options."""

    @property
    def shape(self) -> tuple[float, float, float]:
        return (0.0, 0.0, 0.0)


class LaplaceKernel(RadialKernel):
    """exp(−r), with r the Euclidean distance in bandwidths. See `RadialKernel` for the options."""

    @property
    def shape(self) -> tuple[float, float, float]:
        return _MATERN[0.5]


@dataclass(frozen=True, repr=False)
class MaternKernel(RadialKernel):
    """The Matérn kernel of `smoothness` ν = 0.5, 1.5 or 2.5; for 1.5 it is (1 + √3 r) exp(−√3 r)."""

    _: KW_ONLY
    smoothness: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smoothness not in _MATERN:
            raise ValueError(f"smoothness must be 0.5, 1.5 or 2.5, got {self.smoothness!r}")

    @property
    def shape(self) -> tuple[float, float, float]:
        return _MATERN[self.smoothness]

    def _options(self) -> list[str]:
        return [*super()._options(), f"smoothness={self.smoothness:g}"]


@dataclass(frozen=True)
class PolynomialKernel(Kernel):
    """(1 + x·y) ** degree. Its MMD compares the moments up to that degree, in the samples' own units."""

    degree: int

    def __post_init__(self) -> None:
        checks.count("degree", self.degree, most=12)

    def matrix(self, a: Array, b: Array) -> Array:
        return (1 + a @ b.T) ** self.degree


@dataclass(frozen=True)
class CustomKernel(Kernel):
    """Your own positive definite `function` from (n, d) and (m, d) points to their (n, m) kernel values."""

    function: Callable[[Array, Array], ArrayLike]

    def fit(self, samples: Samples) -> Kernel:
        some = samples.points[:: len(samples.points) // 100 + 1]
        values = self.matrix(some, some)
        size = np.abs(values).max()
        if size == 0 or np.abs(values - values.T).max() > 1e-9 * size:
            raise ValueError("kernel must be symmetric and not zero, but on the samples it is not")
        least = np.linalg.eigvalsh(values)[0]
        if least < -1e-9 * size * len(some):
            raise ValueError(
                f"kernel must be positive definite, but has the eigenvalue {least:.3g} on the samples"
            )
        return self

    def matrix(self, a: Array, b: Array) -> Array:
        values = checks.finite_array("the kernel's result", self.function(a, b))
        if values.shape != (len(a), len(b)):
            raise ValueError(
                f"kernel must map (n, d) and (m, d) points to shape (n, m) = {len(a), len(b)}, got {values.shape}"
            )
        return values


@dataclass(frozen=True, repr=False)
class KernelSum(Kernel):
    """A positive combination of kernels, as `+` and `*` make it."""

    terms: tuple[tuple[float, Kernel], ...]

    @property
    def parts(self) -> tuple[tuple[float, Kernel], ...]:
        return self.terms

    def fit(self, samples: Samples) -> Kernel:
        return KernelSum(tuple((weight, part.fit(samples)) for weight, part in self.terms))

    def table(self, dimension: int) -> Array | None:
        tables = [part.table(dimension) for _, part in self.terms]
        radial = [table for table in tables if table is not None]
        if len(radial) < len(tables):
            return None
        table = np.concatenate(radial)
        table[:, _evaluate.WEIGHT] = [weight for weight, _ in self.terms]
        return table

    def matrix(self, a: Array, b: Array) -> Array:
        return sum((weight * part.matrix(a, b) for weight, part in self.terms), np.zeros((len(a), len(b))))

    def __repr__(self) -> str:
        return " + ".join(
            f"{weight:g} * {part!r}" if weight != 1 else repr(part) for weight, part in self.terms
        )


def as_kernel(kernel: Kernel | Callable[[Array, Array], ArrayLike] | None) -> Kernel:
    if kernel is None:
        return GaussianKernel()
    if isinstance(kernel, Kernel):
        return kernel
    if callable(kernel) and not isinstance(kernel, type):
        return CustomKernel(kernel)
    raise TypeError(f"kernel must be a kernel such as dr.GaussianKernel(), or a function, got {kernel!r}")
