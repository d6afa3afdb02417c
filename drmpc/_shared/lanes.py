"""Several doubles at once, for loops that are too short for the compiler to vectorise.

In compiled code, `Lanes` are a vector of LLVM's, which it maps to the registers of any processor. They take +, -, * and
abs, with each other and with numbers. The bodies below say what each function means, and run where Numba is off.
An index is a number or a tuple. It is not checked, and does not count from the end.
"""

import numpy as np

from drmpc._shared import _lane_types as lowering
from drmpc._shared.types import Array

LANES = 8
PANEL = 16  # Two sums side by side hide the time that each addition takes.
Lanes = Array
Index = int | tuple[int, ...]


def padded(length: int) -> int:
    """The length of a row that holds this many in whole panels. One more vector keeps rows apart in the cache."""
    return length + -length % PANEL + LANES


def aligned_zeros(*shape: int) -> Array:
    """An array that starts at a cache line. Vectors that straddle two take twice as long."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES)
    start = -memory.ctypes.data // memory.itemsize % LANES
    return memory[start : start + size].reshape(shape)


def _from(array: Array, index: Index) -> Array:
    *leading, last = index if isinstance(index, tuple) else (index,)
    return array[tuple(leading)][last:]


@lowering.loads(LANES)
def load(array: Array, index: Index, count: int = LANES) -> Lanes:
    """The values from `index` on, along the last axis. Lanes from `count` on are 0, and are not read."""
    lanes = np.zeros(LANES)
    lanes[:count] = _from(array, index)[: min(count, LANES)]
    return lanes


@lowering.loads(PANEL)
def load_panel(array: Array, index: Index) -> Lanes:
    """As `load`, for a whole panel."""
    return _from(array, index)[:PANEL].copy()


@lowering.stores
def store(array: Array, index: Index, lanes: Lanes, count: int = PANEL) -> None:
    """Write the lanes from `index` on, but none from `count` on."""
    _from(array, index)[: min(count, len(lanes))] = lanes[:count]


@lowering.spreads(LANES)
def spread(value: float) -> Lanes:
    """`value` in every lane."""
    return np.full(LANES, value, dtype=float)


@lowering.spreads(PANEL)
def spread_panel(value: float) -> Lanes:
    """As `spread`, for a whole panel."""
    return np.full(PANEL, value, dtype=float)


@lowering.fuses
def fma(left: Lanes | float, right: Lanes, addend: Lanes) -> Lanes:
    """left × right + addend, rounded once where the processor can."""
    return left * right + addend


@lowering.selects
def if_above(left: Lanes, right: Lanes | float, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
    """`then` in the lanes where left > right, and `otherwise` in the others, as where either is NaN."""
    return np.where(left > right, then, otherwise).astype(float)


@lowering.combines(lowering.larger)
def larger(left: Lanes, right: Lanes) -> Lanes:
    """The larger in each lane, and `right` where either is NaN."""
    return if_above(left, right, left, right)


@lowering.reduces(lowering.add)
def total(lanes: Lanes) -> float:
    return float(lanes.sum())


@lowering.reduces(lowering.larger)
def largest(lanes: Lanes) -> float:
    """The lanes must not hold NaN."""
    return float(lanes.max())
