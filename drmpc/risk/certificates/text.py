"""A certificate as a plain table."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from drmpc._shared.text import percent
from drmpc.risk.worst_case.result import describe_support

_MOST_STEPS = 24  # Lines per constraint; beyond them the first and the riskiest are shown.
_MOST_DETAILED = 3
_TITLES = {"plan": "Plan risk", "first_step": "First-step risk", "closed_loop": "Closed-loop risk"}


def render(certificate: Any) -> str:
    name, step, risk = certificate.worst
    verdict = "holds" if certificate.holds else "DOES NOT HOLD"
    lines = [
        f"{_TITLES[certificate.scope]}: {verdict}. The worst case is {percent(risk)} for {name!r} at step {step}, "
        f"where {percent(certificate.allowed[name])} is allowed.",
        "",
    ]
    header = ("constraint", "step", "worst case", "allowed", "observed", "largest overshoot", "")
    ranked = sorted(
        certificate.risk, key=lambda name: -certificate.risk[name].max() / certificate.allowed[name]
    )
    rows = [
        row for name in certificate.risk for row in _rows(certificate, name, name in ranked[:_MOST_DETAILED])
    ]
    lines += [*_columns([header, *rows]), ""]
    lines.append(
        f"Any violation at any step: at most {percent(certificate.joint)}. Floor: {percent(certificate.floor)}."
    )
    for text in (_assumptions(certificate), certificate.floor_advice, *certificate.notes):
        lines += textwrap.wrap(text, 110)
    return "\n".join(lines)


def _rows(certificate: Any, name: str, detailed: bool) -> list[tuple[str, ...]]:
    risk, allowed = certificate.risk[name], certificate.allowed[name]
    eventful = detailed and (certificate.empirical[name].any() or risk.max() > allowed)
    shown = np.union1d([0], np.argsort(-risk, kind="stable")[: _MOST_STEPS if eventful else 1])
    return [
        (
            name if index == 0 else "",
            str(certificate.steps[name][index]),
            percent(risk[index]),
            percent(allowed),
            percent(certificate.empirical[name][index]),
            f"{certificate.overshoot[name][index]:.3g}" if certificate.overshoot[name][index] else "-",
            ""
            if risk[index] <= allowed
            else "too high"
            if index == 0 or certificate.scope != "first_step"
            else "not judged",
        )
        for index in shown
    ]


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            [
                first.ljust(widths[0]),
                *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)),
            ]
        ).rstrip()
        for first, *rest in rows
    ]


def _assumptions(certificate: Any) -> str:
    widths = np.concatenate(list(certificate.bandwidth.values()))
    ends = (
        dict.fromkeys(f"{end:.3g}" for end in np.quantile(widths[widths > 0], [0, 1]))
        if (widths > 0).any()
        else {}
    )
    bandwidth = f", bandwidth {' to '.join(ends)}" if ends else ""
    supports = ", ".join(dict.fromkeys(describe_support(box) for box in certificate.support.values()))
    counts = " to ".join(
        dict.fromkeys(f"{count:,}" for count in (certificate.samples, certificate.entries.counts.max()))
    )
    if certificate.confidence is None:
        basis = f"Centred on the {counts} samples themselves: their sampling error is not covered."
    else:
        level = f"{100 * certificate.confidence:g}%"
        basis = f"Each figure holds with {level} confidence, from {counts} independent samples."
    return f"{certificate.ambiguity!r}{bandwidth}; margins on {supports}. {basis}"
