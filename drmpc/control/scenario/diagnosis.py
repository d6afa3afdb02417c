"""The messages of plans: why a solve failed and what might mend it, and which limits are already lost."""

import numpy as np

from drmpc.control.plan import Status
from drmpc.control.scenario.not_finite import not_finite
from drmpc.control.solvers.growth import amplification
from drmpc.control.solvers.solution import Culprit, Solution
from drmpc.control.solvers.task import Task
from drmpc.modeling.lqr import linearise

_UNSTABLE_GROWTH = 4.0  # Scenarios that drift less than this apart are hardly the cause.


def remark(task: Task, solution: Solution) -> str:
    """The message of a plan that has inputs. It names each row that is exceeded where no input can move it."""
    stages = task.stages
    if not len(stages.beyond_control) or solution.margins is None:
        return solution.message
    rows, entries = np.divmod(stages.beyond_control, stages.horizon)
    margins = solution.margins[rows, entries]
    is_exceeded = margins > stages.tolerances[rows]
    if not is_exceeded.any():
        return solution.message
    parts = [solution.message] if solution.message else []
    for row in np.unique(rows[is_exceeded]):
        worst = np.where(is_exceeded & (rows == row), margins, -np.inf).argmax()
        step = entries[worst] + stages.offsets[row]
        parts.append(
            f"{stages.names[row]!r} is exceeded by {margins[worst]:.3g} at step {step}, which is beyond control"
        )
    return "; ".join(parts)


def explain(task: Task, solution: Solution) -> str:
    """The message of a failed plan."""
    parts = [solution.message] if solution.message else []
    if solution.status is Status.FAILED:
        parts = [*not_finite(task, solution), *parts]
    culprit = solution.culprit
    if culprit is not None:
        lead = "no inputs meet every constraint: at best, " if solution.status is Status.INFEASIBLE else ""
        parts.append(lead + _describe(task, culprit))
    had_time_to_drift = culprit is None or culprit.step > 1
    if task.count > 1 and not task.policy.inputs_differ and had_time_to_drift:
        growth = _growth(task)
        if growth > _UNSTABLE_GROWTH:
            parts.append(
                f"the plant is unstable here: scenarios that share their inputs drift {growth:.2g} times apart "
                "over the horizon. Use policy='feedback' or policy='recourse', or a shorter horizon"
            )
    return "; ".join(parts)


def exceeded(task: Task, row: int, step: int, size: float, where: str = "") -> str:
    """Says that a row is violated by `size`, which counts its back-off."""
    stages = task.stages
    text = f"{stages.names[row]!r} is exceeded by {size:.3g} at step {step}{where}"
    if row < stages.own_rows:
        backoff = task.backoff[row, step - stages.offsets[row]]
        if backoff:
            text += f", its back-off of {backoff:.3g} included"
    return text


def _describe(task: Task, culprit: Culprit) -> str:
    where = ""
    if culprit.scenario is None:
        where = " in its worst-case CVaR"
    elif task.count > 1:
        where = f" in scenario {culprit.scenario}"
    return exceeded(task, culprit.row, culprit.step, culprit.size, where)


def _growth(task: Task) -> float:
    """How much a small difference between states grows over the horizon, at the present state."""
    model = task.stages.problem.model
    transition, _ = linearise(model, task.x[: model.nx], task.last_input, task.known[0])
    if not np.isfinite(transition).all():
        return 0.0
    with np.errstate(over="ignore"):
        return float(np.power(amplification(transition), task.stages.horizon))
