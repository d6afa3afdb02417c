"""Compare two controllers under a drift that neither has seen, and look into the worst episode."""

from scipy import stats

import drmpc as dr

model = dr.Model.discrete(
    lambda v: {"level": 0.9 * v.level + v.inflow + v.rain},
    states=["level"],
    inputs=["inflow"],
    parameters={"rain": 0.0},
)
problem = dr.ControlProblem(
    model,
    horizon=5,
    stage_cost=lambda v: (v.level - 1.2) ** 2 + 0.1 * v.inflow**2,
    constraints={"spill": lambda v: v.level <= 1.0},
    input_bounds={"inflow": (-1, 1)},
)
modelled = dr.Uncertainty(per_step={"rain": stats.norm(0, 0.05)})
nominal = dr.ScenarioMPC(problem)
safe = dr.CertifiedMPC(
    nominal, modelled, ambiguity=dr.KLBall(0.02), max_risk=0.1, tighten=True, scope="first_step"
)

study = dr.simulate(
    {"nominal": nominal, "safe": safe}, dr.shift(modelled, mean=0.2), x0=[0.5], steps=6, episodes=100
)
print(study)

worst = study.replay("safe")
print(f"\nThe last plan of the worst episode, number {worst.episode}:\n{worst.plans[-1].certificate}")
