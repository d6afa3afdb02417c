"""Watch a running plant. When its disturbance leaves the ball or it violates too often, renew the samples."""

import numpy as np

import drmpc as dr

rng = np.random.default_rng(0)
model = dr.Model.discrete(
    lambda v: {"x": 0.8 * v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0}
)
problem = dr.ControlProblem(model, 4, stage_cost=lambda v: (v.x - 2) ** 2, state_bounds={"x": (None, 1)})
recorded = dr.Uncertainty(per_step={"w": rng.normal(0, 0.05, 3000)})
safe = dr.CertifiedMPC(
    dr.ScenarioMPC(problem),
    recorded,
    ambiguity=dr.MMDBall(0.01),
    max_risk=0.1,
    tighten=True,
    scope="first_step",
)

monitor = dr.ShiftMonitor.of(safe)
x = np.zeros(1)
plan = None
for step in range(900):
    plan = monitor.controller.plan(x, previous=plan)
    if not plan.solved:
        plan = plan.recovery
    spread = 0.05 if step < 200 else 0.15
    x = model.step(x, plan.u, [rng.normal(0, spread)])
    if monitor.observe_step(plan, x) and len(monitor.recent) == monitor.alarm_at + 500:
        print(f"Alarm at step {monitor.alarm_at}: {monitor.reason}.")
        print(f"The back-off is {plan.backoff['x_upper'][0]:.2f}.")
        monitor = monitor.refresh("samples")
print(f"On the new samples it is {plan.backoff['x_upper'][0]:.2f}. {monitor}")
