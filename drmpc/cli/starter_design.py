"""A tank that should stand as full as it can without spilling. Put your own plant in its place.

drmpc simulate design.py --out study/   # Runs the closed loop, and writes a plot and a report
drmpc certify design.py --out audit/    # Bounds its risk, and exits with 0 if that is allowed
"""

from scipy import stats

import drmpc as dr

# The plant. Each function gets `v`, which has every quantity by name.
model = dr.Model.continuous(
    lambda v: {"level": v.pump + v.inflow - 0.2 * v.level},  # d(level)/dt
    states=["level"],
    inputs=["pump"],
    parameters={"inflow": 0.1},  # With its nominal value
    dt=1.0,
    units={"level": "m", "pump": "m/min", "inflow": "m/min", "time": "min"},  # For the report
)

# The cost pulls the level up to the rim, so only the risk holds it back.
problem = dr.ControlProblem(
    model,
    horizon=5,
    stage_cost=lambda v: (v.level - 2) ** 2,
    constraints={"rim": lambda v: v.level <= 2},
    input_bounds={"pump": (0, 1)},
)

# What is not known: here a new inflow at each step. For a log of yours, see dr.fit_disturbances.
uncertainty = dr.Uncertainty(per_step={"inflow": stats.norm(0.1, 0.03)})

# How wrong that may be. This ball covers a drift of the mean by 0.1 standard deviations.
ambiguity = dr.KLBall(radius=0.005)

# The probability of a spill that you accept at each step. The commands judge by it.
max_risk = 0.05

# `certified` backs off from the rim until its plan is proven safe enough. It aims under max_risk,
# since no number of episodes can confirm a risk that lies right on the limit.
nominal = dr.ScenarioMPC(problem)
certified = dr.CertifiedMPC(nominal, uncertainty, ambiguity=ambiguity, max_risk=0.01, tighten=True)

# To see both controllers, add --set compare=true to a command.
compare = dr.option("compare", False)
controllers = {"nominal": nominal, "certified": certified} if compare else {"certified": certified}

# Each simulated episode starts at x0, and runs for so many steps.
x0 = [1.5]
steps = 8
episodes = 300
