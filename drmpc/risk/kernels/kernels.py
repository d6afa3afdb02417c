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
from drmpc.risk.kernels._line_sums import pays_on_line, sum_on_line
from drmpc.risk.kernels.bandwidth import median_bandwidth
from drmpc.risk.losses.samples import Samples, read_points, thinned

_BLOCK = 2_000_000  # Most kernel values held at once
_DIAGONAL_BLOCK = 64  # Points whose whole matrix is computed to get its diagonal
# The bandwidth where the samples agree, as a share of their size. It tells all points apart.
_NO_SPREAD = 1e-6
_MOST_DEGREE = 12
_MOST_PROBES = 100  # Samples on which a user's kernel is checked
_ROUND_OFF = 1e-9  # What that check lets pass, as a share of the largest kernel value
# Rate, linear and square coefficient for each smoothness
_MATERN = {
    0.5: (1.0, 0.0, 0.0),
    1.5: (math.sqrt(3), math.sqrt(3), 0.0),
    2.5: (math.sqrt(5), math.sqrt(5), 5 / 3),
}


class Kernel(ABC):
    """A positive definite function of two points, which says how an `MMDBall` measures distance.

    Kernels add with `+` and scale by a positive number with `*`. For one of your own, see `CustomKernel`.

    Example:
        >>> kernel = dr.GaussianKernel(1.0) + 2 * dr.LaplaceKernel(0.5)
        >>> kernel([0.0], [0.0, 1.0]).round(3).tolist()
        [[3.0, 0.877]]
    """

    def __call__(self, a: ArrayLike, b: ArrayLike) -> Array:
        """The (n, m) matrix of the kernel's values.

        Args:
            a: n points, of shape (n,) or (n, d).
            b: m points, of shape (m,) or (m, d).

        Raises:
            ValueError: If the points are not finite or differ in dimension, or a bandwidth is still open.
        """
        first = read_points("a", a)
        second = read_points("b", b)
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
        """The kernel as a weighted sum: pairs of a weight and a kernel that is no sum."""
        return ((1.0, self),)

    def fit(self, samples: Samples) -> "Kernel":
        """The kernel with every open bandwidth fixed.

        Args:
            samples: The distribution whose median distance gives the bandwidth.

        Raises:
            ValueError: If a `CustomKernel` is not symmetric and positive definite on the samples.
        """
        return self

    def table(self, dimension: int) -> Array | None:
        """The kernel in the form that the compiled loops take, or None unless it is radial.

        Args:
            dimension: The length of one point.

        Returns:
            One row for each term: its weight, the three numbers of `RadialKernel.shape`, and 1 / bandwidth
            for each axis.

        Raises:
            ValueError: If a bandwidth is still open, or has another dimension.
        """
        return None

    @abstractmethod
    def matrix(self, a: Array, b: Array) -> Array:
        """The (n, m) matrix of the kernel's values, with no check of the points.

        Args:
            a: (n, d) floats.
            b: (m, d) floats.
        """

    def diagonal(self, points: Array) -> Array:
        """The (n,) values k(x, x).

        Args:
            points: (n, d) floats.
        """
        table = self.table(points.shape[1])
        if table is not None:
            return np.full(len(points), _evaluate.peak(table))
        blocks = np.array_split(points, len(points) // _DIAGONAL_BLOCK + 1)
        return np.concatenate([np.diagonal(self.matrix(block, block)) for block in blocks])

    def expand(self, points: Array, centres: Array, coefficients: Array) -> Array:
        """Σ_i coefficients[i] · k(point, centres[i]) at each point, in bounded memory.

        Args:
            points: (n, d) floats at which to evaluate the sum.
            centres: (m, d) floats.
            coefficients: (m,) floats of either sign.
        """
        table = self.table(points.shape[1])
        out = np.zeros(len(points))
        if table is None:
            rows = max(_BLOCK // max(len(centres), 1), 1)
            for row in range(0, len(points), rows):
                out[row : row + rows] = self.matrix(points[row : row + rows], centres) @ coefficients
        elif points.shape[1] == 1 and pays_on_line(table, min(len(points), len(centres))):
            out = sum_on_line(table, points[:, 0], centres[:, 0], coefficients)
        else:
            columns = _evaluate.by_axis(points)
            _evaluate.add_expansion(table, columns, np.ascontiguousarray(centres), coefficients, out)
        return out


@dataclass(frozen=True, repr=False)
class RadialKernel(Kernel):
    """A function of the distance in bandwidths. `GaussianKernel` explains the fields."""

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
            hashable = widths.item() if widths.size == 1 else tuple(widths.tolist())
            object.__setattr__(self, "bandwidth", hashable)

    @property
    @abstractmethod
    def shape(self) -> tuple[float, float, float]:
        """(a, b, c) of the kernel (1 + b r + c r²) exp(−a r). All are 0 for the Gaussian kernel."""

    @property
    def is_open(self) -> bool:
        """Whether the bandwidth is still to be taken from samples."""
        return self.bandwidth is None or isinstance(self.bandwidth, str)

    def fit(self, samples: Samples) -> "Kernel":
        if not self.is_open:
            return self
        units = np.ones(1)
        if self.bandwidth == "per_axis":
            units = np.array([median_bandwidth(axis[:, None], samples.weights) for axis in samples.points.T])
            units = np.where(units > 0, units, _NO_SPREAD * samples.scales)
        width = median_bandwidth(samples.points / units, samples.weights)
        widths = self.scale * (width * units if width > 0 else _NO_SPREAD * samples.scales)
        return replace(self, bandwidth=tuple(widths), scale=1.0)

    def table(self, dimension: int) -> Array:
        if self.is_open:
            raise ValueError(f"{self!r} takes its bandwidth from samples; give it a bandwidth to evaluate it")
        widths = np.asarray(self.bandwidth)
        if widths.size not in (1, dimension):
            raise ValueError(f"bandwidth {self.bandwidth} does not fit points of dimension {dimension}")
        table = np.empty((1, _evaluate.AXES + dimension))
        table[0, : _evaluate.AXES] = (1.0, *self.shape)
        table[0, _evaluate.AXES :] = 1 / widths
        return table

    def matrix(self, a: Array, b: Array) -> Array:
        out = np.empty((len(a), len(b)))
        _evaluate.fill_matrix(self.table(a.shape[1]), np.ascontiguousarray(a), _evaluate.by_axis(b), out)
        return out

    def _options(self) -> list[str]:
        """The arguments that the repr shows."""
        options = []
        if isinstance(self.bandwidth, str):
            options.append(f"bandwidth={self.bandwidth!r}")
        elif isinstance(self.bandwidth, tuple):
            widths = ", ".join(f"{width:.4g}" for width in self.bandwidth)
            options.append(f"bandwidth=({widths})")
        elif self.bandwidth is not None:
            options.append(f"bandwidth={self.bandwidth:.4g}")
        if self.scale != 1:
            options.append(f"scale={self.scale:g}")
        return options

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._options())})"


