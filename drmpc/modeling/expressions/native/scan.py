"""Runs a tape's machine code over steps and blocks of samples. Compiled once, whatever the model."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from numpy import uintp

from drmpc._shared.jit import helper_inline, jit, jit_inline
from drmpc._shared.lanes import LANES, load, store
from drmpc._shared.types import Array, Indices

# Where an input comes from: one value per step, one per sample, or one per step and sample.
PER_STEP, PER_SAMPLE, PER_BOTH = range(3)
# The columns of `Routine.segments`. Turns are as in `Segment`, and the row 0 stands for the tape's outputs.
FIRST_PART, END_PART, TURNS, FIRST_ROW, RESULTS = range(5)

DOUBLE_BYTES = 8
LINE_DOUBLES = 8  # Of a cache line. Vector loads that straddle two take twice as long.
_PART = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Routine(NamedTuple):
    """A compiled tape, as compiled loops take it.

    Attributes:
        addresses: Those of its parts.
        segments: One row for each; see the columns above.
        first_result: The row of the working memory at which each segment's results start.
        rows: All rows of that memory. The last one is each sample's health.
        block: The samples in a row.
        stride: The doubles from one row to the next.
        width: The samples that a part takes at once. It divides `block`.
    """

    addresses: Indices
    segments: Indices
    first_result: int
    rows: int
    block: int
    stride: int
    width: int


def _call_part(address: int, lanes: int) -> None:
    """Call `void part(double *lanes)`. This form serves where Numba is switched off."""
    _PART(int(address))(int(lanes))


@intrinsic
def _call_address(context: object, address: types.Type, lanes: types.Type) -> object:
    def generate(context: object, builder: ir.IRBuilder, signature: object, values: list[ir.Value]) -> None:
        pointer = ir.FunctionType(ir.VoidType(), [ir.IntType(64)]).as_pointer()
        builder.call(builder.inttoptr(values[0], pointer), values[1:])

    return types.void(types.int64, types.int64), generate


@overload(_call_part)
def _compiled_call_part(address, lanes) -> Callable[..., None]:  # type: ignore[no-untyped-def]
    return lambda address, lanes: _call_address(address, lanes)


@jit_inline
def _working_memory(routine: Routine) -> Array:
    size = routine.rows * routine.stride
    unaligned = np.empty(size + LINE_DOUBLES)
    start = LINE_DOUBLES - np.int64(unaligned.ctypes.data) // DOUBLE_BYTES % LINE_DOUBLES
    return unaligned[start : start + size].reshape(routine.rows, routine.stride)


@helper_inline
def _copy_rows(work: Array, source: int, target: int, rows: int, count: uintp) -> None:
    for row in range(rows):
        for i in range(0, np.int64(count), LANES):  # Each row has a spare vector.
            store(work, (target + row, i), load(work, (source + row, i)))


@helper_inline
def run_segments(routine: Routine, work: Array, substeps: int, count: uintp) -> None:
    segments = routine.segments
    start = int(np.int64(work.ctypes.data))
    for segment in range(len(segments)):
        turns = segments[segment, TURNS]
        for _ in range(turns if turns > 0 else substeps + turns):
            for part in range(segments[segment, FIRST_PART], segments[segment, END_PART]):
                for lane in range(0, np.int64(count), routine.width):
                    _call_part(routine.addresses[part], start + lane * DOUBLE_BYTES)
            if segments[segment, FIRST_ROW]:
                _copy_rows(
                    work,
                    routine.first_result,
                    segments[segment, FIRST_ROW],
                    segments[segment, RESULTS],
                    count,
                )


@jit
def run(
    routine: Routine,
    substeps: int,
    sources: Indices,
    per_step: Array,
    per_sample: Array,
    per_both: Array,
    carried: int,
    guarded: bool,
    out: Array,
) -> None:
    """Fill `out` (result, step, sample) with the last results of the tape.

    Row 0 of the working memory holds a substep's share of a step, and the inputs follow. The first `carried`
    results of a step are the first inputs of the next, and replace their `per_sample` source. If `guarded`, a
    sample stores +inf from its first result that is not finite.

    The loops over `i` vectorise. Their indices are unsigned, which spares Numba's test for negative ones.
    """
    work = _working_memory(routine)
    health = uintp(routine.rows - 1)
    results = routine.segments[-1, RESULTS]
    skipped = results - out.shape[0]
    for start in range(0, out.shape[2], routine.block):
        size = min(routine.block, out.shape[2] - start)
        n = uintp(size)
        padded = uintp(size + -size % routine.width)
        first = uintp(start)
        for i in range(padded):
            work[0, i] = 1 / substeps
            work[health, i] = 0.0
        for step in range(out.shape[1]):
            # Load the inputs. Those by sample stay in their rows from the first step on.
            for index in range(len(sources)):
                kind = sources[index, 0]
                row = uintp(sources[index, 1])
                t = uintp(index + 1)
                if kind == PER_STEP:
                    value = per_step[step, row]
                    for i in range(n):
                        work[t, i] = value
                elif kind == PER_BOTH:
                    for i in range(n):
                        work[t, i] = per_both[step, row, first + i]
                elif step == 0:
                    for i in range(n):
                        work[t, i] = per_sample[row, first + i]
                # Whatever lay in the spare lanes could be slow to compute with.
                value = work[t, 0]
                for i in range(n, padded):
                    work[t, i] = value

            run_segments(routine, work, substeps, padded)

            # 0 × a result is 0 unless the result is not finite, and then the health stays NaN.
            for index in range(results if guarded else 0):
                a = uintp(routine.first_result + index)
                for i in range(n):
                    work[health, i] += 0.0 * work[a, i]
            for index in range(skipped, results):
                a = uintp(routine.first_result + index)
                row = uintp(index - skipped)
                for i in range(n):
                    value = work[a, i]
                    out[row, step, first + i] = value if work[health, i] == 0.0 else np.inf
            _copy_rows(work, routine.first_result, 1, carried, n)
        for index in range(carried):
            for i in range(n):
                per_sample[uintp(index), first + i] = work[uintp(index + 1), i]
