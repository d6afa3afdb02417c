"""Normal draws by the hundred thousand, which NumPy's own method would make the largest cost of a certificate.

This is Marsaglia and Tsang's ziggurat (2000) on NumPy's random bits. Layers of equal area cover the density
exp(−x²/2), and a point is drawn in one of them. Nearly always it lies where the whole layer is under the density,
which takes one product and no branch on its sign. The rare others go back to the generator.
"""

import math
from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from drmpc._shared.jit import jit, jit_inline
from drmpc._shared.types import Array, Indices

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
_HEIGHTS = np.exp(-(_WIDTHS**2) / 2)


class BulkGenerator(np.random.Generator):
    """A generator on `np.random.SFC64`, whose arrays of standard normal draws come faster."""

    def standard_normal(self, size: Any = None, *options: Any, **named: Any) -> Any:
        if size is None or options or named:
            return super().standard_normal(size, *options, **named)
        draws = np.empty(size)
        flat = draws.reshape(-1)
        state = self.bit_generator.state
        with np.errstate(over="ignore"):  # Words wrap around, which NumPy would report where Numba is off.
            outer = _propose(state["state"]["state"], _WIDTHS, flat)
        self.bit_generator.state = state
        _settle(outer, _HEIGHTS, self, flat)
        return draws


@jit
def _propose(state: NDArray[np.uint64], widths: Array, draws: Array) -> Indices:
    """Fill `draws` with points in random layers, and advance the `state` of SFC64 by as many words.

    Its step is written out, since a call to NumPy for each word takes longer than all the rest.

    Returns:
        For each point in the outer part of its layer, its place × `_LAYERS` + that layer.
    """
    a, b, c, counter = state
    outer = np.empty(len(draws), np.int64)
    found = 0
    for i in range(len(draws)):
        word = a + b + counter
        counter += uint64(1)
        a = b ^ (b >> uint64(11))
        b = c + (c << uint64(3))
        c = ((c << uint64(24)) | (c >> uint64(40))) + word

        layer = word & uint64(_LAYERS - 1)
        x = ((np.int64(word) >> _SPARE_BITS) + 0.5) * _POSITION_UNIT * widths[layer]
        draws[i] = x
        outer[uint64(found)] = i * _LAYERS + np.int64(layer)
        found += abs(x) >= widths[layer + uint64(1)]
    state[0] = a
    state[1] = b
    state[2] = c
    state[3] = counter
    return outer[:found]


@jit
def _settle(outer: Indices, heights: Array, rng: np.random.Generator, draws: Array) -> None:
    """Keep each of the `outer` draws if a point above it in its layer is under the density, and else draw anew."""
    for code in outer:
        i, layer = divmod(code, _LAYERS)
        x = draws[i]
        if layer == 0:
            draws[i] = math.copysign(_tail(rng), x)
        elif heights[layer] + rng.random() * (heights[layer + 1] - heights[layer]) >= math.exp(-x * x / 2):
            draws[i] = rng.standard_normal()


@jit_inline
def _tail(rng: np.random.Generator) -> float:
    """A draw beyond `_TAIL_START`, by rejection from an exponential distribution."""
    while True:
        excess = rng.standard_exponential() / _TAIL_START
        if 2 * rng.standard_exponential() > excess * excess:
            return _TAIL_START + excess
