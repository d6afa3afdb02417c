"""How far a set lets each draw move, for code that replays a plan on the draws."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.text import percent
from drmpc._shared.types import Array

# One number, or by name a number or one for each entry of a vector
Size = float | Mapping[str, ArrayLike]
CheckedSize = float | Mapping[str, float | tuple[float, ...]]


class ShiftSizes(NamedTuple):
    """A draw x with the mean c and the standard deviation σ may become c + s (x − c) + m σ, or an outlier.

    Attributes:
        mean: The largest size of m. It is 0 for a name that is left out.
        spread: The largest s, whose least is 0. It is 1 for a name that is left out, whose s may still fall.
        outliers: The probability with which a draw may be anything.
        needs_lowest: Whether a bound takes each sample's least margin over these shifts as well as its largest.
    """

    mean: CheckedSize
    spread: CheckedSize
    outliers: float
    needs_lowest: bool

    @property
    def names(self) -> tuple[str, ...]:
        """Those that have a size of their own."""
        named = [size for size in (self.mean, self.spread) if isinstance(size, Mapping)]
        return tuple(dict.fromkeys(name for size in named for name in size))

    def of(self, name: str) -> tuple[Array, Array]:
        """The `mean` and the `spread` of one quantity, each as one number or one for each entry.

        Args:
            name: The quantity.
        """
        mean = self.mean.get(name, 0.0) if isinstance(self.mean, Mapping) else self.mean
        spread = self.spread.get(name, 1.0) if isinstance(self.spread, Mapping) else self.spread
        return np.asarray(mean), np.asarray(spread)

    def in_words(self) -> str:
        """The shifts, as the object of a sentence."""
        outliers = f" and {100 * self.outliers:g}% of arbitrary outliers" if self.outliers else ""
        return (
            f"a drift of up to {_in_words(self.mean, '0')} standard deviations either way, together with any spread up "
            f"to {_in_words(self.spread, '1')} times its own{outliers}"
        )

    def describe(self, name: str, step: int, draws: int | None) -> str:
        """What a certificate covers, in words.

        Args:
            name: The constraint that serves as an example.
            step: Likewise.
            draws: How many draws it holds there, or None if the set sits on the margin.
        """
        shifts = self.in_words()
        ball = " A kernel ball lies around each shifted margin." if self.needs_lowest else ""
        if draws is None:
            return (
                f"The set sits on each margin as a whole, and not on each of the disturbances behind it. It covers "
                f"{shifts}.{ball} With a confidence, the mean and standard deviation are those of a third of the "
                "samples."
            )
        floor = ""
        if self.outliers:
            floor = f", so outliers alone add {percent(1 - (1 - self.outliers) ** draws)} to its risk"
        return (
            f"The set sits on each draw; {name!r} at step {step} holds {draws} {'draw' if draws == 1 else 'draws'}"
            f"{floor}. For each entry of each name it covers {shifts}. The drift may change at every step, but the "
            f"spread only between plans.{ball} With a confidence, recorded data gives its mean and standard "
            "deviation from a fifth of its rows. The observed figures are of each sample under its own worst shift."
        )


def _in_words(size: CheckedSize, default: str) -> str:
    if not isinstance(size, Mapping):
        return f"{size:g}"
    named = [f"{name}: {' '.join(f'{entry:g}' for entry in np.ravel(value))}" for name, value in size.items()]
    return f"({', '.join([*named, f'others: {default}'])})"
