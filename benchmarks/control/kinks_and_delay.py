"""The CPU time of a warm step with kinked costs beside IPOPT, and with dead time beside hand-written delay states.

python -m benchmarks.control.kinks_and_delay
"""

import time

import casadi as ca
import numpy as np
from scipy import stats

import drmpc as dr

STEPS = 20
DELAY = 30
SAMPLES = 5_000
GUSTS = dr.Uncertainty(per_step={"w": stats.norm(0, 0.05)})
STIFFENING = {"linear": 0.0, "nonlinear": 0.3}
COSTS = {
    "smooth": lambda v: (v.x - 1) ** 2 + 0.01 * v.u**2,
    "abs of the input": lambda v: (v.x - 1) ** 2 + 0.05 * ca.fabs(v.u),
    "abs of both": lambda v: ca.fabs(v.x - 1) + 0.1 * ca.fabs(v.u),
}


def spring(plant, delay=0, *, by_hand=False):
    """A damped spring. By hand, the commands pass through the states `pipe`."""
    stiffening = STIFFENING[plant]

    def step(v):
        force = v.pipe[0] if by_hand else v.u
        speed = v.speed + 0.2 * (force + v.w - 0.8 * v.speed - v.x - stiffening * v.x**3)
        pipe = {"pipe": ca.vertcat(v.pipe[1:], v.u)} if by_hand else {}
        return {"x": v.x + 0.2 * speed, "speed": speed} | pipe

    states = {"x": 1, "speed": 1} | ({"pipe": delay} if by_hand else {})
    delays = {} if by_hand else {"u": delay}
    return dr.Model.discrete(step, states=states, inputs=["u"], parameters={"w": 0.0}, delay=delays)


def warm_step(model, horizon, cost, **options):
    """The median milliseconds in a closed loop, and its last plan."""
    problem = dr.ControlProblem(
        model, horizon, stage_cost=COSTS[cost], input_bounds={"u": (-2, 2)}, state_bounds={"x": (None, 1.05)}
    )
    mpc = dr.ScenarioMPC(problem, GUSTS, **options)
    plan = mpc.plan(np.zeros(model.nx))
    seconds = []
    for gust in np.random.default_rng(0).normal(0, 0.05, STEPS):
        x = model.step(plan.x, plan.acting_input, [gust])
        began = time.process_time()
        plan = mpc.plan(x, previous=plan)
        seconds.append(time.process_time() - began)
        assert plan.status is dr.Status.SOLVED
    return 1e3 * np.median(seconds), plan


def rollout_time(plan):
    draws = GUSTS.draw(plan.problem.model, SAMPLES, plan.problem.horizon, 0)
    seconds = []
    for _ in range(5):
        began = time.process_time()
        plan.rollout(draws)
        seconds.append(time.process_time() - began)
    return 1e3 * np.median(seconds)


def kinks():
    print("| plant | cost | scenarios | ms | IPOPT ms |\n|---|---|---|---|---|")
    for plant in STIFFENING:
        for cost in COSTS:
            for scenarios in (1, 20):
                ours, _ = warm_step(spring(plant), 20, cost, scenarios=scenarios)
                ipopt, _ = warm_step(spring(plant), 20, cost, scenarios=scenarios, solver="ipopt")
                print(f"| {plant} | {cost} | {scenarios} | {ours:.2f} | {ipopt:.1f} |", flush=True)


def dead_time():
    print("| plant | policy | plan ms: no delay, delay, by hand | rollout ms: likewise |\n|---|---|---|---|")
    for plant in STIFFENING:
        for policy in ("shared", "feedback"):
            models = (spring(plant), spring(plant, DELAY), spring(plant, DELAY, by_hand=True))
            runs = [warm_step(model, 50, "smooth", policy=policy) for model in models]
            plans = ", ".join(f"{milliseconds:.2f}" for milliseconds, _ in runs)
            rollouts = ", ".join(f"{rollout_time(plan):.1f}" for _, plan in runs)
            print(f"| {plant} | {policy} | {plans} | {rollouts} |", flush=True)


if __name__ == "__main__":
    kinks()
    print()
    dead_time()
