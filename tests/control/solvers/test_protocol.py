"""A solver from outside plugs in with one class and one entry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import drmpc as dr
from drmpc.control.solvers.iterate import Iterate, Step
from drmpc.control.solvers.refinement import refined
from drmpc.control.solvers.registry import SOLVERS
from models import van_der_pol

pytest.importorskip("scipy", minversion="1.16")  # Before that, SLSQP gives no multipliers.

PROBLEM = van_der_pol.problem(horizon=4)
NOISE = van_der_pol.uncertainty()
X = [1.3, 1.0]


class Slsqp:
    """SciPy's SLSQP on single shooting. It uses none of the built-in solvers, nor their derivatives."""

    @staticmethod
    def refusal(structure):
        if structure.policy.inputs_differ or structure.has_mixtures or not structure.stages.hard.all():
            return "it takes only shared inputs and hard constraints"
        return None

    def __init__(self, structure):
        self.stages = structure.stages

    def solve(self, task, start, budget):
        w = task.constant_guess(task.last_input)
        return refined(task, w, start.substeps, lambda first: self.run(first, budget), cold=True)

    def run(self, first, budget):
        stages = self.stages
        task = first.task
        holds = np.flatnonzero(first.shift > -np.inf)

        def at(inputs):
            w = first.w.copy()
            w[stages.n :, :-1] = inputs.reshape(stages.nu, -1, 1)
            return Iterate.at(task, task.simulated(task.conform(w), first.substeps), first.substeps)

        def room(inputs):
            return -(at(inputs).values[stages.rows] + first.shift).ravel()[holds]

        bounds = np.column_stack([stages.problem.input_lower, stages.problem.input_upper])
        found = minimize(
            lambda inputs: at(inputs).cost,
            np.zeros(stages.nu * stages.horizon),
            method="SLSQP",
            bounds=bounds.repeat(stages.horizon, axis=0),
            constraints={"type": "ineq", "fun": room},
            options={"ftol": 1e-13},
        )
        budget.used += found.nit
        end = at(found.x)
        status = dr.Status.SOLVED if end.is_feasible(1e-9, 1e-9) else dr.Status.INFEASIBLE
        return end.solution(status, "slsqp", Step(0 * first.w, holds, found.multipliers, 0.0))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(SOLVERS, "slsqp", Slsqp)


@pytest.mark.parametrize("discard", [0, 1])
def test_a_registered_solver_gives_the_plan_of_the_built_in_one(discard):
    def second_plan(solver):
        mpc = dr.ScenarioMPC(PROBLEM, NOISE, scenarios=3, discard=discard, solver=solver)
        return mpc.plan(X, previous=mpc.plan(X), backoff={"wall": 0.05})

    ours = second_plan("auto")
    theirs = second_plan("slsqp")
    assert (theirs.solver, theirs.status) == ("slsqp", dr.Status.SOLVED)
    assert theirs.iterations > 0
    assert theirs.cost == pytest.approx(ours.cost, rel=1e-6)
    assert_allclose(theirs.inputs, ours.inputs, atol=1e-2)
    assert_allclose(theirs.margins, ours.margins, atol=1e-4)
    assert ours.support
    assert (theirs.support, theirs.discarded) == (ours.support, ours.discarded)


def test_its_failures_are_explained_like_any_other():
    plan = dr.ScenarioMPC(PROBLEM, solver="slsqp").plan([3.0, 0.0])
    assert plan.status is dr.Status.INFEASIBLE
    assert "'wall' is exceeded by" in plan.message


def test_its_failures_have_a_recovery_although_it_takes_no_soft_rows():
    ours, theirs = (
        dr.ScenarioMPC(PROBLEM, solver=name).plan([3.0, 0.0]).recovery for name in ("auto", "slsqp")
    )
    assert theirs.message.startswith("the plan that violates least")
    assert_allclose(theirs.inputs, ours.inputs, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "slsqp", "policy": "feedback"}, "solver='slsqp' cannot .* only shared inputs"),
        ({"solver": "ipopt", "robust_cost": dr.KLBall(0.1)}, "solver='ipopt' cannot .* robust_cost"),
        ({"solver": "slsq"}, "Did you mean 'slsqp'"),
    ],
)
def test_a_solver_says_what_it_cannot_take(options, message):
    with pytest.raises(ValueError, match=message):
        dr.ScenarioMPC(PROBLEM, NOISE, **options)


def test_only_the_solvers_that_condense_limit_the_decisions():
    model = dr.Model.discrete(
        lambda v: {"x": v.a * v.x + v.u[0]}, states=["x"], inputs={"u": 3}, parameters={"a": 0.5}
    )
    problem = dr.ControlProblem(model, 667, stage_cost=lambda v: v.x**2)
    decay = dr.Uncertainty(constant={"a": [0.4, 0.6]})
    with pytest.raises(ValueError, match="limited to 2,000, got 2,001"):
        dr.ScenarioMPC(problem, decay)
    assert dr.ScenarioMPC(problem, decay, solver="ipopt").solver == "ipopt"
    assert dr.ScenarioMPC(problem).plan([1.0]).cost == pytest.approx(1.0)
