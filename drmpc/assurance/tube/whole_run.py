"""The back-offs of a tube, and the certificate of a whole run. Both come from sampled runs of its error.

While the tube goes on, a margin is its nominal value, at most −b, plus what the error adds. So a violation needs
an error that adds more than b, or an earlier restart. The samples count both.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.assurance.certifying.coverage import step_labels
from drmpc.assurance.certifying.draw_counts import joint_names
from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.assurance.tightening.quantile_rule import needed_shifts
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.round_off import round_off_tolerances
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.layout import Selection
from drmpc.risk.certificates.margin_table import DrawCounts, MarginTable
from drmpc.risk.certificates.requirement import Requirement

_CAUTION = 3.0  # Standard errors in hand. There is no second attempt, and all steps must hold at once.
_PREMISE = (
    "The figures are of a run as seen from its start, if its first plan is solved. A run in which the tube starts "
    "anew counts as violating from then on. Each plan's own certificate has the risk given the state reached."
)


def find_backoffs(
    problem: ControlProblem, requirement: Requirement, margins: Array, samples: SampleSet
) -> Array:
    """The worst-case quantiles, (row, step), of what the error adds to the `margins` on the tuning samples."""
    entries = _entries(problem, requirement, margins, samples)
    allowed = np.repeat([requirement.allowed[row] for row in problem.rows], samples.draws.steps)
    shifts, _ = needed_shifts(entries, np.ones(len(allowed), bool), requirement, allowed, _CAUTION, None)
    shifts = shifts.reshape(len(problem.rows), -1)
    backoff = np.where(shifts > 0, shifts + round_off_tolerances(problem)[:, None], 0.0)
    # They never fall, so the last one can stand for all later steps and for the terminal set.
    return np.maximum.accumulate(backoff, axis=1)


def certify_run(
    problem: ControlProblem,
    requirement: Requirement,
    margins: Array,
    samples: SampleSet,
    backoff: Array,
    imposed: Mask,
    notes: Sequence[str],
) -> Certificate:
    """The closed-loop certificate.

    Args:
        problem: What the tube controls.
        requirement: What is to be shown.
        margins: What the error adds to them on `samples`, (row, step, sample).
        samples: Samples that had no say in the tube.
        backoff: (row, step).
        imposed: (row, H), the entries that the nominal plan keeps. Before the first of them a margin depends
            on where the run starts, and gets no figure.
        notes: What else its reader should know.

    Raises:
        ValueError: If that leaves no figure.
    """
    steps = samples.draws.steps
    listed = imposed[:, np.minimum(np.arange(steps), problem.horizon - 1)]
    if not listed.any():
        raise ValueError(
            f"no input can move a constraint within {min(steps, problem.horizon)} steps; raise steps or the horizon"
        )
    notes = [_PREMISE, *notes]
    absent = [row for row, at in zip(problem.rows, listed, strict=True) if not at.any()]
    if absent:
        notes.append(f"No input moves these in time, so they are not certified: {', '.join(absent)}.")

    # What is kept even by a solver that ends a hair off
    kept = np.maximum(backoff - round_off_tolerances(problem)[:, None], 0)
    first = listed & (np.cumsum(listed, axis=1) == 1)
    return Certificate.assess(
        _entries(problem, requirement, margins - kept[:, :, None], samples),
        step_labels(problem, steps),
        replace(requirement, scope="closed_loop"),
        requirement.delta,
        Selection(listed.ravel(), listed.ravel(), first.ravel()),
        notes=notes,
    )


def _entries(
    problem: ControlProblem, requirement: Requirement, margins: Array, samples: SampleSet
) -> MarginTable:
    steps = samples.draws.steps
    draws = _draw_counts(problem, samples.uncertainty, steps)
    return MarginTable(
        margins.reshape(-1, samples.draws.count),
        ends=requirement.ends(dict.fromkeys(problem.rows, steps)),
        strides=np.tile(samples.strides, len(problem.rows)),
        certain=draws.per_entry == 0,
        draws=draws,
        on_draws=requirement.space == "draws",
        most_samples=samples.most,
    )


def _draw_counts(problem: ControlProblem, uncertainty: Uncertainty, steps: int) -> DrawCounts:
    """Any draw can end the tube, so each one counts for every later margin."""
    once = len(uncertainty.lasting)
    each_step = len(uncertainty.per_step) - len(uncertainty.trajectories)
    elapsed = np.arange(steps) + problem.offsets[:, None]
    per_entry = each_step * elapsed + once * (elapsed > 0)
    return DrawCounts(
        per_entry.ravel(), int(per_entry.max()), uncertainty.lasting, joint_names(problem.model, uncertainty)
    )
