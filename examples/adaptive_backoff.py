"""A tank whose inflow turns three times as rough halfway. `AdaptiveMPC` is told nothing of it, and is restarted too."""

import numpy as np

import drmpc as dr

model = dr.Model.discrete(
    lambda v: {"level": 0.9 * v.level + v.pump + v.inflow},
    states=["level"],
    inputs=["pump"],
    parameters={"inflow": 0.0},
)
problem = dr.ControlProblem(
    model, horizon=5, stage_cost=lambda v: (v.level - 2) ** 2, state_bounds={"level": (None, 1)}
)
adaptive = dr.AdaptiveMPC(dr.ScenarioMPC(problem), max_risk=0.05)

rng = np.random.default_rng(0)
x = [0.0]
plan = None
for spread in (0.05, 0.15):
    for inflow in rng.normal(0, spread, 400):
        plan = adaptive.plan(x, previous=plan)
        x = model.step(x, plan.u, [inflow])
    print(f"A spread of {spread} needs a back-off of {1.645 * spread:.3f}:\n{plan.account}\n")
    plan = adaptive.restore(adaptive.save(plan))  # The text could have waited in a file.
