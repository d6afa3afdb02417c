"""Nominal, scenario and tightened MPC on the Van der Pol oscillator, when outliers appear that none has seen.

drmpc simulate controllers/van_der_pol.py --out out/
"""

import drmpc as dr
from models import van_der_pol

modelled = van_der_pol.uncertainty()
hard = van_der_pol.problem()
# A soft wall lets a controller come back after an outlier has carried it too far for any plan.
problem = hard.replace(
    constraints=hard.constraints | {"wall": dr.Constraint(hard.constraints["wall"], soft=1e3)}
)
# With so few scenarios the violation rate is a matter of the seed. benchmarks/studies/outliers.py tries many.
scenario = dr.ScenarioMPC(problem, modelled, scenarios=3, fresh=True, seed=1)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "scenario": scenario,
    "tightened": dr.CertifiedMPC(
        scenario, modelled, ambiguity=dr.MMDBall(radius=0.01), max_risk=0.05, tighten=True
    ),
}

# Each margin of a plan holds one error of the state, and outliers with a share p move it by an MMD of at most p√2.
# So these lie inside the ball. The loop meets a new error at each step, so its rate is observed, and not certified.
uncertainty = dr.shift(modelled, outliers=0.007, outlier_size=8)
x0 = van_der_pol.x0
steps = 12
episodes = 110
