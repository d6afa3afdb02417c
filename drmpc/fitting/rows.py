"""The constraints that a fit must treat apart, or refuse."""

from collections.abc import Collection, Iterable
from operator import itemgetter

import casadi as ca
import numpy as np

from drmpc.modeling import Constraint, ControlProblem
from drmpc.modeling.constraints import flatten
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.layout import interval
from drmpc.modeling.expressions.symbols import Quantities, concatenated, depends, split


def _constraints(problem: ControlProblem) -> dict[str, Constraint]:
    """The constraints and the bounds on states, in one form."""
    found = {
        name: given if isinstance(given, Constraint) else Constraint(given)
        for name, given in problem.constraints.items()
    }
    model = problem.model
    widths = model.states.widths() | model.outputs.widths() | model.algebraic.widths()
    for name, bounds in problem.arguments["state_bounds"].items():
        lower, upper = interval(name, bounds, widths[name])
        found[name] = Constraint(itemgetter(name), lower=lower, upper=upper)
    return found


def _entries(vector: ca.SX, problem: ControlProblem, names: Iterable[str]) -> ca.SX:
    return concatenated(vector[problem.model.parameters[name]] for name in names)


@symbolic
def ending_constraints(problem: ControlProblem, names: Collection[str]) -> dict[str, Constraint]:
    """The constraints that are read at the end of a step, and involve the parameters `names`.

    They mean the disturbance of the step that has ended. In the fitted model that is an added state, while the
    disturbance's own name stands for the step that begins.

    Raises:
        ValueError: If such a constraint cannot be rewritten.
    """
    x, u, p, z, earlier = problem.row_function.sx_in()
    drawn = _entries(p, problem, names)
    residuals = problem.model.dynamics.g(x, u, p, z)
    z_by_drawn = ca.solve(ca.jacobian(residuals, z), ca.jacobian(residuals, drawn)) if z.numel() else z
    moved = concatenated(z[row] for row in range(z.numel()) if not z_by_drawn[row, :].is_zero())
    margins = problem.row_function(x, u, p, z, earlier)
    groups = np.array(problem.groups)
    ending = {}
    for row in np.flatnonzero(problem.offsets == 1):
        group = problem.groups[row]
        if depends(margins[row], moved):
            raise ValueError(
                f"{group!r} limits an algebraic variable that a fitted disturbance moves at once. Write that variable "
                "as an output, or limit a state"
            )
        if depends(margins[row], drawn):
            if not problem.offsets[groups == group].all():
                raise ValueError(
                    f"{group!r} has rows with an input, and a row with a fitted disturbance and no input. They hold at "
                    "different ends of a step, so make them two constraints"
                )
            ending[group] = _constraints(problem)[group]
    return ending


@symbolic
def needs_last_values(problem: ControlProblem, names: Collection[str]) -> bool:
    """Whether a constraint or the terminal cost reads the parameters `names` at the end of a step."""
    symbols = problem.terminal_function.sx_in()
    in_cost = depends(problem.terminal_function(*symbols), _entries(symbols[2], problem, names))
    return bool(ending_constraints(problem, names)) or in_cost


@symbolic
def check_measured(problem: ControlProblem, measured: Collection[str], names: Collection[str]) -> None:
    """Refuse a constraint on anything but the `measured` quantities, the inputs and the known parameters.

    The log says nothing of how far an estimate is from the truth, so a risk for it could be too low.
    """
    model = problem.model
    x, u, p, z = model.symbols()
    values = model.quantities(x, u, p, z)
    values |= {name: ca.SX.sym(name, model.outputs.width(name)) for name in measured if name in model.outputs}
    hidden = [x[place] for name, place in model.states.items() if name not in measured]
    unseen = ca.vertcat(*hidden, z, _entries(p, problem, names))
    previous = Quantities(split(model.inputs, ca.SX.sym("previous", model.nu)))
    for name, constraint in _constraints(problem).items():
        if any(
            depends(row.left - row.right, unseen)
            for row in flatten(name, constraint, {**values, "previous": previous})
        ):
            raise ValueError(
                f"{name!r} limits more than what is measured ({', '.join(measured)}). The log cannot tell how far an "
                "estimate is from the truth, so its risk cannot be certified. Write the limit on a measured quantity, "
                "or leave it out of the fit. Added later by fit.problem.replace(...), it limits the estimate only"
            )
