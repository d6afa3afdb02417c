"""Witnesses, and the two steps that turn one into a bound with confidence.

A witness F with its price satisfies, for every centre P,

    sup over the set around P of E[loss]  ≤  E_P[F] + price.

It is *fitted* on some samples, where any heuristic will do, and *tested* on others, which bound E_P[F] for their
source P by betting. The test is valid for any samples that are independent of each other and of the fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.jit import helper, jit
from drmpc._shared.types import Array
from drmpc.risk.losses.samples import Samples
from drmpc.risk.statistics.bounds import betting_bound, choose_stake


@dataclass(frozen=True)
class Witness:
    """The dual function that proves a worst case.

    Whatever the centre P is, the worst mean loss in the set around P is at most E_P[`function`] + `price`.
    Since that holds for centres that were not seen, a witness is what a bound with confidence needs.

    Attributes:
        function: Maps (n, d) points to (n,) values that are at least the loss, on the whole support.
        price: What the set can add to the function's mean.
        ceiling: Returns an upper bound on the function over the support. It is called only where one is needed.
    """

    function: Callable[[Array], Array]
    price: float
    ceiling: Callable[[], float]

    @classmethod
    def constant(cls, value: float) -> "Witness":
        """The trivial witness, which holds for every set.

        Args:
            value: An upper bound on the loss over the support.
        """
        return cls(lambda points: np.full(len(points), value), 0.0, lambda: value)

    def bound(self, samples: Samples) -> float:
        """The bound on the worst mean loss that the witness proves.

        Args:
            samples: The centre of the set.
        """
        return float(samples.weights @ self.function(samples.points)) + self.price


class Tally(NamedTuple):
    """The values that a witness took on some samples.

    Attributes:
        values: (m,) values.
        weights: (m,) shares of the samples, which add up to 1.
        size: The number of samples.
    """

    values: Array
    weights: Array
    size: int

    def joined(self, other: "Tally") -> "Tally":
        """The tally of both batches.

        Args:
            other: The tally of further samples, by the same witness.
        """
        size = self.size + other.size
        values = np.concatenate([self.values, other.values])
        counts = np.concatenate([self.size * self.weights, other.size * other.weights])
        return Tally(values, counts / size, size)


class BinnedFunction(ABC):
    """A witness function that can tally samples by a histogram, without a value for each."""

    @abstractmethod
    def __call__(self, points: Array) -> Array:
        """(n,) values at (n, d) points."""

    @abstractmethod
    def tally(self, points: Array) -> Tally:
        """Each point spread over values whose mean is the function's value there."""


@dataclass(frozen=True, eq=False)
class FittedWitness:
    """A witness for the probability of a violation, ready to be tested on fresh samples.

    It stays valid for any source of samples, so it can be kept for later steps with the same limit and support.

    Attributes:
        function: As in `Witness`.
        price: As in `Witness`.
        ceiling: A finite upper bound on `function` over the support.
        fitted: Its values on the samples that it was fitted to. They only set the size of the bets.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> loss = dr.Violation.above(2.5, dr.Box())
        >>> witness, _ = dr.MMDBall(0.01).fit_witness(rng.normal(size=(1000, 1)), loss, dr.Box())
        >>> witness.test(rng.normal(size=(5000, 1)), delta=0.05) < 0.06
        True
    """

    function: Callable[[Array], Array]
    price: float
    ceiling: float
    fitted: Tally

    @classmethod
    def of(cls, witness: Witness | None, points: Array) -> "FittedWitness":
        """Prepare a witness for testing. One that is missing or unbounded gives way to the constant 1.

        Args:
            witness: For the probability of a violation.
            points: The (n, d) samples that it was fitted to.
        """
        ceiling = np.inf if witness is None else witness.ceiling()
        if witness is None or not ceiling < np.inf:
            return cls.of(Witness.constant(1.0), points)
        return cls(witness.function, float(witness.price), float(ceiling), _tally(witness.function, points))

    def tally(self, points: Array) -> Tally:
        """All that a test needs of one batch. Batches add up with `Tally.joined`.

        Args:
            points: (n, d) samples.
        """
        return _tally(self.function, points)

    def bound(self, tested: Tally, delta: float, *, planned: int) -> float:
        """The worst probability in the set around the source of the tallied samples.

        For one value of `planned`, the bounds after all batches hold together, so one may stop at will.

        Args:
            tested: The tally of independent samples that had no part in the fit.
            delta: The probability with which the bound may fail.
            planned: The number of samples at which the bound is to be sharpest, chosen before seeing them.
        """
        return _compiled_bound(self.fitted, tested, planned, self.ceiling, self.price, delta)

    def test(self, points: Array, delta: float) -> float:
        """The worst probability in the set around the source of one batch.

        Args:
            points: (n, d) independent samples that had no part in the fit.
            delta: The probability with which the bound may fail.
        """
        return self.bound(self.tally(points), delta, planned=len(points))


def _tally(function: Callable[[Array], Array], points: Array) -> Tally:
    if isinstance(function, BinnedFunction):
        return function.tally(points)
    values = np.array(function(points), dtype=float)
    return Tally(values, np.full(len(points), 1 / len(points)), len(points))


@helper
def tested_bound(
    fitted: Tally, tested: Tally, planned: int, ceiling: float, price: float, delta: float
) -> float:
    """`FittedWitness.bound`, in a form that compiled loops can call."""
    if ceiling <= 0:  # The witness is 0 on the whole support, and the loss lies under it.
        return 0.0
    stake = choose_stake(fitted.values, fitted.weights, fitted.size, planned, ceiling, delta)
    mean = betting_bound(tested.values, tested.weights, tested.size, stake, delta)
    return min(mean + price, 1.0)


_compiled_bound = jit(tested_bound)  # For Python to call
