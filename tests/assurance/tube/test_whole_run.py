"""The premises of a run's certificate: fresh samples, restarts that last, and back-offs by the tube's age."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.assurance.tube.error import ErrorLoop
from drmpc.assurance.tube.linear_plant import LinearPlant
from tests.assurance.plants import NOISE, SPREAD, problem

WALK = problem(4).replace(state_bounds={"x": (-5, None)})
WALL = WALK.rows.index("wall")
ASKED = {"ambiguity": dr.KLBall(0.0), "max_risk": 0.05}


def test_the_rows_that_certify_a_run_have_no_say_in_the_tube():
    def tube_on(rows):
        return dr.TubeMPC(WALK, dr.Uncertainty(per_step={"w": rows}), steps=1, **ASKED)

    rows = np.random.default_rng(0).normal(0, SPREAD, (1000, 2))
    tube = tube_on(rows)
    draws = tube.certificate.entries.values[WALL] + tube.backoff[WALL, 0]
    certifying = np.abs(rows[:, :1] - draws).argmin(axis=0)
    assert len(set(certifying)) == 500

    rows[certifying] *= 3
    other = tube_on(rows)
    np.testing.assert_array_equal(other.backoff, tube.backoff)
    assert (tube.certificate.holds, other.certificate.holds) == (True, False)


def test_a_run_that_has_left_the_tube_stays_counted_when_its_error_returns():
    """With this gain the error is the last draw, so each step passes the width on its own."""
    loop = ErrorLoop(LinearPlant.read(WALK, NOISE), -np.eye(1), np.array([np.inf]), np.array([2 * SPREAD]))
    runs = loop.sample(NOISE.draw(WALK.model, 5000, 6, 0))
    stays = 1 - 2 * stats.norm.sf(2)
    assert np.isinf(runs.margins[WALL]).mean(axis=1) == pytest.approx(1 - stays ** np.arange(6), abs=0.02)


def test_the_nominal_state_keeps_the_back_off_of_the_tubes_age():
    """With no disturbance the state is the nominal one, and with e⁺ = 0.9 e + w the error is normal."""
    tube = dr.TubeMPC(WALK, NOISE, gain=[[-0.1]], steps=4, confidence=0.999, **ASKED)
    spreads = SPREAD * np.sqrt(np.cumsum(0.81 ** np.arange(4)))
    x = np.zeros(1)
    plan = None
    for spread, figure in zip(spreads, tube.certificate.risk["wall"], strict=True):
        plan = tube.plan(x, previous=plan)
        x = x + plan.u
        assert 0.01 < stats.norm.sf(1, x[0], spread) <= figure
