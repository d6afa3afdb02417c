"""A plant whose margin is known in closed form, and a closed loop that shares no code with the account."""

from typing import NamedTuple

import numpy as np

import drmpc as dr

MODEL = dr.Model.linear(A=0, B=1, E=1)  # x⁺ = u + w
LIMITED = dr.ControlProblem(MODEL, 2, stage_cost=lambda v: (v.x - 50) ** 2, state_bounds={"x": (None, 1)})


class Clipped:
    """A user's controller for x⁺ = u + w with x ≤ 1, in closed form. It wants x at `target(step)`."""

    def __init__(self, problem=LIMITED, target=lambda step: 50.0):
        self.problem = problem
        self.target = target

    def plan(self, x, *, previous=None, backoff=None):
        problem = self.problem
        lag = problem.reach[0] - 1
        step = 0 if previous is None else previous.step + 1
        u = min(self.target(step), 1 - problem.backoff_array(backoff)[0, lag])
        inputs = np.full((problem.horizon, 1), u)
        # With the predictions given, no rollout is made, which keeps long runs quick.
        predicted = {"states": inputs, "margins": inputs.T - 1}
        return dr.Plan.create(problem, x, inputs, previous=previous, backoff=backoff, **predicted)


class Run(NamedTuple):
    states: np.ndarray  # After each step
    plans: list  # One more than the steps, so that the last one's account has them all

    def backoffs(self, row="x_upper"):
        return np.array([plan.account[row].backoff for plan in self.plans[:-1]])


def run(controller, disturbances, x0=(0.0,), previous=None, applied=lambda plan: plan.u, **options):
    """`disturbances` has each step's, or a function of the plans so far that gives it."""
    model = controller.problem.model
    plan = previous
    x = np.array(x0)
    states = []
    plans = []
    for w in disturbances:
        plan = controller.plan(x, previous=plan, **options)
        plan = plan.recovery or plan
        plan = plan.applied(applied(plan))
        plans.append(plan)
        x = model.step(x, plan.acting_input, np.atleast_1d(w(plans) if callable(w) else w))
        states.append(x)
    return Run(np.array(states), [*plans, controller.plan(x, previous=plan, **options)])


def worst_excess(events, rate):
    """The most by which the count in any window exceeds `rate` times its length."""
    path = np.concatenate([[0], np.cumsum(events - rate)])
    return (path - np.minimum.accumulate(path)).max()


def normal(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)
