"""Elementary functions of whole vectors: reduce the argument to a short interval, and sum a series there.

They are within 3 units in the last place, with or without fused products, and exact at 0; tan is within 4, and a
power within 2e-15. A lane whose argument
is beyond the reach of the reduction gets the C library's value, so no lane depends on its neighbours.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from drmpc.modeling.expressions.native.vectors import Bits, Truths, Vector

# Added to a small number, it leaves the nearest integer in the last bits of the sum.
_ROUNDER = 1.5 * 2.0**52
_MANTISSA_BITS = 52
_SIGN_BIT = 63
_EXPONENT_BIAS = 1023

# Sums of doubles, of which all but the last are so short that their products with the integer k are exact
_HALF_PI = (float.fromhex("0x1.921fb544p0"), float.fromhex("0x1.0b4611a6p-34"), 2.0222662487959506e-21)
_LOG_2 = (float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10)
_LARGEST_ANGLE = 1e6  # Keeps k under 2²⁰, which those products need.
_LARGEST_EXPONENT = 700.0  # Beyond it, 2^k would leave the normal numbers.
_SMALLEST_NORMAL = 2.0**-1022
_FLAT_TANH = 20.0  # From here on tanh rounds to 1.
_MILD_POWER = 4.0  # A power's error grows with |y log x|.

# Taylor series, each cut where the next term is under a tenth of the last place on its interval
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]  # (sin r − r) / r³ in r², |r| ≤ π/4
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_EXPONENTIAL = [1 / math.factorial(n) for n in range(2, 14)]  # (e^r − 1 − r) / r², |r| ≤ log √2
_AREA_TANGENT = [1 / (2 * n + 1) for n in range(1, 11)]  # (atanh s − s) / s³ in s², |s| ≤ 0.172
_ARC_TANGENT = [(-1) ** n / (2 * n + 1) for n in range(1, 21)]  # (atan t − t) / t³ in t², |t| ≤ tan π/8


class _Approximation(NamedTuple):
    values: Sequence[Vector]
    is_beyond: Truths | None = None  # The lanes in which the values are of no use


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Σ coefficient_n xⁿ, by Estrin's scheme: it has shorter chains of dependent steps than Horner's."""
    terms = [x.body.vector(coefficient) for coefficient in coefficients[1:]]
    power = x
    while len(terms) > 1:
        pairs = [terms[n + 1] * power + terms[n] for n in range(0, len(terms) - 1, 2)]
        terms = pairs + terms[2 * len(pairs) :]
        power = power * power
    return terms[0] * x + coefficients[0]  # The largest term comes last, and so is rounded once.


def _reduced(x: Vector, period: Sequence[float]) -> tuple[Bits, Vector]:
    """The integer k, in the last bits, and the least r for which x = k · period + r."""
    rounded = x * (1 / sum(period)) + _ROUNDER
    k = rounded - _ROUNDER
    for part in period:
        x = x - k * part
    return rounded.bits(), x


def _negated_if_odd(x: Vector, k: Bits) -> Vector:
    return (x.bits() ^ (k << _SIGN_BIT)).doubles()


def _sine_and_cosine(x: Vector) -> _Approximation:
    quadrant, r = _reduced(x, _HALF_PI)
    square = r * r
    sine = (r * square * _polynomial(square, _SINE) + r).with_sign_of(r)
    cosine = _polynomial(square, _COSINE)
    is_even = (quadrant & 1).is_zero()
    values = (
        _negated_if_odd(is_even.choose(sine, cosine), quadrant >> 1),
        _negated_if_odd(is_even.choose(cosine, sine), (quadrant + 1) >> 1),
    )
    return _Approximation(values, abs(x) > _LARGEST_ANGLE)


def _exponential_parts(x: Vector) -> tuple[Vector, Vector]:
    """2^k and e^r − 1, for x = k log 2 + r."""
    k, r = _reduced(x, _LOG_2)
    power = ((k + _EXPONENT_BIAS) << _MANTISSA_BITS).doubles()
    return power, r * r * _polynomial(r, _EXPONENTIAL) + r


def _exponential(x: Vector) -> _Approximation:
    power, excess = _exponential_parts(x)
    return _Approximation([(excess + 1.0) * power], abs(x) > _LARGEST_EXPONENT)


def _hyperbolic_tangent(x: Vector) -> _Approximation:
    """With g = e^(2|x|) − 1, tanh |x| = g / (g + 2)."""
    size = (abs(x) > _FLAT_TANH).choose(_FLAT_TANH, abs(x))
    power, excess = _exponential_parts(size * 2.0)
    growth = excess * power + (power - 1.0)
    return _Approximation([(growth / (growth + 2.0)).with_sign_of(x)])


