"""Finds values that serve in several samples: copied rows, overlapping windows and repeated stretches.

Equal values alone are no evidence, since discrete or rounded data has many. Each test here compares the ties
with what independent draws from any distribution could give. Each returns its evidence, or "", and gives
evidence for independent rows with a chance of at most about `level`.
"""

import math

import numpy as np
import scipy
from numpy.typing import NDArray

from drmpc._shared.types import Array

Hashes = NDArray[np.uint64]

_LEAST_SHARE = 0.1  # Of the rows. Less reuse than this hardly changes how many samples there are.
_LEAST_OVERLAP = 0.25  # Of a row's length. Long runs that only share their ends are nearly independent.
_BASE = np.uint64(0x9E3779B97F4A7C15)  # Odd, so that multiplying by it modulo 2⁶⁴ loses nothing.
_HALF_WORD = np.uint64(32)
_CHUNK_VALUES = 1_000_000  # Bounds the memory of temporary arrays.


def running_hashes(rows: Array) -> Hashes:
    """(row, k): Σ_{j ≤ k} h(row[j]) Bʲ modulo 2⁶⁴. The last column stands for the whole row."""
    hashes = np.empty(rows.shape, np.uint64)
    powers = _powers(rows.shape[1])
    chunk = max(_CHUNK_VALUES // rows.shape[1], 1)
    for start in range(0, len(rows), chunk):
        values = rows[start : start + chunk] + 0.0  # Turns −0 into 0.
        hashes[start : start + chunk] = np.cumsum(_scrambled(values.view(np.uint64)) * powers, axis=1)
    return hashes


def copies(hashes: Hashes, noun: str, level: float) -> str:
    """Rows that all occur equally often, in any order.

    How often a value is drawn is nearly Poisson. At any rate, such a count is a multiple of k with a chance of
    at most 1/√(2k), given that it is not 0. After copying k times, all counts are.
    """
    _, counts = np.unique(hashes[:, -1], return_counts=True)
    multiplicities, frequencies = np.unique(counts, return_counts=True)
    candidates = multiplicities[multiplicities > 1]
    multiples = (multiplicities % candidates[:, None] == 0) @ frequencies
    # The counts add up to the number of rows, so one of them is not free.
    chances = _binomial_tail(multiples - 1, len(counts) - 1, 1 / np.sqrt(2 * candidates))
    if not len(candidates) or chances.min() * len(candidates) > level:
        return ""
    return f"the {len(hashes):,} {noun}s are copies of only {len(counts):,} different ones"


def overlaps(hashes: Hashes, noun: str, level: float) -> str:
    """Rows that begin as others end, in any order, as sliding windows of one series do.

    Take the first k and the last k values of each row, and those of these pieces that occur exactly twice. If
    the rows are independent, such a pair is one beginning and one end with a chance of 2p(1 − p) ≤ 1/2.
    """
    count, width = hashes.shape
    lengths = np.arange(width - 1, int(_LEAST_OVERLAP * width), -1)
    powers = _powers(width)
    chunk = max(_CHUNK_VALUES // count, 1)
    for start in range(0, len(lengths), chunk):
        shared = lengths[start : start + chunk]
        beginnings = hashes[:, shared - 1] * powers[width - shared]
        ends = hashes[:, -1:] - hashes[:, width - shared - 1]
        pairs, mixed = _count_pairs(beginnings.T, ends.T)
        # Two rows can make two pairs at once, as (a, b) and (b, a) do, so each counts as half a trial.
        chances = _binomial_tail(mixed // 2, (pairs + 1) // 2, 0.5)
        found = (chances * len(lengths) <= level) & (mixed >= _LEAST_SHARE * count)
        if found.any():
            first = found.argmax()
            return (
                f"{mixed[first]:,} of the {count:,} {noun}s overlap: each begins with the last "
                f"{shared[first]:,} values of another"
            )
    return ""


def repeated_stretches(hashes: Hashes, noun: str, level: float) -> str:
    """Stretches of rows that occur again in the same order.

    If two rows are equal with chance q, then two stretches of L rows are with at most q^(L/2), even if they
    overlap. L is so long that none of the n stretches should occur twice.
    """
    rows = hashes[:, -1]
    count = len(rows)
    _, counts = np.unique(rows, return_counts=True)
    if len(counts) in (1, count):
        return ""
    tie_chance = np.square(counts / count).sum()
    length = math.ceil(2 * math.log(level / count) / math.log(tie_chance))
    if length >= count:
        return ""

    powers = _powers(count)
    sums = np.zeros(count + 1, np.uint64)
    sums[1:] = np.cumsum(_scrambled(rows) * powers)
    # A stretch that starts at row i carries the factor Bⁱ. The falling powers make that the same for all.
    stretches = np.sort((sums[length:] - sums[:-length]) * powers[::-1][: count - length + 1])
    repeated = np.count_nonzero(stretches[1:] == stretches[:-1])
    if repeated < _LEAST_SHARE * count:
        return ""
    return f"at least {repeated:,} of the {count:,} {noun}s repeat an earlier stretch of {noun}s"


def _count_pairs(beginnings: Hashes, ends: Hashes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each length: how many pieces occur exactly twice, and how many of those as a beginning and an end."""
    one = np.uint64(1)
    is_end = beginnings != ends  # A row that ends as it begins says nothing about other rows.
    pieces = np.concatenate([beginnings & ~one, (ends & ~one) | is_end], axis=1)  # The last bit marks an end.
    pieces = np.sort(np.ascontiguousarray(pieces), axis=1)
    differences = pieces[:, 1:] ^ pieces[:, :-1]
    equal = np.pad(differences <= one, [(0, 0), (1, 1)])
    twice = equal[:, 1:-1] & ~equal[:, :-2] & ~equal[:, 2:]
    return twice.sum(axis=1), (twice & (differences == one)).sum(axis=1)


def _binomial_tail(
    successes: NDArray[np.intp], trials: NDArray[np.intp] | int, chance: Array | float
) -> Array:
    """The chance of at least so many successes."""
    return scipy.special.bdtrc(successes - 1, trials, chance)


def _powers(count: int) -> Hashes:
    """1, B, B², …"""
    factors = np.full(count, _BASE)
    factors[0] = 1
    return np.cumprod(factors, dtype=np.uint64)


def _scrambled(words: Hashes) -> Hashes:
    """Round numbers differ only in their high bits, which a product modulo 2⁶⁴ would push out."""
    for _ in range(2):
        words = (words ^ (words >> _HALF_WORD)) * _BASE
    return words ^ (words >> _HALF_WORD)
