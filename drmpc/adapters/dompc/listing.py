"""A design's constraints as a table, and back-offs as lines of do-mpc code."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from drmpc.adapters.dompc.limits import Limit
from drmpc.modeling import ControlProblem


def spans(steps: Iterable[int]) -> str:
    """Steps as ranges, such as "1..4, 7"."""
    array = np.array(sorted(steps))
    runs = np.split(array, np.flatnonzero(np.diff(array) > 1) + 1) if len(array) else []
    return ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"


def table(limits: Sequence[Limit], problem: ControlProblem) -> str:
    """One line for each constraint: the design's, the added ones, and the input bounds."""
    found, stage = {limit.name: limit for limit in limits}, spans(range(problem.horizon))
    lines = [("constraint", "kind", "limit", "enforced at steps", "certified at steps")]
    for name, mask, offset in zip(problem.rows, problem.enforced, problem.offsets, strict=True):
        judged = spans(np.flatnonzero(mask) + offset)
        if limit := found.get(name):
            kind = limit.kind if limit.penalty is None else f"soft {limit.kind}"
            lines.append((name, kind, _compared(limit.side, limit.value), spans(limit.enforced), judged))
        else:
            lines.append((name, "added", "", "none", judged))
    for index, label in enumerate(problem.model.inputs.labels):
        for side, value in (("lower", problem.input_lower[index]), ("upper", problem.input_upper[index])):
            if np.isfinite(value):
                lines.append(
                    (f"{label}_{side}", "input bound", _compared(side, value), stage, "always holds")
                )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _compared(side: str, value: float) -> str:
    return f"{'<=' if side == 'upper' else '>='} {value:.10g}"


def moved(limit: Limit, backoff: float) -> float:
    """The value to declare. It is never looser than the design's own."""
    return limit.sign * min(limit.sign * limit.value - backoff, limit.sign * limit.declared)


def code(limits: Sequence[Limit], backoff: Mapping[str, float]) -> str:
    """The declarations that change."""
    lines = []
    for limit in limits:
        key, name, entry, size = limit.source
        if not backoff.get(limit.name) or not len(limit.everywhere):
            continue
        if key == "nl_cons":
            values = np.full(size, np.inf)
            for other in limits:
                if other.source[:2] == (key, name) and len(other.everywhere):
                    values[other.source[2]] = moved(other, backoff.get(other.name, 0.0))
            numbers = ", ".join(f"{value:.12g}".replace("inf", "np.inf") for value in values)
            bound = numbers if size == 1 else f"np.array([{numbers}])"
            lines.append(f"mpc.set_nl_cons({name!r}, ..., ub={bound})  # your own call, with this ub")
            continue
        index = repr(name) if size == 1 else f"{name!r}, {entry}"
        value = f"{moved(limit, backoff[limit.name]):.12g}"
        if limit.kind != "terminal bound":
            lines.append(f"mpc.bounds[{limit.side!r}, {key!r}, {index}] = {value}")
        if limit.kind == "terminal bound" or limit.own_terminal:
            lines.append(f"mpc.terminal_bounds[{limit.side!r}, {index}] = {value}")
    return "\n".join(["# Before mpc.setup():", *dict.fromkeys(lines)]) if lines else ""
