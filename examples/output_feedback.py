"""Only the position is measured, and the plant is more damped than the model. The filter's error is certified too."""

from scipy import stats

import drmpc as dr


def cart(friction):
    return dr.Model.continuous(
        lambda v: {"position": v.speed, "speed": v.force + v.gust - friction * v.speed},
        states=["position", "speed"],
        inputs=["force"],
        parameters={"gust": 0.0},
        dt=0.2,
    )


problem = dr.ControlProblem(
    cart(friction=0.5),
    horizon=8,
    stage_cost=lambda v: (v.position - 1.1) ** 2 + 0.01 * v.force**2,
    constraints={"wall": lambda v: v.position <= 1.0},
    input_bounds={"force": (-8, 8)},
)
uncertainty = dr.Uncertainty(
    per_step={"gust": stats.norm(0, 0.3)}, initial_state={"speed": stats.norm(0, 0.2)}
)
nominal = dr.ScenarioMPC(problem)
safe = dr.CertifiedMPC(
    nominal, uncertainty, ambiguity=dr.MMDBall(0.01), max_risk=0.05, tighten=True, scope="first_step"
)

study = dr.simulate(
    {"nominal": nominal, "safe": safe},
    uncertainty,
    plant=cart(friction=0.6),
    estimator=dr.ExtendedKalmanFilter(problem, uncertainty, measure={"position": 0.02}),
    x0=[0, 0],
    steps=20,
    episodes=15,
)
print(study)
