"""What the reader of a do-mpc design's certificate should know."""

from collections.abc import Sequence

import numpy as np

from drmpc.adapters.dompc.nlp import NlpSolution
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.control import Plan

_TOPIC = "Discretisation, apart from uncertainty:"


def notes(design: DesignReader, plans: Sequence[Plan], steps: int | None = None) -> list[str]:
    """For the first `steps` steps of these plans; by default all that their scope covers."""
    solved = [plan for plan in plans if plan.solved]
    found = [*_discretisation(design, solved, steps), *caveats(design)]
    if any(
        isinstance(plan.warm_start, NlpSolution) and plan.warm_start.stats["at_precision"] for plan in solved
    ):
        found.append(
            "do-mpc calls this solve a failure, but it is optimal to 1e-8: ipopt.tol is out of reach."
        )
    return found


def caveats(design: DesignReader) -> list[str]:
    """What the design does not enforce, and what it enforces that is not certified."""
    found, enforced = [], {one.name for one in design.limits if set(one.enforced) & set(one.judged)}
    if loose := [name for name in design.problem.rows if name not in enforced]:
        found.append(f"The design does not enforce {', '.join(loose)}.")
    if count := design.program.extra_rows:
        found.append(f"Not certified: {count} rows added to nlp_cons by hand. State them in constraints=.")
    return found


def _discretisation(design: DesignReader, plans: list[Plan], steps: int | None) -> list[str]:
    problem, tolerances = design.problem, design.problem.tolerances[:, None]
    if problem.model.method == "discrete" or not problem.rows or not plans:
        return []
    errors = np.array([design.discretisation(plan)[:, :steps] for plan in plans])
    predicted = np.array([plan.margins for plan in plans])[..., : errors.shape[2]]
    # The error matters most where it takes up the largest share of the room that the plan has left.
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(np.where(errors > 0, errors / np.maximum(tolerances - predicted, 0), 0.0))
    at, row, step = worst = np.unravel_index(np.lexsort((errors.ravel(), shares.ravel()))[-1], shares.shape)
    if not shares[worst]:
        return [f"{_TOPIC} the design's own error is on the safe side."]
    place = step + problem.offsets[row] + (plans[at].step if len(plans) > 1 else 0)
    fact = f"{_TOPIC} the design's prediction of {problem.rows[row]} is {errors[worst]:.2g} too hopeful"
    if shares[worst] <= 1:
        return [f"{fact} at step {place}, which by itself breaks no limit."]
    if predicted[worst] > tolerances[row, 0]:
        return [
            f"{fact} at step {place}, where it plans to break the limit by {predicted[worst]:.2g} anyway."
        ]
    return [
        f"{fact} at step {place}, which by itself breaks the limit. The risk includes that: refine the "
        "collocation, tighten, or allow for it in tolerances=."
    ]
