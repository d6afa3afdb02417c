"""A car passes an obstacle in a side wind whose gusts have heavier tails than modelled.

drmpc simulate controllers/vehicle.py --out out/
"""

import drmpc as dr
from models import vehicle

modelled, problem = vehicle.uncertainty(), vehicle.problem()
feedback = dr.ScenarioMPC(problem, modelled, scenarios=5, policy="feedback")
ball = dr.TotalVariationBall(0.02)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "feedback": feedback,
    "tightened": dr.CertifiedMPC(
        feedback, modelled, ambiguity=ball, max_risk=0.05, samples=2000, tighten=True
    ),
}

uncertainty = dr.shift(modelled, tails=10, only=["drift"])
x0 = vehicle.x0
steps = 28
episodes = 30
