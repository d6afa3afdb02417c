"""Figures as text."""

import math


def percent(share: float) -> str:
    """Three digits, rounded up, so that a printed risk is never too low."""
    if share <= 0:
        return "0%"
    unit = 10.0 ** (math.floor(math.log10(100 * share)) - 2)
    return f"{math.ceil(100 * share / unit - 1e-9) * unit:.3g}%"
