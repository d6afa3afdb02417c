"""Normal draws by the hundred thousand, which NumPy's own method would make the largest cost of a certificate.

This is Marsaglia and Tsang's ziggurat (2000) on NumPy's random bits. Layers of equal area cover the density
exp(−x²/2), and a point is drawn in one of them. Nearly always it lies where the whole layer is under the density,
which takes one product and no branch on its sign. The rare others go back to the generator.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.jit import jit, jit_inline
from drmpc._shared.types import Array

_LAYERS = 256  # The lowest 8 bits choose one.
_TAIL_START = 3.6541528853610088  # With it, that many layers close exactly at the top.
_SPARE_BITS = 11  # The other 53 are a signed position in the layer.
_POSITION_UNIT = 2.0**-52


def _layer_widths() -> Array:
    """From the bottom up, and 0 last. The lowest layer is widened by the area of the tail."""
    height = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    widths = [area / height, _TAIL_START]
    while len(widths) < _LAYERS:
        height += area / widths[-1]
        widths.append(math.sqrt(-2 * math.log(height)))
    return np.array([*widths, 0.0])


_WIDTHS = _layer_widths()


class BulkGenerator(np.random.Generator):
    """A generator whose arrays of standard normal draws come faster. Its bit generator must give 64 bits at a time."""

    def standard_normal(self, size: Any = None, *options: Any, **named: Any) -> Any:
        if size is None or options or named:
            return super().standard_normal(size, *options, **named)
        bits = self.bit_generator.random_raw(size)
        _to_normal(bits.reshape(-1).view(np.int64), _WIDTHS, self)
        return bits.view(np.float64)


@jit
def _to_normal(bits: NDArray[np.int64], widths: Array, rng: np.random.Generator) -> None:
    """Overwrite each word of `bits` with a normal draw."""
    draws = bits.view(np.float64)
    for i in range(len(bits)):
        layer = np.uintp(bits[i] & (_LAYERS - 1))
        x = ((bits[i] >> _SPARE_BITS) + 0.5) * _POSITION_UNIT * widths[layer]
        inner = widths[layer + np.uintp(1)]
        if abs(x) >= inner:
            x = math.copysign(_tail(rng), x) if layer == 0 else _wedge(x, widths[layer], inner, rng)
        draws[i] = x


@jit_inline
def _wedge(x: float, outer: float, inner: float, rng: np.random.Generator) -> float:
    """`x` if a point above it in its layer is under the density, and else a new draw."""
    bottom = math.exp(-outer * outer / 2)
    top = math.exp(-inner * inner / 2)
    if bottom + rng.random() * (top - bottom) < math.exp(-x * x / 2):
        return x
    return rng.standard_normal()


@jit_inline
def _tail(rng: np.random.Generator) -> float:
    """A draw beyond `_TAIL_START`, by rejection from an exponential distribution."""
    while True:
        excess = rng.standard_exponential() / _TAIL_START
        if 2 * rng.standard_exponential() > excess * excess:
            return _TAIL_START + excess
