"""One step of a rollout, linearised on a box for each sample, with a proven remainder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.modeling.draws import Draws
from drmpc.modeling.expressions.affine_form import AffineForm
from drmpc.modeling.expressions.affine_loops import follow_tape
from drmpc.modeling.expressions.affine_rules import Term
from drmpc.modeling.expressions.native.scan import PER_BOTH, PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.native.tables import Unsupported
from drmpc.modeling.expressions.native.vectors import RUNAWAY
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.rollout_tape import PolicyScan

_CANNOT_FOLLOW = (
    "a ShiftSet must follow the shifted draws through the equations. It cannot through algebraic equations that are "
    "nonlinear in their unknowns, a spline, a table of several arguments, another CasADi call, fmod or copysign. "
    "Write that part in plain operations, or use a KLBall for drift and a TotalVariationBall for outliers"
)


class Linearised(NamedTuple):
    """The results of a step: within `remainder` of `centre` + `slopes` · the variables' offsets.

    Attributes:
        centre: (result, sample).
        slopes: (result, variable, sample). The last axis has one entry if all samples agree.
        remainder: (result, sample).
        low: (margin, sample), by interval arithmetic. It is the sharper bound for an input that saturates.
        high: Likewise.
        is_lost: (sample,), where some result may be undefined or run away. The other fields say nothing there.
    """

    centre: Array
    slopes: Array
    remainder: Array
    low: Array
    high: Array
    is_lost: Mask


class EnclosedStep:
    """The step of a scan.

    Its variables are what is carried, the constant draws, the inputs if feedback makes them vary, and the step's
    draws. Its results are the first two of these a step on, and then the margins.

    Args:
        problem: What is replayed.
        scan: Gives the step.
        draws: Say which quantities are drawn.
        feedback: Whether the scan's policy has a gain. It is then left to the caller, who knows more than a box.

    Raises:
        ValueError: If the step holds an operation that cannot be followed.
    """

    def __init__(self, problem: ControlProblem, scan: PolicyScan, draws: Draws, *, feedback: bool) -> None:
        tape, sources = scan.bound(draws)
        carried = scan.carried
        carried_size = carried.stop - carried.start
        lasting = carried_size + len(draws.constant)
        first_drawn = lasting + feedback * problem.model.nu
        centres = ca.SX.sym("centres", first_drawn + len(draws.per_step_index))
        radii = ca.SX.sym("radii", centres.numel())
        variables = [AffineForm.variable(index, centres, radii) for index in range(centres.numel())]
        shared = ca.SX.sym("shared", scan.per_step.shape[1])
        per_step: list[Term] = ca.vertsplit(shared)
        if feedback:
            per_step = _with_inputs(problem, per_step, variables[lasting:first_drawn])
        memory: dict[int, Sequence[Term]] = {
            PER_SAMPLE: [ca.SX(0)] * carried.start + variables[:lasting],
            PER_BOTH: variables[first_drawn:],
            PER_STEP: per_step,
        }
        inputs = [memory[kind][row] for kind, row in sources.tolist()]
        program = Program()
        try:
            terms = follow_tape(tape, inputs, list(range(carried.start, tape.size)), program, radii)
        except Unsupported:
            raise ValueError(_CANNOT_FOLLOW) from None
        terms[carried_size:carried_size] = variables[carried_size:lasting]
        forms = [term if isinstance(term, AffineForm) else variables[0].exactly(term) for term in terms]
        slopes = ca.horzcat(*(form.slopes for form in forms)).T
        margins = forms[lasting:]
        parts = [
            [form.centre for form in forms],
            slopes.nonzeros(),
            [form.remainder for form in forms],
            [form.low for form in margins],
            [form.high for form in margins],
        ]
        self._tape = Tape(
            [shared, centres, radii], ca.vertcat(*(value for part in parts for value in part)), program
        )
        self._starts: Indices = np.cumsum([len(part) for part in parts[:-1]])
        self._shape = slopes.shape
        self._places = slopes.sparsity().get_triplet()

    def __call__(self, shared: Array, centres: Array, radii: Array, substeps: int) -> Linearised:
        """For one row of the scan's `per_step`, and boxes that are (variable, sample)."""
        values = self._tape(shared, centres, radii, substeps=substeps)
        is_lost = ~(np.abs(values[: self._starts[2]]).max(axis=0) < RUNAWAY)
        if is_lost.any():
            values[:, is_lost] = 0.0
        centre, entries, remainder, low, high = np.split(values, self._starts)
        if (entries == entries[:, :1]).all():
            entries = entries[:, :1]
        slopes = np.zeros((*self._shape, entries.shape[1]))
        slopes[self._places] = entries
        return Linearised(centre, slopes, remainder, low, high, is_lost)


def _with_inputs(problem: ControlProblem, per_step: list[Term], inputs: list[AffineForm]) -> list[Term]:
    """A row of (planned input, p, next p, gain, reference), with these `inputs` as the planned ones and no gain."""
    model = problem.model
    bounded = [
        replace(form, low=ca.fmax(form.low, lower), high=ca.fmin(form.high, upper))
        for form, lower, upper in zip(inputs, problem.input_lower, problem.input_upper, strict=True)
    ]
    first_gain = model.nu + 2 * model.np
    return [*bounded, *per_step[model.nu : first_gain], *[ca.SX(0)] * (len(per_step) - first_gain)]
