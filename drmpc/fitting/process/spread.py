"""Fits a spread s to the sizes a = |surprise|, by Laplace's quasi-likelihood: minimise Σ log s + a / s.

That is consistent for the mean of a whatever the innovations' law, and heavy tails sway it less than they
would a sum of squares. With terms Z and the running averages A_j,

    s = b g,   b = exp(γ · Z),   g = 1 + Σ α_j v_j,   v_j = A_j(a / b − 1),
    ∂ log s / ∂γ = Z − Σ α_j A_j(Z a / b) / g,   ∂ log s / ∂α_j = v_j / g.

Fisher's scoring step is the regression of a / s − 1 on these slopes. So that regression chooses the terms.
"""

from collections.abc import Mapping

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask
from drmpc.fitting.process.process import Spread
from drmpc.fitting.process.regression import choose, least_squares
from drmpc.fitting.process.signals import State, running_average
from drmpc.fitting.process.terms import Sum, Term, columns_of

# Of all size states together. The spread never falls under the rest, 3% of its usual value.
_MOST_WEIGHT = 0.97
# Of any one term's weight. It keeps a spell without any surprise from giving a spread of 0.
_MOST_LOG_RATIO = 5.0
_MOST_ROUNDS = 4
# Of the mean likelihood: far under its sampling error, for any number of rows that is fitted
_TOLERANCE = 1e-7


class _Likelihood:
    """In θ = (γ, α), for sizes (row,) whose mean is 1, terms (term, row) and the averages' lengths in steps."""

    def __init__(self, sizes: Array, terms: Array, steps: list[int]) -> None:
        self._sizes = sizes
        self._terms = terms
        self._steps = steps

    def part(self, chosen: Mask) -> "_Likelihood":
        count = len(self._terms)
        steps = [steps for steps, is_chosen in zip(self._steps, chosen[count:], strict=True) if is_chosen]
        return _Likelihood(self._sizes, self._terms[chosen[:count]], steps)

    def _parts(self, theta: Array) -> tuple[Array, Array, Array, Array]:
        """α, a / b, the size states v (state, row), and g."""
        gamma, alpha = np.split(theta, [len(self._terms)])
        relative = self._sizes * np.exp(-gamma @ self._terms)
        averages = np.array([running_average(relative - 1, steps) for steps in self._steps])
        averages = averages.reshape(len(alpha), len(relative))
        return alpha, relative, averages, np.maximum(1 + alpha @ averages, 1 - _MOST_WEIGHT)

    def linearised(self, theta: Array) -> tuple[Array, Array]:
        """The slopes of log s (entry of θ, row), and a / s − 1."""
        alpha, relative, averages, factor = self._parts(theta)
        slopes = np.concatenate([self._terms, averages / factor])
        for weight, steps in zip(alpha, self._steps, strict=True):
            if weight:
                slopes[: len(self._terms)] -= running_average(self._terms * relative, steps) * (
                    weight / factor
                )
        return slopes, relative / factor - 1

    def _value_and_gradient(self, theta: Array) -> tuple[float, Array]:
        """Of the mean of log s + a / s. The averages run backwards over one series, and not over every term."""
        alpha, relative, averages, factor = self._parts(theta)
        shortfall = 1 - relative / factor
        by_log_usual = shortfall.copy()
        for weight, steps in zip(alpha, self._steps, strict=True):
            by_log_usual -= weight * relative * running_average((shortfall / factor)[::-1], steps)[::-1]
        gradient = np.concatenate([self._terms @ by_log_usual, averages @ (shortfall / factor)])
        value = np.mean(theta[: len(self._terms)] @ self._terms + np.log(factor) + relative / factor)
        return float(value), gradient / len(factor)

    def minimum(self, start: Array) -> Array:
        is_alpha = np.arange(len(start)) >= len(self._terms)
        result = scipy.optimize.minimize(
            self._value_and_gradient,
            start,
            jac=True,
            method="SLSQP",
            bounds=scipy.optimize.Bounds(
                np.where(is_alpha, 0, -_MOST_LOG_RATIO), np.where(is_alpha, 1, _MOST_LOG_RATIO)
            ),
            constraints=scipy.optimize.LinearConstraint(is_alpha.astype(float), ub=_MOST_WEIGHT),
            tol=_TOLERANCE,
        )
        return np.asarray(result.x)


def fit_spread(
    surprises: Array,
    signals: Mapping[str, Array],
    terms: Mapping[Term, float],
    sizes: Mapping[State, float],
) -> Spread:
    """The spread that suits the surprises.

    Args:
        surprises: Those of consecutive steps, with the gaps left out.
        signals: At the same steps.
        terms: The candidates for the usual spread, each with its penalty as in `choose`.
        sizes: Likewise, the candidate size states.
    """
    unit = np.abs(surprises).mean()
    columns = columns_of(terms, signals)
    likelihood = _Likelihood(np.abs(surprises) / unit, columns, [state.steps for state in sizes])
    penalties = np.array([-np.inf, *terms.values(), *sizes.values()])
    is_alpha = np.arange(len(penalties)) >= len(columns)
    theta = np.zeros(len(penalties))
    chosen = np.zeros(len(penalties), bool)
    for _ in range(_MOST_ROUNDS):
        slopes, excess = likelihood.linearised(theta)
        better = _choose_positive(slopes, theta @ slopes + excess, penalties, chosen, is_alpha)
        if np.array_equal(better, chosen):
            break
        chosen = better
        theta[~chosen] = 0.0
        theta[chosen] = likelihood.part(chosen).minimum(theta[chosen])

    gamma, alpha = np.split(theta.copy(), [len(columns)])
    gamma[0] += np.log(unit)
    size_weights = {
        state: float(weight) for state, weight in zip(sizes, alpha, strict=True) if weight > _TOLERANCE
    }
    return Spread(Sum.of(terms, gamma), size_weights)


def _choose_positive(slopes: Array, target: Array, penalties: Array, start: Mask, is_positive: Mask) -> Mask:
    """`choose`, without the columns that must have a positive weight and would not."""
    penalties = penalties.copy()
    while True:
        chosen = choose(slopes, target, penalties, start & (penalties < np.inf))
        weights = np.zeros(len(slopes))
        weights[chosen] = least_squares(slopes[chosen], target)
        is_wrong = is_positive & (weights < 0)
        if not is_wrong.any():
            return chosen
        penalties[is_wrong] = np.inf
