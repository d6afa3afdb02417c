"""The classical moment problem: sets that constrain moments, whose dual functions are polynomials."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss, Loss, Quadratic, Violation
from drmpc.risk.losses.regions import Box, Ellipsoid, Polytope, Support
from drmpc.risk.losses.samples import Samples, shrink
from drmpc.risk.search.branch_and_bound import Dual, LocalModel, prove_excess
from drmpc.risk.search.conic import solve_conic
from drmpc.risk.search.exchange import RestrictedProgram, Round, exchange
from drmpc.risk.search.loss_maximum import directions, find_peak
from drmpc.risk.sets.base import AmbiguitySet, Bracket, Witness

_MOST_MOMENTS = 300
_WINDOW = 1e4  # In standard deviations
_LIFT = 1e-8  # Added to the leading coefficient, which the solver leaves near 0 with either sign.


class Monomials:
    """All products of powers of the standardised coordinates, of degree 1 to `degree`."""

    def __init__(self, samples: Samples, degree: int, radius: float) -> None:
        if math.comb(samples.dimension + degree, degree) > _MOST_MOMENTS:
            raise ValueError(
                f"moment problems are limited to {_MOST_MOMENTS} moments; "
                f"order {degree} in {samples.dimension} dimensions has more"
            )
        self.origin, self.degree = samples.mean, degree
        self.scales = np.maximum(samples.scales, radius ** (1 / degree) * 1e-2)
        self.factors = [
            factors for size in range(1, degree + 1)
            for factors in itertools.combinations_with_replacement(range(samples.dimension), size)
        ]  # fmt: skip
        self.powers = np.array(
            [np.bincount(factors, minlength=samples.dimension) for factors in self.factors]
        )

    def columns(self, points: Any) -> list[Any]:
        """Works on intervals too."""
        requirement = (points - self.origin) / self.scales
        return [
            math.prod(requirement[:, axis] ** int(p) for axis, p in enumerate(row) if p)
            for row in self.powers
        ]

    def __call__(self, points: Array) -> Array:
        return np.stack(self.columns(points), axis=1)

    def metric(self, coefficients: Array) -> Array:
        """The map from shifts of these moments to shifts of the features of Σ_j coefficients[j] (x·y)^j."""
        from scipy.special import comb, factorial

        raw, requirement = self.powers[:, None], self.powers[None]
        expansion = (
            comb(raw, requirement)
            * self.scales**requirement
            * self.origin ** np.maximum(raw - requirement, 0)
        ).prod(2)
        degrees = self.powers.sum(axis=1)
        return (
            np.sqrt(coefficients[degrees] * factorial(degrees) / factorial(self.powers).prod(1))[:, None]
            * expansion
        )


class PolynomialDual(Dual):
    def __init__(self, monomials: Monomials, coefficients: Array) -> None:
        self.monomials, self.coefficients = monomials, coefficients
        self.scales, self.cost = monomials.scales, 300 * len(coefficients)

    def __call__(self, points: Any) -> Any:
        return sum(
            c * column for c, column in zip(self.coefficients, self.monomials.columns(points), strict=True)
        )

    def models(self) -> Sequence[LocalModel]:
        def model(centres: Array, half: Array) -> Quadratic:
            _, value, slope = FunctionLoss(lambda points: -self(points)).linear_bound(centres, half)
            return Quadratic(value + 1e-12 * (1 + np.abs(value)), slope, np.zeros_like(slope))

        return [model]

    def window(self) -> Box:
        return Box(
            self.monomials.origin - _WINDOW * self.scales, self.monomials.origin + _WINDOW * self.scales
        )

    def beyond(self, loss: Loss, slab: Box) -> float:
        """On the line, the loss lies under a straight line there, and the rest is a search among roots."""
        if len(self.scales) > 1 or not self.coefficients.any():
            return np.inf if self.coefficients.any() else loss.envelope(slab)[0]
        low, high = ((end[0] - self.monomials.origin[0]) / self.scales[0] for end in (slab.lower, slab.upper))
        edge, outwards = (slab.lower, 1.0) if low > 0 else (slab.upper, -1.0)
        height, steepest = loss.envelope(slab)
        line = Polynomial([height])
        if height == np.inf:
            rise = outwards * steepest[0] * self.scales[0]
            line = Polynomial([loss(edge[None])[0] - rise * (low if low > 0 else high), rise])
        excess = (line - Polynomial([0.0, *self.coefficients])).trim()
        endless = (
            np.isinf(high - low) and excess.degree() > 0 and excess.coef[-1] * outwards ** excess.degree() > 0
        )
        if endless or not np.isfinite(excess.coef).all():
            return np.inf
        places = np.clip([low, high, *excess.deriv().roots().real], low, high)
        return float(excess(places[np.isfinite(places)]).max())


class MomentProgram(RestrictedProgram):
    def __init__(
        self, samples: Samples, loss: Loss, support: Support, coefficients: Array, radius: float
    ) -> None:
        self.loss, self.support, self.radius = loss, support, radius
        self.monomials = Monomials(samples, len(coefficients) - 1, radius)
        self.metric = self.monomials.metric(coefficients) if radius else None
        self.scales, self.centre = self.monomials.scales, samples.weights @ self.monomials(samples.points)
        self.anchors = samples.merged().points
        if len(self.anchors) > 500 and isinstance(support, Box):
            self.anchors = _same_moments(self.monomials, samples)
        self.pool = self.anchors
        if isinstance(support, Box):
            rays = np.multiply.outer(
                np.geomspace(0.5, 0.3 * _WINDOW, 24), directions(samples.dimension) * self.scales
            )
            self.pool = np.concatenate(
                [self.anchors, support.clip(samples.mean + rays.reshape(-1, samples.dimension))]
            )

    def solve(self, fresh: Array, previous: Round | None) -> Round | None:
        points = np.concatenate([self.pool, fresh, *([] if previous is None else [previous.atoms.points])])
        features = self.monomials(points)
        losses = self.loss(points)
        unit = np.ptp(losses[np.abs(features).max(axis=1) < 10**self.monomials.degree]) or 1.0
        answer = solve_conic(features, losses / unit, self.centre, self.radius * (1 - 1e-7), self.metric)
        if answer is None:
            return None
        weights, multipliers = answer
        kept = weights * np.maximum(np.abs(features).max(axis=1), 1) > 1e-11
        atoms = Samples(points[kept], weights[kept] / weights[kept].sum()).merged()
        dual = PolynomialDual(self.monomials, unit * self._bounded_below(multipliers))
        level = float(
            np.max(self.loss(atoms.points) - dual(atoms.points), where=atoms.weights > 1e-6, initial=-np.inf)
        )
        return Round(atoms, dual, level, float(weights @ losses))

    def admissible(self, samples: Samples, found: Samples) -> Samples:
        """`found` if it is in the set, to the solver's accuracy at radius 0; else a step back to the samples."""
        shift = found.weights @ self.monomials(found.points) - self.centre
        if self.metric is None:
            return found if (np.abs(shift) <= 1e-7 * (1 + np.abs(self.centre))).all() else samples
        return shrink(samples, found, float(np.linalg.norm(self.metric @ shift)), self.radius)

    def _bounded_below(self, coefficients: Array) -> Array:
        if not isinstance(self.support, Box) or self.support.bounded or len(self.scales) > 1:
            return coefficients
        coefficients, degree = coefficients.copy(), len(coefficients)
        if self.support.whole and degree % 2:
            coefficients[-1], degree = 0.0, degree - 1
        if degree:
            sign = -1.0 if degree % 2 and self.support.upper[0] < np.inf else 1.0
            coefficients[degree - 1] = sign * (max(sign * coefficients[degree - 1], 0) + _LIFT)
        return coefficients


