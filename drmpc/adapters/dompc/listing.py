"""A design's constraints as a table, and back-offs as lines of do-mpc code."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.limits import Limit
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.modeling import ControlProblem


def spans(steps: Iterable[int]) -> str:
    """Steps as ranges, such as "1..4, 7"."""
    return (
        ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in _runs(steps)) or "none"
    )


def _runs(steps: Iterable[int]) -> list[Array]:
    array = np.array(sorted(steps))
    return np.split(array, np.flatnonzero(np.diff(array) > 1) + 1) if len(array) else []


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


def code(design: DesignReader, backoff: Array) -> str:
    """Lines that give the user's own MPC the bounds that a fixed (row, H) back-off leads to."""
    program, lines, real = design.program, [], {}
    moved = dict(zip(("lower", "upper"), design.bounds(backoff), strict=True))
    for limit, amounts in zip(design.limits, backoff, strict=False):
        new, old = moved[limit.side], getattr(program, limit.side)
        by_value = defaultdict(list)
        for step in limit.judged if amounts.any() else ():
            if (places := limit.places.get(step)) is not None and (new[places] != old[places]).any():
                by_value[f"{new[places[0]] * limit.scale:.12g}"].append(step)
        for value, steps in by_value.items():
            lines += _assignments(limit, steps, value, len(program.scaling))
            terminal = steps == [program.horizon]
            real[limit.renamed("_terminal" if terminal else f"_at_{steps[0]}").name] = limit.value
    if not lines:
        return ""
    heading = "# After mpc.setup() and any mpc.bounds[...] = ..., which would undo these lines:"
    return "\n".join(
        [heading, *dict.fromkeys(lines), f"# To certify it then: from_do_mpc(mpc, limits={real})"]
    )


def _assignments(limit: Limit, steps: list[int], value: str, variables: int) -> list[str]:
    """Only sampling instants are moved: a collocation point just after a disturbance cannot get away in time."""
    key, name, entry, size = limit.source
    if key == "nl_cons":
        rows = (np.concatenate([limit.places[step] for step in steps]) - variables).tolist()
        gaps = set(np.diff(rows).tolist()) or {1}
        index = f"{rows[0]}:{rows[-1] + 1}:{gaps.pop()}" if len(gaps) == 1 else str(rows)
        return [f"mpc.nlp_cons_ub[{index}] = {value}  # {limit.name!r}, for this horizon and tree"]
    bounds, point = "ub_opt_x" if limit.sign > 0 else "lb_opt_x", -1 if key == "_x" else 0
    quantity = repr(name) if size == 1 else f"{name!r}, {entry}"
    return [
        f"mpc.{bounds}[{key!r}, {r[0]}:{r[-1] + 1}, :, {point}, {quantity}] = {value}" for r in _runs(steps)
    ]
