"""Turns listings into functions of the working memory, in which each row holds one value for a block of samples.

    rows:  the tape's memory | one segment's results | values on their way from one part to a later one

A long listing is cut into parts. That keeps the time to compile it linear in its length, its stack small, and
the running part in the processor's instruction cache. A part takes one vector of samples: with a loop in it, LLVM
would copy every constant to the stack first.
"""

import math
from functools import cached_property, reduce
from operator import and_

import casadi as ca

from drmpc.modeling.expressions.native import operations
from drmpc.modeling.expressions.native.edges import Precision
from drmpc.modeling.expressions.native.elementary import approximate, by_library
from drmpc.modeling.expressions.native.listing import Instruction, Listing
from drmpc.modeling.expressions.native.lookup import look_up
from drmpc.modeling.expressions.native.tables import Unsupported
from drmpc.modeling.expressions.native.vectors import RUNAWAY, Body, Module, Truths, Vector

_PART_LENGTH = 600
_MODERATE = (
    1e-100,
    1e100,
)  # A divisor in this range has a reciprocal that is far from overflow and underflow.
_LEAVES = (ca.OP_CONST, ca.OP_INPUT)  # Each part reads these for itself.


class Parts:
    """One listing, cut into parts that run one after another.

    Args:
        listing: A function of the memory.
        precision: Which of its instructions keep CasADi's bits.
        first_result: The row of its first result, which is the first after the memory.

    Attributes:
        spans: The instructions of each part.
        rows: How many rows of working memory they need.
    """

    def __init__(self, listing: Listing, precision: Precision, first_result: int) -> None:
        self._instructions = _with_lookups_in_view(listing.instructions)
        self._precision = precision
        length = len(listing.instructions)
        self.spans = [
            range(start, min(start + _PART_LENGTH, length)) for start in range(0, length, _PART_LENGTH)
        ]
        self.rows = first_result + len(listing.results)
        self._stored_in: dict[int, list[int]] = {}  # By instruction, the rows that its value is written to
        for row, index in enumerate(listing.results, start=first_result):
            self._stored_in.setdefault(index, []).append(row)
        self._place_passed_values()

    def _place_passed_values(self) -> None:
        """Give a row to each value that a later part reads. It is free again after the last part that does."""
        last_part = {}
        for index, instruction in enumerate(self._instructions):
            for operand in instruction.operands:
                last_part[operand] = index // _PART_LENGTH
        free: list[int] = []
        freed_by: list[list[int]] = [[] for _ in self.spans]
        for part, span in enumerate(self.spans):
            for index in span:
                is_passed = last_part.get(index, part) > part and self._instructions[index].op not in _LEAVES
                if not is_passed or index in self._stored_in:
                    continue
                if not free:
                    free.append(self.rows)
                    self.rows += 1
                self._stored_in[index] = [free.pop()]
                freed_by[last_part[index]] += self._stored_in[index]
            free += freed_by[part]

    def define(self, module: Module, name: str, span: range, stride: int) -> None:
        """Write one part as `void name(double *lanes)`, where `lanes` points at one vector of the first row.

        Args:
            module: Takes the function.
            name: The function's name.
            span: One of `spans`.
            stride: The doubles from one row to the next.

        Raises:
            Unsupported: If it holds an operation that only CasADi has.
        """

        def write(body: Body) -> None:
            self._write(_Rows(body, stride), span)
            body.lines.append("ret void")

        module.define(name, f"void @{name}(ptr %lanes)", write)

    def _write(self, rows: "_Rows", span: range) -> None:
        values: dict[int, Vector] = {}

        def value_of(index: int) -> Vector:
            if index in values:
                return values[index]
            op, _, constant, row, _ = self._instructions[index]
            if op == ca.OP_CONST:
                return rows.body.vector(constant)
            return rows.load(row if op == ca.OP_INPUT else self._stored_in[index][0])

        for index in span:
            instruction = self._instructions[index]
            if instruction.op not in _LEAVES:
                values[index] = self._apply(
                    index, [value_of(operand) for operand in instruction.operands], rows
                )
            for row in self._stored_in.get(index, ()):
                rows.store(row, value_of(index))

    def _apply(self, index: int, operands: list[Vector], rows: "_Rows") -> Vector:
        op, sources, _, row, table = self._instructions[index]
        if table is not None:
            return look_up(table, operands)[row]
        may_round_otherwise = index not in self._precision.exact
        rows.body.may_fuse = may_round_otherwise
        if op == ca.OP_DIV and may_round_otherwise:
            divisor = self._instructions[sources[1]]
            if divisor.op == ca.OP_CONST and _MODERATE[0] < abs(divisor.constant) < _MODERATE[1]:
                return operands[0] * (1 / divisor.constant)
        if op in operations.DIRECT:
            return operations.DIRECT[op](*operands)
        if op in operations.LIBRARY:
            evaluate = by_library if index in self._precision.from_library else approximate
            return evaluate(operations.LIBRARY[op], *operands)
        if op in operations.EXTREMES:
            left, right, *lookups = operands
            if index in self._behind_failure:
                return operations.extreme(op, left, right, None)
            is_sound = reduce(and_, (~value.is_nan() for value in lookups), rows.is_sound(self._read_rows))
            return operations.extreme(op, left, right, is_sound)
        raise Unsupported

    @cached_property
    def _read_rows(self) -> list[int]:
        return [instruction.row for instruction in self._instructions if instruction.op == ca.OP_INPUT]

    @cached_property
    def _behind_failure(self) -> set[int]:
        """The values that stem from a constant NaN. That marks a failure, as of Newton's method."""
        found: set[int] = set()
        for index, instruction in enumerate(self._instructions):
            if math.isnan(instruction.constant) or not found.isdisjoint(instruction.operands):
                found.add(index)
        return found


def _with_lookups_in_view(instructions: list[Instruction]) -> list[Instruction]:
    """Each fmin and fmax gets the lookups that it stems from as further operands, so as not to pass over their NaN."""
    if all(instruction.table is None for instruction in instructions):
        return instructions
    lookups: list[frozenset[int]] = []
    extended = []
    for index, instruction in enumerate(instructions):
        behind = frozenset[int]().union(*(lookups[operand] for operand in instruction.operands))
        lookups.append(behind if instruction.table is None else frozenset({index}))
        further = sorted(behind) if instruction.op in operations.EXTREMES else []
        extended.append(instruction._replace(operands=(*instruction.operands, *further)))
    return extended


class _Rows:
    """The working memory at the lanes of one vector."""

    def __init__(self, body: Body, stride: int) -> None:
        self.body = body
        self._stride = stride
        self._is_sound: Truths | None = None

    def load(self, row: int) -> Vector:
        """No part reads a row before it writes it, so one load of a row serves the whole part."""
        return Vector(self.body, self.body.value(f"load {self.body.module.doubles}, {self._address(row)}"))

    def store(self, row: int, value: Vector) -> None:
        self.body.lines.append(f"store {self.body.module.doubles} {value.name}, {self._address(row)}")

    def is_sound(self, read_rows: list[int]) -> Truths:
        """The lanes in which none of the rows that a listing reads is NaN or has run away."""
        if self._is_sound is None:
            self._is_sound = reduce(and_, (abs(self.load(row)) < RUNAWAY for row in read_rows))
        return self._is_sound

    def _address(self, row: int) -> str:
        pointer = self.body.value(f"getelementptr double, ptr %lanes, i64 {row * self._stride}")
        return f"ptr {pointer}, align 8"
