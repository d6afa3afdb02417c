"""Certifies margins that come from anywhere."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import MOST_MARGINS, Requirement
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.statistics.independence import FALSE_ALARM, find_plain_reuse
from drmpc.risk.worst_case.problem import read_support


def certify(
    margins: Mapping[str, ArrayLike],
    ambiguity: AmbiguitySet,
    *,
    max_risk: float | Mapping[str, float] | None = None,
    max_joint_risk: float | None = None,
    confidence: float | None = 0.95,
    support: Box | Mapping[str, Box] | None = None,
    scope: str = "plan",
) -> Certificate:
    """Bound the probability that each margin is above 0, at each step, over the distributions in `ambiguity`.

    Args:
        margins: Constraint name -> (sample, step) or (sample,) margins. Samples must be independent, and must
            have had no part in choosing the design. +inf, for a run that diverged, is a violation.
        ambiguity: The set of distributions that each margin may have.
        max_risk: What is allowed at each step; one number, or one per constraint.
        max_joint_risk: What is allowed of any violation at any step. With it `max_risk` may be left out.
        confidence: The probability with which each bound covers the set around the source of the samples.
            None centres the set on the samples themselves.
        support: The interval in which a margin can lie; one for all, or by constraint.
        scope: What the margins are of: "plan", "closed_loop", or "first_step", which judges only that step.

    Returns:
        The bounds by constraint and step, and whether all are allowed. Steps are counted from 1.

    Raises:
        TypeError: If `margins` is no mapping of real arrays, neither risk is given, or another argument is of
            the wrong kind.
        ValueError: If a margin is NaN, −inf or outside its support, if the constraints have different numbers of
            samples or too few, or if a probability is not between 0 and 1. With a confidence, also if samples are
            plainly copies of each other or overlap.
        ProofError: If a set that is centred on the samples gives less than the share of them that violate.

    Example:
        >>> temperatures = np.random.default_rng(0).normal(135, 1.5, size=(2000, 3))
        >>> certificate = dr.certify({"hot": temperatures - 140}, dr.KLBall(0.01), max_risk=0.05)
        >>> certificate.holds
        True
    """
    if not isinstance(margins, Mapping):
        raise TypeError(
            f'margins must map names to arrays, as in {{"wall": margins}}, got {type(margins).__name__}'
        )
    if not margins:
        raise ValueError("margins is empty: there is no constraint to certify")
    requirement = Requirement.read(
        list(margins), ambiguity, max_risk, confidence, support, scope, max_joint_risk
    )
    blocks = _read_margins(margins, requirement)

    lengths = {name: block.shape[1] for name, block in blocks.items()}
    count = sum(lengths.values())
    samples = len(next(iter(blocks.values())))
    values = np.empty((count, samples))  # Each entry's samples lie together in memory.
    np.concatenate([block.T for block in blocks.values()], out=values)
    if requirement.confidence is not None:
        _check_not_reused(values, lengths)
    entries = MarginTable(
        values,
        ends=requirement.ends(lengths),
        strides=np.ones(count, np.int64),
        certain=np.zeros(count, bool),
    )
    steps = {name: np.arange(1, length + 1) for name, length in lengths.items()}
    return Certificate.assess(entries, steps, requirement, requirement.delta)


def _check_not_reused(values: Array, lengths: Mapping[str, int]) -> None:
    """Refuse copies and overlaps in the (entry, sample) `values`. Their order is not tested, which costs more."""
    start = 0
    for name, length in lengths.items():
        evidence = find_plain_reuse(values[start : start + length], FALSE_ALARM / len(lengths))
        if evidence:
            raise ValueError(
                f"in margins[{name!r}], {evidence}, but a confidence needs independent samples. Use each "
                "record once and give each run its own seed, or set confidence=None"
            )
        start += length


def _read_margins(margins: Mapping[str, ArrayLike], requirement: Requirement) -> dict[str, Array]:
    """Each constraint's margins as a checked (sample, step) array."""
    arrays = {name: checks.as_array(f"margins[{name!r}]", values) for name, values in margins.items()}
    total = sum(array.size for array in arrays.values())
    if total > MOST_MARGINS:
        raise ValueError(f"margins are limited to {MOST_MARGINS:,} values in all, got {total:,}")
    # With a confidence, one part of the samples fits the dual function and another tests it.
    least = 1 if requirement.confidence is None else 2
    blocks = {name: _as_block(f"margins[{name!r}]", array, least) for name, array in arrays.items()}
    if len({len(block) for block in blocks.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(block)}" for name, block in blocks.items())
        raise ValueError(f"margins must have one row per sample for every constraint, but {counts}")
    for name, block in blocks.items():
        support = requirement.support[name]
        if not support.whole:
            extremes = np.array([[block.min()], [block.max()]])
            read_support(support, extremes, f"a margin of {name!r}")
    return blocks


def _as_block(label: str, array: Array, least: int) -> Array:
    if array.ndim not in (1, 2) or array.size == 0 or len(array) < least:
        raise ValueError(
            f"{label} must have shape (sample, step) with {least} or more samples, got {array.shape}"
        )
    if not array.min() > -np.inf:  # One pass finds both NaN and −inf. The check below names the place.
        checks.finite_array(label, np.where(array == np.inf, 0.0, array))
    return array.reshape(len(array), -1)
