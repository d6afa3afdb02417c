"""The time and iterations that one call of `plan` may take."""

import math
import time
from dataclasses import dataclass

RAN_OUT = "the budget ran out before the optimum"
_LEAST_SECONDS = 1e-6  # Solvers refuse a time limit of 0, or take it for none.


@dataclass(slots=True)
class Budget:
    """A meter that all solves of one call share.

    Attributes:
        deadline: When the time is up, by `time.perf_counter`.
        iterations: The most iterations.
        used: The iterations so far. Each solver adds its own.
    """

    deadline: float = math.inf
    iterations: float = math.inf
    used: int = 0

    @property
    def limited(self) -> bool:
        return self.deadline < math.inf or self.iterations < math.inf

    def allows(self, iterations: int = 1, seconds_each: float = 0.0) -> bool:
        """Whether this many more iterations fit."""
        in_time = time.perf_counter() + iterations * seconds_each < self.deadline
        return in_time and self.used + iterations <= self.iterations

    def seconds_left(self) -> float:
        """As another solver's time limit."""
        return max(self.deadline - time.perf_counter(), _LEAST_SECONDS)

    def at_most(self, iterations: int) -> "Budget":
        """A new meter for no more than so many of the iterations that are left."""
        return Budget(self.deadline, min(self.iterations, self.used + iterations), self.used)

    def half(self) -> "Budget":
        """A new meter for half of what is left, with iterations rounded up."""
        deadline = (time.perf_counter() + self.deadline) / 2
        return Budget(deadline, (self.used + self.iterations + 1) / 2, self.used)
