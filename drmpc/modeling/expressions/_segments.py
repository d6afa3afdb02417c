"""The pieces of a tape: CasADi functions that update one memory, some of them in loops."""

from typing import NamedTuple

import casadi as ca


class Segment(NamedTuple):
    """A function of the memory, which is (the substep's fraction, the inputs, each loop's values)."""

    function: ca.Function
    first_row: int | None  # Where its result overwrites the memory. None for the tape's outputs.
    turns: int  # 0 stands for the number of substeps, and -1 for one fewer.


def unrolled(segments: list[Segment], inputs: ca.SX, substeps: int) -> ca.SX:
    """The outputs as expressions in `inputs`, with the loops written out."""
    *loops, outputs = segments
    loop_rows = outputs.function.numel_in(0) - 1 - inputs.numel()
    memory = ca.vertcat(1 / substeps, inputs, ca.SX.zeros(loop_rows))
    for function, first_row, turns in loops:
        assert first_row is not None
        for _ in range(turns if turns > 0 else substeps + turns):
            memory[first_row : first_row + function.numel_out(0)] = function(memory)
    return ca.densify(outputs.function(memory))
