"""A soft band that is too narrow for the back-offs of both its sides."""

from dataclasses import replace

import pytest
from scipy import stats

import drmpc as dr

MODEL = dr.Model.linear(A=0, B=1, E=1)  # x⁺ = u + w
QUANTILE = stats.norm.ppf(0.95)


def pulled_up(spread, upper_price=1e3):
    """x should stay within ±1, and the cost pulls it to 10."""
    problem = dr.ControlProblem(
        MODEL,
        1,
        terminal_cost=lambda v: (v.x - 10) ** 2,
        constraints={
            "upper": dr.Constraint(lambda v: v.x <= 1, soft=upper_price),
            "lower": dr.Constraint(lambda v: v.x >= -1, soft=1e3),
        },
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, spread)})
    return dr.CertifiedMPC(
        dr.ScenarioMPC(problem), noise, ambiguity=dr.KLBall(0), max_risk=0.05, tighten=True
    )


@pytest.mark.parametrize("spread", [0.7, 3.0])
def test_the_plan_keeps_to_the_middle_where_the_risk_is_least(spread):
    safe = pulled_up(spread)
    first = safe.plan([0.0])
    for plan in (first, safe.plan([0.0], previous=first)):
        assert plan.u.item() == pytest.approx(0, abs=0.03)
        assert plan.verdict == "infeasible"
        assert "band" in plan.verdict.reason


def test_a_back_off_of_ones_own_takes_up_room_too():
    safe = pulled_up(0.5)
    roomy = safe.plan([0.0])
    assert roomy.verdict == "met"
    assert roomy.u.item() == pytest.approx(1 - 0.5 * QUANTILE, abs=0.02)
    narrowed = safe.plan([0.0], previous=roomy, backoff={"upper": 0.9, "lower": 0.9})
    assert narrowed.u.item() == pytest.approx(0, abs=0.03)


class WithoutMargins:
    def __init__(self, problem):
        self.problem = problem
        self._inner = dr.ScenarioMPC(problem)

    def plan(self, x, *, previous=None, parameters=None, backoff=None):
        return replace(self._inner.plan(x, backoff=backoff), margins=None)


def test_a_controller_need_not_state_its_margins():
    safe = pulled_up(3.0)
    plan = safe.replace(controller=WithoutMargins(safe.problem)).plan([0.0])
    assert plan.u.item() == pytest.approx(0, abs=0.03)


def test_the_dearer_side_keeps_its_back_off():
    plan = pulled_up(0.7, upper_price=1e4).plan([0.0])
    assert plan.u.item() == pytest.approx(1 - 0.7 * QUANTILE, abs=0.02)
