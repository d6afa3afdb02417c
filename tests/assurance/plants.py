"""x⁺ = x + u + w, pulled towards a wall at 1. The margin at step k is normal with variance k · spread²."""

from scipy import stats

import drmpc as dr

SPREAD = 0.1
BALL = dr.MMDBall(0.01)
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, SPREAD)})
MODEL = dr.Model.discrete(lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0})


def problem(horizon=3, reach=5.0, **constraints):
    return dr.ControlProblem(
        MODEL,
        horizon=horizon,
        stage_cost=lambda v: (v.x - 2) ** 2 + 0.01 * v.u**2,
        terminal_cost=lambda v: (v.x - 2) ** 2,
        constraints={"wall": lambda v: v.x <= 1} | constraints,
        input_bounds={"u": (-reach, reach)},
    )


def certified(controller=None, uncertainty=NOISE, **options):
    defaults = {"ambiguity": BALL, "max_risk": 0.05, "tighten": True}
    return dr.CertifiedMPC(controller or dr.ScenarioMPC(problem()), uncertainty, **defaults | options)
