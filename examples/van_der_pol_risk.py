"""The Van der Pol figure of Zhu et al. (CDC 2020): no scenario violates, yet the worst case is far from 0."""

import matplotlib.pyplot as plt
import numpy as np

import drmpc as dr
from models import van_der_pol

problem = van_der_pol.problem()
uncertainty = van_der_pol.uncertainty()
ball = dr.MMDBall(0.01)
mpc = dr.ScenarioMPC(problem, uncertainty, scenarios=20, seed=0)
plan = mpc.plan(van_der_pol.x0)
states = plan.rollout(mpc.draws()).states  # (step, state, scenario)
time = problem.model.dt * np.arange(problem.horizon + 1)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(time, states[:, 0], color="C0", linewidth=0.6)
left.axhline(1.5, color="C3")
left.set(xlabel="time", ylabel="position", title="20 scenarios under one input sequence")

# The paper puts the ball on the states of the very scenarios that made the plan.
safe = dr.Box(upper=[1.5 + 1e-7, np.inf])
own = [dr.worst_case_probability(step.T, ball, safe=safe).upper for step in states[1:]]
right.plot(time[1:], own, "o-", label="ball on the states of the 20 scenarios")
for space, label in (("state", "ball on the state"), ("margin", "ball on the margin")):
    fresh = dr.CertifiedMPC(
        mpc, uncertainty, ambiguity=ball, max_risk=0.05, samples=2000, space=space
    ).certify(plan)
    right.plot(time[1:], fresh.risk["wall"], "o-", label=f"{label}, 2,000 fresh samples, 95% confidence")
right.plot(time[1:], fresh.empirical["wall"], ".--", color="0.4", label="observed on the fresh samples")
right.set(xlabel="time", ylabel="worst-case P(position > 1.5)", ylim=(0, 1.5 * right.get_ylim()[1]))
right.legend(frameon=False, loc="upper left")

print("on the scenarios:", np.round(own, 3))
print(fresh)
figure.savefig("van_der_pol_risk.png", dpi=110)
