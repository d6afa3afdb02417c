"""A task's nodes in compiled form, and the way between compiled points and steps and those of Python."""

from functools import cached_property

import numpy as np

from drmpc._shared.lanes import LANES, aligned_zeros
from drmpc._shared.structs import bound
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.curvature import DIFFERENCE, Curvature, MeanCurvature, differentiate
from drmpc.control.solvers.compiled.nodes import (
    UNMEASURED,
    Nodes,
    Point,
    Proposal,
    evaluate_subject,
    fill_row_gradient,
)
from drmpc.control.solvers.compiled.sparse import Sparse
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import ScenarioLoader, Task
from drmpc.modeling.expressions.native.runner import Runner

_KINK_CHANGE = 0.5  # Over half the difference, curvature stays. That of a kink doubles or vanishes.


class Workspace:
    """The memory in which one thread solves tasks of one shape. What it held before has no say in a result.

    Attributes:
        task: The one that it holds.
    """

    def __init__(self, task: Task) -> None:
        stages = task.stages
        patterns = stages.patterns
        tape, _, stage, _ = stages.derivatives
        rows = len(stages.names)
        self.size = (stages.horizon + 1) * task.count
        self.nodes = Nodes(
            n=stages.n,
            m=stages.m,
            shift=aligned_zeros(rows, self.size),
            offsets=stages.offsets,
            cost_row=stages.cost,
            cost_entries=stage.stop - stage.start,
            dynamics=Sparse(patterns.dynamics, stages.n),
            dynamics_t=Sparse(patterns.dynamics_t, stages.m),
            rows=Sparse(patterns.rows, rows),
            hessian=Sparse(patterns.hessian, stages.m),
            dynamics_pattern=np.ascontiguousarray(patterns.dynamics),
            rows_pattern=np.ascontiguousarray(patterns.rows),
            tolerances=stages.tolerances,
            softness=stages.softness,
            bound_rows=stages.bound_rows,
            has_roots=stages.has_roots,
            has_mixtures=task.mixtures is not None,
            tape=Runner(tape),
            value_tape=Runner(stages.value_tape),
            two_steps=aligned_zeros(2, stages.m, task.count + -task.count % LANES),
            evaluate_in_python=self._evaluate,
        )
        self.nodes.evaluate = bound(evaluate_subject, self.nodes)
        self._loader = ScenarioLoader(task)
        self.nodes.scenarios = self._loader.scenarios
        self._stages: Stages | None = None
        self._shifted: tuple[bytes, tuple[int, ...]] | None = None
        self.load(task)

    def load(self, task: Task) -> None:
        """Take the data of another task of the same shape. Only what differs from the last is copied."""
        self.task = task
        self._loader.load(task)
        stages = task.stages
        shifted = (task.backoff.tobytes(), task.discarded)
        if stages is self._stages and shifted == self._shifted:
            return
        nodes = self.nodes
        if stages is not self._stages:
            nodes.penalties = stages.penalties
            nodes.input_floor = stages.input_floor
            nodes.input_reach = stages.input_reach
        if self._shifted is None or task.discarded != self._shifted[1]:
            nodes.kept = task.kept()
        nodes.shift[:] = task.node_shift()
        self._stages = stages
        self._shifted = shifted

    def new_point(self, nodes: int) -> Point:
        stages = self.task.stages
        return Point(
            point=aligned_zeros(self.nodes.tape.inputs, nodes),
            values=aligned_zeros(stages.width, nodes),
            summary=np.zeros((3, stages.rows.stop)),
            size=np.zeros(stages.m),
            input_size=np.zeros(stages.nu),
        )

    def new_proposal(self, count: int) -> Proposal:
        """For `count` scenarios: all, or their mean alone."""
        stages = self.task.stages
        nodes = (stages.horizon + 1) * count
        return Proposal(
            room=np.zeros(len(stages.names)),
            exact_pattern=Sparse(np.empty((0, 3), np.int64), stages.m),
            change=aligned_zeros(stages.m, nodes),
            keys=np.zeros(self.nodes.shift.size, np.int64),
            multipliers=np.zeros(self.nodes.shift.size),
            costate=aligned_zeros(stages.m, nodes),
            mixture=np.ones(count),
        )

    def new_curvature(self, step: Proposal) -> Curvature:
        """It gives the `step` the memory for its exact Hessian."""
        involved = self.task.stages.involved
        nonzeros = len(involved) ** 2
        step.exact_entries = aligned_zeros(nonzeros, step.change.shape[1])
        step.exact_pattern.entries = np.zeros(nonzeros, np.uint64)
        step.exact_pattern.columns = np.zeros(nonzeros, np.uint64)
        return Curvature(
            nodes=self.nodes,
            step=step,
            difference=DIFFERENCE,
            involved=involved,
            probe=self.new_point(step.change.shape[1]),
            base=np.zeros(step.change.shape),
            gradient=np.zeros(step.change.shape),
        )

    def new_mean_curvature(self, step: Proposal) -> MeanCurvature:
        mean = self.new_proposal(1)
        mean.origin = self.new_point(mean.change.shape[1])
        hook = bound(differentiate, self.new_curvature(mean))
        return MeanCurvature(nodes=self.nodes, step=step, mean=mean, differentiate=hook)

    def iterate(self, point: Point) -> Iterate:
        """A view, which is valid until the point changes."""
        return Iterate(self.task, point.point, self.nodes.shift, self.nodes.substeps, point)

    def put_iterate(self, iterate: Iterate, point: Point) -> None:
        self.nodes.substeps = iterate.substeps
        point.point[:] = iterate.point
        point.values[:] = iterate.values
        point.summary[:] = iterate.summary
        point.size[:] = iterate.size
        point.input_size[:] = iterate.input_size
        point.cost = iterate.cost

    def step(self, proposal: Proposal) -> Step:
        """A view, which is valid until the next proposal."""
        actives = proposal.actives
        return Step(
            proposal.change,
            proposal.keys[:actives],
            proposal.multipliers[:actives],
            proposal.curvature,
            proposal.remaining,
            proposal.costate,
            proposal.exact,
            proposal.mixture if self.task.mixtures is not None else None,
        )

    def put_step(self, step: Step, proposal: Proposal) -> None:
        proposal.change[:] = step.change
        proposal.actives = len(step.keys)
        proposal.keys[: len(step.keys)] = step.keys
        proposal.multipliers[: len(step.keys)] = step.multipliers
        proposal.curvature = step.curvature
        proposal.remaining = step.remaining
        proposal.has_costate = step.costate is not None
        if step.costate is not None:
            proposal.costate[:] = step.costate
        proposal.exact = step.exact
        proposal.may_keep = False
        proposal.mixture[:] = 1.0 if step.mixture is None else step.mixture

    def put_hessian(self, hessian: Hessian, proposal: Proposal) -> None:
        """Make it the proposal's exact Hessian."""
        pattern = Sparse(hessian.pattern, self.task.stages.m)
        proposal.exact_entries = hessian.entries
        proposal.exact_pattern.starts = pattern.starts
        proposal.exact_pattern.entries = pattern.entries
        proposal.exact_pattern.columns = pattern.columns

    def _evaluate(self, wanted: int) -> int:
        nodes = self.nodes
        subject = nodes.subject
        if wanted != UNMEASURED:
            self.put_iterate(Iterate(self.task, subject.point, nodes.shift, nodes.substeps), subject)
        else:
            count = subject.point.shape[1] // (self.task.stages.horizon + 1)
            subject.values[:] = self.task.stages.evaluate(subject.point, count, nodes.substeps)
        return 0

    @cached_property
    def _curvature(self) -> Curvature:
        step = self.new_proposal(self.task.count)
        step.origin = self.new_point(self.size)
        return self.new_curvature(step)

    def exact_hessian(self, iterate: Iterate, step: Step, difference: float = DIFFERENCE) -> Hessian:
        """The Lagrangian's, with the multipliers and the costate of `step`. See `Curvature`."""
        curvature = self._curvature
        proposal = curvature.step
        self.put_iterate(iterate, proposal.origin)
        self.put_step(step, proposal)
        curvature.difference = difference
        differentiate(curvature, 0)
        return Hessian(proposal.exact_entries.copy(), proposal.exact_pattern.pattern())

    def straddles_kink(self, iterate: Iterate, step: Step) -> bool:
        """Whether `exact_hessian` takes a jump of the gradient for curvature, which would make any step tiny."""
        stages = self.task.stages
        size = iterate.size[stages.involved]
        units = np.outer(size, size)[:, :, None]
        wide = self.exact_hessian(iterate, step).entries.reshape(len(size), len(size), -1) * units
        narrow = self.exact_hessian(iterate, step, DIFFERENCE / 2).entries.reshape(wide.shape) * units
        change = np.abs(wide - narrow)
        first = slice(self.task.count)  # The states of these nodes are given.
        change[: -stages.nu, :, first] = 0.0
        change[:, : -stages.nu, first] = 0.0
        gradient: Array = np.empty(step.change.shape)
        fill_row_gradient(self.nodes, self._curvature.step, iterate.values, 1.0, gradient)
        slope = np.abs(gradient * iterate.size[:, None]).max()
        return bool((change > _KINK_CHANGE * np.abs(wide) + slope).any())
