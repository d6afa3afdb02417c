"""A car passes an obstacle in a side wind whose gusts have heavier tails than modelled.

drmpc simulate controllers/vehicle.py --out out/
"""

import drmpc as dr
from models import vehicle

modelled = vehicle.uncertainty()
problem = vehicle.problem()
feedback = dr.ScenarioMPC(problem, modelled, scenarios=5, policy="feedback")
# The ball sits on the margin one step ahead, which holds one gust. On each draw of a whole plan, 2% of outliers
# would put 5% out of reach from the second step on.
ball = dr.TotalVariationBall(0.02)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "feedback": feedback,
    "tightened": dr.CertifiedMPC(
        feedback,
        modelled,
        ambiguity=ball,
        max_risk=0.05,
        samples=2000,
        tighten=True,
        scope="first_step",
        space="margin",
    ),
}

# These tails move a gust by 0.018 in total variation, so each plan's certificate covers them. The obstacle stays
# where it is for a whole episode, so the loop's rate is observed, and not certified.
uncertainty = dr.shift(modelled, tails=20, only=["drift"])
x0 = vehicle.x0
steps = 28
episodes = 30
