"""A scenario program as that of one scenario on the tree, which a Riccati recursion solves.

With a single scenario all policies coincide. With more, let the problem be linear-quadratic in its variables and the
drawn parameters together, and the policy be shared inputs or feedback. Then each scenario is the mean plus a
deviation d that no decision changes:

    d_ξ⁺ = F d,    d_u = gain d_x,    row = row(mean) + C d,    mean cost = cost(mean) + ½ mean(dᵀ H d).

So the mean draws make the one scenario, and each row is shifted by its largest C d.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.derivatives import Matrices
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.policies import RECOURSE
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.solution import NO_MULTIPLIERS, Solution, scenario_mean
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from drmpc.modeling import Draws
from drmpc.modeling.step_gains import step_gains

TreeSolver = Callable[[Task, Start], Solution]

_SPARSE = 0.05  # With a smaller share of nonzeros, a sparse product is faster than BLAS.


class _Spread(NamedTuple):
    """What the scenarios' deviations add to the mean's program."""

    mean: Draws
    rows: Array  # (row, H + 1), the largest deviation of each of the tree's rows
    scenario: Indices  # (row, H + 1), which has it
    cost: float


class MeanProgram:
    """Solves the tasks of one controller on one scenario, where that is the same program."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._spreads: Cache[tuple[Draws, bytes, tuple[int, ...]], _Spread] = Cache(1)

    @property
    def applies(self) -> bool:
        structure = self._structure
        if structure.policy.has_recourse or structure.has_mixtures:
            return False
        return structure.scenarios == 1 or self._matrices() is not None

    def _matrices(self) -> Matrices | None:
        """The tree's derivatives by w and the drawn parameters, if they are constant."""
        stages = self._structure.stages
        tree = Stages.of(stages.problem, RECOURSE, has_cost=stages.has_cost)
        drawn = self._structure.drawn
        key = ("matrices with draws", stages.has_cost, drawn)
        return stages.problem.compiled(key, lambda: tree.constant_matrices(stages.data_entries(drawn)))

    def solve(self, task: Task, start: Start, solver: TreeSolver) -> Solution:
        """The solution of `task`, with the scenarios' mean for its w."""
        tree = replace(task, stages=task.stages.on_tree(), policy=RECOURSE, gain=None)
        if task.count == 1:
            return _without_bound_rows(solver(tree, start), task.stages)
        key = (task.draws, b"" if task.gain is None else task.gain.tobytes(), task.discarded)
        spread = self._spreads.get(key, lambda: self._spread(task))
        stages = tree.stages
        shifted = stages.priced(stages.penalties, stages.shift + spread.rows, stages.input_floor)
        mean = replace(tree, stages=shifted, draws=spread.mean, weights=np.ones(1), discarded=())
        if start.w is not None:
            start = start._replace(w=scenario_mean(start.w, task.weights)[:, :, None], conforms=False)
        return _without_bound_rows(_with_spread(solver(mean, start), mean, spread), task.stages)

    def _spread(self, task: Task) -> _Spread:
        stages = task.stages
        n = stages.n
        m = stages.m
        weights = task.weights
        matrices = self._matrices()
        assert matrices is not None
        dynamics, slopes, stage, terminal = map(_for_products, matrices)
        gains = None if task.gain is None else step_gains(task.gain, stages.horizon)
        entries = stages.data_entries(self._structure.drawn)
        discarded = list(task.discarded)

        worst = np.empty((len(matrices.rows), stages.horizon + 1))
        scenario = np.empty(worst.shape, dtype=np.int64)
        cost = 0.0
        deviation = np.zeros((m + len(entries), task.count))
        deviation[: stages.problem.model.nx] = _centred(task.draws.initial_state, weights)
        for step in range(stages.horizon + 1):
            is_last = step == stages.horizon
            if gains is not None and not is_last:
                deviation[n:m] = gains[step] @ deviation[: stages.nx]
            deviation[m:] = _centred(task.node_data[entries, step], weights)
            rows = slopes @ deviation
            rows[: stages.own_rows, discarded] = -np.inf
            worst[:, step] = rows.max(axis=1)
            scenario[:, step] = rows.argmax(axis=1)
            cost += 0.5 * float(np.vdot((terminal if is_last else stage) @ deviation, deviation * weights))
            deviation[:n] = dynamics @ deviation
        return _Spread(_mean_draws(task.draws, weights), worst, scenario, cost)


def _for_products(matrix: Array) -> "Array | scipy.sparse.csr_array":
    return scipy.sparse.csr_array(matrix) if np.count_nonzero(matrix) < _SPARSE * matrix.size else matrix


def _centred(values: Array, weights: Array) -> Array:
    return values - (values @ weights)[:, None]


def _mean_draws(draws: Draws, weights: Array) -> Draws:
    means = (
        (values @ weights)[..., None] for values in (draws.initial_state, draws.constant, draws.per_step)
    )
    initial_state, constant, per_step = means
    return Draws(initial_state, constant, per_step, draws.constant_index, draws.per_step_index)


def _with_spread(solution: Solution, mean: Task, spread: _Spread) -> Solution:
    """The solution of the `mean` task, with the cost, margins and blame of all scenarios."""
    stages = mean.stages
    culprit = solution.culprit
    if culprit is not None:
        scenario = int(spread.scenario[culprit.row, culprit.step])
        solution = solution._replace(culprit=culprit._replace(scenario=scenario))
    if solution.margins is None:
        return solution
    sums = NO_MULTIPLIERS
    if solution.multipliers.size:
        own = slice(stages.own_rows)
        scale = Iterate.at(mean, solution.w, solution.substeps).scale[stages.n :, None]
        scaled = (solution.multipliers * scale)[own]
        sums = np.bincount(spread.scenario[own].ravel(), scaled.ravel()).astype(float, copy=False)
    margins = solution.margins + spread.rows.take(stages.entries)
    return solution._replace(cost=solution.cost + spread.cost, margins=margins, multiplier_sums=sums)


def _without_bound_rows(solution: Solution, stages: Stages) -> Solution:
    """The tree has rows for the input bounds, which these `stages` may lack."""
    if stages.bound_rows:
        return solution
    is_named = solution.culprit is not None and solution.culprit.row < stages.own_rows
    return solution._replace(culprit=solution.culprit if is_named else None, multipliers=NO_MULTIPLIERS)
