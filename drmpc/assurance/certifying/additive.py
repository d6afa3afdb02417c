"""Finds the margins that are f(plan) + g(draws), by the structure of the equations.

Each quantity gets the flags of what it depends on. Sums, and products with a constant, keep the two parts apart.
Any other operation on both mixes them. Structure can only overstate, so a margin that it calls additive is so.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Indices, Mask
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.expressions.tape import Program

PLAN = 1
DRAWS = 2
MIXED = 4

_SUMS = frozenset({ca.OP_ADD, ca.OP_SUB, ca.OP_NEG, ca.OP_TWICE, ca.OP_ASSIGN})


class Varying(NamedTuple):
    """What may differ between the plans that one calibration serves.

    Attributes:
        states: Of those that a plan starts from, (nx,).
        parameters: Of the known ones, (np,).
    """

    states: Mask
    parameters: Mask


class _Instruction(NamedTuple):
    operation: int
    operands: list[int]
    results: list[int]


def margin_flags(
    problem: ControlProblem, uncertainty: Uncertainty, varying: Varying, steps: int, later_inputs: int
) -> Indices:
    """The flags of each margin, (row, step). The model must be discrete or exact.

    Args:
        problem: What is replayed.
        uncertainty: Names what is drawn.
        varying: What may differ between plans. The rest are constants.
        steps: How many steps are replayed.
        later_inputs: What the inputs after the first are. PLAN without feedback. PLAN | DRAWS under a fixed linear
            feedback, which passes on the flags of the states. MIXED under any other.
    """
    model = problem.model
    instructions = problem.compiled("instructions of a step", lambda: _instructions(problem))
    drawn = model.parameters.mask([*uncertainty.constant, *uncertainty.per_step])
    parameters = np.where(drawn, DRAWS, PLAN * varying.parameters).tolist()
    states = (PLAN * varying.states | DRAWS * model.states.mask(uncertainty.initial_state)).tolist()
    inputs = PLAN
    flags = np.empty((len(problem.rows), steps), np.int64)
    for step in range(steps):
        # The flags of the inputs only grow, so they cover the earlier ones too.
        earlier = [inputs] * (model.nu + model.dead_time.size)
        following, flags[:, step] = _follow(
            instructions, [states, [inputs] * model.nu, parameters, earlier], problem
        )
        next_inputs = inputs | (later_inputs & ~DRAWS)
        if later_inputs & DRAWS:
            next_inputs |= int(np.bitwise_or.reduce(following))
        if following == states and next_inputs == inputs:
            flags[:, step:] = flags[:, step, None]
            break
        states = following
        inputs = next_inputs
    return flags


def _instructions(problem: ControlProblem) -> list[_Instruction]:
    """Of (x, u, p, earlier inputs) -> (next state, margins). The parameters of both ends have the same flags."""
    model = problem.model
    program = Program()
    x, u, p, _ = model.symbols()
    p_next = ca.SX.sym("p_next", model.np)
    earlier = ca.SX.sym("earlier", model.nu + model.dead_time.size)
    acting = model.dead_time.acting(earlier[model.nu :, :], u)
    z = model.dynamics.algebraic(program, x, acting, p)
    x_next = model.dynamics.advance(program, x, acting, p, z)
    margins = problem.transition_margins(program, [x, u, p, z, earlier], x_next, p_next)
    outputs = [ca.densify(x_next), ca.densify(margins)]
    # What a loop finds, such as a root by Newton's method, is left as a free symbol.
    step = ca.Function("step", [x, u, p, earlier, p_next], outputs, {"allow_free": True})
    return [
        _Instruction(
            step.instruction_id(index), step.instruction_input(index), step.instruction_output(index)
        )
        for index in range(step.n_instructions())
    ]


def _follow(
    instructions: list[_Instruction], arguments: list[list[int]], problem: ControlProblem
) -> list[list[int]]:
    """The flags of the next state and of the margins."""
    _, _, parameters, _ = arguments
    arguments = [*arguments, parameters]
    outputs = [[0] * problem.model.nx, [0] * len(problem.rows)]
    work: dict[int, int] = {}
    for operation, operands, results in instructions:
        if operation == ca.OP_OUTPUT:
            outputs[results[0]][results[1]] = work[operands[0]]
            continue
        if operation == ca.OP_INPUT:
            flag = arguments[operands[0]][operands[1]]
        elif operation == ca.OP_CONST:
            flag = 0
        elif operation == ca.OP_PARAMETER:
            flag = MIXED
        else:
            flag = _combined(operation, [work[operand] for operand in operands])
        for result in results:
            work[result] = flag
    return outputs


def _combined(operation: int, operands: list[int]) -> int:
    flag = 0
    for operand in operands:
        flag |= operand
    is_scaling = (operation == ca.OP_MUL and 0 in operands) or (operation == ca.OP_DIV and operands[1] == 0)
    if operation in _SUMS or is_scaling or flag != PLAN | DRAWS:
        return flag
    return flag | MIXED
