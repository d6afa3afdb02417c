"""The parts of a printed certificate."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from drmpc._shared.text import columns, confidence_level, percent
from drmpc._shared.types import Array, Indices
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.worst_case.result import describe_support

# To fit a screen, only the riskiest constraints are shown in detail, and of those the first and the riskiest steps.
_MOST_DETAILED = 3
_MOST_STEPS = 24
_HEADER = ("constraint", "step", "worst case", "allowed", "observed", "largest overshoot", "")
SCOPE_WORDS = {"plan": "plan", "first_step": "first-step", "closed_loop": "closed-loop"}


class StepFigures(NamedTuple):
    """A certificate's arrays for one constraint, under the names that they have there."""

    steps: Indices
    risk: Array
    empirical: Array
    overshoot: Array
    bandwidth: Array


def headline(requirement: Requirement, holds: bool, worst: tuple[str, int, float]) -> str:
    """The verdict, with the constraint, step and risk that decide it."""
    name, step, risk = worst
    verdict = "holds" if holds else "DOES NOT HOLD"
    return (
        f"{SCOPE_WORDS[requirement.scope].capitalize()} risk: {verdict}. The worst case is {percent(risk)} for "
        f"{name!r} at step {step}, where {percent(requirement.allowed[name])} is allowed."
    )


def table(requirement: Requirement, figures: Mapping[str, StepFigures]) -> list[str]:
    """The lines of the table of constraints and steps."""
    ranked = sorted(figures, key=lambda name: -figures[name].risk.max() / requirement.allowed[name])
    rows: list[tuple[str, ...]] = [_HEADER]
    for name, own in figures.items():
        eventful = own.empirical.any() or own.risk.max() > requirement.allowed[name]
        count = _MOST_STEPS if eventful and name in ranked[:_MOST_DETAILED] else 1
        riskiest = np.argsort(-own.risk, kind="stable")[:count]
        rows += [_row(requirement, name, own, index) for index in np.union1d([0], riskiest)]
    return columns(rows)


def _row(requirement: Requirement, name: str, figures: StepFigures, index: int) -> tuple[str, ...]:
    allowed = requirement.allowed[name]
    overshoot = figures.overshoot[index]
    if figures.risk[index] <= allowed:
        remark = ""
    elif index > 0 and requirement.scope == "first_step":
        remark = "not judged"
    else:
        remark = "too high"
    return (
        name if index == 0 else "",
        str(figures.steps[index]),
        percent(figures.risk[index]),
        percent(allowed),
        percent(figures.empirical[index]),
        f"{overshoot:.3g}" if overshoot else "-",
        remark,
    )


def assumptions(
    requirement: Requirement, figures: Mapping[str, StepFigures], least_samples: int, most_samples: int
) -> str:
    """The set, the supports and the samples that the figures rest on."""
    ambiguity = repr(requirement.ambiguity)
    widths = np.concatenate([own.bandwidth for own in figures.values()])
    widths = widths[widths > 0]
    if len(widths):
        ambiguity += f", bandwidth {_range(f'{width:.3g}' for width in (widths.min(), widths.max()))}"
    supports = dict.fromkeys(describe_support(requirement.support[name]) for name in figures)
    counts = _range(f"{count:,}" for count in (least_samples, most_samples))
    if requirement.confidence is None:
        basis = f"Centred on the {counts} samples themselves: their sampling error is not covered."
    else:
        level = confidence_level(requirement.confidence)
        basis = f"Each figure holds with {level} confidence, from {counts} independent samples."
    return f"{ambiguity}; margins on {', '.join(supports)}. {basis}"


def _range(ends: Iterable[str]) -> str:
    """Such as "1 to 2", or "1" if the two ends read the same."""
    return " to ".join(dict.fromkeys(ends))
