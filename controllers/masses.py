"""Oscillating masses that are kicked close to their displacement limit, and shaken harder than modelled.

drmpc simulate controllers/masses.py --out out/
"""

import drmpc as dr
from models import masses

modelled = masses.uncertainty()
problem = masses.problem().replace(
    state_bounds=None,
    constraints={"position": dr.Constraint(lambda v: v.position, lower=-1.2, upper=1.2, soft=1e3)},
)
feedback = dr.ScenarioMPC(problem, modelled, scenarios=10, policy="feedback")
ball = dr.WassersteinBall(0.01, relative=True)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "feedback": feedback,
    "tightened": dr.CertifiedMPC(
        feedback, modelled, ambiguity=ball, max_risk=0.1, samples=1000, tighten=True, scope="first_step"
    ),
}

# One step ahead a margin is linear in the shakes, so this moves it by under 0.01 standard deviations, inside the ball.
uncertainty = dr.shift(modelled, spread=1.01)
x0 = masses.x0
steps = 20
episodes = 40
