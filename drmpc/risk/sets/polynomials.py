"""Monomials as features, and polynomials as dual functions with their bounds on boxes."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.polynomial import Polynomial

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss, Loss
from drmpc.risk.losses.quadratic import Quadratic
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.branch_and_bound import Dual, LocalModel

WINDOW = 1e4  # How far branch and bound goes, in standard deviations

_MOST_MOMENTS = 300
_LEAST_SCALE = 1e-2  # As a share of how far the radius lets mass move, in case the samples hardly spread
_MONOMIAL_COST = 300  # Of one monomial on intervals, in kernel values
_ROUNDING = 1e-12  # What a local model allows for round-off, relative to its value


class Monomials:
    """All products of powers of the standardised coordinates, of degree 1 to `degree`."""

    def __init__(self, samples: Samples, degree: int, radius: float) -> None:
        dimension = samples.dimension
        if math.comb(dimension + degree, degree) > _MOST_MOMENTS:
            raise ValueError(
                f"moment problems are limited to {_MOST_MOMENTS} moments; "
                f"order {degree} in {dimension} dimensions has more"
            )
        self.degree = degree
        self.origin = samples.mean
        self.scales = np.maximum(samples.scales, radius ** (1 / degree) * _LEAST_SCALE)
        powers = []
        for size in range(1, degree + 1):
            for axes in itertools.combinations_with_replacement(range(dimension), size):
                powers.append(np.bincount(axes, minlength=dimension))
        self.powers = np.array(powers)  # (monomial, axis), by rising degree

    def columns(self, points: Array) -> list[Array]:
        """The (n,) values of each monomial, in operations that `trace` can follow."""
        standardised = (points - self.origin) / self.scales
        columns = []
        for row in self.powers:
            factors = [standardised[:, axis] ** int(power) for axis, power in enumerate(row) if power]
            columns.append(math.prod(factors[1:], start=factors[0]))
        return columns

    def __call__(self, points: Array) -> Array:
        return np.stack(self.columns(points), axis=1)

    def metric(self, coefficients: Array) -> Array:
        """The map from shifts of these moments to shifts of the features of Σ_j coefficients[j] (x·y)^j.

        For a multi-index p, the kernel has the feature √(coefficients[|p|] |p|! / p!) x^p. With z the
        standardised x, the binomial theorem gives x^p = Σ_q C(p, q) scales^q origin^(p − q) z^q.
        """
        from scipy.special import comb, factorial

        p = self.powers[:, None]
        q = self.powers[None]
        expansion = (comb(p, q) * self.scales**q * self.origin ** np.maximum(p - q, 0)).prod(axis=2)
        degrees = self.powers.sum(axis=1)
        weights = np.sqrt(coefficients[degrees] * factorial(degrees) / factorial(self.powers).prod(axis=1))
        return weights[:, None] * expansion


class PolynomialDual(Dual):
    """f = Σ coefficients[i] · monomial i."""

    def __init__(self, monomials: Monomials, coefficients: Array) -> None:
        self.monomials = monomials
        self.coefficients = coefficients
        self.scales = monomials.scales
        self.cost = _MONOMIAL_COST * len(coefficients)

    def __call__(self, points: Array) -> Array:
        terms = zip(self.coefficients, self.monomials.columns(points), strict=True)
        return cast(Array, sum(coefficient * column for coefficient, column in terms))

    def negated(self) -> "PolynomialDual":
        return PolynomialDual(self.monomials, -self.coefficients)

    def models(self) -> Sequence[LocalModel]:
        return [self._plane]

    def _plane(self, centres: Array, half: Array) -> Quadratic:
        _, value, slope = FunctionLoss(self.negated()).linear_bound(centres, half)
        return Quadratic(value + _ROUNDING * (1 + np.abs(value)), slope, np.zeros_like(slope))

    def window(self) -> Box:
        return Box().around(self.monomials.origin[None], WINDOW * self.scales)

    def beyond(self, loss: Loss, slab: Box) -> float:
        """On the line, the loss lies under a straight line there, and the rest is a search among roots."""
        if not self.coefficients.any():
            return loss.envelope(slab)[0]
        if len(self.scales) > 1:
            return np.inf
        origin = self.monomials.origin[0]
        scale = self.scales[0]
        low = (slab.lower[0] - origin) / scale
        high = (slab.upper[0] - origin) / scale
        outwards = 1.0 if low > 0 else -1.0

        height, steepest = loss.envelope(slab)
        line = Polynomial([height])
        if height == np.inf:  # From the slab's inner edge, the loss rises no faster than its steepest slope.
            edge = slab.lower if low > 0 else slab.upper
            rise = outwards * steepest[0] * scale
            line = Polynomial([loss(edge[None])[0] - rise * (edge[0] - origin) / scale, rise])
        excess = line - Polynomial([0.0, *self.coefficients])
        if not np.isfinite(excess.coef).all():
            return np.inf
        excess = excess.trim()
        degree = excess.degree()
        if np.isinf(high - low) and degree > 0 and excess.coef[-1] * outwards**degree > 0:
            return np.inf
        places = np.clip([low, high, *excess.deriv().roots().real], low, high)
        return float(excess(places[np.isfinite(places)]).max())
