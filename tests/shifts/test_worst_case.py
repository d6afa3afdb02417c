"""The worst case follows each row's reach, the clock, and where the set sits."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import drmpc as dr
from tests.shifts.plants import LIMIT, backing_off, chain

NOISE = dr.Uncertainty(per_step={"w": stats.norm()})
DISTANCE = 3.0
NOMINAL = stats.norm.sf(DISTANCE / np.sqrt(3))  # With two steps of dead time


def attack(ball, delay=2, uncertainty=NOISE, step=0, **options):
    problem = chain(delay)
    safe = dr.CertifiedMPC(
        backing_off(problem, DISTANCE), uncertainty, ambiguity=ball, max_risk=0.5, **options
    )
    plan = dr.Plan.create(problem, np.zeros(delay + 1), np.full(delay + 1, LIMIT - DISTANCE), step=step)
    worst = dr.worst_case_shift(safe, plan, samples=20_000)
    return worst, worst.draw(problem.model, 50_000, 2 * (delay + 1), 1).per_step[:, 0]


def inflated(probability, divergence):
    def excess(worst):
        return special.rel_entr([worst, 1 - worst], [probability, 1 - probability]).sum() - divergence

    return optimize.brentq(excess, probability, 1)


def test_outliers_in_each_draw_on_the_way_to_the_reach_add_up():
    worst, draws = attack(dr.TotalVariationBall(0.02))
    assert (draws > 5).mean(axis=1) == pytest.approx(0.02, abs=0.003)
    assert worst.risk == pytest.approx(NOMINAL + 1 - 0.98**3, abs=0.005)
    for copy in np.split(draws, 2):
        assert (copy.sum(axis=0) > DISTANCE).mean() == pytest.approx(worst.risk, abs=0.005)


def test_each_draw_stays_in_its_kl_ball_and_does_no_less_harm_than_a_drift():
    worst, draws = attack(dr.KLBall(0.02))
    drifted = stats.norm.sf((DISTANCE - 3 * 0.2) / np.sqrt(3))
    assert drifted < worst.risk < inflated(NOMINAL, 3 * 0.02)
    for draw in draws:
        shares = np.histogram(stats.norm.cdf(draw), np.linspace(0, 1, 21))[0] / len(draw)
        assert 0.012 < stats.entropy(shares, np.full(20, 0.05)) < 0.023


def test_a_set_on_the_margin_is_spent_once_on_all_its_draws():
    worst, draws = attack(dr.KLBall(0.02), space="margin")
    assert worst.risk == pytest.approx(inflated(NOMINAL, 0.02), abs=0.006)
    assert (draws[:3].sum(axis=0) > DISTANCE).mean() == pytest.approx(worst.risk, abs=0.005)


@pytest.mark.parametrize("space", ["draws", "margin"])
def test_trajectories_are_attacked_at_the_plans_own_step(space):
    days = np.random.default_rng(0).normal(size=(20_000, 2)) * [0.5, 2]
    uncertainty = dr.Uncertainty(per_step={"w": days}, period=2)
    worst, _ = attack(dr.TotalVariationBall(0.02), 0, uncertainty, step=5, space=space)
    assert worst.risk == pytest.approx(stats.norm.sf(DISTANCE / 2) + 0.02, abs=0.005)


def test_a_set_on_the_state_is_refused():
    with pytest.raises(ValueError, match='space="margin"'):
        attack(dr.MMDBall(0.01), 0, space="state")


def test_new_records_keep_the_period():
    days = dr.Uncertainty(per_step={"w": np.zeros((5, 4))}, period=4)
    assert dr.shift(days, mean=1).period == 4
    assert dr.shift(days, recorded={"w": np.ones((3, 6))}).first_column(9, 1) == 1
    assert dr.shift(days, recorded={"w": np.ones(30)}).period is None
