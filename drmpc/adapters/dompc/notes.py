"""What the reader of a do-mpc design's certificate should know."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from drmpc.adapters.dompc.prediction import discretisation_error
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.solution import NlpSolution
from drmpc.control import Plan

_TOPIC = "Discretisation, apart from uncertainty:"
_AT_PRECISION = "do-mpc calls this solve a failure, but it is optimal to 1e-8: ipopt.tol is out of reach."
NO_RECOVERY = (
    "Where do-mpc's solve fails, drmpc plans a recovery. Your own make_step loop has none: it applies the solver's "
    "last iterate, which no figure here covers."
)


@dataclass(frozen=True)
class Notes:
    """A plan's `annotate`. Those of one design are equal, so that an episode gets one note on each topic.

    Attributes:
        design: The design that made the plan.
        original: The plan as the design made it. A wrapper may replace its inputs or its warm start.
        remarks: What is said of this plan alone.
    """

    design: DesignReader
    original: Plan = field(compare=False)
    remarks: tuple[str, ...] = field(default=(), compare=False)

    def __call__(self, plans: Sequence[Plan], steps: int | None) -> list[str]:
        """For the first `steps` steps of these plans; by default all that their scope covers."""
        solutions = {
            plan: plan.warm_start for plan in map(original, plans) if isinstance(plan.warm_start, NlpSolution)
        }
        found = [*_discretisation(self.design, list(solutions), steps), *caveats(self.design)]
        if any(solution.outcome.at_precision for solution in solutions.values()):
            found.append(_AT_PRECISION)
        if steps is None:
            return [*found, *self.remarks]
        # These are the plans of one episode, and a solve may have failed in any other.
        return [*found, NO_RECOVERY]


def original(plan: Plan) -> Plan:
    """The plan as the design made it, before any wrapper."""
    return plan.annotate.original if isinstance(plan.annotate, Notes) else plan


def caveats(design: DesignReader) -> list[str]:
    """What the design does not enforce, and what it enforces that is not certified."""
    found = []
    enforced = {limit.name for limit in design.limits if set(limit.enforced) & set(limit.judged)}
    loose = [name for name in design.problem.rows if name not in enforced]
    if loose:
        found.append(f"The design does not enforce {', '.join(loose)}.")
    if design.nlp.partly_checked and any(limit.source.key == "nl_cons" for limit in design.limits):
        found.append(
            "While the scenario tree branches, do-mpc checks nl_cons at collocation points on its first branches "
            "only. For a back-off to reach all of them, set nl_cons_check_colloc_points=False."
        )
    count = design.nlp.extra_rows
    if count:
        found.append(f"Not certified: {count} rows added to nlp_cons by hand. State them in constraints=.")
    return found


def _discretisation(design: DesignReader, plans: list[Plan], steps: int | None) -> list[str]:
    problem = design.problem
    if problem.model.method == "discrete" or not problem.rows or not plans:
        return []
    errors = np.array([discretisation_error(design, plan)[:, :steps] for plan in plans])
    predicted = np.array([plan.margins for plan in plans])[..., : errors.shape[2]]
    # The error matters most where it takes up the largest share of the room that the plan has left.
    room = np.maximum(problem.tolerances[:, None] - predicted, 0)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(np.where(errors > 0, errors / room, 0.0))
    by_share_then_error = np.lexsort((errors.ravel(), shares.ravel()))
    worst = np.unravel_index(by_share_then_error[-1], shares.shape)
    if not shares[worst]:
        return [f"{_TOPIC} the design's own error is on the safe side."]

    which, row, index = worst
    clock = plans[which].step if len(plans) > 1 else 0
    step = clock + index + problem.offsets[row]
    if shares[worst] <= 1:
        effect = "which by itself breaks no limit."
    elif predicted[worst] > problem.tolerances[row]:
        effect = f"where it plans to break the limit by {predicted[worst]:.2g} anyway."
    else:
        effect = (
            "which by itself breaks the limit. The risk includes that: refine the collocation, tighten, or "
            "allow for it in tolerances=."
        )
    fact = f"the design's prediction of {problem.rows[row]} is {errors[worst]:.2g} too hopeful at step {step}"
    return [f"{_TOPIC} {fact}, {effect}"]
