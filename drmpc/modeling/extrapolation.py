"""One attempt of the adaptive integrator, with its control of the step size, as a tape."""

import math
from typing import NamedTuple

import casadi as ca

from drmpc.modeling.dynamics import Dynamics
from drmpc.modeling.expressions.tape import Tape
from drmpc.modeling.integrators import Rate, factorise

# The numbers of midpoint steps that are extrapolated: Deuflhard's, and for stiff plants Bader and Deuflhard's.
_EXPLICIT_COUNTS = (2, 4, 6, 8)
_IMPLICIT_COUNTS = (2, 6, 10, 14)
_EXPLICIT_GAIN = 16.0  # Gragg's last count cuts the error by (8 / 2)², even without its gain in order.
# Enough to stop a drift of the size of the change, and too little to slow a smooth plant.
_DRIFT_WEIGHT = 0.01

SHORTEST = 2.0**-46  # Of the step. The clock cannot resolve much less, so such an attempt is always accepted.
_SAFETY = 0.85  # Makes the next attempt likely to be accepted.
_LEAST_FACTOR = 0.2
_MOST_FACTOR = 4.0
_DECAYED_SHARE = 1e-4  # A state that decays is judged by its size, until that is this share of its movement.
_RESOLUTION = 4e-16  # Of a state's size: no smaller error can be stored.
_NOISE_GAIN = 2.0  # By how much the extrapolation amplifies the round-off of the rates
# Of the largest state. A state that grows from 0 like a high power of time is never accurate in its own scale.
_NOTHING = 1e-32
_TINY = 1e-300  # Avoids 0 / 0 where every state is 0.


class Progress(NamedTuple):
    """What one attempt hands to the next, in the order of the tape's results and first inputs."""

    left: ca.SX  # The share of the step that is still to do
    share: ca.SX  # The share to try next
    x: ca.SX
    movement: ca.SX  # The furthest that each state has been from its start
    debt: ca.SX  # The error that was accepted beyond the tolerance, as round-off or in the shortest attempts
    z: ca.SX


class _Run(NamedTuple):
    change: ca.SX
    # What the final mean adds to the change, without the fast modes that it is there to damp
    smoothing: ca.SX
    z: ca.SX


class _Extrapolated(NamedTuple):
    change: ca.SX
    difference: ca.SX  # To the change of two orders less
    error: ca.SX
    z: ca.SX


def attempt_tape(dynamics: Dynamics, *, implicit: bool) -> Tape:
    """(progress, first x, u, p, (duration, tolerance, is rough)) -> the progress after one attempt.

    A rough sample advances by the result of lower order, whose error is the one that is controlled.
    """
    first, u, p, z = dynamics.f.sx_in()
    x, movement, debt = (ca.SX.sym(name, first.numel()) for name in ("x", "movement", "debt"))
    now = Progress(ca.SX.sym("left"), ca.SX.sym("share"), x, movement, debt, z)
    settings = ca.SX.sym("settings", 3)
    duration, tolerance, is_rough = ca.vertsplit(settings)

    share = ca.fmin(now.share, now.left)
    h = share * duration
    jacobian = _finite(dynamics.jacobian(x, u, p, z)) if implicit else None
    change, difference, error, z_end = _extrapolate(dynamics, [x, u, p, z], h, jacobian)

    moved = ca.fmax(movement, ca.fabs(x + change - first))
    size = ca.fmax(ca.fabs(x), ca.fabs(x + change))
    scale = ca.fmin(moved, size + _DECAYED_SHARE * moved)
    allowed = tolerance * scale + _RESOLUTION * size + _NOTHING * ca.mmax(size) + _TINY
    noise = _NOISE_GAIN * h * dynamics.rate_noise(x, u, p, z)
    if jacobian is not None:  # A fast state forgets its noise.
        noise /= 1 + h * ca.fabs(ca.densify(ca.diag(jacobian)))
    squared_ratio = ca.sumsqr(error / (allowed + noise))

    is_accepted = ca.logic_or(squared_ratio <= 1, now.share <= SHORTEST) * (share > 0)
    x_next = x + ca.if_else(is_accepted, change + is_rough * difference, 0)
    after = Progress(
        left=now.left - is_accepted * share,
        share=ca.fmax(share * _step_factor(squared_ratio), SHORTEST),
        x=x_next,
        movement=ca.fmax(movement, ca.fabs(x_next - first)),
        debt=debt + ca.if_else(is_accepted, ca.fmax(error - allowed, 0), 0),
        z=ca.if_else(is_accepted, z_end, z) if z.numel() else z,
    )
    return Tape([*now, first, u, p, settings], ca.vertcat(*after))


