"""CasADi's scalar instructions as plain data, and which of them must keep CasADi's rounding."""

from typing import NamedTuple

import casadi as ca

# At an edge, the last bit of an operand can decide a jump, a pole, or whether the result is NaN.
_EDGE_NAMES = (
    "SQRT LOG LOG1P POW CONSTPOW ASIN ACOS ACOSH ATANH ATAN2 INV "
    "LT LE EQ NE NOT AND OR SIGN COPYSIGN FLOOR CEIL FMOD"
)
# The operands that meet the edge.
_EDGES = {getattr(ca, f"OP_{name}"): slice(None) for name in _EDGE_NAMES.split()}
_EDGES |= {ca.OP_IF_ELSE_ZERO: slice(0, 1), ca.OP_DIV: slice(1, 2)}


class Unsupported(Exception):
    """The function holds an operation, such as a lookup table, that only CasADi can evaluate."""


class Instruction(NamedTuple):
    """One of CasADi's operations on the values of earlier instructions."""

    op: int
    operands: tuple[int, ...] = ()
    constant: float = 0.0  # Of an OP_CONST
    row: int = -1  # Of the memory, for an OP_INPUT


class Listing(NamedTuple):
    """A function of the memory. Operands and results are indices of its instructions."""

    instructions: list[Instruction]
    results: list[int]


def read(function: ca.Function) -> Listing:
    """The listing of an SX function with one input and one output. Raises `Unsupported` if it holds a call."""
    instructions: list[Instruction] = []
    results = [0] * function.nnz_out(0)
    writers: dict[int, int] = {}  # CasADi reuses its registers.
    for index in range(function.n_instructions()):
        op = function.instruction_id(index)
        if op == ca.OP_CALL:
            raise Unsupported
        reads = function.instruction_input(index)
        writes = function.instruction_output(index)
        if op == ca.OP_OUTPUT:
            results[writes[1]] = writers[reads[0]]
            continue
        if op == ca.OP_CONST:
            instructions.append(Instruction(op, constant=function.instruction_constant(index)))
        elif op == ca.OP_INPUT:
            instructions.append(Instruction(op, row=reads[1]))
        else:
            instructions.append(Instruction(op, tuple(writers[register] for register in reads)))
        writers[writes[0]] = len(instructions) - 1
    return Listing(instructions, results)


def feeding_edges(listings: list[Listing], first_rows: list[int]) -> list[set[int]]:
    """For each listing, the instructions whose value reaches an edge, at once or by way of the memory.

    Args:
        listings: Functions of the same memory.
        first_rows: From which row on each one's results may be read again.
    """
    rows: set[int] = set()
    while True:
        known = len(rows)
        feeding = [_walk_back(*segment, rows) for segment in zip(listings, first_rows, strict=True)]
        if len(rows) == known:
            return feeding


def _walk_back(listing: Listing, first_row: int, rows: set[int]) -> set[int]:
    """The instructions that reach an edge or one of `rows`. The rows that they read join `rows`."""
    feeding = {result for row, result in enumerate(listing.results, start=first_row) if row in rows}
    for index in reversed(range(len(listing.instructions))):
        op, operands, _, row = listing.instructions[index]
        if index in feeding:
            feeding.update(operands)
            if op == ca.OP_INPUT:
                rows.add(row)
        elif op in _EDGES:
            feeding.update(operands[_EDGES[op]])
    return feeding
