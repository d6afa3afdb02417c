"""Worst-case costs and CVaR constraints inside the optimiser.

Over the distributions q of an ambiguity set on the scenarios' draws:

    min over inputs of  max_q Σ q_s J_s    subject to    max_q CVaR_q(margin) <= 0 for each row and step

Both maxima are over linear functions of the scenarios' values. The program is solved on the maximisers found
so far, and those at its solution are added, until none is new.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.checks import probability
from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.scenario.scenarios import Scenarios
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.mixtures import Mixtures
from drmpc.control.solvers.protocol import Solver, Start
from drmpc.control.solvers.solution import Culprit, Solution
from drmpc.control.solvers.task import Task
from drmpc.modeling import Draws
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.reweighting import Reweighting

MAX_POINTS = 1_000
_MAX_ROUNDS = 60
# Relative to the spread over the scenarios.
_TAIL_ACCURACY = 1e-4
_COST_ACCURACY = 1e-6
_COST_ROUND_OFF = 1e-10  # Relative to the cost.
_KEPT_COSTS = 4  # The mixtures of costs that the next plan starts with.


class Cuts(NamedTuple):
    """The mixtures found so far, which one plan hands to the next."""

    key: tuple[bytes, bytes, str]  # The scenarios, weights and sets that they are valid for.
    costs: Array
    tails: Array


class _Oracles(NamedTuple):
    """What finds the worst weights on some draws. They remember their last answers, so plans share none."""

    key: tuple[bytes, bytes, str]
    cost: Reweighting | None
    tail: Reweighting | None


class Robust:
    """The robust program of one controller."""

    def __init__(
        self, cost: AmbiguitySet | None, cvar: AmbiguitySet | None, risk: float, scenarios: Scenarios
    ) -> None:
        draws = scenarios.at(0)
        for name, given in (("robust_cost", cost), ("robust_cvar", cvar)):
            if not isinstance(given, AmbiguitySet | None):
                raise TypeError(
                    f"{name} must be an ambiguity set such as drmpc.MMDBall(radius=0.05), got {given!r}"
                )
        if draws.count > MAX_POINTS:
            raise ValueError(f"robust programs are limited to {MAX_POINTS:,} scenarios, got {draws.count:,}")
        self.cost = cost
        self.cvar = cvar
        self.risk = probability("cvar_risk", risk)
        self._weights = scenarios.weights
        self._description = repr((cost, cvar, self.risk))
        oracles = self._oracles(draws)
        if oracles.cost is None and oracles.tail is None and not scenarios.follows_clock:
            raise ValueError("robust_cost and robust_cvar need an uncertainty whose scenarios differ")

    def solve(
        self, solver: Solver, task: Task, start: Start, budget: Budget, cuts: Cuts | None
    ) -> tuple[Solution, Cuts | None]:
        """The solution, and the cuts for the next plan. The given `cuts` are used if they are valid here."""
        oracles = self._oracles(task.draws)
        if cuts is None or cuts.key != oracles.key:
            centre = task.weights[None].copy()
            cuts = Cuts(oracles.key, centre, centre[:0] if self.cvar is None else centre)
        for _ in range(_MAX_ROUNDS):
            mixtures = self._mixtures(task, cuts)
            mixed = replace(task, mixtures=mixtures)
            solution = solver.solve(mixed, start, budget)
            iterate = Iterate.at(mixed, solution.w, solution.substeps)
            if not solution.usable:
                return self._blamed(solution, iterate), None
            worst, new_tails, needed_tails = self._examine_rows(iterate, mixtures, oracles.tail)
            new_costs, excess = _examine_cost(iterate.scenario_costs, mixtures, oracles.cost)
            solution = solution._replace(cost=solution.cost + excess, margins=worst.take(task.stages.entries))
            if not new_tails and not new_costs:
                costliest = np.argsort(cuts.costs @ iterate.scenario_costs)[-_KEPT_COSTS:]
                return solution, Cuts(cuts.key, cuts.costs[costliest], cuts.tails[needed_tails])
            cuts = Cuts(cuts.key, np.vstack([cuts.costs, *new_costs]), np.vstack([cuts.tails, *new_tails]))
            if not budget.allows():
                status = Status.OUT_OF_BUDGET if new_tails else Status.FEASIBLE
                return _stopped(solution, status, "the budget ran out before the worst case was found"), cuts
            start = start._replace(
                w=solution.w, substeps=solution.substeps, curved=solution.curved, conforms=True
            )
        status = Status.FAILED if new_tails else Status.FEASIBLE
        return _stopped(solution, status, f"the worst case did not settle in {_MAX_ROUNDS} rounds"), cuts

    def worst_case(self, task: Task, rows: Array, costs: Array) -> tuple[Array, float]:
        """The rows' (row, H + 1) values and the cost, from the scenarios' `rows` (row, H + 1, count) and `costs`.

        Where no scenario violates, the worst one stands for the CVaR.
        """
        oracles = self._oracles(task.draws)
        own = task.stages.own_rows
        is_sample = task.weights > 0
        worst = rows.max(axis=2)
        if self.cvar is None:
            worst[:own] = rows[:own, :, is_sample].max(axis=2)
        elif oracles.tail is not None:
            is_violated = worst[:own] + task.step_shift()[:own] > 0
            for row, step in np.argwhere(is_violated & np.isfinite(rows[:own]).all(axis=2)):
                group = rows[row, step]
                worst[row, step] = oracles.tail.tail_weights(group, self.risk) @ group
        if oracles.cost is not None and 0 < np.ptp(costs) < np.inf:
            return worst, float(oracles.cost.mean_weights(costs) @ costs)
        return worst, float(task.weights[is_sample] @ costs[is_sample])

    def _oracles(self, draws: Draws) -> _Oracles:
        """The sets on these scenarios. Each axis of the draws counts in its own standard deviations."""
        weights = self._weights
        axes = np.concatenate([draws.initial_state, draws.constant, draws.per_step.reshape(-1, draws.count)])
        axes = axes[np.ptp(axes, axis=1) > 0]
        if not len(axes):  # Recorded trajectories can agree for a while, as the sun does at night.
            return _Oracles((b"", weights.tobytes(), self._description), cost=None, tail=None)
        sampled = axes[:, weights > 0]
        spread = np.where(np.ptp(sampled, axis=1) > 0, sampled.std(axis=1), axes.std(axis=1))
        points = (axes / spread[:, None]).T
        return _Oracles(
            key=(points.tobytes(), weights.tobytes(), self._description),
            cost=None if self.cost is None else Reweighting(self.cost, points, weights),
            tail=None if self.cvar is None else Reweighting(self.cvar, points, weights),
        )

    def _mixtures(self, task: Task, cuts: Cuts) -> Mixtures:
        """Input bounds hold in every scenario. The problem's rows hold in the tails, or else in every sample."""
        own = task.stages.own_rows
        holds_rows = (task.weights > 0) & (self.cvar is None)
        applies = np.zeros((len(task.stages.names), task.count + len(cuts.tails)))
        applies[:own, : task.count] = np.where(holds_rows, 0.0, -np.inf)
        applies[own:, task.count :] = -np.inf
        return Mixtures(cuts.costs, cuts.tails, applies)

    def _examine_rows(
        self, iterate: Iterate, mixtures: Mixtures, oracle: Reweighting | None
    ) -> tuple[Array, list[Array], Indices]:
        """The rows' (row, H + 1) worst values, the tails that the solution violates, and those that it needs."""
        task = iterate.task
        stages = task.stages
        own = stages.own_rows
        shift = task.step_shift()
        extended = mixtures.extend(iterate.values[stages.rows], np.ones(shift.shape, dtype=bool))
        worst = extended.max(axis=2)
        if oracle is None:
            return worst, [], np.arange(len(mixtures.tails))  # Without its tail, a row would hold nowhere.
        values = iterate.values[stages.rows].reshape(*shift.shape, task.count)
        violated = []
        # A CVaR is at most the largest value, so only groups in which a scenario violates can be violated.
        for row, step in np.argwhere(values[:own].max(axis=2) + shift[:own] > 0):
            group = values[row, step]
            known = max(worst[row, step], -shift[row, step])
            allowed = known + _TAIL_ACCURACY * np.ptp(group) + stages.tolerances[row]
            if group.max() > allowed:
                tail = oracle.tail_weights(group, self.risk)
                cvar = tail @ group
                worst[row, step] = max(worst[row, step], cvar)
                if cvar > allowed:
                    violated.append(tail)
        for row, step in zip(
            *np.divmod(stages.entries.take(stages.beyond_control), shift.shape[1]), strict=True
        ):
            group = values[row, step]
            if group.max() > 0:  # It is only reported, so its tail is no cut.
                worst[row, step] = oracle.tail_weights(group, self.risk) @ group
        worst_tails = extended[:own, :, task.count :].argmax(axis=2)[shift[:own] > -np.inf]
        return worst, violated, np.unique(np.append(worst_tails, 0))  # Tail 0 is the centre.

    def _blamed(self, solution: Solution, iterate: Iterate) -> Solution:
        """Under CVaR a scenario may exceed a limit, so the culprit is the most violated mixture."""
        stages = iterate.task.stages
        own = stages.own_rows
        if self.cvar is None or solution.culprit is None or solution.culprit.row >= own:
            return solution
        excess = iterate.mixed_excess()[:own]
        relative = excess * (stages.hard / iterate.scale[stages.n :])[:own, None]
        row, step = divmod(int(relative.argmax()), stages.horizon + 1)
        return solution._replace(culprit=Culprit(row, step, None, float(excess[row, step])))


def _examine_cost(costs: Array, mixtures: Mixtures, oracle: Reweighting | None) -> tuple[list[Array], float]:
    """The worst mixture of the scenarios' `costs` if it is new, and by how much it exceeds the known ones."""
    if oracle is None or not np.ptp(costs):
        return [], 0.0
    weights = oracle.mean_weights(costs)
    excess = float(weights @ costs - (mixtures.costs @ costs).max())
    is_new = excess > _COST_ACCURACY * np.ptp(costs) + _COST_ROUND_OFF * np.abs(costs).max()
    return [weights] if is_new else [], max(excess, 0.0)


def _stopped(solution: Solution, status: Status, message: str) -> Solution:
    stopped = solution._replace(status=status, message=message)
    return stopped if stopped.usable else stopped._replace(cost=np.nan, margins=None)
