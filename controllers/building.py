"""Two days of heating a building zone at the least price, on days that are colder than forecast.

drmpc simulate controllers/building.py --out out/
"""

import drmpc as dr
from models import building

modelled = building.uncertainty()
problem = building.problem()
scenario = dr.ScenarioMPC(problem, modelled, scenarios=5)
# The ball sits on each draw. The last hour of a plan holds 25, which puts 5% out of reach, so the applied input
# is certified.
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "scenario": scenario,
    "tightened": dr.CertifiedMPC(
        scenario,
        modelled,
        ambiguity=dr.KLBall(0.02),
        max_risk=0.05,
        samples=2000,
        tighten=True,
        scope="first_step",
    ),
}

# A drift of 0.2 standard deviations has a KL divergence of 0.02, so each plan's certificate covers it. The loop keeps
# meeting the same forecast error, so its rate is observed, and not certified.
uncertainty = dr.shift(modelled, mean={"forecast_error": -0.2})
x0 = building.x0
steps = 48
episodes = 20
