"""Worst-case costs and CVaR constraints inside the optimiser.

Over the distributions q of an ambiguity set on the scenarios' draws:

    min over inputs of  max_q Σ q_s J_s    subject to    max_q CVaR_q(margin) <= 0 for each row and step

Both maxima are over linear functions of the scenarios' values. The program is solved on the maximisers found
so far, and those at its solution are added, until none is new.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.checks import probability
from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.mixtures import Mixtures
from drmpc.control.solvers.task import Culprit, Solution, Task
from drmpc.modeling import Draws
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.reweighting import Reweighting

MAX_POINTS = 1_000
_MAX_ROUNDS = 60
_TAIL_ACCURACY, _COST_ACCURACY = 1e-4, 1e-6  # Relative to the spread over the scenarios.
_KEPT_COSTS = 4


class Cuts(NamedTuple):
    """The mixtures that one plan hands to the next.

    `key` tells which scenarios and sets they are valid for.
    """

    key: tuple
    costs: Array
    tails: Array


@dataclass(frozen=True, eq=False)
class _Oracles:
    draws: Draws
    key: tuple
    cost: Reweighting | None
    tail: Reweighting | None


class Robust:
    def __init__(self, cost: AmbiguitySet | None, cvar: AmbiguitySet | None, risk: float) -> None:
        for name, given in (("robust_cost", cost), ("robust_cvar", cvar)):
            if not isinstance(given, AmbiguitySet | None):
                raise TypeError(
                    f"{name} must be an ambiguity set such as drmpc.MMDBall(radius=0.05), got {given!r}"
                )
        self.cost, self.cvar, self.risk = cost, cvar, probability("cvar_risk", risk)
        self._oracles: _Oracles | None = None

    def check(self, policy: str, solver: str, discard: int, draws: Draws, weights: Array) -> None:
        """Refuse the controller's options that a robust program does not have."""
        clashes = {
            "policy='recourse'": policy == "recourse",
            "solver='ipopt'": solver == "ipopt",
            "discard": discard,
        }
        for option, is_set in clashes.items():
            if is_set:
                raise ValueError(f"robust_cost and robust_cvar cannot be combined with {option}")
        if draws.count > MAX_POINTS:
            raise ValueError(f"robust programs are limited to {MAX_POINTS:,} scenarios, got {draws.count:,}")
        self.oracles(draws, weights)

    def oracles(self, draws: Draws, weights: Array) -> _Oracles:
        """The sets on these scenarios. Each axis of the draws counts in its own standard deviations."""
        kept = self._oracles
        if kept is not None and kept.draws is draws:
            return kept
        axes = np.concatenate([draws.initial_state, draws.constant, draws.per_step.reshape(-1, draws.count)])
        axes = axes[np.ptp(axes, axis=1) > 0]
        if not len(axes):
            raise ValueError("robust_cost and robust_cvar need an uncertainty whose scenarios differ")
        sampled = axes[:, weights > 0]
        spread = np.where(np.ptp(sampled, axis=1) > 0, sampled.std(axis=1), axes.std(axis=1))
        points = (axes / spread[:, None]).T
        cost, tail = (
            None if ball is None else Reweighting(ball, points, weights) for ball in (self.cost, self.cvar)
        )
        key = (points.tobytes(), weights.tobytes(), repr(self.cost), repr(self.cvar), self.risk)
        self._oracles = kept = _Oracles(draws, key, cost, tail)
        return kept

    def solve(
        self, task: Task, cuts: Cuts | None, solve: Callable[[Task, Solution | None], Solution]
    ) -> Solution:
        """`solve(task, last)` solves a program on mixtures, starting from the last solution if there is one."""
        oracles, solution = self.oracles(task.draws, task.weights), None
        if cuts is None or cuts.key != oracles.key:
            cuts = Cuts(oracles.key, task.weights[None], task.weights[None][: oracles.tail is not None])
        for _ in range(_MAX_ROUNDS):
            task = replace(task, mixtures=self._mixtures(task, cuts))
            solution = solve(task, solution)
            iterate = Iterate.at(task, solution.w, solution.substeps)
            if not solution.usable:
                return self._blamed(solution, iterate)
            worst, tails, useful = self._examine_rows(iterate, oracles)
            costs, excess = self._examine_cost(iterate, oracles)
            solution.cost, solution.margins = solution.cost + excess, worst.take(task.stages.entries)
            if not tails and not costs:
                solution.cuts = Cuts(
                    cuts.key, _costliest(cuts.costs, iterate.scenario_costs), cuts.tails[useful]
                )
                return solution
            cuts = solution.cuts = Cuts(
                cuts.key, np.vstack([cuts.costs, *costs]), np.vstack([cuts.tails, *tails])
            )
            if not task.budget.allows():
                status = Status.OUT_OF_BUDGET if tails else Status.FEASIBLE
                return _stopped(solution, status, "the budget ran out before the worst case was found")
        assert solution is not None
        return _stopped(
            solution,
            Status.FAILED if tails else Status.FEASIBLE,
            f"the worst case did not settle in {_MAX_ROUNDS} rounds",
        )

    def _mixtures(self, task: Task, cuts: Cuts) -> Mixtures:
        """Input bounds hold in every scenario.

        The problem's rows hold in the tails, or else in every sample.
        """
        own = len(task.backoff)
        applies = np.zeros((len(task.stages.names), task.count + len(cuts.tails)))
        applies[:own, : task.count] = np.where((task.weights > 0) & (self.cvar is None), 0.0, -np.inf)
        applies[own:, task.count :] = -np.inf
        return Mixtures(cuts.costs, cuts.tails, applies)

    def _examine_rows(self, iterate: Iterate, oracles: _Oracles) -> tuple[Array, list[Array], np.ndarray]:
        """The rows' (row, H + 1) worst values, the tails that the solution violates, and those that it needs."""
        task, stages = iterate.task, iterate.task.stages
        assert task.mixtures is not None
        own, shift = len(task.backoff), task.step_shift()
        values = iterate.values[stages.rows].reshape(*shift.shape, task.count)
        extended = task.mixtures.extend(iterate.values[stages.rows], np.ones(shift.shape, dtype=bool))
        worst = extended.max(axis=2)
        tails: list[Array] = []
        if oracles.tail is None:
            return worst, tails, np.empty(0, dtype=int)
        # A CVaR is at most the largest value, so only groups in which a scenario violates can be violated.
        for row, step in np.argwhere(values[:own].max(axis=2) + shift[:own] > 0):
            group, known = values[row, step], max(worst[row, step], -shift[row, step])
            allowed = known + _TAIL_ACCURACY * np.ptp(group) + stages.tolerances[row]
            if group.max() > allowed:
                weights = oracles.tail.tail_weights(group, self.risk)
                worst[row, step] = max(worst[row, step], weights @ group)
                if weights @ group > allowed:
                    tails.append(weights)
        return (
            worst,
            tails,
            np.unique(np.append(extended[:own, :, task.count :].argmax(axis=2)[shift[:own] > -np.inf], 0)),
        )

    def _examine_cost(self, iterate: Iterate, oracles: _Oracles) -> tuple[list[Array], float]:
        """The worst mixture if it is new, and by how much its cost exceeds those of the known ones."""
        assert iterate.task.mixtures is not None
        costs = iterate.scenario_costs
        if oracles.cost is None or not np.ptp(costs):
            return [], 0.0
        weights = oracles.cost.mean_weights(costs)
        excess = float(weights @ costs - (iterate.task.mixtures.costs @ costs).max())
        is_new = excess > _COST_ACCURACY * np.ptp(costs) + 1e-10 * np.abs(costs).max()
        return [weights] if is_new else [], max(excess, 0.0)

    def _blamed(self, solution: Solution, iterate: Iterate) -> Solution:
        """Under CVaR a scenario may exceed a limit, so the culprit is the most violated mixture."""
        stages = iterate.task.stages
        if self.cvar is not None and solution.culprit and solution.culprit.row < len(iterate.task.backoff):
            excess = iterate.mixed_excess()[: len(iterate.task.backoff)]
            relative = excess * (stages.hard / iterate.scale[stages.n :])[: len(excess), None]
            row, step = divmod(int(relative.argmax()), stages.horizon + 1)
            solution.culprit = Culprit(row, step, None, float(excess[row, step]))
        return solution


def _costliest(mixtures: Array, costs: Array) -> Array:
    return mixtures[np.argsort(mixtures @ costs)[-_KEPT_COSTS:]]


def _stopped(solution: Solution, status: Status, message: str) -> Solution:
    stopped = replace(solution, status=status, message=message)
    return stopped if stopped.usable else replace(stopped, cost=np.nan, margins=None)
