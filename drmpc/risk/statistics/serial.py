"""Finds correlation between nearby samples and slow drift, in any column.

The tests work on ranks, so that heavy tails, glitches and infinite values do not sway them. Each column gives
three series: its ranks, their distance from the middle, and whether they are extreme. Each series z is scaled
to mean 0 and variance 1, and tested twice:

    correlation   r = Σ z[i] z[i + lag] / n,  which by chance is about normal with variance 1/n
    drift         Σ (sum of z over a batch)² / (size of the batch),  which by chance is about chi-square

Those laws fail for a series of rare events, where two neighbours can be all of the correlation. So each sum is
judged by Bennett's inequality, which has the normal tail for even ranks and the Poisson tail for rare events.
The chance of a false alarm is divided among all series, lags and batch sizes.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask


class Tolerance(NamedTuple):
    """What is too small to matter. Long records show far less than this beyond chance.

    Attributes:
        correlation: Between two samples.
        inflation: Of the variance of a mean, and so of the samples that a bound would need.
    """

    correlation: float
    inflation: float


# Where each row is one sample, dependence only makes the samples count for fewer.
OF_SAMPLES = Tolerance(correlation=0.1, inflation=1.5)
# Where rows are the steps of one sample, it changes the risk itself: a correlation r between neighbours adds
# 2r to the variance of their sum, and 2% more variance turn a risk of 5% into 5.2%.
OF_STEPS = Tolerance(correlation=0.01, inflation=1.02)
_SUMMARY_CORRELATION = 0.3  # Long pieces of one series are correlated where they meet, which is harmless.

_MOST_CROSS_LAGS = 100  # A delay between two names matters while a horizon spans it.
_MOST_LAGS = 32  # Reaches a daily cycle in hourly data. Batches see what lasts longer.
_BATCH_FACTOR = 4  # The least size and number of batches, and the step from one number to the next.
_EXTREME_SHARE = 0.05  # Violations are decided in the tails, which ranks alone give little weight.
_UNIFORM_KURTOSIS = 1.8
_LEAST_JUMP = 1e-3  # Bennett's exponent is the normal one here, and still free of round-off.
_CHUNK_VALUES = 500_000  # Bounds the memory of temporary arrays.
_ASPECTS = ("", " in their spread", " in their extremes")


@dataclass(frozen=True)
class _Series:
    """Series that are not constant.

    Attributes:
        scores: (series, sample), each with mean 0 and variance 1.
        jumps: The size of the rare events that would give each series its kurtosis. About 0 for even ranks.
        untied: Whether all values of a series differ.
        aspects: The end of the evidence for each series.
    """

    scores: Array
    jumps: Array
    untied: Mask
    aspects: list[str]


def correlation_or_drift(rows: Array, noun: str, level: float, tolerance: Tolerance) -> str:
    """Evidence that the order of the (sample, column) `rows` is not random, or "".

    Independent rows give evidence with a chance of at most about `level`.
    """
    count, width = rows.shape
    if width == 1:
        return _test(ranks_of(rows.T), noun, level, tolerance)

    # What is too weak to see in any one column can show in a summary of them all.
    level_of_each = level / 2
    rank_sums = np.zeros(count)
    distance_sums = np.zeros(count)
    chunk = max(_CHUNK_VALUES // count, 1)
    for start in range(0, width, chunk):
        ranks = ranks_of(rows[:, start : start + chunk].T)
        evidence = _test(ranks, noun, level_of_each * len(ranks) / width, tolerance)
        if evidence:
            return evidence
        rank_sums += ranks.sum(axis=0)
        distance_sums += np.abs(ranks).sum(axis=0)
    summaries = np.array([rank_sums, distance_sums, rows.max(axis=1)])
    return _test(
        ranks_of(summaries), noun, level_of_each, tolerance._replace(correlation=_SUMMARY_CORRELATION)
    )


def cross_correlation(columns: Mapping[str, Array], level: float, tolerance: Tolerance) -> str:
    """Evidence that one of the named `columns` follows another some rows later, or "".

    Within a row they may depend on each other in any way.
    """
    ranks = ranks_of(np.array(list(columns.values())))
    varying = np.flatnonzero(ranks.any(axis=1))
    names = np.array(list(columns))[varying]
    if len(names) < 2:
        return ""
    series = _series(ranks[varying])
    scores = series.scores[: len(names)]
    jumps = np.outer(series.jumps[: len(names)], series.jumps[: len(names)])
    count = scores.shape[1]
    most_lags = min(_MOST_CROSS_LAGS, count // _BATCH_FACTOR)
    least_exponent = math.log(2 * most_lags * jumps.size / level)
    for lag in range(1, most_lags + 1):
        sums = scores[:, lag:] @ scores[:, :-lag].T
        np.fill_diagonal(sums, 0.0)
        found = _bennett_exponent(sums, count, jumps) >= least_exponent
        found &= np.abs(sums) > tolerance.correlation * count
        if found.any():
            later, earlier = np.argwhere(found)[0]
            return (
                f"{names[later]} follows {names[earlier]} at a lag of {lag}, with a correlation of "
                f"{sums[later, earlier] / count:.2f}"
            )
    return ""


def _test(ranks: Array, noun: str, level: float, tolerance: Tolerance) -> str:
    series = _series(ranks)
    if not len(series.scores):
        return ""
    level_of_each = level / (2 * len(series.scores))
    correlation = _correlation(series, noun, level_of_each, tolerance.correlation)
    return correlation or _drift(series, noun, level_of_each, tolerance.inflation)


def ranks_of(columns: Array) -> Array:
    """Within each of the (column, sample) `columns`, from 1 − n to n − 1 in steps of 2. Ties share their mean."""
    columns = np.ascontiguousarray(columns)
    count = columns.shape[1]
    order = np.argsort(columns, axis=1)
    ordered = np.take_along_axis(columns, order, axis=1)
    is_new = np.ones(columns.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_new)
    sizes = np.diff(starts, append=columns.size)
    shared_ranks = 2 * (starts % count) + sizes - count
    ranks = np.empty(columns.shape)
    np.put_along_axis(ranks, order, np.repeat(shared_ranks, sizes).reshape(columns.shape), axis=1)
    return ranks


def _series(ranks: Array) -> _Series:
    """The ranks, their distances from the middle, and whether they are extreme."""
    width, count = ranks.shape
    distances = np.abs(ranks)
    values = np.concatenate([ranks, distances, distances > (1 - _EXTREME_SHARE) * count])
    values -= values.mean(axis=1, keepdims=True)
    variances = np.vecdot(values, values) / count
    varying = np.flatnonzero(variances > 0)  # Exact, since all values are whole numbers.
    scores = values[varying] / np.sqrt(variances[varying, None])

    squares = np.square(scores)
    kurtosis = np.vecdot(squares, squares) / count
    jumps = np.sqrt(np.maximum(kurtosis - _UNIFORM_KURTOSIS, _LEAST_JUMP))
    untied = variances[varying] >= (count**2 - 1) / 3  # Every tie lowers the variance of the ranks.
    return _Series(scores, jumps, untied, [_ASPECTS[index // width] for index in varying])


def _correlation(series: _Series, noun: str, level: float, least: float) -> str:
    scores = series.scores
    count = scores.shape[1]
    lags = np.arange(1, min(_MOST_LAGS, count // _BATCH_FACTOR) + 1)
    sums = np.array([np.vecdot(scores[:, lag:], scores[:, :-lag]) for lag in lags])  # (lag, series)
    exponents = _bennett_exponent(sums, count, series.jumps**2)
    exponents[0, series.untied] = _student_exponent(scores[series.untied], sums[0, series.untied])

    levels = level / (2 * lags * (lags + 1))  # Both signs at all lags add up to `level`.
    found = (exponents >= -np.log(levels)[:, None]) & (np.abs(sums) > least * count)
    if not found.any():
        return ""
    row, index = np.argwhere(found)[0]
    pair = f"neighbouring {noun}s" if lags[row] == 1 else f"{noun}s {lags[row]} apart"
    return f"{pair} have a correlation of {sums[row, index] / count:.2f}{series.aspects[index]}"


def _drift(series: _Series, noun: str, level: float, least: float) -> str:
    """A correlation too weak to see between neighbours still matters if it lasts: means of batches scatter."""
    count = series.scores.shape[1]
    batch_counts = list(_batch_counts(count))
    for batches in batch_counts:
        edges = np.arange(batches + 1) * count // batches
        sums = np.add.reduceat(series.scores, edges[:-1], axis=1)
        scatter = 2 * _bennett_exponent(sums, np.diff(edges), series.jumps[:, None]).sum(axis=1)
        by_chance = scipy.special.chdtri(batches - 1, level / len(batch_counts))
        index = scatter.argmax()
        if scatter[index] > max(by_chance, least * (batches - 1)):
            return (
                f"the {noun}s drift{series.aspects[index]}: means of {count // batches:,} in a row vary "
                f"{scatter[index] / (batches - 1):.2f} times as much as chance allows"
            )
    return ""


def _batch_counts(count: int) -> Iterator[int]:
    batches = _BATCH_FACTOR
    while count // batches >= _BATCH_FACTOR:
        yield batches
        batches *= _BATCH_FACTOR


def _bennett_exponent(sums: Array, terms: np.ndarray | int, jumps: Array) -> Array:
    """−log of Bennett's bound on the chance of such `sums` of `terms` scores. Without jumps, sum² / (2 terms)."""
    excess = np.abs(sums) * jumps / terms
    return terms / jumps**2 * ((1 + excess) * np.log1p(excess) - excess)


def _student_exponent(scores: Array, sums: Array) -> Array:
    """−log of the chance (1 − r²)^((n − 3)/2) of the correlation r between neighbours, for ranks with no ties.

    Unlike the normal law it knows that r cannot pass 1, so it sees a trend in a few dozen samples.
    """
    count = scores.shape[1]
    squared = sums**2 / ((count - scores[:, 0] ** 2) * (count - scores[:, -1] ** 2))
    return -(count - 3) / 2 * np.log1p(-np.minimum(squared, math.nextafter(1, 0)))
