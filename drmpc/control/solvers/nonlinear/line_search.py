"""A filter line search: a step must lower the cost or the infeasibility, and not return to a worse place."""

from typing import Protocol

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.iterate import Hessian, Iterate, Step

_SHORTEST = 1e-4
_NEGLIGIBLE = 1e-6  # A relative step that round-off would judge at random.
_NEAR, _FAR = 1e-2, 0.1  # Relative infeasibilities.


class Subproblem(Protocol):
    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step: ...

    def costate(self, iterate: Iterate, step: Step) -> Array: ...

    def infeasibility(self, iterate: Iterate, scale: Array) -> tuple[float, float]: ...


class LineSearch:
    def __init__(self, subproblem: Subproblem) -> None:
        self.subproblem = subproblem
        self.filter: list[tuple[float, float]] = []  # Infeasibility and cost.

    def run(self, start: Iterate, step: Step, moves: Array) -> tuple[Iterate, float]:
        """The new iterate and the share of the step taken, which may be 0.

        `moves` is each input's largest.
        """
        trusted = start.task.stages.matrices is not None or (moves / start.input_size).max() < _NEGLIGIBLE
        accepts, length = self._restores if step.remaining else self._improves, 1.0
        while length >= _SHORTEST:
            trial = start.moved(step.change if length == 1 else length * step.change)
            if trial.is_finite and (trusted or accepts(start, trial, step, length)):
                return trial, length
            length *= 0.5 if length > 0.2 else 0.25
        return start, 0.0

    def _restores(self, start: Iterate, trial: Iterate, step: Step, length: float) -> bool:
        """Whether an elastic step gives a fair part of what it promised."""
        measure = self.subproblem.infeasibility
        self.filter.clear()
        gap, violation = measure(start, start.scale)
        gap_after = measure(trial, np.maximum(start.scale, trial.scale))[0]
        if step.remaining > violation and gap_after <= (1 - 0.2 * length) * gap:
            return True  # The gaps hide a violation, which can only grow as they close.
        expected = (1 - length) * (gap + violation) + length * step.remaining
        leeway = 0.9 * length * max(gap + violation - step.remaining, gap, 0.01 * step.remaining)
        return gap_after + measure(trial, start.scale)[1] <= expected + leeway

    def _improves(self, start: Iterate, trial: Iterate, step: Step, length: float) -> bool:
        scale, promised = np.maximum(start.scale, trial.scale), length * abs(step.curvature)
        before, after = (sum(self.subproblem.infeasibility(point, scale)) for point in (start, trial))
        if after > max(_FAR, (1 - 0.01 * length) * before):
            return False
        cheaper = trial.cost <= start.cost - 1e-4 * promised + 1e-14 * abs(start.cost)
        if not cheaper and not (before > 1e-11 and after <= (1 - 0.1 * length) * before):
            # Near a solution, curvature can make a good step look worse on both counts, but not in the
            # Lagrangian.
            costate = self.subproblem.costate(start, step)
            gain = start.lagrangian(step, costate) - trial.lagrangian(step, costate)
            if after > _NEAR or not gain >= 0.1 * promised:
                return False
        if any(trial.cost > cost and after > earlier for earlier, cost in self.filter):
            return False
        if not cheaper:
            self.filter.append((before, start.cost))
        return True
