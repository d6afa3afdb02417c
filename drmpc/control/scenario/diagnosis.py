"""Says why a solve failed, and what might mend it."""

import numpy as np

from drmpc.control.plan import Status
from drmpc.control.solvers.task import Solution, Task
from drmpc.modeling.lqr import linearise

_UNSTABLE_GROWTH = 4.0


def explain(task: Task, solution: Solution) -> str:
    """The message of a failed plan."""
    parts = [solution.message] if solution.message else []
    if culprit := solution.culprit:
        stages = task.stages
        text = f"{stages.names[culprit.row]!r} is exceeded by {culprit.size:.3g} at step {culprit.step}"
        if culprit.scenario is None:
            text += " in its worst-case CVaR"
        elif task.count > 1:
            text += f" in scenario {culprit.scenario}"
        if culprit.row < len(task.backoff):
            backoff = task.backoff[culprit.row, culprit.step - stages.offsets[culprit.row]]
            text += f", its back-off of {backoff:.3g} included" if backoff else ""
        parts.append(
            f"no inputs meet every constraint: at best, {text}"
            if solution.status is Status.INFEASIBLE
            else text
        )
    late = solution.culprit is None or solution.culprit.step > 1
    if task.policy == "shared" and task.count > 1 and late and (growth := _growth(task)) > _UNSTABLE_GROWTH:
        parts.append(
            f"the plant is unstable here: scenarios that share their inputs drift {growth:.2g} times "
            "apart over "
            "the horizon. Use policy='feedback' or policy='recourse', or a shorter horizon"
        )
    return "; ".join(parts)


def _growth(task: Task) -> float:
    """How much a small difference between states grows over the horizon, at the present state."""
    transition, _ = linearise(task.stages.problem.model, task.x, task.last_input, task.known[0])
    if not np.isfinite(transition).all():
        return 0.0
    with np.errstate(over="ignore"):
        return float(np.abs(np.linalg.eigvals(transition)).max() ** task.stages.horizon)
