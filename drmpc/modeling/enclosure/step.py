"""One step of a rollout, linearised on a box for each sample, with a proven remainder."""

from collections.abc import Sequence
from dataclasses import replace

import casadi as ca
import numpy as np

from drmpc._shared.types import Indices
from drmpc.modeling.draws import Draws
from drmpc.modeling.expressions.affine_form import AffineForm
from drmpc.modeling.expressions.affine_loops import follow_tape
from drmpc.modeling.expressions.affine_rules import Term
from drmpc.modeling.expressions.native.scan import PER_BOTH, PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.native.tables import Unsupported
from drmpc.modeling.expressions.tape import Program, Tape, nonzeros
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.rollout_tape import PolicyScan

_CANNOT_FOLLOW = (
    "a ShiftSet must follow the shifted draws through the equations. It cannot through algebraic equations that are "
    "nonlinear in their unknowns, a spline, a table of several arguments, another CasADi call, fmod or copysign. "
    "Write that part in plain operations, or use a KLBall for drift and a TotalVariationBall for outliers"
)


class EnclosedStep:
    """The step of a scan.

    Its variables are what is carried, the constant draws, the inputs if feedback makes them vary, and the step's
    draws. Its results are the first two of these, which last, a step on, and then the margins. Each result is within
    its remainder of  centre + slopes · the variables' offsets.

    Args:
        problem: What is replayed.
        scan: Gives the step.
        draws: Say which quantities are drawn.
        feedback: Whether the scan's policy has a gain. It is then left to the caller, who knows more than a box.
        one_substep: Whether the tape need only serve for a single substep.

    Attributes:
        tape: From a row of the scan's `per_step` and the centres and radii of a box, to the results' centres, their
            remainders and their slopes, and then the margins' lows and highs by interval arithmetic. Those are the
            sharper bounds for an input that saturates.
        starts: Where each row of slopes begins, and where the last one ends. The first rows are those that last.
        columns: The variable of each slope.
        margin_rows: For each margin, the row that holds its slopes or their negatives.

    Raises:
        ValueError: If the step holds an operation that cannot be followed.
    """

    def __init__(
        self, problem: ControlProblem, scan: PolicyScan, draws: Draws, *, feedback: bool, one_substep: bool
    ) -> None:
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
        wanted = list(range(carried.start, tape.size))
        program = Program()
        try:
            terms = follow_tape(tape, inputs, wanted, program, radii, one_substep=one_substep)
        except Unsupported:
            raise ValueError(_CANNOT_FOLLOW) from None
        terms[carried_size:carried_size] = variables[carried_size:lasting]
        forms = [term if isinstance(term, AffineForm) else variables[0].exactly(term) for term in terms]
        margins = forms[lasting:]
        distinct, self.margin_rows = _distinct_slopes(forms[:lasting], margins)
        slopes = ca.horzcat(*distinct)
        results = ca.vertcat(
            *(form.centre for form in forms),
            *(form.remainder for form in forms),
            nonzeros(slopes),
            *(form.low for form in margins),
            *(form.high for form in margins),
        )
        self.tape = Tape([shared, centres, radii], ca.cse(results), program)
        self.starts = np.array(slopes.sparsity().colind(), np.int64)
        self.columns = np.array(slopes.sparsity().row(), np.int64)


def _distinct_slopes(lasting: list[AffineForm], margins: list[AffineForm]) -> tuple[list[ca.SX], Indices]:
    """The rows of slopes, and that of each margin. A state's two limits need no rows beside its own."""
    rows = [form.slopes for form in lasting]
    known = {_identity(slopes): row for row, slopes in enumerate(rows)}
    places = []
    for form in margins:
        row = known.get(_identity(form.slopes), known.get(_identity(-form.slopes), len(rows)))
        if row == len(rows):
            known[_identity(form.slopes)] = row
            rows.append(form.slopes)
        places.append(row)
    return rows, np.array(places, np.int64)


def _identity(slopes: ca.SX) -> tuple[tuple[int, int], ...]:
    """The same for the same expressions, as long as they live."""
    nodes = (entry.element_hash() for entry in slopes.nonzeros())
    return tuple(zip(slopes.sparsity().row(), nodes, strict=True))


def _with_inputs(problem: ControlProblem, per_step: list[Term], inputs: list[AffineForm]) -> list[Term]:
    """A row of (planned input, p, next p, gain, reference), with these `inputs` as the planned ones and no gain."""
    model = problem.model
    bounded = [
        replace(form, low=ca.fmax(form.low, lower), high=ca.fmin(form.high, upper))
        for form, lower, upper in zip(inputs, problem.input_lower, problem.input_upper, strict=True)
    ]
    first_gain = model.nu + 2 * model.np
    return [*bounded, *per_step[model.nu : first_gain], *[ca.SX(0)] * (len(per_step) - first_gain)]
