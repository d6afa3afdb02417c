"""Names the equation, constraint or cost that a failed solve could not evaluate."""

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.protocol import Start
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK


@np.errstate(all="ignore")
def not_finite(task: Task, solution: Solution) -> list[str]:
    """A sentence on the earliest value, or else derivative, that is not finite at the last iterate, if any is."""
    stages = task.stages
    w = Start(solution.w, solution.substeps).guess(task)
    assert w is not None
    iterate = Iterate.at(task, w, solution.substeps)
    is_bad = ~np.isfinite(iterate.values)
    in_slopes = np.zeros((stages.cost + 1, is_bad.shape[1]), dtype=bool)
    for pattern, first in ((stages.patterns.dynamics, 0), (stages.patterns.rows, stages.n)):
        np.logical_or.at(in_slopes, first + pattern[:, 1], is_bad[pattern[:, 0]])
    in_slopes[stages.cost] = is_bad[stages.gradient].any(axis=0)

    is_used = np.ones(in_slopes.shape, dtype=bool)
    is_used[: stages.n, -task.count :] = False
    is_used[stages.rows] = iterate.shift > -np.inf
    for lead, found in (
        ("", is_bad[: stages.cost + 1] & is_used),
        ("the derivative of ", in_slopes & is_used),
    ):
        if found.any():
            node = int(found.any(axis=0).argmax())
            name = _name(iterate, node, found[:, node])
            return [f"{lead}{name} is not finite at step {node // task.count}"]
    return []


def _name(iterate: Iterate, node: int, found: Mask) -> str:
    """The first of what is `found` among the next ξ, the rows and the cost."""
    stages = iterate.task.stages
    entry = int(found.argmax())
    if entry == stages.cost:
        return "terminal_cost" if node // iterate.task.count == stages.horizon else "stage_cost"
    if entry >= stages.n:
        return f"the constraint {stages.names[entry - stages.n]!r}"
    # Within a step a NaN spreads to other states, so the equations themselves tell best where it began.
    is_source = ~np.isfinite(_equations(iterate, node))
    if is_source.any():
        entry = int(is_source.argmax())
    model = stages.problem.model
    labels = [
        *model.states.labels,
        *(model.inputs.labels[index] for index in [*model.dead_time.entries, *range(model.nu)]),
    ]
    return f"the equation of {labels[entry]!r}"


def _equations(iterate: Iterate, node: int) -> Array:
    stages = iterate.task.stages
    model = stages.problem.model
    point = iterate.point[:, node]
    x, u = iterate.task.model_arguments(point)
    parameters = point[stages.m : stages.m + model.np]
    with SYMBOLIC_LOCK:
        return model.dynamics.f(x, u, parameters, model.dynamics.guess).full().ravel()
