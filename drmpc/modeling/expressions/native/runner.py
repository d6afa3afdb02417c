"""A tape for compiled callers. They put a block of samples into its working memory, and read the results there."""

from typing import Protocol

from numpy import uintp

from drmpc._shared.jit import jit_bare
from drmpc._shared.lanes import LANES, aligned_zeros, spread, store
from drmpc._shared.structs import Hook, Integers, IntegerTable, Matrix, Struct, bound
from drmpc._shared.types import Array
from drmpc.modeling.expressions.native.scan import Routine, run_segments

FIRST_INPUT = 1  # Its row of `work`.
_CASADI_BLOCK = 256


class _Tape(Protocol):
    sizes: list[int]
    size: int

    @property
    def routine(self) -> Routine | None: ...

    def evaluate(self, stacked: Array, substeps: int) -> Array: ...


class Runner(Struct):
    """Set `substeps`, fill `work` from `FIRST_INPUT` on, and `call(runner.run, samples)`, with at most `block`.

    Args:
        tape: What it runs. The outputs come to lie in `work` from `first_result` on.
    """

    run: Hook
    work: Matrix
    substeps: int
    block: int
    inputs: int
    first_result: int
    addresses: Integers
    segments: IntegerTable
    width: int

    def __init__(self, tape: "_Tape") -> None:
        super().__init__(inputs=sum(tape.sizes))
        self._tape = tape  # It keeps the machine code alive.
        routine = tape.routine
        if routine is None:
            self.block = _CASADI_BLOCK
            self.first_result = FIRST_INPUT + self.inputs
            self.work = aligned_zeros(self.first_result + tape.size, self.block + LANES)
            self.run = self._run_in_casadi
            return
        self.block = routine.block
        self.first_result = routine.first_result
        self.addresses = routine.addresses
        self.segments = routine.segments
        self.width = routine.width
        self.work = aligned_zeros(routine.rows, routine.stride)
        self.run = bound(_run_machine_code, self)

    def _run_in_casadi(self, samples: int) -> int:
        work = self.work[:, :samples]
        work[self.first_result :] = self._tape.evaluate(work[FIRST_INPUT : self.first_result], self.substeps)
        return 0


@jit_bare
def _run_machine_code(runner: Runner, samples: int) -> int:
    work = runner.work
    for lane in range(0, samples, LANES):
        store(work, (0, lane), spread(1 / runner.substeps))
    if samples % LANES:  # Whatever lay in the spare lanes could be slow to compute with.
        for row in range(FIRST_INPUT, FIRST_INPUT + runner.inputs):
            store(work, (row, samples), spread(work[row, 0]))
    run_segments(runner, work, runner.substeps, uintp(samples + -samples % runner.width))  # type: ignore[arg-type]
    return 0