class GaussianKernel(RadialKernel):
    """exp(−r² / 2), with r the Euclidean distance in bandwidths. It is the default, and the fastest.

    Args:
        bandwidth: A length, or one for each axis. None takes the median distance between distinct samples,
            over √2. "per_axis" does so after dividing each axis by its own median distance, which suits axes
            in unlike units.
        scale: Multiplies a bandwidth that is taken from the samples.

    Attributes:
        bandwidth: As given. In a fitted kernel it is a float, or a tuple with one for each axis.
        scale: As given. In a fitted kernel it is 1.

    Raises:
        ValueError: If `bandwidth` or `scale` is not positive, or `scale` comes with a given length.

    Example:
        >>> dr.GaussianKernel(2.0)([0.0], [0.0, 2.0]).round(3).tolist()
        [[1.0, 0.607]]
    """

    @property
    def shape(self) -> tuple[float, float, float]:
        return (0.0, 0.0, 0.0)


class LaplaceKernel(RadialKernel):
    """exp(−r), with r the Euclidean distance in bandwidths. It sees finer detail than `GaussianKernel`.

    Args:
        bandwidth: A length, one for each axis, None or "per_axis", as for `GaussianKernel`.
        scale: Multiplies a bandwidth that is taken from the samples.

    Attributes:
        bandwidth: As given. In a fitted kernel it is a float, or a tuple with one for each axis.
        scale: As given. In a fitted kernel it is 1.

    Raises:
        ValueError: If `bandwidth` or `scale` is not positive, or `scale` comes with a given length.

    Example:
        >>> dr.LaplaceKernel(2.0)([0.0], [0.0, 2.0]).round(3).tolist()
        [[1.0, 0.368]]
    """

    @property
    def shape(self) -> tuple[float, float, float]:
        return _MATERN[0.5]


