"""A filter line search: a step must lower the cost or the infeasibility, and not return to a worse place."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.iterate import Iterate, Step
from drmpc.control.solvers.nonlinear.subproblem import Merit

_SHORTEST = 1e-4
_HALVE_ABOVE = 0.2  # A shorter step that fails is quartered, to give up sooner.
_NEGLIGIBLE = 1e-6  # A relative step that round-off would judge at random.
_COST_ROUND_OFF = 1e-14

# Relative infeasibilities.
_FEASIBLE = 1e-11  # Under this, a smaller one is no progress.
_NEAR = 1e-2  # Under this, the Lagrangian may judge a step.
_FAR = 0.1  # Over this, it must fall, whatever the cost does.

# The share of its promise that a step must keep.
_KEPT_OF_COST = 1e-4
_KEPT_OF_LAGRANGIAN = 0.1
_KEPT_OF_INFEASIBILITY = 0.1
_KEPT_WHEN_FAR = 0.01
_KEPT_OF_GAP = 0.2

_ELASTIC_LEEWAY = 0.9  # The share of its promise that an elastic step may miss.
_LEAST_PROMISE = 0.01  # A share of the infeasibility that remains.


class LineSearch:
    """The search of one SQP run, with the filter that it has built so far."""

    def __init__(self, subproblem: Merit) -> None:
        self.subproblem = subproblem
        self.filter: list[tuple[float, float]] = []  # Infeasibility and cost.

    def run(self, start: Iterate, step: Step, moves: Array, *, is_trusted: bool) -> tuple[Iterate, float]:
        """The new iterate and the share of the step taken, which may be 0. `moves` is each input's largest.

        A step `is_trusted` if its QP was the problem itself.
        """
        is_trusted = is_trusted or (moves / start.input_size).max() < _NEGLIGIBLE
        accepts = self._restores if step.remaining else self._improves
        length = 1.0
        while length >= _SHORTEST:
            trial = start.moved(step.change if length == 1 else length * step.change)
            if trial.is_finite and (is_trusted or accepts(start, trial, step, length)):
                return trial, length
            length /= 2 if length > _HALVE_ABOVE else 4
        return start, 0.0

    def _restores(self, start: Iterate, trial: Iterate, step: Step, length: float) -> bool:
        """Whether an elastic step gives a fair part of what it promised."""
        infeasibility = self.subproblem.infeasibility
        self.filter.clear()
        gap, violation = infeasibility(start, start.scale)
        gap_after, _ = infeasibility(trial, np.maximum(start.scale, trial.scale))
        if step.remaining > violation and gap_after <= (1 - _KEPT_OF_GAP * length) * gap:
            return True  # The gaps hide a violation, which can only grow as they close.
        _, violation_after = infeasibility(trial, start.scale)
        expected = (1 - length) * (gap + violation) + length * step.remaining
        promised = max(gap + violation - step.remaining, gap, _LEAST_PROMISE * step.remaining)
        return gap_after + violation_after <= expected + _ELASTIC_LEEWAY * length * promised

    def _improves(self, start: Iterate, trial: Iterate, step: Step, length: float) -> bool:
        """Whether the filter accepts an ordinary step. One that is no cheaper adds its start to the filter."""
        scale = np.maximum(start.scale, trial.scale)
        before = sum(self.subproblem.infeasibility(start, scale))
        after = sum(self.subproblem.infeasibility(trial, scale))
        if after > max(_FAR, (1 - _KEPT_WHEN_FAR * length) * before):
            return False
        promised = length * abs(step.curvature)
        is_cheaper = trial.cost <= start.cost - _KEPT_OF_COST * promised + _COST_ROUND_OFF * abs(start.cost)
        is_closer = before > _FEASIBLE and after <= (1 - _KEPT_OF_INFEASIBILITY * length) * before
        if not is_cheaper and not is_closer:
            # Near a solution, curvature can make a good step look worse on both counts, but not in the Lagrangian.
            if after > _NEAR:
                return False
            costate = self.subproblem.costate(start, step)
            gain = start.lagrangian(step, costate) - trial.lagrangian(step, costate)
            if not gain >= _KEPT_OF_LAGRANGIAN * promised:
                return False
        if any(trial.cost > cost and after > earlier for earlier, cost in self.filter):
            return False
        if not is_cheaper:
            self.filter.append((before, start.cost))
        return True
