"""Bounds for a Gaussian kernel that hold in any dimension, built from Gaussian bumps.

In units of the bandwidth, g(y) = exp(−Σ y_j² / 2τ_j²) with τ_j ≥ 1 lies in the RKHS, with
‖g‖² = Π τ_j² / √(2τ_j² − 1). The kernel is a product over orthogonal directions, and so are norms.
"""

from collections.abc import Callable

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box, Ellipsoid, Polytope, Region
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import Witness

# The witness of P(s > limit) for samples on the line, at bandwidth 1, with the radius multiplied by a factor
LineSolver = Callable[[Samples, float, float], Witness | None]

_WIDTHS = np.geomspace(0.3, 1e4, 40)  # Tried for τ² − 1, as multiples of the samples' variance
_MOST_FACES = 4  # Each face pays the floor again.


def bump_witnesses(
    samples: Samples, region: Region, bandwidths: Array, radius: float, solve_line: LineSolver
) -> list[Witness]:
    origin = samples.mean
    scaled = Samples((samples.points - origin) / bandwidths, samples.weights)
    found: list[Witness] = []
    if isinstance(region, Polytope) and len(region.b):
        normals = region.A * bandwidths
        lengths = np.linalg.norm(normals, axis=1)
        normals, limits = normals / lengths[:, None], (region.b - region.A @ origin) / lengths
        found += _inscribed(scaled, limits.min(), radius)
        if len(limits) <= _MOST_FACES:
            faces = [
                _face(scaled, normal, limit, radius, solve_line)
                for normal, limit in zip(normals, limits, strict=True)
            ]
            found.append(_union(faces))
    elif isinstance(region, Ellipsoid):
        ellipsoid = Ellipsoid(
            (region.center - origin) / bandwidths, region.shape / np.outer(bandwidths, bandwidths)
        )
        found += _inscribed(scaled, ellipsoid.exits(np.zeros((1, len(origin))), Box())[0][0], radius)

    def unscaled(witness: Witness) -> Witness:
        return Witness(lambda x: witness.function((x - origin) / bandwidths), witness.price, witness.ceiling)

    return [unscaled(witness) for witness in found]


def _norm(squares: Array) -> float:
    return float(np.exp(0.5 * np.log(squares / np.sqrt(2 * squares - 1)).sum()))


def _inscribed(samples: Samples, room: float, radius: float) -> list[Witness]:
    """(1 − g) / (1 − g at the distance `room`), within which every point is safe."""
    if not room > 1e-3:
        return []

    def witness(square: float) -> Witness:
        depth = -np.expm1(-(room**2) / (2 * square))
        price = radius * _norm(np.full(samples.dimension, square)) / depth
        return Witness(
            lambda y: -np.expm1(-(y**2).sum(axis=1) / (2 * square)) / depth, price, lambda: 1 / depth
        )

    return [
        min(map(witness, 1 + _WIDTHS * (samples.spread**2).mean()), key=lambda found: found.bound(samples))
    ]


def _face(samples: Samples, normal: Array, limit: float, radius: float, solve_line: LineSolver) -> Witness:
    """The witness on the line along `normal`, faded by a bump across it into its value far away."""
    across = np.linalg.svd(normal[None])[2][1:]
    offsets = samples.points @ across.T
    variances, axes = np.linalg.eigh(offsets.T @ (samples.weights[:, None] * offsets))
    across, variances = axes.T @ across, np.maximum(variances, 0)

    def bump(points: Array, squares: Array) -> Array:
        return np.exp(-0.5 * (points @ across.T) ** 2 @ (1 / squares))

    # What the bump lets go counts as a violation, and a line's witness has a norm of about 2.5.
    options = [1 + width * variances for width in _WIDTHS]
    squares = min(options, key=lambda s: 2.5 * radius * _norm(s) - samples.weights @ bump(samples.points, s))
    weights = samples.weights * bump(samples.points, squares)
    kept = weights.sum()
    line = None
    if kept > 0.01:
        along = Samples((samples.points @ normal)[weights > 0, None], weights[weights > 0] / kept)
        line = solve_line(along, limit, _norm(squares) / kept)
    if line is None:
        return Witness.constant(1.0)
    far = line.function(np.array([[1e100]]))[0]  # At least 1, since the unsafe side is unbounded
    return Witness(
        lambda y: far + bump(y, squares) * (line.function((y @ normal)[:, None]) - far),
        line.price * kept,
        line.ceiling,
    )


def _union(witnesses: list[Witness]) -> Witness:
    return Witness(
        lambda y: np.sum([witness.function(y) for witness in witnesses], axis=0),
        sum(witness.price for witness in witnesses),
        lambda: sum(witness.ceiling() for witness in witnesses),
    )
