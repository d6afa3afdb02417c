"""The stiff fan motor runs up against its current limit and then its temperature limit, under load spikes.

drmpc simulate controllers/motor.py --out out/
"""

import drmpc as dr
from models import motor

modelled = motor.uncertainty()
problem = motor.problem()
scenario = dr.ScenarioMPC(problem, modelled, scenarios=5)
ball = dr.MMDBall(radius=0.01)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "scenario": scenario,
    "tightened": dr.CertifiedMPC(
        scenario, modelled, ambiguity=ball, max_risk=0.05, samples=2000, tighten=True, scope="first_step"
    ),
}

# The margin one step ahead holds one load, so these outliers move it by an MMD of at most 0.007 √2, inside the ball.
# The drag stays the same for a whole episode, so the loop's rate is observed, and not certified.
uncertainty = dr.shift(modelled, outliers=0.007, only=["load"])
x0 = motor.x0
steps = 30
episodes = 20
