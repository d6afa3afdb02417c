"""The classical moment problem: sets that constrain moments, whose dual functions are polynomials.

With m(x) the monomials, m̂ their mean over the samples, and M the metric that the kernel gives them,

    maximise  E_P loss    subject to   ‖M (E_P m − m̂)‖ ≤ ε,   P on the support.

For any θ, and a proven c with loss ≤ c + θ·m on the support, every such P has

    E_P loss  ≤  c + θ·m̂ + ε ‖M⁻ᵀθ‖.

A conic solver proposes θ on some points. It is not taken on trust: c is proven, and its distribution is checked.
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import NO_LOSS, Loss, Violation
from drmpc.risk.losses.regions import Box, Ellipsoid, Polytope, Support
from drmpc.risk.losses.samples import Samples, shrink
from drmpc.risk.search.branch_and_bound import prove_excess
from drmpc.risk.search.conic import solve_conic
from drmpc.risk.search.exchange import RestrictedProgram, Round, Solved, exchange
from drmpc.risk.search.loss_maximum import along_rays, find_peak
from drmpc.risk.sets.base import AmbiguitySet, Bracket
from drmpc.risk.sets.polynomials import WINDOW, Monomials, PolynomialDual
from drmpc.risk.sets.witness import Witness

_MOST_ANCHORS = 500  # More samples are replaced by a few that have the same moments,
_SPARE_ANCHORS = 200  # and about so many others.
# Of points that are always offered, in standard deviations
_RAY_LENGTHS = np.geomspace(0.5, 0.3 * WINDOW, 24)
_ORDINARY = 10  # The loss's range is measured within so many standard deviations.
_LIFT = 1e-8  # Added to the leading coefficient, which the solver leaves near 0 with either sign.

_ACCURACY = 1e-7  # Of the conic solver's moments, relative to their size
_NO_MOMENT = 1e-11  # An atom that adds less to every moment is the solver's noise.
_LEAST_WEIGHT = 1e-6  # At a lighter atom, loss − f need not be at its level.
_NORM_ROUNDING = 1e-9  # The relative error allowed in ‖M⁻ᵀθ‖

_MOST_PROVEN = 4  # In more dimensions branch and bound ends with nothing to show.
# The gap to aim for, as a share of the loss's range
_GAP_ON_LINE = 2e-5
_GAP_IN_SPACE = 2e-3
_CEILING_TOLERANCE = 0.05  # A witness's ceiling only limits a bet, so a rough one will do.


class MomentProgram(RestrictedProgram):
    def __init__(
        self, samples: Samples, loss: Loss, support: Support, coefficients: Array, radius: float
    ) -> None:
        self.loss = loss
        self.support = support
        self.radius = radius
        self.monomials = Monomials(samples, len(coefficients) - 1, radius)
        self.metric = self.monomials.metric(coefficients) if radius else None
        self.scales = self.monomials.scales
        self.centre = samples.weights @ self.monomials(samples.points)
        self.anchors = samples.merged().points
        self.pool = self.anchors  # The points that every round has
        if isinstance(support, Box):
            if len(self.anchors) > _MOST_ANCHORS:
                self.anchors = _same_moments(self.monomials, samples)
            outposts = support.clip(along_rays(samples.mean, self.scales, _RAY_LENGTHS))
            self.pool = np.concatenate([self.anchors, outposts])

    def solve(self, fresh: Array, previous: Round | None) -> Round | None:
        held = fresh[:0] if previous is None else previous.atoms.points
        points = np.concatenate([self.pool, fresh, held])
        features = self.monomials(points)
        sizes = np.abs(features).max(axis=1)
        losses = self.loss(points)
        unit = np.ptp(losses[sizes < _ORDINARY**self.monomials.degree]) or 1.0
        answer = solve_conic(features, losses / unit, self.centre, self.radius * (1 - _ACCURACY), self.metric)
        if answer is None:
            return None

        weights, multipliers = answer
        kept = weights * np.maximum(sizes, 1) > _NO_MOMENT
        atoms = Samples(points[kept], weights[kept] / weights[kept].sum()).merged()
        dual = PolynomialDual(self.monomials, unit * self._bounded_below(multipliers))
        excess = self.loss(atoms.points) - dual(atoms.points)
        level = float(np.max(excess, where=atoms.weights > _LEAST_WEIGHT, initial=-np.inf))
        return Round(atoms, dual, level, float(weights @ losses))

    def admissible(self, samples: Samples, found: Samples) -> Samples:
        """`found` if it is in the set, to the solver's accuracy at radius 0; else a step back to the samples."""
        shift = found.weights @ self.monomials(found.points) - self.centre
        if self.metric is None:
            matches = (np.abs(shift) <= _ACCURACY * (1 + np.abs(self.centre))).all()
            return found if matches else samples
        return shrink(samples, found, float(np.linalg.norm(self.metric @ shift)), self.radius)

    def _bounded_below(self, coefficients: Array) -> Array:
        """A polynomial near the given one that rises towards each open end of a line. Else c would be infinite."""
        if not isinstance(self.support, Box) or self.support.bounded or len(self.scales) > 1:
            return coefficients
        coefficients = coefficients.copy()
        degree = len(coefficients)
        if self.support.whole and degree % 2:  # An odd power falls at one end.
            coefficients[-1] = 0.0
            degree -= 1
        if degree:
            sign = -1.0 if degree % 2 and self.support.upper[0] < np.inf else 1.0
            coefficients[degree - 1] = sign * (max(sign * coefficients[degree - 1], 0) + _LIFT)
        return coefficients


