"""The two ways to run a tape: on the interpreter, or in CasADi if the interpreter lacks an operation."""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions import _interpreter as ops
from drmpc.modeling.expressions._assembler import Line, assemble
from drmpc.modeling.expressions._guards import with_guards
from drmpc.modeling.expressions._instructions import feeding_edges, read
from drmpc.modeling.expressions.compiled import Compiled

_DOUBLE_BYTES = 8
_LINE_BYTES = 64  # Of a cache line. Vector loads that straddle two take twice as long.
_LINE_DOUBLES = _LINE_BYTES // _DOUBLE_BYTES
_CACHE_DOUBLES = 5_000  # A block's working memory should fit the first-level cache.
_BLOCK_MULTIPLE = 32  # So that the vectorised loops have no remainder.
_SMALLEST_BLOCK = 96  # In samples. With fewer, decoding an instruction costs too much beside running it.
_LARGEST_BLOCK = 256
_FIRST_INPUT_ROW = 1


class Segment(NamedTuple):
    """A function of the memory, which is (the substep's fraction, the inputs, each loop's values)."""

    function: ca.Function
    first_row: int | None  # Where its result overwrites the memory. None for the tape's outputs.
    turns: int  # 0 stands for the number of substeps.


def unrolled(segments: list[Segment], inputs: ca.SX, substeps: int) -> ca.SX:
    """The outputs as expressions in `inputs`, with the loops written out."""
    *loops, outputs = segments
    loop_rows = outputs.function.numel_in(0) - 1 - inputs.numel()
    memory = ca.vertcat(1 / substeps, inputs, ca.SX.zeros(loop_rows))
    for function, first_row, turns in loops:
        assert first_row is not None
        for _ in range(turns or substeps):
            memory[first_row : first_row + function.numel_out(0)] = function(memory)
    return ca.densify(outputs.function(memory))


class InterpreterEngine:
    """Runs segments on the interpreter. Raises `Unsupported` if it lacks one of their operations."""

    def __init__(self, segments: list[Segment]) -> None:
        memory_rows = segments[0].function.numel_in(0)
        lines: list[tuple[int, Line]] = []
        spans = []
        self._rows = 0
        origins: dict[int, list[int]] = {}
        listings = [read(segment.function) for segment in segments]
        # A tape's first outputs are often the next state, and so the first inputs of its next call.
        first_rows = [segment.first_row or _FIRST_INPUT_ROW for segment in segments]
        feeding = feeding_edges(listings, first_rows)
        for listing, exact, (_, first_row, turns) in zip(listings, feeding, segments, strict=True):
            assembly = assemble(listing, exact, memory_rows)
            start = len(lines)
            origins |= {start + index: rows for index, rows in assembly.origins.items()}
            lines += assembly.lines
            if first_row is not None:
                copies = [Line(ops.SCALE_SHIFT, row, 0, 0) for row in assembly.result_rows]
                lines += enumerate(copies, start=first_row)
            spans.append((start, len(lines), turns))
            self._rows = max(self._rows, assembly.rows_used + 1)  # The last row is each sample's health.
        self._spans = np.array(spans, dtype=np.int64)
        self._results = np.array(assembly.result_rows, dtype=np.int64)

        self._constants = np.array([(line.k, line.m) for _, line in lines], float).reshape(-1, 2)
        table = [(line.op, target, line.a, line.b, line.c) for target, line in lines]
        self._code = np.array(table, dtype=np.int64).reshape(-1, 5)
        listed = [ops.END]  # No list starts at 0.
        for index, rows in origins.items():
            self._code[index, -1] = len(listed)
            listed += [*rows, ops.END]
        self._origins = np.array(listed, dtype=np.int64)

        fitting = _CACHE_DOUBLES // self._rows // _BLOCK_MULTIPLE * _BLOCK_MULTIPLE
        self._block = min(max(fitting, _SMALLEST_BLOCK), _LARGEST_BLOCK)

    def scan(
        self,
        substeps: int,
        sources: Indices,
        per_step: Array,
        per_sample: Array,
        per_both: Array,
        carried: int,
        guarded: bool,
        out: Array,
    ) -> None:
        """See `_interpreter.run`."""
        count = out.shape[2]
        if not count or (not out.size and not carried):
            return
        block = min(self._block, count + -count % _LINE_DOUBLES)
        size = self._rows * block
        unaligned = np.empty(size + _LINE_DOUBLES)
        start = -unaligned.ctypes.data % _LINE_BYTES // _DOUBLE_BYTES
        work = unaligned[start : start + size].reshape(-1, block)
        ops.run(
            self._code,
            self._constants,
            self._origins,
            self._spans,
            self._results,
            work,
            substeps,
            1 / substeps,
            sources,
            per_step,
            per_sample,
            per_both,
            carried,
            guarded,
            out,
        )


