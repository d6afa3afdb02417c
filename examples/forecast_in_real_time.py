"""A pumped tank, written as a DAE, follows a level schedule with a new rain forecast and 20 ms for each step."""

import numpy as np
from scipy import stats

import drmpc as dr

model = dr.Model.continuous(
    lambda v: {"level": v.pump + v.rain + v.error - v.flow, "flow": 4 * v.flow**2 + 0.2 * v.flow - v.level},
    states=["level"],
    inputs=["pump"],
    algebraic={"flow": 1.0},
    parameters={"rain": 0.0, "error": 0.0, "target": 1.0},
    dt=0.5,
)
problem = dr.ControlProblem(
    model,
    horizon=12,
    stage_cost=lambda v: (v.level - v.target) ** 2,
    constraints={"rim": lambda v: v.level <= 2},
    input_bounds={"pump": (0, 1.5)},
    input_rate_bounds={"pump": (-0.4, 0.4)},
    input_rate_costs={"pump": 0.1},
    profiles={"target": lambda time: 1.0 if time < 3 else 2.0},
)
uncertainty = dr.Uncertainty(per_step={"error": stats.norm(0, 0.03)})
mpc = dr.ScenarioMPC(problem, uncertainty, scenarios=30, policy="feedback", fresh=True, time_limit=0.02)
mpc.plan([1.0])  # The first plan loads the compiled code, so it is made before the loop.

rng = np.random.default_rng(0)
level = np.array([1.0])
plan = None
for step in range(16):
    forecast = 0.2 * np.sin(0.3 * (step + np.arange(13))) ** 2
    plan = mpc.plan(level, previous=plan, parameters={"rain": forecast})
    pump = plan.u if plan.solved else plan.last_input
    level = model.step(level, pump, {"rain": forecast[0], "error": rng.normal(0, 0.03)})
    print(f"step {step:2}: {plan.status.value:13} pump {pump[0]:.2f}, level {level[0]:.3f}")
