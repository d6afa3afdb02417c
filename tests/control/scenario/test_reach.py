"""Steps before a row's reach are reported, and never imposed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmpc as dr

OPTIONS = [
    {},
    {"policy": "feedback", "gain": [[-0.1, -0.1]]},
    {"policy": "recourse"},
    {"solver": "ipopt"},
    {"robust_cvar": dr.TotalVariationBall(0.4), "cvar_risk": 0.3},  # The worst scenario gets the whole tail.
]
NOISE = dr.Uncertainty(constant={"w": [-0.1, 0.0, 0.1]})


def delayed(soft=None):
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.q + v.w, "q": v.u}, states=["x", "q"], inputs=["u"], parameters={"w": 0.0}
    )
    wall = dr.Constraint(lambda v: v.x <= 1, soft=soft)
    return dr.ControlProblem(model, 2, stage_cost=lambda v: v.u**2, constraints={"wall": wall})


@pytest.mark.parametrize("soft", [None, 100.0])
@pytest.mark.parametrize("options", OPTIONS)
def test_a_step_beyond_control_is_reported_and_not_imposed(options, soft):
    mpc = dr.ScenarioMPC(delayed(soft), NOISE, **options)
    plan = mpc.plan([1.5, 0.0])
    assert plan.status is dr.Status.SOLVED
    assert_allclose(plan.u, [-0.7], atol=1e-5)
    assert_allclose(plan.margins, [[0.6, 0.0]], atol=1e-5)
    assert plan.cost == pytest.approx(0.49, abs=1e-3)
    assert plan.message == "'wall' is exceeded by 0.6 at step 1, which is beyond control"

    backed_off = mpc.plan([0.0, 0.0], backoff=np.array([[5.0, 0.0]]))
    assert (backed_off.status, backed_off.message) == (dr.Status.SOLVED, "")