def _same_moments(monomials: Monomials, samples: Samples) -> Array:
    """Some of the samples, among them a few that can match all the moments."""
    from scipy.optimize import nnls

    count = len(samples.points)
    features = np.concatenate([np.ones((1, count)), monomials(samples.points).T])
    weights, _ = nnls(features, features @ samples.weights)
    return np.concatenate([samples.points[weights > 0], samples.points[:: count // _SPARE_ANCHORS]])


def solve_polynomial(
    ambiguity: AmbiguitySet,
    samples: Samples,
    loss: Loss,
    support: Support,
    coefficients: Array,
    radius: float,
) -> Bracket:
    """The worst case within `radius` in the MMD of Σ_j coefficients[j] (x·y)^j; at radius 0, with equal moments."""
    program = MomentProgram(samples, loss, support, coefficients, radius)
    peak = find_peak(loss, samples, support)
    if isinstance(support, Box):
        answer = _solve_on_box(program, support, peak.point)
    else:
        answer = _solve_on_points(program, samples, support)

    witness = Witness.constant(peak.upper)
    distribution = samples
    if answer is not None:
        distribution = program.admissible(samples, answer.last.atoms)
        if isinstance(answer.dual, PolynomialDual) and answer.offset < np.inf:
            proven = _witness(program, answer.dual, answer.offset)
            witness = min(witness, proven, key=lambda option: option.bound(samples))
    upper = witness.bound(samples)
    if isinstance(loss, Violation) and samples.dimension > 1 and isinstance(support, Box):
        upper = min(upper, _by_projection(ambiguity, samples, loss, coefficients, radius))
    note = peak.note(loss) if upper == np.inf or not loss.provable else ""
    return Bracket(upper, distribution, ambiguity, witness, note)


def _solve_on_box(program: MomentProgram, support: Box, hint: Array) -> Solved | None:
    loss = program.loss
    dimension = len(hint)
    # Only on the line can a polynomial be bounded out to infinity.
    provable = loss.provable and (support.bounded or dimension == 1) and dimension <= _MOST_PROVEN
    span = 1.0 if isinstance(loss, Violation) else np.ptp(loss(program.anchors))
    gap = _GAP_ON_LINE if dimension == 1 else _GAP_IN_SPACE
    return exchange(program, loss, support, (span or 1.0) * gap, hint[None], provable)


def _solve_on_points(program: MomentProgram, samples: Samples, support: Array) -> Solved | None:
    only = program.solve(support, None)
    if only is None:
        return None
    points = np.concatenate([samples.points, support])
    return Solved(only, only.dual, float((program.loss(points) - only.dual(points)).max()))


def _witness(program: MomentProgram, dual: PolynomialDual, offset: float) -> Witness:
    def ceiling() -> float:
        attained = float(dual(program.pool).max())
        if not isinstance(program.support, Box):
            # The pool holds the samples, which belong to the support too.
            return offset + float(dual(program.support).max(initial=attained))
        proven, _ = prove_excess(NO_LOSS, dual.negated(), program.support, _CEILING_TOLERANCE, attained)
        return offset + proven

    price = 0.0
    if program.metric is not None:
        norm = float(np.linalg.norm(np.linalg.solve(program.metric.T, dual.coefficients)))
        price = program.radius * norm * (1 + _NORM_ROUNDING)
    return Witness(lambda points: offset + dual(points), price, ceiling)


def _by_projection(
    ambiguity: AmbiguitySet, samples: Samples, loss: Violation, coefficients: Array, radius: float
) -> float:
    """A bound that needs no search in several dimensions.

    Along a unit vector the moments are constrained at least as much. So each face of a polytope is a problem
    on the line, and the union bound adds them up.
    """
    region = loss.region
    if isinstance(region, Polytope):
        line = Box()
        sizes = np.linalg.norm(region.A, axis=1)
        total = 0.0
        for normal, limit in zip(region.A / sizes[:, None], region.b / sizes, strict=True):
            along = Samples(samples.points @ normal[:, None], samples.weights)
            total += ambiguity.solve(along, Violation.above(limit, line), line).upper
        return total
    degree = len(coefficients) - 1
    if isinstance(region, Ellipsoid) and radius == 0 and degree >= 2:
        # Markov's inequality for the quadratic form, margin + 1, whose mean the moments fix
        return float(samples.weights @ region.margin(samples.points)) + 1
    return 1.0