def _same_moments(monomials: Monomials, samples: Samples) -> Array:
    """Some of the samples, among them a few that can match all the moments."""
    from scipy.optimize import nnls

    features = np.concatenate([np.ones((1, len(samples.points))), monomials(samples.points).T])
    weights = nnls(features, features @ samples.weights)[0]
    return np.concatenate([samples.points[weights > 0], samples.points[:: len(samples.points) // 200]])


def solve_polynomial(
    ambiguity: AmbiguitySet,
    samples: Samples,
    loss: Loss,
    support: Support,
    coefficients: Array,
    radius: float,
) -> Bracket:
    """The worst case within `radius` in the MMD of Σ_j coefficients[j] (x·y)^j; at radius 0, with equal moments."""
    program, peak = (
        MomentProgram(samples, loss, support, coefficients, radius),
        find_peak(loss, samples, support),
    )
    witness, distribution = Witness.constant(peak.upper), samples
    if isinstance(support, Box):
        provable = loss.provable and (support.bounded or samples.dimension == 1) and samples.dimension <= 4
        unit = 1.0 if isinstance(loss, Violation) else np.ptp(loss(program.anchors)) or 1.0
        tolerance = unit * (2e-5 if samples.dimension == 1 else 2e-3)
        answer = exchange(program, loss, support, tolerance, peak.point[None], provable)
    else:
        only = program.solve(support, None)
        points = np.concatenate([samples.points, support])
        answer = only and (only, only.dual, float((loss(points) - only.dual(points)).max()))
    if answer:
        last, dual, offset = answer
        distribution = program.admissible(samples, last.atoms)
        if isinstance(dual, PolynomialDual) and offset < np.inf:
            witness = min(witness, _witness(program, dual, offset), key=lambda w: w.bound(samples))
    upper = witness.bound(samples)
    if isinstance(loss, Violation) and samples.dimension > 1 and isinstance(support, Box):
        upper = min(upper, _by_projection(ambiguity, samples, loss, coefficients, radius))
    return Bracket(
        upper,
        distribution,
        ambiguity,
        witness,
        peak.note(loss) if upper == np.inf or not loss.provable else "",
    )


def _witness(program: MomentProgram, dual: PolynomialDual, offset: float) -> Witness:
    def ceiling() -> float:
        if not isinstance(program.support, Box):
            return offset + float(dual(program.support).max())
        zero, negated = (
            FunctionLoss(lambda x: 0 * x[:, 0]),
            PolynomialDual(dual.monomials, -dual.coefficients),
        )
        return offset + prove_excess(zero, negated, program.support, 0.05, dual(program.pool).max())[0]

    norm = (
        0.0
        if program.metric is None
        else float(np.linalg.norm(np.linalg.solve(program.metric.T, dual.coefficients)))
    )
    return Witness(lambda points: offset + dual(points), program.radius * norm * (1 + 1e-9), ceiling)


def _by_projection(
    ambiguity: AmbiguitySet, samples: Samples, loss: Violation, coefficients: Array, radius: float
) -> float:
    """Along a unit vector the moments are constrained at least as much, so each face is a problem on the line."""
    region, line = loss.region, Box()
    if isinstance(region, Polytope):
        sizes = np.linalg.norm(region.A, axis=1)
        return sum(
            ambiguity.solve(
                Samples(samples.points @ normal[:, None], samples.weights), Violation.above(limit, line), line
            ).upper
            for normal, limit in zip(region.A / sizes[:, None], region.b / sizes, strict=True)
        )
    if isinstance(region, Ellipsoid) and radius == 0 and len(coefficients) > 2:
        return float(samples.weights @ region.margin(samples.points)) + 1  # Markov's inequality
    return 1.0
