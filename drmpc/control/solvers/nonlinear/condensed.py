"""Sets up the compiled subproblem of shared inputs and feedback, and does the eigenvalues that it rarely needs."""

import functools

import numpy as np

from drmpc._shared.lanes import LANES, PANEL, aligned_zeros
from drmpc._shared.structs import Hook, bound
from drmpc.control.solvers.compiled import condensed, condensing
from drmpc.control.solvers.compiled.nodes import Proposal
from drmpc.control.solvers.compiled.screened import ScreenedQP
from drmpc.control.solvers.compiled.tolerances import MAX_GROWTH
from drmpc.control.solvers.derivatives import dense_matrices
from drmpc.control.solvers.growth import amplification
from drmpc.control.solvers.nonlinear.convexify import convexify
from drmpc.control.solvers.nonlinear.workspace import Workspace


class CondensedSteps:
    """Its hooks `propose` and `fill_costate` work on `step`.

    Args:
        workspace: That of the tasks.
        step: What is asked, and where the answer goes.
        extra_rows: How many constraints the QP has beside those of the nodes.
    """

    def __init__(self, workspace: Workspace, step: Proposal, extra_rows: int = 0) -> None:
        task = workspace.task
        stages = task.stages
        steps = stages.horizon + 1
        rows = len(stages.names)
        self.workspace = workspace
        self.step = step
        self.blocking = stages.blocking
        self.qp = ScreenedQP(self.blocking.decisions, rows + extra_rows, steps)
        seed = aligned_zeros(stages.m, workspace.size)
        self.condensing = condensing.Condensing(
            nodes=workspace.nodes,
            step=step,
            mean=step,
            hessian=self.qp.hessian,
            weights=np.ones(task.count),
            ones=np.ones(task.count),
            dynamics=np.zeros((steps, stages.width)),
            curvatures=np.zeros((steps, max(stages.width, len(stages.involved) ** 2))),
            sensitivities=aligned_zeros(steps, stages.m, PANEL),
            costates=aligned_zeros(2, stages.m, PANEL),
            seed=seed,
        )
        self.compiled = condensed.Condensed(
            nodes=workspace.nodes,
            step=step,
            qp=self.qp,
            condensing=self.condensing,
            by_scenarios=bound(condensing.by_scenarios, self.condensing),
            is_too_unstable=self._is_too_unstable,
            convexify=self._convexify,
            is_centred=self.blocking.holds and task.policy.has_gain,
            gradient=np.zeros(self.blocking.decisions),
            seed=seed,
            rows=aligned_zeros(rows, workspace.size),
            rows_at_zero=aligned_zeros(rows, workspace.size),
            near=np.zeros(rows),
            scratch=aligned_zeros(2 * stages.m + 1, LANES),
        )
        if self.compiled.is_centred:
            self.compiled.by_columns = bound(condensing.by_columns, self.condensing)
        self.qp.members = task.count
        self.qp.tolerances = stages.tolerances
        self.qp.softness = stages.softness
        self.qp.worst = bound(condensed.fill_worst, self.compiled)
        self.qp.gather = bound(condensed.gather, self.compiled)
        self.propose: Hook = bound(condensed.propose, self.compiled)
        self.fill_costate: Hook = bound(condensed.fill_costate, self.compiled)
        self._priced: object = None

    def begin(self) -> None:
        """Forget the last run, and take the data of the workspace's task."""
        stages = self.workspace.task.stages
        self.compiled.has_last = False
        if stages is not self._priced:
            self.qp.penalties = stages.flat_penalties
            self._priced = stages

    def _is_too_unstable(self, _: int) -> int:
        """Whether a deviation along the first scenario grows too much."""
        task = self.workspace.task
        stages = task.stages
        gains = self.workspace.nodes.scenarios.gains
        values = self.step.origin.values[:, : -task.count : task.count]
        steps = dense_matrices(values, stages.patterns.dynamics, stages.n, stages.m)
        steps[:, :, : gains.shape[2]] += steps[:, :, stages.n :] @ self.blocking.on_mean(gains)
        return amplification(functools.reduce(np.matmul, steps[::-1, :, : stages.n])) > MAX_GROWTH

    def _convexify(self, _: int) -> int:
        return convexify(self.qp, has_last=self.compiled.has_last)
