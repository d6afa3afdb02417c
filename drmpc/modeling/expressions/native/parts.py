"""Turns listings into functions of the working memory, in which each row holds one value for a block of samples.

    rows:  the tape's memory | one segment's results | values on their way from one part to a later one

A long listing is cut into parts. That keeps the time to compile it linear in its length, its stack small, and
the running part in the processor's instruction cache. A part takes one vector of samples: with a loop in it, LLVM
would copy every constant to the stack first. Where many results are mere constants or copies, as in a linear plant's
Jacobian, a last part writes them from tables.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from operator import and_

import casadi as ca
import numpy as np

from drmpc.modeling.expressions.native import operations
from drmpc.modeling.expressions.native.edges import Precision
from drmpc.modeling.expressions.native.elementary import approximate, by_library
from drmpc.modeling.expressions.native.listing import Instruction, Listing
from drmpc.modeling.expressions.native.lookup import look_up
from drmpc.modeling.expressions.native.tables import Unsupported
from drmpc.modeling.expressions.native.vectors import RUNAWAY, Body, Module, Truths, Vector

_PART_LENGTH = 600
_MOST_LEAF_RESULTS = 600  # A store for each of more would take longer to compile than it could ever save.
_TABLES = range(0)  # The span of the part that writes those instead
# A divisor in this range has a reciprocal that is far from overflow and underflow.
_MODERATE = (1e-100, 1e100)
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
        results = dict(enumerate(listing.results, start=first_result))
        leaves = [row for row, index in results.items() if self._instructions[index].op in _LEAVES]
        tabled = leaves if len(leaves) > _MOST_LEAF_RESULTS else []
        self._tabled = {row: self._instructions[results.pop(row)] for row in tabled}
        for row, index in results.items():
            self._stored_in.setdefault(index, []).append(row)
        self._place_passed_values()
        # The first part with an fmin or fmax finds the sound lanes, and leaves them in a row for the later ones.
        self._extreme_parts = sorted(
            {
                index // _PART_LENGTH
                for index, instruction in enumerate(self._instructions)
                if instruction.op in operations.EXTREMES
            }
        )
        self._soundness_row = self.rows
        self.rows += len(self._extreme_parts) > 1
        if self._tabled:
            self.spans.append(_TABLES)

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
            if span:
                self._write(_Rows(body, stride), span)
            else:
                self._write_tabled(_Rows(body, stride))
            body.lines.append("ret void")

        module.define(name, f"void @{name}(ptr %lanes)", write)

    def _write_tabled(self, rows: "_Rows") -> None:
        leaves = self._tabled.items()
        rows.fill({row: leaf.constant for row, leaf in leaves if leaf.op == ca.OP_CONST})
        rows.copy({row: leaf.row for row, leaf in leaves if leaf.op == ca.OP_INPUT})

    def _write(self, rows: "_Rows", span: range) -> None:
        values: dict[int, Vector] = {}

        def value_of(index: int) -> Vector:
            if index in values:
                return values[index]
            op, _, constant, row, _ = self._instructions[index]
            if op == ca.OP_CONST:
                return rows.body.vector(constant)
            return rows.load(row if op == ca.OP_INPUT else self._stored_in[index][0])

        is_sound = self._soundness(rows, span.start // _PART_LENGTH)
        for index in span:
            instruction = self._instructions[index]
            if instruction.op not in _LEAVES:
                operands = [value_of(operand) for operand in instruction.operands]
                values[index] = self._apply(index, operands, rows.body, is_sound)
            for row in self._stored_in.get(index, ()):
                rows.store(row, value_of(index))

    def _soundness(self, rows: "_Rows", part: int) -> Truths | None:
        """The lanes in which no row that the listing reads is NaN or has run away, if this part needs them."""
        if part not in self._extreme_parts:
            return None
        if part != self._extreme_parts[0]:
            return rows.load(self._soundness_row) > 0.0
        read = {instruction.row for instruction in self._instructions if instruction.op == ca.OP_INPUT}
        is_sound = reduce(and_, (abs(rows.load(row)) < RUNAWAY for row in sorted(read)))
        if len(self._extreme_parts) > 1:
            rows.store(self._soundness_row, is_sound.choose(1.0, 0.0))
        return is_sound

    def _apply(self, index: int, operands: list[Vector], body: Body, is_sound: Truths | None) -> Vector:
        op, sources, _, row, table = self._instructions[index]
        if table is not None:
            return look_up(table, operands)[row]
        may_round_otherwise = index not in self._precision.exact
        body.may_fuse = may_round_otherwise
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
            if is_sound is None or index in self._behind_failure:
                return operations.extreme(op, left, right, None)
            is_sound = reduce(and_, (~value.is_nan() for value in lookups), is_sound)
            return operations.extreme(op, left, right, is_sound)
        raise Unsupported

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

    def load(self, row: int) -> Vector:
        """No part reads a row before it writes it, so one load of a row serves the whole part."""
        return Vector(self.body, self.body.value(f"load {self.body.module.doubles}, {self._address(row)}"))

    def store(self, row: int, value: Vector) -> None:
        self.body.lines.append(f"store {self.body.module.doubles} {value.name}, {self._address(row)}")

    def fill(self, constants: dict[int, float]) -> None:
        """Give each of these rows its constant."""
        module = self.body.module

        def spread(number: str) -> str:
            first = self.body.value(f"insertelement {module.doubles} poison, double {number}, i32 0")
            lanes = f"<{module.width} x i32> zeroinitializer"
            return self.body.value(
                f"shufflevector {module.doubles} {first}, {module.doubles} poison, {lanes}"
            )

        self._store_in_loop("fill", constants, spread)

    def copy(self, sources: dict[int, int]) -> None:
        """Give each of these rows the values of its source."""

        def load(source: str) -> str:
            return self.body.value(f"load {self.body.module.doubles}, {self._computed_address(source)}")

        self._store_in_loop("copy", sources, load)

    def _store_in_loop(self, label: str, table: Mapping[int, float], vector: Callable[[str], str]) -> None:
        """Store in each row of `table` the `vector` that its number gives. Both are names of values."""
        if not table:
            return
        body = self.body
        module = body.module
        array = module.constants(np.array(list(table.items()), dtype=float).ravel())
        body.lines.append(f"br label %{label}.start")
        body.start_block(f"{label}.start")
        body.lines.append(f"br label %{label}")
        body.start_block(label)
        turn = body.value(f"phi i64 [0, %{label}.start], [%{label}.next, %{label}]")
        places = [
            body.value(f"getelementptr [2 x double], ptr @{array}, i64 {turn}, i64 {i}") for i in (0, 1)
        ]
        row, number = (body.value(f"load double, ptr {place}") for place in places)
        body.lines.append(f"store {module.doubles} {vector(number)}, {self._computed_address(row)}")
        body.lines.append(f"%{label}.next = add i64 {turn}, 1")
        is_done = body.value(f"icmp eq i64 %{label}.next, {len(table)}")
        body.lines.append(f"br i1 {is_done}, label %{label}.end, label %{label}")
        body.start_block(f"{label}.end")

    def _computed_address(self, row: str) -> str:
        """`row` names a double that is known only at run time."""
        whole = self.body.value(f"fptosi double {row} to i64")
        pointer = self.body.value(f"getelementptr [{self._stride} x double], ptr %lanes, i64 {whole}")
        return f"ptr {pointer}, align 8"

    def _address(self, row: int) -> str:
        pointer = self.body.value(f"getelementptr double, ptr %lanes, i64 {row * self._stride}")
        return f"ptr {pointer}, align 8"