class CasadiEngine:
    """Runs segments in CasADi, which is slower but has lookup tables and calls of other functions."""

    def __init__(self, segments: list[Segment], input_size: int) -> None:
        self._segments = [segment._replace(function=with_guards(segment.function)) for segment in segments]
        self._input_size = input_size
        self._output_size = segments[-1].function.numel_out(0)
        self._mapped = Compiled()

    def scan(
        self,
        substeps: int,
        sources: Indices,
        per_step: Array,
        per_sample: Array,
        per_both: Array,
        carried: int,
        guarded: bool,
        out: Array,
    ) -> None:
        """As `_interpreter.run`."""
        stored, steps, count = out.shape
        if not count or not self._output_size:
            return
        by_step = {ops.PER_STEP: per_step, ops.PER_BOTH: per_both}
        stacked = np.empty((len(sources), count))
        lost = np.zeros(count, dtype=bool)
        for step in range(steps):
            for index, (kind, row) in enumerate(sources):
                stacked[index] = per_sample[row] if kind == ops.PER_SAMPLE else by_step[kind][step, row]
            results = self._evaluate(stacked, substeps)
            if guarded:
                lost |= ~np.isfinite(results).all(axis=0)
            out[:, step] = np.where(lost, np.inf, results[self._output_size - stored :])
            per_sample[:carried] = results[:carried]

    def _evaluate(self, stacked: Array, substeps: int) -> Array:
        count = stacked.shape[1]
        block = min(_LARGEST_BLOCK, 1 << (count - 1).bit_length())  # Powers of 2, so that few maps are built.
        mapped = self._mapped.get((substeps, block), lambda: self._map(substeps, block))
        given = np.pad(stacked, ((0, 0), (0, -count % block)), mode="edge").T.copy()
        out = np.empty((len(given), self._output_size))
        buffer, evaluate = mapped.buffer()  # This call's own memory.
        for start in range(0, count, block):
            buffer.set_arg(0, given[start : start + block].data)
            buffer.set_res(0, out[start : start + block].data)
            try:
                evaluate()
                has_failed = bool(buffer.ret())
            except RuntimeError:  # As from an integrator or a root finder that gives up
                has_failed = True
            if has_failed:
                samples = slice(start, min(start + block, count))
                out[samples] = self._evaluate_singly(stacked[:, samples], substeps).T
        return out[:count].T

    def _evaluate_singly(self, failed: Array, substeps: int) -> Array:
        """The results of a block in which a call failed, so that only the samples at fault are NaN."""
        if failed.shape[1] == 1:
            return np.full((self._output_size, 1), np.nan)
        return np.hstack([self._evaluate(sample[:, None], substeps) for sample in failed.T])

    def _map(self, substeps: int, block: int) -> ca.Function:
        inputs = ca.SX.sym("inputs", self._input_size)
        return ca.Function("single", [inputs], [unrolled(self._segments, inputs, substeps)]).map(block)
