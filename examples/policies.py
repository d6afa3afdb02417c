"""An unstable plant has no plan with shared inputs. Feedback and recourse both have one."""

from scipy import stats

import drmpc as dr

# An inverted pendulum near upright, pushed by a random torque.
model = dr.Model.linear([[0, 1], [10, 0]], [0, 1], [0, 1], continuous=True, dt=0.1, states=["angle", "spin"])
problem = dr.ControlProblem(
    model,
    horizon=25,
    stage_cost=lambda v: v.angle**2 + 0.01 * v.u**2,
    terminal_cost=dr.Riccati(),
    state_bounds={"angle": (-0.3, 0.3)},
    input_bounds={"u": (-4, 4)},
)
uncertainty = dr.Uncertainty(per_step={"w": stats.norm(0, 0.3)})

for policy in ("shared", "feedback", "recourse"):
    plan = dr.ScenarioMPC(problem, uncertainty, scenarios=50, policy=policy).plan({"angle": 0.2, "spin": 0.0})
    print(f"{policy}: {plan}")
