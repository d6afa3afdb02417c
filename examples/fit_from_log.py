"""From a log of one noisy reading to a certified controller, and its first steps on the plant."""

import numpy as np

import drmpc as dr

model = dr.Model.discrete(
    lambda v: {"wall": 0.9 * v.wall + 0.1 * v.room, "room": 0.7 * v.room + 0.2 * v.wall + v.heat + v.draught},
    states=["wall", "room"],
    inputs=["heat"],
    parameters={"draught": 0.0},
)
problem = dr.ControlProblem(model, 4, stage_cost=lambda v: v.heat**2, state_bounds={"room": (20, None)})


class Building:
    """Stands in for the real one. Its draught has a memory and a daily cycle, and its sensor is noisy."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.x = np.array([20.0, 20.0])
        self.gust = 0.0
        self.hour = 0

    def read(self):
        return self.x[1] + self.rng.normal(0, 0.02)

    def heat(self, u):
        self.gust = 0.8 * self.gust + self.rng.normal(0, 0.05)
        self.x = model.step(self.x, u, {"draught": self.gust + 0.2 * np.sin(2 * np.pi * self.hour / 24)})
        self.hour += 1


building = Building()
log = {"time": np.arange(3000.0), "room": [], "heat": building.rng.normal(2, 0.2, 3000)}
for heat in log["heat"]:
    log["room"].append(building.read())
    building.heat([heat])

fit = dr.fit_disturbances(problem, log, names=["draught"], measure=["room"])
print(fit, end="\n\n")

safe = dr.CertifiedMPC(
    dr.ScenarioMPC(fit.problem), fit.uncertainty, ambiguity=dr.KLBall(0.001), max_risk=0.05, tighten=True
)
loop = fit.start(safe, log)
for _ in range(5):
    reading = building.read()
    plan = loop.plan({"room": reading}, time=building.hour)
    print(f"hour {building.hour}: room {reading:.2f}, heat {plan.u[0]:.2f}, {plan.verdict}")
    building.heat(plan.u)