@dataclass(frozen=True, repr=False)
class MaternKernel(RadialKernel):
    """The Matérn kernel, which lies between `LaplaceKernel` and `GaussianKernel`.

    With r the Euclidean distance in bandwidths, it is exp(−r) for a smoothness of 0.5,
    (1 + √3 r) exp(−√3 r) for 1.5, and (1 + √5 r + 5 r² / 3) exp(−√5 r) for 2.5.

    Args:
        bandwidth: A length, one for each axis, None or "per_axis", as for `GaussianKernel`.
        scale: Multiplies a bandwidth that is taken from the samples.
        smoothness: ν, which is 0.5, 1.5 or 2.5.

    Attributes:
        bandwidth: As given. In a fitted kernel it is a float, or a tuple with one for each axis.
        scale: As given. In a fitted kernel it is 1.
        smoothness: As given.

    Raises:
        ValueError: If `bandwidth` or `scale` is not positive, `scale` comes with a given length, or
            `smoothness` is none of the three.

    Example:
        >>> dr.MaternKernel(2.0, smoothness=2.5)([0.0], [0.0, 2.0]).round(3).tolist()
        [[1.0, 0.524]]
    """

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
    """(1 + x·y) ** degree. Its MMD compares the moments up to that degree, in the samples' own units.

    Args:
        degree: A whole number from 1 to 12.

    Attributes:
        degree: As given.

    Raises:
        ValueError: If `degree` is out of that range.
        TypeError: If it is not a whole number.

    Example:
        >>> dr.PolynomialKernel(2)([1.0], [0.0, 2.0]).tolist()
        [[1.0, 9.0]]
    """

    degree: int

    def __post_init__(self) -> None:
        checks.count("degree", self.degree, most=_MOST_DEGREE)

    def matrix(self, a: Array, b: Array) -> Array:
        return (1 + a @ b.T) ** self.degree


@dataclass(frozen=True)
class CustomKernel(Kernel):
    """A kernel of your own. Nothing is known of it between points, so its bounds need a finite support.

    Args:
        function: Maps (n, d) and (m, d) points to their (n, m) kernel values. It must be symmetric and
            positive definite, which is checked on some of the samples.

    Attributes:
        function: As given.

    Raises:
        TypeError: If `function` cannot be called.
        ValueError: On use, if it fails that check, or gives the wrong shape or values that are not finite.

    Example:
        >>> cauchy = dr.CustomKernel(lambda a, b: 1 / (1 + (a - b.T) ** 2))
        >>> cauchy([0.0], [0.0, 2.0]).tolist()
        [[1.0, 0.2]]
    """

    function: Callable[[Array, Array], ArrayLike]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must map two arrays of points to a matrix, got {self.function!r}")

    def fit(self, samples: Samples) -> Kernel:
        some = thinned(samples.points, _MOST_PROBES)
        values = self.matrix(some, some)
        size = np.abs(values).max()
        if size == 0 or np.abs(values - values.T).max() > _ROUND_OFF * size:
            raise ValueError("kernel must be symmetric and not zero, but on the samples it is not")
        least = np.linalg.eigvalsh(values)[0]
        if least < -_ROUND_OFF * size * len(some):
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
    """What a user passed as `kernel`: a kernel, a function, or None for the default."""
    if kernel is None:
        return GaussianKernel()
    if isinstance(kernel, Kernel):
        return kernel
    if callable(kernel) and not isinstance(kernel, type):
        return CustomKernel(kernel)
    raise TypeError(f"kernel must be a kernel such as dr.GaussianKernel(), or a function, got {kernel!r}")
