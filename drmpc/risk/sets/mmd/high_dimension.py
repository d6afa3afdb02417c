"""Bounds for a Gaussian kernel that hold in any dimension, built from Gaussian bumps.

In units of the bandwidth, g(y) = exp(−Σ y_j² / 2τ_j²) with τ_j ≥ 1 lies in the RKHS, with
‖g‖² = Π τ_j² / √(2τ_j² − 1). The kernel is a product over orthogonal directions, and so are norms.

That gives two kinds of function that are at least 0 everywhere and at least 1 at every unsafe point:

    (1 − g(y)) / (1 − g(r)),       if the ball of radius r around the samples' mean is safe;
    c + g(y across) · h(y along),  for one face of a polytope, if c + h is such a function on the line along
                                   its normal and c ≥ 1. Their sum over the faces serves the whole polytope.
"""

from collections.abc import Callable

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box, Ellipsoid, Polytope, Region
from drmpc.risk.losses.samples import Samples, weighted_only
from drmpc.risk.sets.witness import Witness

# The witness of P(s > limit) for samples on the line, at bandwidth 1, with the radius multiplied by a factor
LineSolver = Callable[[Samples, float, float], Witness | None]

_WIDTHS = np.geomspace(0.3, 1e4, 40)  # Tried for τ² − 1, as multiples of the samples' variance
_MOST_FACES = 4  # Each face pays the floor again.
_LEAST_ROOM = 1e-3  # In bandwidths. A smaller safe ball proves nothing.
_LEAST_KEPT = 0.01  # Nor does a bump that keeps less of the samples' weight.
_USUAL_LINE_NORM = 2.5  # About ‖h‖, for choosing the bump before h is known
_FAR_AWAY = np.array([[1e100]])  # Where h has vanished, on the unsafe side


def bump_witnesses(
    samples: Samples, region: Region, bandwidths: Array, radius: float, solve_line: LineSolver
) -> list[Witness]:
    """Witnesses for leaving a polytope or an ellipsoid. Other regions get none."""
    origin = samples.mean
    scaled = Samples((samples.points - origin) / bandwidths, samples.weights)
    found: list[Witness] = []
    if isinstance(region, Polytope) and len(region.b):
        normals = region.A * bandwidths
        lengths = np.linalg.norm(normals, axis=1)
        normals = normals / lengths[:, None]
        limits = (region.b - region.A @ origin) / lengths
        found += _inscribed(scaled, limits.min(), radius)
        if len(limits) <= _MOST_FACES:
            faces = zip(normals, limits, strict=True)
            found.append(
                _union([_face(scaled, normal, limit, radius, solve_line) for normal, limit in faces])
            )
    elif isinstance(region, Ellipsoid):
        center = (region.center - origin) / bandwidths
        ellipsoid = Ellipsoid(center, region.shape / np.outer(bandwidths, bandwidths))
        distances, _ = ellipsoid.exits(np.zeros((1, len(origin))), Box())
        found += _inscribed(scaled, distances[0], radius)

    def unscaled(witness: Witness) -> Witness:
        return Witness(lambda x: witness.function((x - origin) / bandwidths), witness.price, witness.ceiling)

    return [unscaled(witness) for witness in found]


def _norm(squares: Array) -> float:
    """‖g‖, for the given τ²."""
    return float(np.exp(0.5 * np.log(squares / np.sqrt(2 * squares - 1)).sum()))


def _inscribed(samples: Samples, room: float, radius: float) -> list[Witness]:
    """The best witness from a safe ball of radius `room` around the origin, if that is of use."""
    if not room > _LEAST_ROOM:
        return []

    def witness(square: float) -> Witness:
        depth = -np.expm1(-(room**2) / (2 * square))  # 1 − g(room)

        def function(points: Array) -> Array:
            return -np.expm1(-(points**2).sum(axis=1) / (2 * square)) / depth

        price = radius * _norm(np.full(samples.dimension, square)) / depth
        return Witness(function, price, lambda: 1 / depth)

    options = [witness(square) for square in 1 + _WIDTHS * (samples.spread**2).mean()]
    return [min(options, key=lambda option: option.bound(samples))]


def _face(samples: Samples, normal: Array, limit: float, radius: float, solve_line: LineSolver) -> Witness:
    """The witness on the line along `normal`, faded by a bump across it into its value far away."""
    across, variances = _principal_axes_across(samples, normal)

    def bump(points: Array, squares: Array) -> Array:
        return np.exp(-0.5 * (points @ across.T) ** 2 @ (1 / squares))

    def likely_cost(squares: Array) -> float:
        """A wide bump has a large norm, and what a narrow one lets go counts as a violation."""
        return _USUAL_LINE_NORM * radius * _norm(squares) - float(
            samples.weights @ bump(samples.points, squares)
        )

    squares = min((1 + width * variances for width in _WIDTHS), key=likely_cost)
    weights = samples.weights * bump(samples.points, squares)
    kept = weights.sum()
    if not kept > _LEAST_KEPT:
        return Witness.constant(1.0)
    # The mean of g h is `kept` times the mean of h under these weights, and its price is ε ‖g‖ ‖h‖.
    along = weighted_only((samples.points @ normal)[:, None], weights / kept)
    line = solve_line(along, limit, _norm(squares) / kept)
    if line is None:
        return Witness.constant(1.0)
    far = line.function(_FAR_AWAY)[0]  # c, which is at least 1 since that point is unsafe

    def function(points: Array) -> Array:
        return far + bump(points, squares) * (line.function((points @ normal)[:, None]) - far)

    # Each value lies between two values of the line's witness, and so under its ceiling.
    return Witness(function, line.price * kept, line.ceiling)


def _principal_axes_across(samples: Samples, normal: Array) -> tuple[Array, Array]:
    """The centred samples' (d − 1, d) principal axes at right angles to `normal`, and their variances."""
    _, _, basis = np.linalg.svd(normal[None])
    across = basis[1:]
    offsets = samples.points @ across.T
    variances, axes = np.linalg.eigh(offsets.T @ (samples.weights[:, None] * offsets))
    return axes.T @ across, np.maximum(variances, 0)


def _union(witnesses: list[Witness]) -> Witness:
    return Witness(
        lambda y: np.sum([witness.function(y) for witness in witnesses], axis=0),
        sum(witness.price for witness in witnesses),
        lambda: sum(witness.ceiling() for witness in witnesses),
    )
