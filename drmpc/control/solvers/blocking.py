"""Move blocks as the solvers need them: one decision for each block and input.

With a gain K, the decision v of a block gives each of its steps the input

    u = v + K (x - mean x)    in a block of several steps, where v is the planned input that is held
    u = v + K x               in a block of one step

Both are the same policy. The second form stabilises the mean too, which keeps the QP of an unstable plant well
conditioned, and it couples no scenarios.
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling import ControlProblem


class Blocking:
    """The blocks of one problem. Its arrays go to compiled loops, and must not be written to.

    Attributes:
        of_step: (H,), the block that each step is in.
        starts: (block,), each block's first step.
        first_of_step: (H,), that of the block that each step is in.
        is_held: (H,), the steps of blocks that have more than one.
        continues: (H + 1,), the steps that take over the input of the one before.
        holds: Whether any step does.
        decisions: The number of blocks times that of inputs.
    """

    def __init__(self, problem: ControlProblem) -> None:
        lengths = np.array(problem.blocks)
        self.of_step = problem.block_of_step.copy()
        self.starts = np.cumsum(lengths) - lengths
        self.first_of_step = self.starts[self.of_step]
        self.is_held = lengths[self.of_step] > 1
        self.continues = np.append(self.first_of_step < np.arange(problem.horizon), False)
        self.holds = len(self.starts) < problem.horizon
        self.decisions = len(self.starts) * problem.model.nu

    def held(self, inputs: Array) -> Array:
        """A new (H, nu) array, in which each step has the first of its block's `inputs`."""
        return inputs.take(self.first_of_step, axis=0)

    def on_mean(self, gains: Array) -> Array:
        """The part of the `gains` (H, nu, state) that acts on the scenarios' mean: none where it is held."""
        return np.where(self.is_held[:, None, None], 0.0, gains) if self.holds else gains
