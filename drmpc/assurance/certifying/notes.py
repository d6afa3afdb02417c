"""What the reader of a plan's certificate should know besides its figures."""

import numpy as np

from drmpc.assurance.certifying.coverage import Coverage
from drmpc.assurance.certifying.estimated import estimated_constants
from drmpc.control import Plan
from drmpc.modeling import Uncertainty
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement

ON_ALL_ROWS = (
    "Every recorded row calibrates the plan. So the risk of any violation is the sum of the figures, and none under "
    "100% is proven between the sampling instants. With samples=5000 half of the rows are kept for those."
)
FEWER_SAMPLES = "The time limit left fewer samples than usual, so the figures are looser."
NO_SAMPLES = "The time limit left no time to sample, so a figure that needs samples is 100%."


def on_samples(entries: MarginTable, coverage: Coverage, requirement: Requirement) -> list[str]:
    notes = []
    if not np.array_equal(entries.ends, requirement.ends(dict.fromkeys(coverage.labels, coverage.steps))):
        notes.append("Rollouts left the given support, so it was widened to infinity on that side.")
    if entries.certain.all():
        notes.append("Nothing uncertain reaches any constraint, so each risk is 0 or 1.")
    return notes


def on_plan(plan: Plan, coverage: Coverage, scope: str, uncertainty: Uncertainty) -> list[str]:
    problem = plan.problem
    steps = coverage.steps
    notes = list(plan.notes)
    if coverage.absent:
        notes.append(f"Not imposed at these steps, and so not certified: {', '.join(coverage.absent)}.")
    if scope == "plan" and steps < problem.horizon:
        notes.append(f"The recorded trajectories end after {steps} steps, so later ones are not certified.")
    if plan.state_error is not None:
        notes.append(
            "The error of the state is one draw, taken as it was given. A shift that lasts, or noise that is not "
            "normal, changes a filter's true error, and that is not covered."
        )
    if lasting := dict.fromkeys((*uncertainty.lasting, *estimated_constants(plan))):
        notes.append(
            f"The figures take {', '.join(lasting)} as drawn anew for this plan. A running loop keeps meeting "
            "the same draw, so they do not add up to its rate: certify its episodes with dr.audit."
        )
    return notes
