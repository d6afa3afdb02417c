"""A control problem written out for a reader: its quantities, equations, costs and constraints. All is plain JSON."""

from typing import TypedDict

import casadi as ca
import numpy as np

from drmpc._shared.text import counted
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.formulas import Formulas, Writer, numeral
from drmpc.modeling.model import Model
from drmpc.modeling.model_arguments import TIME
from drmpc.modeling.problem import ControlProblem


class Quantity(TypedDict):
    """One scalar of a model.

    Attributes:
        name: Its label.
        kind: "state", "input", "parameter", "algebraic" or "output".
        unit: As the user gave it, or "".
        remark: An input's bounds and dead time, or where a parameter's value comes from.
    """

    name: str
    kind: str
    unit: str
    remark: str


class Statement(TypedDict):
    """A problem in the user's own names.

    Attributes:
        dt: The length of a step.
        time_unit: Its unit, or "".
        is_discrete: Whether the equations give the next state, and not its rate.
        quantities: The model's.
        equations: One line for each state, algebraic variable and output.
        costs: The stage cost and the terminal cost, unless they are 0.
        constraints: By row, its inequality.
        row_units: By row, the unit of its margin, where one side is a quantity that has one.
        terms: One line for each long term that the others hold more than once.
    """

    dt: float
    time_unit: str
    is_discrete: bool
    quantities: list[Quantity]
    equations: list[str]
    costs: list[str]
    constraints: dict[str, str]
    row_units: dict[str, str]
    terms: list[str]


def statement(problem: ControlProblem) -> Statement:
    """The problem as CasADi holds it, so with the constants of the user's code worked out."""
    return problem.compiled("statement", lambda: _statement(problem))


def _statement(problem: ControlProblem) -> Statement:
    model = problem.model
    formulas = Formulas()
    zero = formulas.constant(0.0)
    of_model, of_problem = _argument_labels(model)
    outputs = dict(zip(model.outputs.labels, formulas.read(model.output_function, of_model), strict=True))
    equations = _equations(model, formulas, of_model)
    costs = {"stage cost": problem.stage_function, "terminal cost": problem.terminal_function}
    cost_terms = {name: formulas.read(function, of_problem)[0] for name, function in costs.items()}
    margins = formulas.read(problem.row_function, of_problem)
    sides = [_sides(margin, formulas) for margin in margins]

    shown = [term for _, term in equations] + [*outputs.values(), *cost_terms.values()]
    shown += [side for pair in sides for side in pair]
    writer = Writer(formulas, shown, {term: name for name, term in reversed(outputs.items())})
    written: Statement = {
        "dt": model.dt,
        "time_unit": model.units.get(TIME, ""),
        "is_discrete": model.method == "discrete",
        "quantities": _quantities(problem),
        "equations": [f"{left} {writer.cite(term)}" for left, term in equations],
        "costs": [f"{name} = {writer.cite(term)}" for name, term in cost_terms.items() if term != zero],
        "constraints": {},
        "row_units": {},
        "terms": [],
    }
    written["equations"] += [f"{name} = {writer.spell(term)}" for name, term in outputs.items()]
    for index, row in enumerate(problem.rows):
        left, right = map(writer.cite, sides[index])
        written["constraints"][row] = f"{left} <= {right}{_row_remarks(problem, index)}"
        if unit := model.units.get(left) or model.units.get(right):
            written["row_units"][row] = unit
    written["terms"] = writer.definitions()
    return written


def _argument_labels(model: Model) -> tuple[list[list[str]], list[list[str]]]:
    """The names of the arguments of the model's functions, which see the input that acts, and of the problem's."""
    inputs = model.inputs.labels
    dead_time = model.dead_time
    acting = list(map(_earlier, inputs, dead_time.delays.tolist()))
    earlier = [_earlier(label, 1) for label in inputs]
    earlier += [
        _earlier(inputs[entry], lag) for entry, lag in zip(dead_time.entries, dead_time.lags, strict=True)
    ]
    x, u, p, z = (
        list(layout.labels) for layout in (model.states, model.inputs, model.parameters, model.algebraic)
    )
    return [x, acting, p, z], [x, u, p, z, earlier]


def _earlier(label: str, steps: int) -> str:
    return f"{label}(k-{steps})" if steps else label


def _equations(model: Model, formulas: Formulas, labels: list[list[str]]) -> list[tuple[str, int]]:
    """Each equation's left side with its sign, and the term on its right."""
    dynamics = model.dynamics
    states = model.states.labels
    left = "{}(k+1) =" if model.method == "discrete" else "d({})/dt ="
    equations = list(zip(map(left.format, states), formulas.read(dynamics.f, labels), strict=True))
    if dynamics.increment is not None:
        changes = zip(states, formulas.read(dynamics.increment, labels), strict=True)
        zero = formulas.constant(0.0)
        equations += [(f"{name} +=", term) for name, term in changes if term != zero]
    return equations + [("0 =", term) for term in formulas.read(dynamics.g, labels)]


def _sides(margin: int, formulas: Formulas) -> tuple[int, int]:
    """The smaller and the larger side of a row, from its margin."""
    term = formulas.terms[margin]
    if term.operation == ca.OP_SUB:
        return term.operands[0], term.operands[1]
    if term.operation == ca.OP_NEG:
        return formulas.constant(0.0), term.operands[0]
    return margin, formulas.constant(0.0)


def _row_remarks(problem: ControlProblem, row: int) -> str:
    remarks = []
    if np.isfinite(problem.penalties[row]):
        remarks.append(f"soft, at {problem.penalties[row]:g} for each unit")
    if problem.tolerance_given[row]:
        remarks.append(f"with a tolerance of {problem.tolerances[row]:g}")
    if not problem.enforced[row].all():
        steps = (np.flatnonzero(problem.enforced[row]) + problem.offsets[row]).tolist()
        remarks.append(f"in a plan only at {_listed_steps(steps)}")
    return f"   ({'; '.join(remarks)})" if remarks else ""


def _listed_steps(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    if steps and steps[-1] - steps[0] + 1 == len(steps):
        return f"steps {steps[0]} to {steps[-1]}"
    return f"steps {steps}"


def _quantities(problem: ControlProblem) -> list[Quantity]:
    model = problem.model
    remarks = {label: _input_remark(problem, entry) for entry, label in enumerate(model.inputs.labels)}
    for name, place in model.parameters.items():
        for label, value in zip(model.parameters.labels[place], model.nominal[place], strict=True):
            remarks[label] = "known profile" if name in problem.profiles else f"nominal {numeral(value)}"
    kinds: dict[str, Layout] = {
        "state": model.states,
        "input": model.inputs,
        "parameter": model.parameters,
        "algebraic": model.algebraic,
        "output": model.outputs,
    }
    return [
        Quantity(name=label, kind=kind, unit=model.units.get(label, ""), remark=remarks.get(label, ""))
        for kind, layout in kinds.items()
        for label in layout.labels
    ]


def _input_remark(problem: ControlProblem, entry: int) -> str:
    model = problem.model
    ends = {"at least": problem.input_lower[entry], "at most": problem.input_upper[entry]}
    remarks = [f"{words} {numeral(end)}" for words, end in ends.items() if np.isfinite(end)]
    if model.integer_mask[entry]:
        remarks.append("whole numbers")
    if delay := model.dead_time.delays[entry]:
        remarks.append(f"dead time of {counted(delay, 'step')}")
    return ", ".join(remarks)
