"""The parts of a printed certificate."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from drmpc._shared.text import columns, confidence_level, percent
from drmpc._shared.types import Array, Indices, Mask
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


def headline(requirement: Requirement, holds: bool, worst: tuple[str, int, float], joint: float) -> str:
    """The verdict, with the constraint, step and risk that decide it."""
    name, step, risk = worst
    verdict = "holds" if holds else "DOES NOT HOLD"
    opening = f"{SCOPE_WORDS[requirement.scope].capitalize()} risk: {verdict}."
    limit = requirement.max_joint_risk
    if limit is not None and joint / limit >= risk / requirement.allowed[name]:
        return f"{opening} The worst case is {percent(joint)} for any violation, where {percent(limit)} is allowed."
    return (
        f"{opening} The worst case is {percent(risk)} for "
        f"{name!r} at step {step}, where {percent(requirement.allowed[name])} is allowed."
    )


def table(
    requirement: Requirement, figures: Mapping[str, StepFigures], judged: Mapping[str, Mask]
) -> list[str]:
    """The lines of the table of constraints and steps."""
    ranked = sorted(figures, key=lambda name: -figures[name].risk.max() / requirement.allowed[name])
    rows: list[tuple[str, ...]] = [_HEADER]
    for name, own in figures.items():
        eventful = own.empirical.any() or own.risk.max() > requirement.allowed[name]
        count = _MOST_STEPS if eventful and name in ranked[:_MOST_DETAILED] else 1
        riskiest = np.argsort(-own.risk, kind="stable")[:count]
        shown = np.union1d([0, judged[name].argmax()], riskiest)
        rows += [_row(requirement, name, own, index, judged[name][index]) for index in shown]
    return columns(rows)


def _row(
    requirement: Requirement, name: str, figures: StepFigures, index: int, is_judged: bool
) -> tuple[str, ...]:
    allowed = requirement.allowed[name]
    overshoot = figures.overshoot[index]
    if figures.risk[index] <= allowed:
        remark = ""
    elif not is_judged:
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


def caveats(
    requirement: Requirement,
    figures: Mapping[str, StepFigures],
    judged: Mapping[str, Mask],
    between: Mapping[str, Array],
    suspected: Mapping[str, Array],
) -> list[str]:
    """For each constraint, its highest risks that are above what is allowed but not judged.

    `suspected` decides which of those `between` the instants count; see `Between`.
    """
    sentences = []
    for name, own in figures.items():
        allowed = requirement.allowed[name]
        unjudged = np.where(judged[name], 0.0, own.risk)
        if unjudged.max() > allowed:
            step = own.steps[unjudged.argmax()]
            sentences.append(
                f"Not judged: {name!r} at step {step}, with a risk of up to {percent(unjudged.max())}."
            )
        if name not in between:
            continue
        hidden = np.where((own.risk <= allowed) & (suspected[name] > allowed), between[name], 0.0)
        if hidden.max() > allowed:
            sentences.append(
                f"Not judged: between the sampling instants, the risk of {name!r} is up to {percent(hidden.max())} "
                f"in step {own.steps[hidden.argmax()]}. A shorter dt or a back-off would lower it."
            )
    return sentences


def step_span(steps: Mapping[str, Indices]) -> str:
    """Such as "step 1" or "steps 1 to 10"."""
    every = np.concatenate(list(steps.values()))
    return f"step {every.min()}" if every.min() == every.max() else f"steps {every.min()} to {every.max()}"


def steps_met(steps: Mapping[str, Indices], exceeded: Mapping[str, Indices]) -> str:
    """A sentence on the steps before the first one with too much risk, if there are any."""
    if not exceeded:
        return ""
    first_exceeded = min(found.min() for found in exceeded.values())
    earlier = {name: own[own < first_exceeded] for name, own in steps.items()}
    if not any(map(len, earlier.values())):
        return ""
    return f"The allowed risk is met at {step_span(earlier)}."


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
