"""A day of keeping a room above 20 °C with an on/off heat pump, from its thermometer alone.

drmpc simulate controllers/heat_pump.py --out out/
"""

import drmpc as dr
from models import heat_pump

modelled = heat_pump.uncertainty()
problem = heat_pump.problem()
nominal = dr.ScenarioMPC(problem)
# Every step of a plan is certified. The compressor is too slow to make up at short notice for a room that was
# left to cool, so back-offs that grow along the horizon have to start it early.
controllers = {
    "nominal": nominal,
    "tightened": dr.CertifiedMPC(
        nominal, modelled, ambiguity=dr.KLBall(0.002), max_risk=0.05, samples=2000, tighten=True
    ),
}

estimator = dr.ExtendedKalmanFilter(problem, modelled, measure=heat_pump.measure)
# A drift of 0.05 standard deviations has a KL divergence of 0.00125, so each plan's certificate covers it.
uncertainty = dr.shift(modelled, mean={"gains": -0.05})
x0 = heat_pump.x0
steps = 96
episodes = 20
