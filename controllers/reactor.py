"""The stirred-tank reactor at its temperature limit, with a catalyst that is more active than modelled.

drmpc simulate controllers/reactor.py --out out/
"""

import drmpc as dr
from models import reactor

modelled = reactor.uncertainty()
problem = reactor.problem().replace(
    constraints={"hot": dr.Constraint(lambda v: v.temperature <= 134.2, soft=10)}
)
recourse = dr.ScenarioMPC(problem, modelled, scenarios=5, policy="recourse")
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "recourse": recourse,
    "tightened": dr.CertifiedMPC(
        recourse, modelled, ambiguity=dr.KLBall(0.02), max_risk=0.05, samples=2000, tighten=True
    ),
}

# A normal mean that moves by s standard deviations has a KL divergence of s²/2, so this lies inside the ball,
# which sits on each constant. The loop keeps meeting the same ones, so its rate is observed, and not certified.
uncertainty = dr.shift(modelled, mean={"activity": 0.2})
x0 = reactor.x0
steps = 25
episodes = 40
