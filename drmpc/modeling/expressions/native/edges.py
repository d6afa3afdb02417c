"""Which instructions must keep CasADi's bits.

At an edge, the last bit of an operand can decide a jump, a pole, or whether the result is NaN. Arithmetic that
feeds one is rounded as CasADi rounds it. A sine or the like is taken from CasADi's own C library if it feeds a jump
or a NaN of the same listing. Further off, or at a pole, only its values at 0 can hit an edge, and those are exact.
"""

from typing import NamedTuple

import casadi as ca

from drmpc.modeling.expressions.native.listing import Instruction, Listing


def _operations(names: str) -> set[int]:
    return {getattr(ca, f"OP_{name}") for name in names.split()}


# The operands that meet an edge
_JUMPS_AND_ROOTS = dict.fromkeys(
    _operations(
        "SQRT LOG LOG1P POW CONSTPOW ASIN ACOS ACOSH ATANH ATAN2 "
        "LT LE EQ NE NOT AND OR SIGN COPYSIGN FLOOR CEIL FMOD REMAINDER"
    ),
    slice(None),
) | {ca.OP_IF_ELSE_ZERO: slice(0, 1)}
_EDGES = _JUMPS_AND_ROOTS | {ca.OP_INV: slice(0, 1), ca.OP_DIV: slice(1, 2)}

_NEVER_NEGATIVE = _operations("SQ FABS EXP SQRT HYPOT")
_KEEP_SIGN = _operations("ADD MUL DIV TWICE")
# Their edges are out of reach of an operand that is never negative.
_ONLY_BELOW_ZERO = _operations("SQRT LOG1P")


class Precision(NamedTuple):
    """Instructions of one listing.

    Attributes:
        exact: Those that are not fused or folded.
        from_library: Those of them that are not approximated either.
    """

    exact: set[int]
    from_library: set[int]


def precisions(listings: list[Listing], first_rows: list[int]) -> list[Precision]:
    """What each listing needs. A value may reach an edge at once, or by way of the memory.

    Args:
        listings: Functions of the same memory.
        first_rows: From which row on each one's results may be read again.
    """
    at_edges = [_at_edges(listing, _EDGES) for listing in listings]
    rows: set[int] = set()
    while True:
        known = len(rows)
        exact = []
        for listing, first_row, operands in zip(listings, first_rows, at_edges, strict=True):
            read_again = {index for row, index in enumerate(listing.results, start=first_row) if row in rows}
            feeding = _feeding(listing, operands | read_again)
            instructions = (listing.instructions[index] for index in feeding)
            rows.update(instruction.row for instruction in instructions if instruction.op == ca.OP_INPUT)
            exact.append(feeding)
        if len(rows) == known:
            break
    nearby = [_feeding(listing, _at_edges(listing, _JUMPS_AND_ROOTS)) for listing in listings]
    return [Precision(*pair) for pair in zip(exact, nearby, strict=True)]


def _at_edges(listing: Listing, edges: dict[int, slice]) -> set[int]:
    """The instructions that are operands at these edges."""
    never_negative: set[int] = set()
    found: set[int] = set()
    for index, instruction in enumerate(listing.instructions):
        op = instruction.op
        if _is_never_negative(instruction, never_negative):
            never_negative.add(index)
        if op in edges and not (op in _ONLY_BELOW_ZERO and instruction.operands[0] in never_negative):
            found.update(instruction.operands[edges[op]])
    return found


def _is_never_negative(instruction: Instruction, known: set[int]) -> bool:
    if instruction.op == ca.OP_CONST:
        return instruction.constant >= 0
    if instruction.op in _KEEP_SIGN:
        return known.issuperset(instruction.operands)
    return instruction.op in _NEVER_NEGATIVE


def _feeding(listing: Listing, wanted: set[int]) -> set[int]:
    """The `wanted` instructions, and all that they stem from."""
    feeding = set(wanted)
    for index in range(max(wanted, default=-1), -1, -1):
        if index in feeding:
            feeding.update(listing.instructions[index].operands)
    return feeding
