"""CVaR constraints against a worst case, inside the optimiser, and an independent certificate for each plan."""

import drmpc as dr
from models import van_der_pol

problem = van_der_pol.problem()
uncertainty = van_der_pol.uncertainty()
wider = dr.shift(uncertainty, spread=2)

for radius in (0.0, 0.02, 0.1):
    ball = dr.MMDBall(radius)
    mpc = dr.ScenarioMPC(
        problem,
        uncertainty,
        scenarios=50,
        robust_cost=ball,
        robust_cvar=ball,
        cvar_risk=0.2,
        extra_scenarios=wider,
    )
    plan = dr.CertifiedMPC(mpc, uncertainty, ambiguity=dr.MMDBall(0.01), max_risk=0.05).plan(van_der_pol.x0)
    print(
        f"radius {radius:4}: cost {plan.cost:.2f}, certified risk {plan.certificate.risk['wall'].max():.1%}"
    )
