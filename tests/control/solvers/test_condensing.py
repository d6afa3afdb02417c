"""The condensed Hessians, against differences of the simulated cost. On a linear plant those are exact."""

import numpy as np
import pytest

import drmpc as dr
from drmpc.control.solvers.compiled.condensing import by_columns, by_scenarios
from drmpc.control.solvers.compiled.nodes import COST_HESSIAN, MEAN_COST_HESSIAN
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.nonlinear.condensed import CondensedSteps
from drmpc.control.solvers.nonlinear.workspace import Workspace
from drmpc.control.solvers.policies import SHARED
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task

A = np.array([[1.0, 0.5], [-0.1, 0.9]])
B = np.array([[0.125, 0.2], [0.5, -0.1]])
GAINS = np.array([0.5, 0.9, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 2.0])  # More than one vector of scenarios


def cost(inputs, gains):
    """The mean of Σ |x|² + |u|² from rest, where each scenario has its own gain on the inputs."""
    x = np.zeros((2, len(gains)))
    total = 0.0
    for u in inputs:
        total += (x**2).sum(axis=0).mean() + u @ u
        x = A @ x + np.outer(B @ u, gains)
    return total


@pytest.mark.parametrize("blocks", [None, [1, 3, 1, 1, 1, 1, 1, 2, 2]])
@pytest.mark.parametrize(
    ("condense", "kind"),
    [(by_columns, COST_HESSIAN), (by_scenarios, COST_HESSIAN), (by_scenarios, MEAN_COST_HESSIAN)],
)
def test_the_hessian_is_that_of_all_scenarios_or_of_their_mean(blocks, condense, kind):
    gains = GAINS if kind == COST_HESSIAN else GAINS.mean(keepdims=True)
    model = dr.Model.discrete(
        lambda v: {"x": A @ v.x + v.gain * (B @ v.u)},
        states={"x": 2},
        inputs={"u": 2},
        parameters={"gain": 1.0},
    )
    problem = dr.ControlProblem(
        model,
        13,
        stage_cost=lambda v: v.x.T @ v.x + v.u.T @ v.u,
        terminal_cost=lambda v: 0 * v.x[0],
        blocks=blocks,
    )
    mpc = dr.ScenarioMPC(problem, dr.Uncertainty(constant={"gain": GAINS}), scenarios=len(GAINS))
    data = (np.zeros(2), np.zeros(2), problem.parameters_at(0), mpc.draws(), np.array(mpc.weights))
    task = Task(Stages.of(problem, SHARED), SHARED, *data, problem.backoff_array(None), None)
    workspace = Workspace(task)
    step = workspace.new_proposal(task.count)
    step.origin = workspace.new_point(workspace.size)
    workspace.put_iterate(Iterate.at(task, task.constant_guess(np.zeros(2)), 1), step.origin)
    steps = CondensedSteps(workspace, step)
    condense(steps.condensing, kind)

    size = 2 * len(problem.blocks)
    moves = np.eye(size).reshape(size, -1, 2)[:, problem.block_of_step]
    expected = [[(cost(a + b, gains) - cost(a - b, gains)) / 2 for a in moves] for b in moves]
    assert np.tril(steps.qp.hessian[:, :size]) == pytest.approx(np.tril(expected))
