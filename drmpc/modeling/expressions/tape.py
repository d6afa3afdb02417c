"""Batched evaluation of CasADi expressions, with loops whose length is chosen at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions._casadi_engine import CasadiEngine
from drmpc.modeling.expressions._segments import Segment, unrolled
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.native.engine import NativeEngine
from drmpc.modeling.expressions.native.scan import PER_SAMPLE, Routine
from drmpc.modeling.expressions.native.tables import Unsupported
from drmpc.modeling.read_only import read_only

SUBSTEPS = 0  # As a loop's count: as many turns as the caller asks for.
# Each column of a Jacobian adds about a loop's own length to its code. Longer code than this takes seconds to compile,
# so the loops then run several times, each for a few columns.
_LONGEST_SENSITIVITIES = 12_000  # In instructions
_LEAST_COLUMNS = 3  # Each pass computes the loops' own values again.
_NO_STEPS = np.empty((1, 0))
_NO_BOTH = read_only(np.empty((1, 0, 0)))


@dataclass(frozen=True)
class _Loop:
    """`symbols` begin at `start` and become `update`, `count` times. The first `varying` have derivatives."""

    symbols: ca.SX
    start: ca.SX
    update: ca.SX
    count: int
    varying: int


@dataclass(frozen=True)
class _Passes:
    """The `loops` run once for each group of a Jacobian's columns.

    `columns` is its product with `seeds`, which are the next columns of the identity in each pass. The groups are
    kept side by side in the symbols `jacobian`.
    """

    loops: slice
    seeds: ca.SX
    columns: ca.SX
    jacobian: ca.SX


class Program:
    """The loops that expressions depend on.

    `fraction` is the share of a time step that one substep covers.
    """

    def __init__(self) -> None:
        self.fraction = ca.SX.sym("fraction")
        self.loops: list[_Loop] = []
        self.passes: _Passes | None = None

    def loop(self, start: ca.SX, update: Callable[[ca.SX], ca.SX], count: int, *, constant: int = 0) -> ca.SX:
        """Symbols for the value after `count` updates. Its last `constant` entries have no derivative."""
        symbols = ca.SX.sym("loop", start.numel())
        self.loops.append(_Loop(symbols, start, update(symbols), count, start.numel() - constant))
        return symbols

    def jacobian(self, expression: ca.SX, variables: ca.SX) -> ca.SX:
        """The Jacobian through the loops, which from now on carry their sensitivities too. Call it once."""
        size = variables.numel()
        varying = [index for index, loop in enumerate(self.loops) if loop.varying]
        length = sum(ca.n_nodes(self.loops[index].update) for index in varying)
        width = max(_LONGEST_SENSITIVITIES // max(length, 1), _LEAST_COLUMNS)
        if not varying or width >= size:
            jacobian = self._product(expression, variables, ca.SX.eye(size))
            self.loops = [_peeled(loop) if loop.count == SUBSTEPS else loop for loop in self.loops]
            return jacobian
        seeds = ca.SX.sym("seeds", size, width)
        columns = self._product(expression, variables, seeds)
        jacobian = ca.SX.sym("jacobian", expression.numel(), size + -size % width)
        self.passes = _Passes(slice(varying[0], len(self.loops)), seeds, columns, jacobian)
        return jacobian[:, :size]

    def _product(self, expression: ca.SX, variables: ca.SX, seeds: ca.SX) -> ca.SX:
        """The Jacobian times `seeds` in forward mode. Each loop's symbols join the variables, with their own seeds."""
        for index, loop in enumerate(self.loops):
            varying = loop.varying
            if not varying:
                continue
            start = ca.jacobian(loop.start[:varying], variables) @ seeds
            own = loop.symbols[:varying]
            pattern = _reached(loop.update[:varying], variables, seeds.sparsity(), own, start.sparsity())
            tangent = ca.SX.sym("tangent", pattern)
            variables = ca.vertcat(variables, own)
            seeds = ca.vertcat(seeds, tangent)
            update = ca.jtimes(loop.update[:varying], variables, seeds)
            self.loops[index] = replace(
                loop,
                symbols=ca.vertcat(loop.symbols, nonzeros(tangent)),
                start=ca.vertcat(loop.start, nonzeros(ca.project(start, pattern))),
                update=ca.vertcat(loop.update, nonzeros(ca.project(update, pattern))),
            )
        return ca.jacobian(expression, variables) @ seeds


def _peeled(loop: _Loop) -> _Loop:
    """The loop with its first turn as its start. Most sensitivities begin as 0 or 1, which makes that turn shorter."""
    return replace(loop, start=ca.substitute(loop.update, loop.symbols, loop.start), count=loop.count - 1)


def _reached(
    update: ca.SX, variables: ca.SX, seeds: ca.Sparsity, own: ca.SX, start: ca.Sparsity
) -> ca.Sparsity:
    """Where the sensitivities of a loop's `own` symbols can differ from 0, after any number of updates."""
    pattern = start + ca.mtimes(ca.jacobian_sparsity(update, variables), seeds)
    feedback = ca.jacobian_sparsity(update, own)
    while (wider := pattern + ca.mtimes(feedback, pattern)).nnz() > pattern.nnz():
        pattern = wider
    return pattern


def nonzeros(matrix: ca.SX) -> ca.SX:
    """They come as a column."""
    return ca.sparsity_cast(matrix, ca.Sparsity.dense(matrix.nnz(), 1))