def _finite(jacobian: ca.SX) -> ca.SX:
    """With 0 where a slope is not finite, as that of a root is at 0. The rule converges with any matrix."""
    entries = [ca.if_else(ca.fabs(entry) < math.inf, entry, 0) for entry in jacobian.nonzeros()]
    return ca.SX(jacobian.sparsity(), ca.vertcat(ca.SX(0, 1), *entries))


def _step_factor(squared_ratio: ca.SX) -> ca.SX:
    """The error goes about with the eighth power of the step. A ratio that is NaN shortens it most."""
    eighth_root = ca.sqrt(ca.sqrt(ca.sqrt(ca.sqrt(squared_ratio))))
    factor = ca.fmin(_SAFETY / eighth_root, _MOST_FACTOR)
    return ca.if_else(eighth_root < _SAFETY / _LEAST_FACTOR, factor, _LEAST_FACTOR)


def _extrapolate(dynamics: Dynamics, point: list[ca.SX], h: ca.SX, jacobian: ca.SX | None) -> _Extrapolated:
    counts = _EXPLICIT_COUNTS if jacobian is None else _IMPLICIT_COUNTS
    first_rate = dynamics.f(*point)
    runs = [_midpoint(dynamics, point, first_rate, h / count, count, jacobian) for count in counts]
    changes = [run.change for run in runs]
    change = _at_zero(counts, changes)
    difference = _at_zero(counts[:-1], changes[:-1]) - change
    # About a jump, the odd and the even points can drift apart, each by the same distance at every count.
    drift = _at_zero(counts, [run.smoothing for run in runs])
    gain = _EXPLICIT_GAIN if jacobian is None else 1.0
    error = ca.fabs(difference) / gain + _DRIFT_WEIGHT * ca.fabs(drift)
    x, u, p, _ = point
    return _Extrapolated(change, difference, error, dynamics.follow(x + change, u, p, runs[-1].z))


def _midpoint(
    dynamics: Dynamics, point: list[ca.SX], first_rate: ca.SX, h: ca.SX, count: int, jacobian: ca.SX | None
) -> _Run:
    """The linearly implicit midpoint rule. Without J it is Gragg's rule.

        (I − h J) Δ_0 = h f(x_0)
        (I − h J) (Δ_k − Δ_{k−1}) = 2 (h f(x_k) − Δ_{k−1}),    x_{k+1} = x_k + Δ_k

    It ends at the mean of x_{count−1} and x_{count+1}, whose error is a series in h².
    """
    x, u, p, z = point
    solve: Rate = ca.SX if jacobian is None else factorise(ca.SX.eye(x.numel()) - h * jacobian)
    delta = solve(h * first_rate)
    change = delta
    for k in range(1, count + 1):
        state = x + change
        z = dynamics.follow(state, u, p, z)
        correction = solve(h * dynamics.f(state, u, p, z) - delta)
        delta = delta + 2 * correction if k < count else correction
        change = change + delta
    return _Run(change, solve(delta), z)


def _at_zero(counts: tuple[int, ...], changes: list[ca.SX]) -> ca.SX:
    """Lagrange's polynomial in 1 / count² through the changes, at 0."""
    weights = [math.prod(n**2 / (n**2 - other**2) for other in counts if other != n) for n in counts]
    return sum(weight * change for weight, change in zip(weights, changes, strict=True))
