"""Batched evaluation of CasADi expressions, with loops whose length is chosen at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions import _interpreter as ops
from drmpc.modeling.expressions._assembler import Line, Unsupported, assemble
from drmpc.modeling.expressions._interpreter import PER_BOTH, PER_SAMPLE, PER_STEP

SUBSTEPS = 0  # As a loop's count: as many turns as the caller asks for.
_CACHE_DOUBLES = 5_000  # A block's working memory should fit the first-level cache.
_MAP_BLOCK = 256
_NO_STEPS, _NO_BOTH = np.empty((1, 0)), np.empty((1, 0, 0))


@dataclass(frozen=True)
class _Loop:
    symbols: ca.SX
    start: ca.SX
    update: ca.SX
    count: int
    varying: int


class Program:
    """The loops that expressions depend on.

    `fraction` is the share of a time step that one substep covers.
    """

    def __init__(self) -> None:
        self.fraction = ca.SX.sym("fraction")
        self.loops: list[_Loop] = []

    def loop(self, start: ca.SX, update: Callable[[ca.SX], ca.SX], count: int, *, constant: int = 0) -> ca.SX:
        """Symbols for the value after `count` updates. Its last `constant` entries have no derivative."""
        symbols = ca.SX.sym("loop", start.numel())
        self.loops.append(_Loop(symbols, start, update(symbols), count, start.numel() - constant))
        return symbols

    def jacobian(self, expression: ca.SX, variables: ca.SX) -> ca.SX:
        """The Jacobian through the loops, which from now on carry their sensitivities too. Call it once."""
        size = variables.numel()
        seeds = ca.SX.eye(size)
        for index, loop in enumerate(self.loops):
            if varying := loop.varying:
                start = ca.jacobian(loop.start[:varying], variables) @ seeds
                tangent = ca.SX.sym("tangent", varying, size)
                variables, seeds = ca.vertcat(variables, loop.symbols[:varying]), ca.vertcat(seeds, tangent)
                self.loops[index] = replace(
                    loop,
                    symbols=ca.veccat(loop.symbols, tangent),
                    start=ca.veccat(loop.start, start),
                    update=ca.veccat(loop.update, ca.jtimes(loop.update[:varying], variables, seeds)),
                )
        return ca.jacobian(expression, variables) @ seeds


class Tape:
    """`outputs` as a function of `inputs`, for many samples at once. The sample axis is last."""

    def __init__(self, inputs: Sequence[ca.SX], outputs: ca.SX, program: Program | None = None) -> None:
        program = program or Program()
        self.sizes = [part.numel() for part in inputs]
        self.size = outputs.numel()
        memory = ca.vertcat(program.fraction, *inputs, *(loop.symbols for loop in program.loops))

        def function(expression: ca.SX) -> ca.Function:
            return ca.Function("segment", [memory], [ca.densify(ca.vec(ca.SX(expression)))])

        # A segment is (function of the memory, first row that it overwrites, turns).
        self._segments: list[tuple[ca.Function, int | None, int]] = []
        row = 1 + sum(self.sizes)
        for loop in program.loops:
            self._segments += [(function(loop.start), row, 1), (function(loop.update), row, loop.count)]
            row += loop.symbols.numel()
        self._segments.append((function(outputs), None, 1))
        self._fixed = row
        self._plain = np.column_stack([np.full(sum(self.sizes), PER_SAMPLE), np.arange(sum(self.sizes))])
        self._mapped: dict[tuple[int, int], ca.Function] = {}
        self._code: tuple[Indices, Array, Indices, Indices] | None
        try:
            self._assemble()
        except Unsupported:
            self._code = None

    def _assemble(self) -> None:
        lines: list[tuple[int, Line]] = []
        segments, self._rows = [], 0
        for function, first, turns in self._segments:
            code, results, rows = assemble(function, self._fixed)
            if first is not None:
                code += [(first + i, Line(ops.SCALE_SHIFT, row, 0, 0)) for i, row in enumerate(results)]
            segments.append((len(lines), len(lines) + len(code), turns))
            lines += code
            self._rows = max(self._rows, rows + 1)
        table = np.array(
            [(line.op, target, line.a, line.b, line.c) for target, line in lines], dtype=np.int64
        )
        table = table.reshape(-1, 5)
        shifted = np.flatnonzero(table[:, 0] == ops.SCALE_SHIFT)
        table[shifted, 4] = len(lines) + shifted
        constants = np.array([line.k for _, line in lines] + [line.shift for _, line in lines], dtype=float)
        self._code = (table, constants, np.array(segments, dtype=np.int64), np.array(results, dtype=np.int64))
        self._block = int(np.clip(_CACHE_DOUBLES // self._rows // 32 * 32, 96, 256))

    def __call__(self, *arguments: Array, substeps: int = 1) -> Array:
        """Each argument is (size,) or (size, n). The result is (output, n), or (output,) without samples."""
        out = self.evaluate(self.stack(*arguments), substeps)
        return out if any(argument.ndim == 2 for argument in arguments) else out[:, 0]

    def stack(self, *arguments: Array) -> Array:
        """The arguments in one (input, n) array."""
        counts = {argument.shape[1] for argument in arguments if argument.ndim == 2} - {1}
        if len(counts) > 1:
            raise ValueError(f"the arguments must have the same number of samples, got {sorted(counts)}")
        stacked = np.empty((len(self._plain), max(counts, default=1)))
        row = 0
        for argument, size in zip(arguments, self.sizes, strict=True):
            stacked[row : row + size] = argument if argument.ndim == 2 else argument[:, None]
            row += size
        return stacked

    def evaluate(self, stacked: Array, substeps: int = 1) -> Array:
        """The outputs for all inputs in one contiguous (input, n) array."""
        out = np.empty((self.size, 1, stacked.shape[1]))
        self.scan(self._plain, _NO_STEPS, stacked, _NO_BOTH, out, substeps=substeps)
        return out[:, 0]

    def scan(
        self,
        sources: Indices,
        per_step: Array,
        per_sample: Array,
        per_both: Array,
        out: Array,
        *,
        substeps: int = 1,
        carried: int = 0,
        guarded: bool = False,
    ) -> None:
        """Run over the steps of `out`; see `_interpreter.run`. `sources` has (kind, row) for each input."""
        data = (sources, per_step, per_sample, per_both, carried, guarded, out)
        if self._code is None:
            self._scan_in_casadi(substeps, *data)
        elif out.size or carried:
            block = min(self._block, -(-out.shape[2] // 8) * 8)
            spare = np.empty(self._rows * block + 8)
            start = -spare.ctypes.data % 64 // 8  # Vector loads that straddle cache lines take twice as long.
            work = spare[start : start + self._rows * block].reshape(-1, block)
            code, constants, segments, results = self._code
            ops.run(code, constants, segments, results, work, substeps, 1 / substeps, *data)

    def function(self, substeps: int = 1) -> ca.Function:
        """The same map as one CasADi function, with its loops written out."""
        inputs = [ca.SX.sym("input", size) for size in self.sizes]
        memory = ca.vertcat(1 / substeps, *inputs, ca.SX.zeros(self._fixed - 1 - sum(self.sizes)))
        for function, first, turns in self._segments[:-1]:
            assert first is not None
            for _ in range(turns or substeps):
                memory[first : first + function.numel_out(0)] = function(memory)
        return ca.Function("tape", inputs, [ca.densify(self._segments[-1][0](memory))])

    def _evaluate_in_casadi(self, stacked: Array, substeps: int) -> Array:
        count = stacked.shape[1]
        block = min(_MAP_BLOCK, 1 << (count - 1).bit_length())
        key = (substeps, block)
        if key not in self._mapped:
            flat = ca.SX.sym("flat", len(stacked))
            parts = ca.vertsplit(flat, np.cumsum([0, *self.sizes]).tolist())
            single = ca.Function("single", [flat], [ca.densify(self.function(substeps)(*parts))])
            self._mapped[key] = single.map(block)
        given = np.pad(stacked, ((0, 0), (0, -count % block)), mode="edge").T.copy()
        out = np.empty((len(given), self.size))
        buffer, trigger = self._mapped[key].buffer()
        for start in range(0, count, block):
            buffer.set_arg(0, given[start : start + block].data)
            buffer.set_res(0, out[start : start + block].data)
            trigger()
        return out[:count].T

    def _scan_in_casadi(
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
        stacked = np.empty((len(sources), out.shape[2]))
        lost = np.zeros(out.shape[2], dtype=bool)
        for step in range(out.shape[1] if out.shape[2] and self.size else 0):
            origin = {PER_STEP: per_step, PER_BOTH: per_both}
            for index, (kind, row) in enumerate(sources):
                stacked[index] = per_sample[row] if kind == PER_SAMPLE else origin[kind][step, row]
            results = self._evaluate_in_casadi(stacked, substeps)
            if guarded:
                lost |= ~np.isfinite(results).all(axis=0)
            out[:, step] = np.where(lost, np.inf, results[self.size - len(out) :])
            per_sample[:carried] = results[:carried]
