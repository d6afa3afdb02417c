"""Backs a controller off from its limits, one solve after another, within one time step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.types import Array
from drmpc.assurance.certifying import verdict
from drmpc.assurance.tightening.rules import BackoffRule, Trial
from drmpc.control import Plan
from drmpc.modeling import ControlProblem
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement

_CUSHION = 0.04  # Added to a back-off, in standard deviations, because the spread moves with the plan
_EXCESS = 0.2  # An active back-off that is this much too large is relaxed.


@dataclass(frozen=True)
class Tightness:
    """What one step passes to the next."""

    backoff: Array  # (row, H)
    memory: Any  # The rule's


class Tightener:
    """`solve(backoff, guess)` plans this step; `observe(plan)` gives its margins and rollout for the `rule`."""

    def __init__(
        self,
        solve: Callable[[Array, Plan | None], Plan],
        observe: Callable[[Plan], tuple[MarginTable, Any]],
        rule: BackoffRule,
        requirement: Requirement,
        start: Tightness | None,
        problem: ControlProblem,
    ) -> None:
        self.solve, self.observe, self.rule, self.requirement = solve, observe, rule, requirement
        if start is None or start.backoff.shape != problem.enforced.shape:
            start = Tightness(np.zeros(problem.enforced.shape), None)
        self.backoff, self.memory = start.backoff, start.memory
        self.plan = solve(self.backoff, None)
        if not self.plan.solved and self.backoff.any():
            self.backoff = np.zeros_like(self.backoff)
            self.plan = solve(self.backoff, None)
        self.cap = np.full(self.backoff.shape, np.inf)  # The most that was found to be feasible
        self.refusal = ""  # The solver's word on the first back-off that it could not meet

    @property
    def tightness(self) -> Tightness:
        return Tightness(self.backoff, self.memory)

    def run(self, caution: float, rounds: int) -> str:
        """Adjust the back-offs until the tuning samples are content. Returns what stood in the way, if any."""
        idle = 0
        for round_ in range(rounds + 1):
            wanted, short, loose = self._review(caution)
            blocked = short & (wanted > self.cap)
            wanted = np.minimum(wanted, self.cap)
            rising = short & (wanted > self.backoff * (1 + 1e-3))
            if not rising.any() and not (loose.any() and round_ < rounds // 2):
                return (
                    verdict.INFEASIBLE if blocked.any() else verdict.NO_EFFECT if short.any() else verdict.MET
                )
            if idle == 2:
                return verdict.NO_EFFECT
            if round_ == rounds:
                break
            before = self.plan.inputs
            self._move_to(wanted)
            idle = idle + 1 if np.array_equal(before, self.plan.inputs) and not self.refusal else 0
        return verdict.INFEASIBLE if self.refusal else verdict.OUT_OF_ROUNDS

    def _review(self, caution: float) -> tuple[Array, NDArray[np.bool_], NDArray[np.bool_]]:
        """As (row, H) arrays: the back-offs that the plan needs, where it falls short, where it has too much."""
        plan, problem = self.plan, self.plan.problem
        entries, rollout = self.observe(plan)
        summary, steps = entries.summary, len(entries.values) // len(problem.rows)
        backoff, enforced = self.backoff[:, :steps].ravel(), problem.enforced[:, :steps].ravel()
        trial = Trial(plan, rollout, entries, self.requirement, backoff, caution, self.memory)
        shifts, self.memory = self.rule.shifts(trial)
        watched = enforced & (shifts > -np.inf)

        # The controller keeps its own worst prediction a back-off under the limit, so measure from that.
        if plan.margins is None:
            own = np.where(backoff > 0, -backoff, np.minimum(summary.mean, 0))
        else:
            own = plan.margins[:, :steps].ravel()
        cushion = _CUSHION * summary.spread + np.repeat(problem.tolerances, steps) * (shifts > 0)
        wanted = np.where(watched, np.maximum(np.where(watched, shifts, 0) - own + cushion, 0), 0.0)
        active = own + backoff >= -_CUSHION * summary.spread
        loose = active & (wanted < backoff - _EXCESS * summary.spread) & enforced
        # When only the first step is judged, later steps get its back-off: each will be first in its turn.
        shape = problem.enforced.shape
        wanted, short, loose = (
            np.broadcast_to(a.reshape(-1, steps), shape) for a in (wanted, watched & (shifts > 0), loose)
        )
        judged = np.arange(problem.horizon) < steps
        return wanted * problem.enforced, short & judged, loose & judged

    def _move_to(self, wanted: Array) -> None:
        """Take on the `wanted` back-offs, or as many as are feasible, earlier steps first."""
        if self._accepts(wanted):
            return
        horizon = wanted.shape[1]
        self._accepts(np.where(np.arange(horizon) == 0, np.minimum(wanted, self.backoff), 0.0))
        blocks, solves, shares = [(0, horizon)], 8 + 4 * int(np.log2(horizon)), 2
        while blocks and solves > 0:
            start, stop = blocks.pop()
            trial = self.backoff.copy()
            trial[:, start:stop] = wanted[:, start:stop]
            if np.array_equal(trial, self.backoff):
                continue
            solves -= 1
            if stop - start < horizon and self._accepts(trial):
                continue
            if stop - start > 1:
                blocks += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
            elif shares:
                shares -= 1
                self._approach(trial)
        self.cap = np.where(self.backoff < wanted, self.backoff, self.cap)

    def _approach(self, target: Array) -> None:
        """Bisect between the present back-offs, which are feasible, and a `target` that is not."""
        for _ in range(3):
            middle = (self.backoff + target) / 2
            if not self._accepts(middle):
                target = middle

    def _accepts(self, backoff: Array) -> bool:
        if np.array_equal(backoff, self.backoff):
            return True
        plan = self.solve(backoff, self.plan)
        if plan.solved:
            self.plan, self.backoff = plan, backoff
        else:
            self.refusal = self.refusal or plan.message or plan.status.value
        return plan.solved
