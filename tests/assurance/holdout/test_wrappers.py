"""What a plan rests on survives every wrapper."""

from functools import partial

import numpy as np
import pytest

import drmpc as dr
from tests.assurance import plants
from tests.assurance.plants import NOISE, SPREAD, problem

ROWS = np.random.default_rng(0).normal(0, SPREAD, (900, 3))
DATA = dr.Uncertainty(per_step={"w": ROWS})
certified = partial(plants.certified, samples=5000)  # A calibration needs no hold-out.


class Logged:
    def __init__(self, inner):
        self.inner = inner
        self.problem = inner.problem

    def plan(self, x, **options):
        return self.inner.plan(x, **options)


class Clipped(Logged):
    """Keeps nothing of the inner plan but its inputs."""

    def plan(self, x, *, previous=None, backoff=None):
        inputs = np.clip(self.inner.plan(x, backoff=backoff).inputs, -4, 4)
        return dr.Plan.create(self.problem, x, inputs, previous=previous, backoff=backoff)


def planner(scenarios=100, seed=0):
    return dr.ScenarioMPC(problem(), DATA, scenarios=scenarios, seed=seed)


def certifying_rows(plan):
    """The recorded rows behind a certificate, found from its first margins."""
    draws = plan.certificate.entries.values[0] + 1 - plan.x[0] - plan.u[0]
    return set(np.abs(ROWS[:, [plan.step]] - draws).argmin(axis=0).tolist())


def planning_rows(mpc):
    return set(np.flatnonzero(np.isin(ROWS[:, 0], mpc.draws().per_step[0])).tolist())


@pytest.mark.parametrize("wrapper", [Logged, Clipped, lambda mpc: Logged(Clipped(Logged(mpc)))])
@pytest.mark.parametrize(("tighten", "left"), [(False, 800), (True, 400)])
def test_a_wrapper_keeps_the_hold_out(wrapper, tighten, left):
    mpc = planner()
    rows = certifying_rows(certified(wrapper(mpc), DATA, tighten=tighten, max_risk=0.2).plan([0.0]))
    assert len(rows) == left
    assert not rows & planning_rows(mpc)


@pytest.mark.parametrize("wrapper", [Logged, Clipped])
def test_a_wrapper_that_plans_with_every_row_is_refused(wrapper):
    with pytest.raises(ValueError, match="plans with 900 of them"):
        certified(wrapper(planner(900)), DATA, tighten=False).plan([0.0])


@pytest.mark.parametrize("wrapper", [Logged, Clipped])
def test_rows_that_tuned_inside_a_wrapper_are_held_out(wrapper):
    inner = certified(planner(), DATA, max_risk=0.2)
    outer = certified(wrapper(inner), DATA, tighten=False, seed=3)
    assert certifying_rows(outer.plan([0.0])) == certifying_rows(inner.plan([0.0]))


@pytest.mark.parametrize("tighten", [False, True])
def test_rows_behind_the_previous_plan_are_held_out(tighten):
    first = planner(seed=1)
    second = planner(seed=2)
    plan = certified(second, DATA, tighten=tighten, max_risk=0.2).plan([0.0], previous=first.plan([0.0]))
    assert not certifying_rows(plan) & (planning_rows(first) | planning_rows(second))


def test_nested_tighteners_keep_their_rows_from_step_to_step():
    nested = certified(Logged(certified(planner(), DATA, max_risk=0.2)), DATA, max_risk=0.2)
    plan = None
    counts = []
    for _ in range(4):
        plan = nested.plan([0.0], previous=plan)
        counts.append((plan.certificate.samples, len(plan.planning_data)))
    assert counts == [(200, 3)] * 4


def test_a_wrapper_never_certifies_on_the_draws_of_a_tightener_inside_it():
    inner = certified()
    own = inner.plan([0.0])
    outer = certified(Logged(inner), tighten=False).plan([0.0])
    np.testing.assert_array_equal(own.inputs, outer.inputs)
    assert not np.isin(outer.certificate.entries.values, own.certificate.entries.values).any()


def test_a_wrapper_keeps_the_scenarios_that_a_rule_acts_on():
    mpc = dr.ScenarioMPC(problem(), NOISE, scenarios=5)
    rule = dr.GradientBackoff(0.1)
    direct, wrapped = (certified(one, tighten=rule).plan([0.0]) for one in (mpc, Logged(mpc)))
    np.testing.assert_allclose(wrapped.inputs, direct.inputs, atol=1e-9)


def test_a_wrapper_must_return_a_plan():
    class Bare(Logged):
        def plan(self, x, **options):
            return self.inner.plan(x, **options).u

    with pytest.raises(TypeError, match=r"must return a drmpc\.Plan"):
        certified(Bare(planner())).plan([0.0])


class Choosing(Logged):
    """Returns the plan with the least certified risk among a few."""

    def plan(self, x, **options):
        plans = [self.inner.plan(x, backoff={"wall": 0.2 + 1e-3 * nudge}) for nudge in range(3)]
        return min(plans, key=lambda plan: plan.certificate.first_step["wall"])


def test_samples_by_which_a_wrapper_chose_do_not_certify_its_choice():
    chooser = Choosing(certified(tighten=False))
    outer = certified(chooser, tighten=False).plan([0.0]).certificate
    assert not np.isin(outer.entries.values, chooser.plan([0.0]).certificate.entries.values).any()
    with pytest.raises(ValueError, match="plans with 900 of them"):
        certified(Choosing(certified(planner(), DATA, tighten=False)), DATA, tighten=False).plan([0.0])


def test_the_input_that_a_wrapper_marks_as_applied_is_the_plans():
    class Overriding(Logged):
        def plan(self, x, **options):
            return self.inner.plan(x, **options).applied([0.5])

    plan = certified(Overriding(planner()), tighten=False).plan([0.0])
    assert (plan.u[0], plan.certificate.empirical["wall"][0]) == (0.5, 0)
