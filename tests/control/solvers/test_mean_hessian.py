"""The mean scenario may be far stiffer than the scenarios are. Its short steps could then pass for convergence."""

import casadi as ca
import numpy as np
import pytest

import drmpc as dr


def planned(following, cost, draws, **options):
    """The inputs that SQP finds from a guess. `u` has a plain job, and ends the solve if `q` seems to be at rest."""
    model = dr.Model.discrete(
        lambda v: {"a": v.u, **following(v)}, states=["a", "b", "c"], inputs=["u", "q"], parameters={"g": 1.0}
    )
    problem = dr.ControlProblem(
        model,
        2,
        stage_cost=lambda v: (v.q - 1) ** 2 + v.u**2,
        terminal_cost=lambda v: (v.a - 2) ** 2 + cost(v),
    )
    mpc = dr.ScenarioMPC(problem, dr.Uncertainty(constant={"g": draws}), solver="sqp", **options)
    plan = mpc.plan([0.0, 0.0, 0.0], guess=np.full((2, 2), 0.5))
    assert plan.status is dr.Status.SOLVED
    return plan.inputs[:, 1]


def test_a_penalty_that_only_a_dead_actuator_meets_does_not_hold_the_input():
    def following(v):
        return {"b": (1 - v.g) * 3 + v.g * v.q, "c": v.c}

    q = planned(following, lambda v: 1e8 * ca.fmax(v.b - 2, 0) ** 2, [1.0, 0.0])
    assert q == pytest.approx([1, 1], abs=1e-4)


def test_a_path_that_is_cut_in_each_scenario_does_not_hold_the_input():
    def following(v):
        return {"b": v.g * v.q, "c": (1 - v.g) * v.b}

    assert planned(following, lambda v: 1e8 * v.c**2, [1.0, 0.0]) == pytest.approx([1, 1], abs=1e-4)


def test_a_scenario_that_the_worst_case_leaves_out_does_not_hold_the_input():
    def following(v):
        return {"b": 1 - v.g + 0.1 * v.g * v.q, "c": v.q}

    ball = dr.TotalVariationBall(0.5)
    q = planned(following, lambda v: 1e8 * v.b**2, [1.0, 0.0], robust_cost=ball)
    assert q == pytest.approx([1, 1], abs=1e-3)
