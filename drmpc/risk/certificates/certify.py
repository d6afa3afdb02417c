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
from drmpc.risk.worst_case.probability import read_support


def certify(
    margins: Mapping[str, ArrayLike],
    ambiguity: AmbiguitySet,
    *,
    max_risk: float | Mapping[str, float],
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
        confidence: The probability with which each bound covers the set around the source of the samples.
            None centres the set on the samples themselves.
        support: The interval in which a margin can lie; one for all, or by constraint.
        scope: What the margins are of: "plan", "closed_loop", or "first_step", which judges only that step.
    """
    if not isinstance(margins, Mapping):
        raise TypeError(
            f'margins must map names to arrays, as in {{"wall": margins}}, got {type(margins).__name__}'
        )
    if not margins:
        raise ValueError("margins is empty: there is no constraint to certify")
    requirement = Requirement.read(list(margins), ambiguity, max_risk, confidence, support, scope)
    arrays = {name: checks.as_array(f"margins[{name!r}]", values) for name, values in margins.items()}
    if (total := sum(array.size for array in arrays.values())) > MOST_MARGINS:
        raise ValueError(f"margins are limited to {MOST_MARGINS:,} values in all, got {total:,}")
    blocks = {name: _read_margins(name, values, confidence) for name, values in arrays.items()}
    if len({len(block) for block in blocks.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(block)}" for name, block in blocks.items())
        raise ValueError(f"margins must have one row per sample for every constraint, but {counts}")
    for name, block in blocks.items():
        if not requirement.support[name].whole:
            read_support(
                requirement.support[name], np.array([[block.min()], [block.max()]]), f"a margin of {name!r}"
            )

    lengths = {name: block.shape[1] for name, block in blocks.items()}
    values = np.empty((sum(lengths.values()), len(next(iter(blocks.values())))))
    np.concatenate([block.T for block in blocks.values()], out=values)
    entries = MarginTable(
        values, requirement.ends(lengths), np.ones(len(values), np.int64), np.zeros(len(values), bool)
    )
    steps = {name: np.arange(1, length + 1) for name, length in lengths.items()}
    return Certificate.assess(entries, steps, requirement, requirement.delta)


def _read_margins(name: str, block: Array, confidence: float | None) -> Array:
    label, least = f"margins[{name!r}]", 1 if confidence is None else 2
    if block.ndim not in (1, 2) or block.size == 0 or len(block) < least:
        raise ValueError(
            f"{label} must have shape (sample, step) with {least} or more samples, got {block.shape}"
        )
    if not block.min() > -np.inf:
        checks.finite_array(label, np.where(block == np.inf, 0.0, block))
    return block.reshape(len(block), -1)
