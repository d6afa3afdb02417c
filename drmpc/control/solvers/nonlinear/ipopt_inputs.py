"""The inputs at every node of IPOPT's program, from those that the policy and the blocks leave free.

Feedback in a held step needs the scenarios' mean state. That is a variable, with an equation like a gap, since
otherwise every input would depend on every scenario and the Hessian would be dense.
"""

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.task import Task
from drmpc.modeling.step_gains import step_gains


class InputLayout:
    """Both directions between the nodes' inputs and the free ones, for one task.

    Attributes:
        decision: For each node before the last step, the column of its free input.
        gains: The steps' gains side by side, (nu, H × nx). Empty without feedback.
        centred: The steps whose feedback acts on the distance from the mean.
    """

    def __init__(self, task: Task) -> None:
        stages = task.stages
        self._task = task
        self._blocking = stages.blocking
        self.decision: Indices = self._blocking.of_step.repeat(task.count)
        if task.policy.has_recourse:  # The scenarios share the first block.
            scenario = np.tile(np.arange(task.count), stages.horizon)
            self.decision = np.maximum((self.decision - 1) * task.count + scenario + 1, 0)
        self.gains = np.empty((stages.nu, 0))
        self.centred: list[int] = []
        if task.gain is not None:
            self.gains = np.hstack(tuple(step_gains(task.gain, stages.horizon)))
            self.centred = np.flatnonzero(self._blocking.is_held).tolist()

    def free(self, w: Array) -> tuple[Array, Array]:
        """The free inputs of `w` (m, H + 1, count), (nu, decision), and the mean states of the centred steps."""
        task = self._task
        stages = task.stages
        states = w[: stages.nx, :-1]
        inputs = w[stages.n :, :-1]
        means = states[:, self.centred] @ task.weights
        if task.gain is not None:
            fed_back = states.copy()
            fed_back[:, self.centred] -= means[:, :, None]
            inputs = inputs - np.einsum("kux,xks->uks", step_gains(task.gain, stages.horizon), fed_back)
        _, first_nodes = np.unique(self.decision, return_index=True)
        return inputs.reshape(stages.nu, -1)[:, first_nodes], means

    def applied(self, free: ca.MX, states: ca.MX, means: ca.MX, gains: ca.MX) -> ca.MX:
        """The inputs at every node, from the `states` there. The last step repeats those of the one before."""
        stages = self._task.stages
        count = self._task.count
        inputs = free[:, self.decision.tolist()]
        if self._task.gain is not None:
            fed_back = ca.horzsplit(states[: stages.nx, :-count], count)
            for column, step in enumerate(self.centred):
                fed_back[step] -= ca.repmat(means[:, column], 1, count)
            steps = zip(ca.horzsplit(gains, stages.nx), fed_back, strict=True)
            inputs += ca.hcat([gain @ x for gain, x in steps])
        return ca.horzcat(inputs, inputs[:, -count:])

    def true_means(self, states: ca.MX, weights: ca.MX) -> ca.MX:
        """What the variables for the mean states must equal, (nx, centred step)."""
        nx = self._task.stages.nx
        by_step = ca.horzsplit(states[:nx, :], self._task.count)
        return ca.horzcat(ca.MX(nx, 0), *(by_step[step] @ weights for step in self.centred))
