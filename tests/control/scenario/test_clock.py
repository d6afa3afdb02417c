"""Scenarios from recorded trajectories follow the clock."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmpc as dr

MODEL = dr.Model.discrete(
    lambda v: {"x": v.u + v.w + 0 * v.e}, states=["x"], inputs=["u"], parameters={"e": 0.0, "w": 0.0}
)
PROBLEM = dr.ControlProblem(MODEL, 2, stage_cost=lambda v: (v.u - 999) ** 2, state_bounds={"x": (None, 0)})
RECORD = 100.0 * np.arange(6) + np.arange(30)[:, None]  # The hundreds are the column, and the rest the row.


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("period", [None, 6])
def test_the_columns_follow_the_clock_and_start_again_past_the_end(fresh, period):
    uncertainty = dr.Uncertainty(per_step={"e": stats.norm(), "w": RECORD}, period=period)
    mpc = dr.ScenarioMPC(PROBLEM, uncertainty, scenarios=4, fresh=fresh)
    first = mpc.draws(0).per_step
    declared = mpc.planning_data[0].rows["scenario"]
    plan = None
    for step in range(14):
        plan = mpc.plan([0.0], previous=plan)
        drawn = plan.draws.per_step
        columns, rows = np.divmod(drawn[:, 1], 100)
        assert_array_equal(columns.T, [[step % 6, (step + 1) % 6]] * 4)
        assert np.isin(rows, declared).all()
        assert_allclose(plan.inputs[:, 0], -drawn[:, 1].max(axis=1), atol=1e-6)
        if not fresh:
            assert_array_equal(rows, first[:, 1] % 100)
            assert_array_equal(drawn[:, 0], first[:, 0])


def test_extra_scenarios_and_the_worst_case_follow_it_too():
    night = np.array([0.0, 0.0, 1.0, 2.0, 0.0, 0.0])  # At first all scenarios agree.
    own = dr.Uncertainty(per_step={"w": np.outer([1.0, 2.0], night)}, period=6)
    wider = dr.Uncertainty(per_step={"w": np.outer([3.0, 5.0], night)}, period=6)
    mpc = dr.ScenarioMPC(PROBLEM, own, robust_cvar=dr.TotalVariationBall(0.3), extra_scenarios=wider)
    plan = None
    for step in range(8):
        plan = mpc.plan([0.0], previous=plan)
        assert plan.u == pytest.approx([-5 * night[step % 6]], abs=1e-4)