class Tape:
    """`outputs` as a function of `inputs`, for many samples at once. The sample axis is last.

    Each call has its own working memory, so threads can share a tape. Its code works on 1 or 2 vector `registers`
    of samples side by side. Two give the same results, and are faster where operations wait for each other.
    """

    @symbolic
    def __init__(
        self, inputs: Sequence[ca.SX], outputs: ca.SX, program: Program | None = None, *, registers: int = 1
    ) -> None:
        self.sizes = [part.numel() for part in inputs]
        self.size = outputs.numel()
        total = sum(self.sizes)
        self._all_by_sample = np.column_stack([np.full(total, PER_SAMPLE), np.arange(total)])
        self.segments = _segments(inputs, outputs, program or Program())
        self._engine: NativeEngine | CasadiEngine
        try:
            self._engine = NativeEngine(self.segments, registers)
        except Unsupported:
            self._engine = CasadiEngine(self.segments, total)

    @property
    def routine(self) -> Routine | None:
        """Its machine code, for compiled loops, or None if it runs in CasADi. It is valid while the tape lives."""
        return self._engine.routine if isinstance(self._engine, NativeEngine) else None

    def __call__(self, *arguments: Array, substeps: int = 1) -> Array:
        """Each argument is (size,) or (size, n). The result is (output, n), or (output,) without samples."""
        out = self.evaluate(self.stack(*arguments), substeps)
        return out if any(argument.ndim == 2 for argument in arguments) else out[:, 0]

    def stack(self, *arguments: Array) -> Array:
        """The arguments in one (input, n) array."""
        counts = {argument.shape[1] for argument in arguments if argument.ndim == 2} - {1}
        if len(counts) > 1:
            raise ValueError(f"the arguments must have the same number of samples, got {sorted(counts)}")
        stacked = np.empty((len(self._all_by_sample), max(counts, default=1)))
        row = 0
        for argument, size in zip(arguments, self.sizes, strict=True):
            stacked[row : row + size] = argument if argument.ndim == 2 else argument[:, None]
            row += size
        return stacked

    def evaluate(self, stacked: Array, substeps: int = 1) -> Array:
        """The outputs for all inputs in one (input, n) array."""
        stacked = np.ascontiguousarray(stacked)
        out = np.empty((self.size, 1, stacked.shape[1]))
        self._engine.scan(substeps, self._all_by_sample, _NO_STEPS, stacked, _NO_BOTH, 0, False, out)
        return out[:, 0]

    def iterate(self, stacked: Array, turns: int) -> None:
        """Replace the first rows of `stacked`, a contiguous (input, n) array, by the outputs, `turns` times."""
        nothing = np.empty((0, turns, stacked.shape[1]))
        self._engine.scan(1, self._all_by_sample, _NO_STEPS, stacked, _NO_BOTH, self.size, False, nothing)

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
        """Run over the steps of `out`; see `native.scan.run`. `sources` has (kind, row) for each input."""
        # Draws are read-only, which is a type of its own to Numba. With no other, the scan compiles once.
        if per_both.flags.writeable:
            per_both = read_only(per_both)
        self._engine.scan(substeps, sources, per_step, per_sample, per_both, carried, guarded, out)

    @symbolic
    def function(self, substeps: int = 1) -> ca.Function:
        """The same map as one CasADi function, with its loops written out."""
        inputs = [ca.SX.sym("input", size) for size in self.sizes]
        return ca.Function("tape", inputs, [unrolled(self.segments, ca.vertcat(*inputs), substeps)])


def _segments(inputs: Sequence[ca.SX], outputs: ca.SX, program: Program) -> list[Segment]:
    """Two segments for each loop, its start and its update, and then one for the outputs."""
    passes = program.passes
    given = ca.vertcat(program.fraction, *inputs)
    of_loops = [loop.symbols for loop in program.loops]
    of_passes = [] if passes is None else [passes.seeds, passes.jacobian]
    memory = ca.veccat(given, *of_loops, *of_passes)

    def function(expression: ca.SX) -> ca.Function:
        return ca.Function("segment", [memory], [ca.densify(ca.vec(ca.SX(expression)))])

    segments = []
    row = given.numel()
    for loop in program.loops:
        segments.append(Segment(function(loop.start), row, turns=1))
        segments.append(Segment(function(loop.update), row, turns=loop.count))
        row += loop.symbols.numel()
    if passes is not None:
        repeated = slice(2 * passes.loops.start, 2 * passes.loops.stop)
        segments[repeated] = _in_passes(passes, segments[repeated], function, row)
    return [*segments, Segment(function(outputs), first_row=None, turns=1)]


def _in_passes(
    passes: _Passes, loops: list[Segment], function: Callable[[ca.SX], ca.Function], seeds_row: int
) -> list[Segment]:
    """For each group of columns: set the seeds, run the `loops`, and keep the columns. All passes share their code."""
    size, width = passes.seeds.shape
    seeding = function(ca.SX.eye(size)[:, :width])
    next_seeds = function(ca.vertcat(ca.SX(width, width), passes.seeds[:-width, :]))
    columns = function(passes.columns)
    first_row = seeds_row + passes.seeds.numel()
    segments = []
    for row in range(first_row, first_row + passes.jacobian.numel(), passes.columns.numel()):
        segments += [Segment(seeding, seeds_row, turns=1), *loops, Segment(columns, row, turns=1)]
        seeding = next_seeds
    return segments