def _logarithm(x: Vector) -> _Approximation:
    """With x = 2^k (1 + f) and s = f / (2 + f), log x = k log 2 + 2 atanh s, in which 2s = f − sf."""
    body = x.body
    exponent = (x * math.sqrt(2)).bits() >> _MANTISSA_BITS
    k = (body.vector(_ROUNDER).bits() + exponent).doubles() - (_ROUNDER + _EXPONENT_BIAS)
    f = x / (exponent << _MANTISSA_BITS).doubles() - 1.0
    s = f / (f + 2.0)
    square = s * s
    rest = s * (square * 2.0 * _polynomial(square, _AREA_TANGENT) - f) + k * _LOG_2[1]
    is_normal = (x > _SMALLEST_NORMAL) & (x < 1 / _SMALLEST_NORMAL)
    return _Approximation([k * _LOG_2[0] + (rest + f)], ~is_normal)


def _power(x: Vector, y: Vector) -> _Approximation:
    (logarithm,), has_no_logarithm = _logarithm(x)
    assert has_no_logarithm is not None
    exponent = y * logarithm
    return _Approximation(_exponential(exponent).values, has_no_logarithm | ~(abs(exponent) <= _MILD_POWER))


def _arc_tangent(x: Vector) -> _Approximation:
    """For a = |x|, atan a = π/4 + atan((a − 1) / (a + 1)) = π/2 + atan(−1 / a)."""
    size = abs(x)
    is_large = size > math.tan(3 * math.pi / 8)
    is_middling = size > math.tan(math.pi / 8)
    numerator = is_large.choose(-1.0, is_middling.choose(size - 1.0, size))
    denominator = is_large.choose(size, is_middling.choose(size + 1.0, 1.0))
    offset = is_large.choose(math.pi / 2, is_middling.choose(math.pi / 4, 0.0))
    t = numerator / denominator
    square = t * t
    angle = t * square * _polynomial(square, _ARC_TANGENT) + t + offset
    return _Approximation([angle.with_sign_of(x)])


# The names that each approximation gives values for, as the C library calls them
_FAMILIES: dict[tuple[str, ...], Callable[..., _Approximation]] = {
    ("sin", "cos"): _sine_and_cosine,
    ("exp",): _exponential,
    ("tanh",): _hyperbolic_tangent,
    ("log",): _logarithm,
    ("pow",): _power,
    ("atan",): _arc_tangent,
}
_FAMILY_OF = {name: names for names in _FAMILIES for name in names}


def approximate(name: str, *operands: Vector) -> Vector:
    """The C library's function of this name, but perhaps with other last bits."""
    if name == "tan":
        return approximate("sin", *operands) / approximate("cos", *operands)
    if name not in _FAMILY_OF:
        return by_library(name, *operands)
    names = _FAMILY_OF[name]
    values = operands[0].body.outlined(
        f"approximate_{names[0]}", len(names), operands, partial(_mended, names)
    )
    return values[names.index(name)]


def by_library(name: str, *operands: Vector) -> Vector:
    """The C library's function of this name, lane by lane. It has CasADi's bits."""
    return operands[0].body.outlined(f"library_{name}", 1, operands, partial(_lane_by_lane, name))[0]


def _mended(names: tuple[str, ...], *arguments: Vector) -> Sequence[Vector]:
    """A family's approximations, with the library's values where a lane is beyond their reach."""
    body = arguments[0].body
    values, is_beyond = _FAMILIES[names](*arguments)
    if is_beyond is None:
        return values
    body.lines.append(f"br i1 {is_beyond.any()}, label %beyond, label %done")
    body.start_block("beyond")
    mended = [
        is_beyond.choose(by_library(name, *arguments), value)
        for name, value in zip(names, values, strict=True)
    ]
    body.lines.append("br label %done")
    body.start_block("done")
    return [
        Vector(body, body.value(f"phi {body.module.doubles} [{value.name}, %entry], [{other.name}, %beyond]"))
        for value, other in zip(values, mended, strict=True)
    ]


def _lane_by_lane(name: str, *arguments: Vector) -> list[Vector]:
    body = arguments[0].body
    module = body.module
    doubles = module.doubles
    module.declare(name, "double", ["double"] * len(arguments))
    body.lines.append("br label %next")
    body.start_block("next")
    body.lines.append("%lane = phi i32 [0, %entry], [%later, %next]")
    body.lines.append(f"%so_far = phi {doubles} [poison, %entry], [%values, %next]")
    scalars = [body.value(f"extractelement {doubles} {argument.name}, i32 %lane") for argument in arguments]
    value = body.value(
        f"call double @{name}({', '.join(f'double {scalar}' for scalar in scalars)}) nobuiltin"
    )
    body.lines.append(f"%values = insertelement {doubles} %so_far, double {value}, i32 %lane")
    body.lines.append("%later = add i32 %lane, 1")
    body.lines.append(f"br i1 {body.value(f'icmp eq i32 %later, {module.width}')}, label %done, label %next")
    body.start_block("done")
    return [Vector(body, "%values")]
