"""A proof that is too low must raise an error wherever an attained value shows it."""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import pytest

import drmpc as dr
from benchmarks.adversary.attack import attack
from drmpc.risk.sets.mmd import on_lattice

MARGINS = np.random.default_rng(0).normal(-1, 1, 60)
SUPPORT = dr.Box(-6, 4)
THETA = cp.Variable()


@dataclass(frozen=True)
class TooLow(dr.RadiusBall):
    """Its proofs are those of a ball with half the radius, and its witness is 0."""

    def solve(self, samples, loss, support, slack=0.0):
        true = dr.TotalVariationBall(self.radius).solve(samples, loss, support)
        upper = dr.TotalVariationBall(self.radius / 2).solve(samples, loss, support).upper
        return replace(true, upper=upper, witness=dr.Witness.constant(0.0))

    def clearance(self, spread, risk):
        return spread


CALLS = {
    "probability": lambda ball: dr.worst_case_probability(MARGINS, ball),
    "confident probability": lambda ball: dr.worst_case_probability(MARGINS, ball, confidence=0.9),
    "expectation": lambda ball: dr.worst_case_expectation(MARGINS, ball, loss=np.abs, support=SUPPORT),
    "quantile": lambda ball: dr.worst_case_quantile(MARGINS, ball, risk=0.2),
    "cvar": lambda ball: dr.worst_case_cvar(MARGINS, ball, risk=0.2, support=SUPPORT),
    "certify": lambda ball: dr.certify({"a": MARGINS}, ball, max_risk=0.5, confidence=None),
    "confident certify": lambda ball: dr.certify({"a": MARGINS}, ball, max_risk=0.5),
    "minimize": lambda ball: dr.minimize_worst_case(
        lambda x: cp.abs(THETA - x[0]), MARGINS[:8], ball, support=[-6.0, 4.0]
    ),
    "chance constraint": lambda ball: dr.minimize_worst_case(
        THETA,
        MARGINS[:8],
        ball,
        support=[-6.0, 4.0],
        constraints=[dr.ChanceConstraint(lambda x: x[0] - THETA, risk=0.3)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_proof_under_an_attained_value_is_an_error(name):
    with pytest.raises(dr.ProofError):
        CALLS[name](TooLow(0.1))


def test_the_fast_certificate_is_checked_against_its_own_samples(monkeypatch):
    real = on_lattice._bounds

    def broken(*arguments):
        risk, *rest = real(*arguments)
        return 0 * risk, *rest

    monkeypatch.setattr(on_lattice, "_bounds", broken)
    with pytest.raises(dr.ProofError):
        dr.certify({"a": MARGINS}, dr.MMDBall(0.01), max_risk=0.5)


def test_a_low_confidence_may_fall_under_the_samples_own_worst_case():
    worst = dr.worst_case_probability(MARGINS, dr.TotalVariationBall(0.1), confidence=0.01)
    assert worst.upper == worst.lower == pytest.approx(np.mean(MARGINS > 0) + 0.1)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_jump_right_on_the_end_of_the_support_is_seen(side):
    for lower, upper in np.random.default_rng(1).uniform(4, 9, (25, 2)) * [-1, 1]:
        end = upper if side > 0 else lower
        worst = dr.worst_case_expectation(
            [-3.0, 3.0],
            dr.TotalVariationBall(0.5),
            loss=lambda x, end=end: np.where(side * x[:, 0] / 3 >= side * end / 3, 1.0, 0.0),
            support=dr.Box(lower, upper),
        )
        assert worst.upper == pytest.approx(0.5)


@pytest.mark.parametrize("seed", [14870, 17370])
def test_the_cells_of_a_wasserstein_ball_reach_the_end_of_the_support(seed):
    assert attack(seed).faults == []
