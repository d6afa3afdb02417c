"""A Hessian that is kept from a stiffer place would make steps short, which could pass for convergence."""

import casadi as ca
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import drmpc as dr
from benchmarks.control.nonlinear_problems import outcomes


def planned(effect, cost, start):
    """The input from a guess of `start`, where it sets the state to its `effect`."""
    model = dr.Model.discrete(lambda v: {"x": effect(v.u) + 1e-3 * v.x**2}, states=["x"], inputs=["u"])
    problem = dr.ControlProblem(model, 1, stage_cost=lambda v: 0 * v.u, terminal_cost=lambda v: cost(v.x))
    plan = dr.ScenarioMPC(problem, solver="sqp").plan([0.0], guess=[start])
    assert plan.status is dr.Status.SOLVED
    return plan.u[0]


@pytest.mark.parametrize("weight", [1e4, 1e6, 1e9])
def test_a_step_out_of_a_steep_penalty_goes_on_to_the_optimum(weight):
    def cost(x):
        return (x - 0.9) ** 2 + weight * ca.fmax(x - 1, 0) ** 2

    assert planned(lambda u: u, cost, 1.1) == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize("steepness", [1e3, 1e4])
def test_a_step_into_saturation_goes_on_to_the_optimum(steepness):
    def effect(u, library=ca):
        return u + library.tanh(steepness * (u - 1))

    best = minimize_scalar(lambda u: (effect(u, np) - 2.2) ** 2, bounds=(1, 2), options={"xatol": 1e-9}).x
    assert planned(effect, lambda x: (x - 2.2) ** 2, 1.0) == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("seed", [0, 1, 197, 318])
def test_ipopt_finds_no_cheaper_plan_along_a_random_nonlinear_loop(seed):
    """In 197 a scenario lies nearer to the edge of a steep penalty than a finite difference is long.

    In 318 such a penalty is a million times steeper than the rest of the cost.
    """
    assert set(outcomes(seed)) <= {"SOLVED", "INFEASIBLE"}
