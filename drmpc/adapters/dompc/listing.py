"""A design's constraints as a table, and back-offs as lines of do-mpc code."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from drmpc._shared.text import columns
from drmpc._shared.types import Array, Indices
from drmpc.adapters.dompc.find_limits import step_suffix
from drmpc.adapters.dompc.limits import Limit
from drmpc.adapters.dompc.reader import DesignReader

_HEADER = ("constraint", "kind", "limit", "enforced at steps", "certified at steps")


def table(design: DesignReader) -> list[str]:
    """One line for each constraint: the design's, the added ones, and the input bounds."""
    problem = design.problem
    limits = {limit.name: limit for limit in design.limits}
    rows = [_HEADER]
    for name, mask, offset in zip(problem.rows, problem.enforced, problem.offsets, strict=True):
        judged = _spans(np.flatnonzero(mask) + offset)
        if name not in limits:
            rows.append((name, "added", "", "none", judged))
            continue
        limit = limits[name]
        kind = limit.kind if limit.penalty is None else f"soft {limit.kind}"
        rows.append((name, kind, _compared(limit.side, limit.value), _spans(limit.enforced), judged))
    stages = _spans(range(problem.horizon))
    for index, label in enumerate(problem.model.inputs.labels):
        for side, value in (("lower", problem.input_lower[index]), ("upper", problem.input_upper[index])):
            if np.isfinite(value):
                rows.append(
                    (f"{label}_{side}", "input bound", _compared(side, value), stages, "always holds")
                )
    return columns(rows, labels=len(_HEADER))


def code(design: DesignReader, backoff: Array) -> str:
    """Lines that give the user's own MPC the bounds that a fixed (row, H) back-off leads to."""
    nlp = design.nlp
    lower, upper = design.bounds(backoff)
    old = {"lower": nlp.lower, "upper": nlp.upper}
    new = {"lower": lower, "upper": upper}
    lines = []
    real_limits = {}
    for row, limit in enumerate(design.limits):
        if not backoff[row].any():
            continue
        for value, steps in _moved_steps(limit, old[limit.side], new[limit.side]).items():
            if limit.source.key == "nl_cons":
                lines.append(_row_assignment(limit, steps, value, first_row=len(nlp.scaling)))
            else:
                lines += _bound_assignments(limit, steps, value)
            real_limits[limit.renamed(step_suffix(steps, nlp.horizon)).name] = limit.value
    if not lines:
        return ""
    heading = "# After mpc.setup() and any mpc.bounds[...] = ..., which would undo these lines:"
    ending = f"# To certify it then: from_do_mpc(mpc, limits={real_limits})"
    return "\n".join([heading, *dict.fromkeys(lines), ending])


def _moved_steps(limit: Limit, old: Array, new: Array) -> dict[str, list[int]]:
    """The steps at which the limit's bounds have moved, by their new value as text."""
    steps_by_value = defaultdict(list)
    for step in limit.judged:
        places = limit.places.get(step)
        if places is not None and (new[places] != old[places]).any():
            steps_by_value[f"{new[places[0]] * limit.scale:.12g}"].append(step)
    return steps_by_value


def _row_assignment(limit: Limit, steps: list[int], value: str, first_row: int) -> str:
    rows = (np.concatenate([limit.places[step] for step in steps]) - first_row).tolist()
    gaps = set(np.diff(rows).tolist()) or {1}
    index = f"{rows[0]}:{rows[-1] + 1}:{gaps.pop()}" if len(gaps) == 1 else str(rows)
    return f"mpc.nlp_cons_ub[{index}] = {value}  # {limit.name!r}, for this horizon and tree"


def _bound_assignments(limit: Limit, steps: list[int], value: str) -> list[str]:
    """Only sampling instants are moved: a collocation point just after a disturbance cannot get away in time."""
    key, name, entry, _ = limit.source
    bounds = "ub_opt_x" if limit.side == "upper" else "lb_opt_x"
    point = -1 if key == "_x" else 0
    quantity = repr(name) if limit.source.size == 1 else f"{name!r}, {entry}"
    return [
        f"mpc.{bounds}[{key!r}, {run[0]}:{run[-1] + 1}, :, {point}, {quantity}] = {value}"
        for run in _runs(steps)
    ]


def _compared(side: str, value: float) -> str:
    relation = "<=" if side == "upper" else ">="
    return f"{relation} {value:.10g}"


def _spans(steps: Iterable[int]) -> str:
    """Steps as ranges, such as "1..4, 7"."""
    spans = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in _runs(steps)]
    return ", ".join(spans) or "none"


def _runs(steps: Iterable[int]) -> list[Indices]:
    """The runs of consecutive steps."""
    ordered = np.array(sorted(steps))
    if not len(ordered):
        return []
    return np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
