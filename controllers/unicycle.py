"""A robot passes two walkers. Each plan may touch either of them, at any of its 30 steps, once in a thousand.

drmpc simulate controllers/unicycle.py --out out/
"""

import drmpc as dr
from models import unicycle

uncertainty = unicycle.uncertainty()
problem = unicycle.problem()
nominal = dr.ScenarioMPC(problem)
# So small a risk needs a set without a floor. At radius 0 it is that of the modelled distributions.
point = dr.KLBall(0)
controllers = {
    "nominal": nominal,
    "each step": dr.CertifiedMPC(nominal, uncertainty, ambiguity=point, max_risk=0.05, tighten=True),
    "joint": dr.CertifiedMPC(nominal, uncertainty, ambiguity=point, max_joint_risk=1e-3, tighten=True),
}

x0 = unicycle.x0
steps = 30
episodes = 10
