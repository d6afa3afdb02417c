"""How much a deviation grows."""

import numpy as np

from drmpc._shared.types import Array


def amplification(transition: Array) -> float:
    """The spectral radius, which unlike a norm does not depend on the states' units. Infinite if it is unknown."""
    if not np.isfinite(transition).all():
        return np.inf
    return float(np.abs(np.linalg.eigvals(transition)).max())
