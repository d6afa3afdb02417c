"""Affine arithmetic in CasADi symbols: a linear model of an expression on a box, with a proven remainder.

For all offsets δ of the variables with |δ| ≤ radii, an expression's value v satisfies

    |v − centre − slopes · δ| ≤ remainder    and    low ≤ v ≤ high.

The first keeps track of what cancels, and is exact for an affine expression. The second is plain interval arithmetic,
which knows that a square is not negative. Where an operation may be undefined on the box, the remainder is NaN.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import casadi as ca

from drmpc.modeling.expressions.native.vectors import RUNAWAY

_TINY = 1e-300  # Avoids 0 / 0 where both operands of a maximum are one number.


@dataclass(frozen=True, eq=False)
class AffineForm:
    """A scalar. `slopes` and `radii` are columns, with an entry for each variable."""

    centre: ca.SX
    slopes: ca.SX
    remainder: ca.SX
    low: ca.SX
    high: ca.SX
    radii: ca.SX

    @classmethod
    def variable(cls, index: int, centres: ca.SX, radii: ca.SX) -> "AffineForm":
        slopes = ca.SX(radii.numel(), 1)
        slopes[index] = 1
        centre = centres[index]
        return cls(centre, slopes, ca.SX(0), centre - radii[index], centre + radii[index], radii)

    def exactly(self, value: ca.SX | float) -> "AffineForm":
        """A value that is the same all over the box."""
        value = ca.SX(value)
        return AffineForm(value, ca.SX(self.radii.numel(), 1), ca.SX(0), value, value, self.radii)

    def jumping(self, low: ca.SX, high: ca.SX) -> "AffineForm":
        """A function of this one, of which only the ends are known."""
        remainder = (high - low) / 2 + nan_unless_finite(self.centre + self.reach)
        return replace(self.exactly((low + high) / 2), remainder=remainder, low=low, high=high)

    @cached_property
    def reach(self) -> ca.SX:
        """How far the value may be from the centre."""
        return ca.dot(ca.fabs(self.slopes), self.radii) + self.remainder

    @cached_property
    def ends(self) -> tuple[ca.SX, ca.SX]:
        """The range that both bounds leave. Round-off does not cross it."""
        low = ca.fmax(self.low, self.centre - self.reach)
        high = ca.fmin(self.high, self.centre + self.reach)
        return low, ca.fmax(low, high)

    def __add__(self, other: "AffineForm") -> "AffineForm":
        return AffineForm(
            self.centre + other.centre,
            self.slopes + other.slopes,
            self.remainder + other.remainder,
            self.low + other.low,
            self.high + other.high,
            self.radii,
        )

    def __neg__(self) -> "AffineForm":
        return replace(self, centre=-self.centre, slopes=-self.slopes, low=-self.high, high=-self.low)

    def __sub__(self, other: "AffineForm") -> "AffineForm":
        return self + -other

    def scaled(self, factor: ca.SX) -> "AffineForm":
        """The product with a factor that is the same all over the box."""
        size = ca.fabs(factor)
        positive = (factor + size) / 2
        negative = factor - positive
        return AffineForm(
            factor * self.centre,
            factor * self.slopes,
            size * self.remainder,
            positive * self.low + negative * self.high,
            positive * self.high + negative * self.low,
            self.radii,
        )

    def __mul__(self, other: "AffineForm") -> "AffineForm":
        """(a + α)(b + β) = a b + a β + b α + α β, where the last term joins the remainder."""
        carried = ca.fabs(self.centre) * other.remainder + ca.fabs(other.centre) * self.remainder
        return AffineForm(
            self.centre * other.centre,
            self.centre * other.slopes + other.centre * self.slopes,
            carried + self.reach * other.reach,
            *hull([own * others for own in self.ends for others in other.ends]),
            self.radii,
        )

    def linearised(
        self, slope: ca.SX, at: ca.SX, offsets: list[ca.SX], ends: tuple[ca.SX, ca.SX]
    ) -> "AffineForm":
        """f(v), given its `ends`, and `offsets` whose hull holds f(v) − slope (v − at) for every value v."""
        least, most = hull(offsets)
        undefined = nan_unless_finite(sum(offsets))
        return AffineForm(
            slope * (self.centre - at) + (least + most) / 2,
            slope * self.slopes,
            ca.fabs(slope) * self.remainder + (most - least) / 2 + undefined,
            *ends,
            self.radii,
        )

    def maximum(self, other: "AffineForm") -> "AffineForm":
        """max(a, b) = b + (a − b)₊, where (a − b)₊ lies under its chord, and over the parallel through 0."""
        low, high = (self - other).ends
        above = ca.fmax(high, 0)
        below = ca.fmax(-low, 0)
        share = 1 - below / (above + below + _TINY)
        half_gap = share * below / 2
        mixed = self.scaled(share) + other.scaled(1 - share)
        return replace(
            mixed,
            centre=mixed.centre + half_gap,
            remainder=mixed.remainder + half_gap,
            low=ca.fmax(self.ends[0], other.ends[0]),
            high=ca.fmax(self.ends[1], other.ends[1]),
        )

    def truth(self) -> "AffineForm":
        """1 where the value is not 0, and else 0."""
        low, high = self.ends
        return self.jumping(ca.logic_or(low > 0, high < 0), ca.logic_or(low != 0, high != 0))

    def select(self, if_true: "AffineForm", if_false: "AffineForm") -> "AffineForm":
        """The branch that this condition picks. One that is never taken may be undefined."""
        truth = self.truth()
        either = if_false + truth * (if_true - if_false)
        low, high = hull([*if_true.ends, *if_false.ends])

        def picked(always: ca.SX, sometimes: ca.SX, never: ca.SX) -> ca.SX:
            return ca.if_else(truth.low, always, ca.if_else(truth.high, sometimes, never))

        return AffineForm(
            picked(if_true.centre, either.centre, if_false.centre),
            picked(if_true.slopes, either.slopes, if_false.slopes),
            picked(if_true.remainder, either.remainder, if_false.remainder)
            + nan_unless_finite(truth.remainder),
            picked(if_true.low, low, if_false.low),
            picked(if_true.high, high, if_false.high),
            self.radii,
        )

    def undefined_where(self, condition: ca.SX) -> "AffineForm":
        return replace(self, remainder=self.remainder + ca.if_else(condition, math.nan, 0))


def hull(values: list[ca.SX]) -> tuple[ca.SX, ca.SX]:
    """The least and the largest. They may pass over a NaN, so that must be looked for apart."""
    return reduce(ca.fmin, values), reduce(ca.fmax, values)


def nan_unless_finite(value: ca.SX) -> ca.SX:
    """0 or NaN. CasADi would simplify 0 · value to 0."""
    return ca.if_else(ca.fabs(value) < RUNAWAY, 0, math.nan)
