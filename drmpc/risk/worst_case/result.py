"""The answer to a worst-case question."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet


@dataclass(frozen=True, repr=False, eq=False)
class WorstCase:
    """A worst case, bracketed: `lower` ≤ truth ≤ `upper`. `float(result)` is `upper`.

    With a `confidence`, `upper` covers the set around the source of the samples, while `lower` is still
    attained in the set around the samples.

    Attributes:
        quantity: "probability", "expectation", "quantile" or "CVaR".
        upper: Proven over the whole support.
        lower: Attained by `points` and `weights`.
        empirical: The value under the samples themselves.
        points: Of the worst distribution found: (m,) for samples of shape (n,), else (m, d).
        weights: (m,), of those points.
        ambiguity: The set, with the bandwidth that was used.
        support: A `Box`, or the (m, d) points to which mass could move besides the samples.
        confidence: The probability with which `upper` holds, or None if the set is around the samples.
        samples: The centre.
        tight: Whether the bracket around the samples is narrow.
        note: Why the bound is loose or infinite, if it is.
        loss: The function of (n, d) points whose mean was taken; None for a quantile or CVaR.
        dual: A function that is proven to lie above `loss` on the support, if the proof has one.
    """

    quantity: str
    upper: float
    lower: float
    empirical: float
    points: Array
    weights: Array
    ambiguity: AmbiguitySet
    support: Support
    confidence: float | None
    samples: Samples
    tight: bool
    note: str = ""
    loss: Callable[[Array], Array] | None = None
    dual: Callable[[Array], Array] | None = None

    @property
    def gap(self) -> float:
        """`upper` − `lower`."""
        return self.upper - self.lower

    def __float__(self) -> float:
        return self.upper

    def __repr__(self) -> str:
        proven = "proven" if self.confidence is None else f"proven with {100 * self.confidence:g}% confidence"
        lines = [
            f"Worst-case {self.quantity}",
            f"  upper      {self.upper:<11.5g} {proven}",
            f"  lower      {self.lower:<11.5g} attained by a distribution of {len(self.weights):,} points",
            f"  empirical  {self.empirical:<11.5g} in {len(self.samples.points):,} samples",
            f"{self.ambiguity!r} on {describe_support(self.support)}",
        ]
        if not self.tight and np.isfinite(self.upper):
            lines.append(
                "`upper` is true but not sharp. `lower` is the better estimate, but it is no guarantee."
            )
        return "\n".join([*lines, self.note] if self.note else lines)


def describe_support(support: Support) -> str:
    if not isinstance(support, Box):
        return f"the samples and {len(support):,} more points"
    if support.whole:
        return "the whole line" if support.lower.size == 1 else "the whole space"
    return repr(support)
