"""Reads the matrices of a problem, and refuses one that a tube cannot serve."""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.smoothness import applies
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.dynamics import JUMPS
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK, concatenated, depends


class Affine(NamedTuple):
    """on_state · x + on_input · u + offset, at the nominal parameters."""

    on_state: Array
    on_input: Array
    offset: Array

    def __call__(self, x: Array, u: Array) -> Array:
        return self.linear(x, u) + self.offset

    def linear(self, x: Array, u: Array) -> Array:
        """Without the offset. `x` and `u` may have a column for each sample."""
        return self.on_state @ x + self.on_input @ u


class LinearPlant(NamedTuple):
    """A problem, with its next state and its margins as functions of the state and the input."""

    problem: ControlProblem
    step: Affine
    margins: Affine

    @classmethod
    def read(cls, problem: ControlProblem, uncertainty: Uncertainty) -> "LinearPlant":
        """The matrices, after a check of every premise of the tube that the problem can break."""
        _check_structure(problem, uncertainty)
        model = problem.model
        with SYMBOLIC_LOCK:
            x, u, p, z = model.symbols()
            names = (*uncertainty.constant, *uncertainty.per_step)
            drawn = concatenated(p[model.parameters[name]] for name in names)
            margins = problem.row_function(x, u, p, z, u)
            if depends(margins, drawn):
                raise ValueError(
                    "TubeMPC assumes that no constraint involves an uncertain parameter; make it a state"
                )
            step = _as_affine(model.step_function()(x, u, p), [x, u, p], drawn, model.nominal)
            rows = _as_affine(margins, [x, u, p], drawn, model.nominal)
        if step is None:
            raise _refusal("the plant is linear and its disturbances additive")
        if rows is None:
            raise _refusal("the constraints are linear")
        return cls(problem, step, rows)


def _check_structure(problem: ControlProblem, uncertainty: Uncertainty) -> None:
    model = problem.model
    if uncertainty.initial_state:
        raise _refusal("the state is measured exactly, so there is no initial_state uncertainty")
    if model.integer:
        raise _refusal("no input is an integer (integer=), since its feedback needs fractions")
    if model.delay:
        raise _refusal("no input has a dead time (delay=)")
    if problem.profiles:
        raise _refusal("nothing has a profile")
    if len(problem.blocks) < problem.horizon:
        # Its guarantee rests on the last plan, moved on by a step, and that does not fit the blocks.
        raise _refusal("every step has its own input, so there are no blocks")
    if model.algebraic.size or problem.uses_previous:
        raise _refusal("there are no algebraic variables and no input rates")
    if not problem.enforced.all() or np.isfinite(problem.penalties).any():
        raise _refusal("every constraint is hard and holds at every step")
    if model.method not in ("discrete", "exact"):
        raise _refusal("the plant is linear")


def _as_affine(expression: ca.SX, symbols: list[ca.SX], drawn: ca.SX, nominal: Array) -> Affine | None:
    """None unless the slopes in the state and the input are constant, and the same for every draw."""
    x, u, p = symbols
    slopes = [ca.jacobian(expression, x), ca.jacobian(expression, u)]
    if depends(ca.horzcat(*slopes), ca.vertcat(x, u, drawn)):
        return None
    # A jump has no slope. The draws stay symbols here, since a nominal value of 0 would hide that of w · sign(x).
    known = [
        entry if depends(entry, drawn) else value for entry, value in zip(p.nonzeros(), nominal, strict=True)
    ]
    if applies(JUMPS, ca.substitute(expression, p, concatenated(known)), ca.vertcat(x, u)):
        return None
    function = ca.Function("parts", symbols, [*slopes, expression])
    on_state, on_input, offset = (part.full() for part in function(0, 0, nominal))
    return Affine(on_state, on_input, offset.ravel())


def _refusal(assumption: str) -> ValueError:
    return ValueError(f"TubeMPC assumes that {assumption}; use CertifiedMPC for this problem")
