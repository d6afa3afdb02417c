"""Proposes steps from the epigraph program, under every policy and on mixtures.

An iterate has no heights of its own: they are at its kinks, so its cost and its rows are the user's. The QP is

    minimise  ½ δᵀ H δ + the cost's slopes × δ + the soft rows' penalties    over δ = (δw, δt)

subject to `program`. H is each node's Hessian of the Lagrangian, without negative curvature. For a linear plant
with piecewise quadratic costs and piecewise linear rows, that QP is the whole problem.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.compiled.outcomes import QPFailure
from drmpc.control.solvers.compiled.tolerances import INSIDE, ROUND_OFF, TINY, USABLE_TOLERANCE
from drmpc.control.solvers.iterate import Iterate, Step
from drmpc.control.solvers.nonlinear.convexify import without_negative_curvature
from drmpc.control.solvers.nonlinear.kinks.node import LiftedNode, Linearisation
from drmpc.control.solvers.nonlinear.kinks.program import LiftedProgram
from drmpc.control.solvers.nonlinear.kinks.sparse_qp import Entries, SparseSolution
from drmpc.control.solvers.nonlinear.kinks.units import Units, units_at
from drmpc.control.solvers.nonlinear.workspace import Workspace
from drmpc.control.solvers.solution import NO_KEYS, NO_MULTIPLIERS

_PROXIMAL = 1e-12  # Curvature that keeps a variable without any cost from drifting off.
_MOST_RESCALING = 1e3  # Inputs that end further than this factor from their units lack digits.
# In the cost's unit, curvature counts for at most so many times the cost and its slopes,
# and for at least this share of itself.
_MOST_CURVATURE = 1e3
_LEAST_COUNTED = 1e-5
_STATIONARY = 1e-10  # A step that promises less than this share of the cost's scale is the QP's round-off.
_NEGATIVE = -1e-12  # Relative to the cost's unit. Curvature above this is round-off.


class _Model(NamedTuple):
    """The cost at each node, by the variables in their units and divided by `unit`."""

    slopes: Array  # (variable, node)
    blocks: Array  # (node, variable, variable)
    unit: float
    is_convex: bool  # Whether it had no negative curvature to lose.


class Lifted:
    """It belongs to one run of the SQP."""

    def __init__(self, workspace: Workspace) -> None:
        task = workspace.task
        self._workspace = workspace
        self.task = task
        self.stages = task.stages
        self.node = LiftedNode.of(task.stages)
        self._multipliers: Array | None = None  # Of the outputs in the last step, unless that was elastic.
        self._mixture: Array | None = None  # The weights that it gave the scenarios' costs.
        self.is_convex = False  # Whether the last QP showed the whole problem to be.

    def step(self, iterate: Iterate, curved: Step | None, room: Array | None, damping: float) -> Step:
        """The QP's step, with rows tightened by `room` (row,), or else the elastic one that violates them least.

        With the costate of a `curved` step, the dynamics' curvature counts too.
        """
        stages = self.stages
        here = self.node.linearised(iterate)
        units = units_at(iterate, self.node, here)
        model = self._model(iterate, here, units, curved)
        self.is_convex = self.node.is_quadratic and model.is_convex and not here.is_pinned.any()
        tightening = INSIDE * units.outputs[self.node.rows] + (0.0 if room is None else room)
        tolerated = ROUND_OFF + (stages.tolerances / iterate.scale[stages.n :]).max(initial=0.0)
        # A plant that rides a limit with saturated inputs may end a round-off beyond it.
        for given in (tightening, -USABLE_TOLERANCE * stages.tolerances * stages.hard):
            program = LiftedProgram(iterate, self.node, here, units, given)
            step = self._cheapest(iterate, program, model, units, damping)
            if step is not None:
                return step
            without_cost = LiftedProgram(iterate, self.node, here, units, given)
            elastic = self._elastic(iterate, without_cost, units, damping)
            if elastic.remaining > tolerated:
                break
        self._multipliers = None
        return elastic

    def _model(self, iterate: Iterate, here: Linearisation, units: Units, curved: Step | None) -> _Model:
        node = self.node
        nodes = here.values.shape[1]
        unit = units.variables
        weights = np.zeros(here.values.shape) if self._multipliers is None else self._multipliers.copy()
        weights[node.costs] = np.tile(self._cost_weights(iterate), self.stages.horizon + 1)

        output, variable = node.slopes.T
        is_cost = (output >= node.costs.start) & (output < node.costs.stop)
        slopes = np.zeros((len(unit), nodes))
        np.add.at(slopes, variable[is_cost], here.slopes[is_cost])
        slopes *= unit[:, None]
        output, first, second = node.curvatures.T
        blocks = np.zeros((len(unit), len(unit), nodes))
        np.add.at(blocks, (first, second), here.curvatures * weights[output])
        if curved is not None:
            of_dynamics = curved._replace(
                keys=NO_KEYS, multipliers=NO_MULTIPLIERS, mixture=np.zeros(self.task.count)
            )
            entries, pattern = self._workspace.exact_hessian(iterate, of_dynamics)
            blocks[pattern[:, 1], pattern[:, 2]] += entries[pattern[:, 0]]
        blocks = blocks.transpose(2, 0, 1) * np.outer(unit, unit)

        penalties = (self.stages.penalties[:, 0] * units.outputs[node.rows])[~self.stages.hard]
        slope = np.abs(slopes * weights[node.costs.start]).sum()
        curvature = np.abs(blocks).sum()
        # A steep penalty that is only touched would make all the rest of the cost the QP's round-off.
        counted = np.clip(
            _MOST_CURVATURE * (slope + abs(iterate.cost)), _LEAST_COUNTED * curvature, curvature
        )
        size = (slope + counted) / nodes
        cost_unit = float(size or penalties.sum() / self.task.count or 1.0)
        if not np.isfinite(cost_unit):
            raise QPFailure("the derivatives are not finite")
        convex, lowest = without_negative_curvature(blocks / cost_unit)
        return _Model(slopes / cost_unit, convex, cost_unit, lowest > _NEGATIVE)

    def _cost_weights(self, iterate: Iterate) -> Array:
        """Of the scenarios' costs, beyond those that the nodes have."""
        mixtures = self.task.mixtures
        if mixtures is None:
            return np.ones(self.task.count)
        if self._mixture is not None:
            return self._mixture
        return mixtures.costs[(mixtures.costs @ iterate.scenario_costs).argmax()]

    def _cheapest(
        self, iterate: Iterate, program: LiftedProgram, model: _Model, units: Units, damping: float
    ) -> Step | None:
        """The ordinary step, if the rows can be met."""
        stages = self.stages
        columns = program.columns
        linear = Entries()
        self._price_soft_rows(program, linear, units, model.unit)
        cuts = self._add_cost(iterate, program, linear, model)
        hessian = Entries()
        hessian.put(columns.T[:, :, None], columns.T[:, None, :], model.blocks)
        hessian.put(columns, columns, _PROXIMAL)
        hessian.put(columns[stages.n : stages.m], columns[stages.n : stages.m], damping)
        _, places, prices = linear.triplets()
        gradient = np.bincount(places, prices, program.qp.size).astype(float)
        found = program.qp.solve(hessian, gradient)
        if found is None:
            return None

        self._multipliers = model.unit * program.multipliers(found)
        if self.task.mixtures is not None:
            shares = found.multipliers[cuts]
            self._mixture = shares @ self.task.mixtures.costs / shares.sum()
        moves = found.x[columns]
        curvature = float(np.einsum("in,nij,jn->", moves, model.blocks, moves))
        promised = self._penalty(iterate) / model.unit - float(gradient @ found.x[:-1])
        change = program.change(found)
        is_exact = self.is_convex and (len(cuts) < 2 or not model.blocks.any())
        is_exact = is_exact and _kept_units(iterate, change, units)
        is_stationary = max(abs(promised), curvature) < _STATIONARY * moves.shape[1]
        if is_stationary and iterate.is_feasible(ROUND_OFF):
            change[:] = 0.0
        step = self._step(program, found, change, model.unit)
        return step._replace(
            curvature=model.unit * max(curvature, promised), exact=is_exact, mixture=self._mixture
        )

    def _penalty(self, iterate: Iterate) -> float:
        """The soft rows' part of the iterate's cost."""
        costs = iterate.scenario_costs
        mixtures = self.task.mixtures
        return iterate.cost - float(costs.sum() if mixtures is None else (mixtures.costs @ costs).max())

    def _price_soft_rows(
        self, program: LiftedProgram, linear: Entries, units: Units, cost_unit: float
    ) -> None:
        """One slack for each soft row and step, and under recourse for each scenario too."""
        stages = self.stages
        if stages.hard.all():
            return
        qp = program.qp
        weights = self.task.weights if self.task.policy.has_recourse else np.ones(1)
        prices = (stages.penalties * units.outputs[self.node.rows, None] / cost_unit)[:, :, None] * weights
        slacks = qp.add_variables(~stages.hard[:, None, None] & np.ones(prices.shape, dtype=bool))
        qp.matrix.put(qp.add_rows(slacks >= 0, np.zeros(prices.shape)), slacks, -1.0)
        for member in program.members:
            qp.matrix.put(member.placed, slacks, -1.0)
        linear.put(slacks, slacks, prices)

    def _add_cost(self, iterate: Iterate, program: LiftedProgram, linear: Entries, model: _Model) -> Indices:
        """The cost's slopes. On mixtures, a variable lies above each one's cost instead; return those rows."""
        mixtures = self.task.mixtures
        if mixtures is None:
            linear.put(program.columns, program.columns, model.slopes)
            return NO_KEYS
        qp = program.qp
        count = self.task.count
        changes = qp.add_variables(np.ones(count, dtype=bool))
        sums = qp.add_rows(True, np.zeros(count), is_equation=True)
        qp.matrix.put(np.tile(sums, self.stages.horizon + 1), program.columns, model.slopes)
        qp.matrix.put(sums, changes, -1.0)
        top = qp.add_variables(np.ones(1, dtype=bool))
        costs = mixtures.costs @ iterate.scenario_costs
        cuts = qp.add_rows(True, (costs.max() - costs) / model.unit)
        qp.matrix.put(cuts[:, None], changes, mixtures.costs)
        qp.matrix.put(cuts, top, -1.0)
        linear.put(top, top, 1.0)
        return cuts

    def _elastic(self, iterate: Iterate, program: LiftedProgram, units: Units, damping: float) -> Step:
        """The step that minimises s, where every hard row may be violated by s × its softness × its scale."""
        stages = self.stages
        qp = program.qp
        leeway = stages.softness * iterate.scale[stages.n :] / units.outputs[self.node.rows]
        unit = 1 / leeway[stages.hard].max(initial=TINY)
        share = qp.add_variables(np.ones(1, dtype=bool))
        qp.matrix.put(qp.add_rows(True, np.zeros(1)), share, -1.0)
        unlimited = qp.add_variables(~stages.hard)  # Soft rows give way for free.
        for member in program.members:
            qp.matrix.put(member.placed, share, -(unit * leeway * stages.hard)[:, None, None])
            qp.matrix.put(member.placed, unlimited[:, None, None], -1.0)
        hessian = Entries()
        hessian.put(np.arange(qp.size), np.arange(qp.size), _PROXIMAL)
        inputs = np.unique(program.columns[stages.n : stages.m])
        hessian.put(inputs, inputs, damping / len(inputs))
        found = qp.solve(hessian, np.bincount(share, minlength=qp.size).astype(float))
        if found is None:
            raise QPFailure("the least violation was not found")
        step = self._step(program, found, program.change(found), 1.0)
        return step._replace(remaining=max(unit * found.x[share[0]], INSIDE))

    def _step(self, program: LiftedProgram, found: SparseSolution, change: Array, cost_unit: float) -> Step:
        of_rows = cost_unit * program.multipliers(found)[self.node.rows].ravel()
        keys = np.flatnonzero(of_rows)
        return Step(change, keys, of_rows[keys], 0.0, costate=cost_unit * program.costate(found))


def _kept_units(iterate: Iterate, change: Array, units: Units) -> bool:
    """Whether the inputs' units were fit to measure the result of a step."""
    inputs = slice(iterate.task.stages.n, len(change))
    ends = np.abs(iterate.point[inputs] + change[inputs])[:, : -iterate.task.count].max(axis=1)
    ratio = np.maximum(ends, units.least_inputs) / units.variables[inputs]
    return bool(((ratio < _MOST_RESCALING) & (ratio > 1 / _MOST_RESCALING)).all())
