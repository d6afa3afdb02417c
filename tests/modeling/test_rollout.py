from dataclasses import replace

import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmpc as dr
from drmpc.modeling import Policy, Rollout
from drmpc.modeling.closed_loop import close_loop
from drmpc.modeling.peaks import peak_margins
from tests.modeling.engines import ENGINES


def plan_for(rhs, inputs, *, kind="discrete", x=(0.0,), **options):
    model = getattr(dr.Model, kind)(
        lambda v: {"x": rhs(v)}, states=["x"], inputs=["u"], parameters={"a": 1, "w": 0, "top": 0}, dt=1
    )
    options = {"constraints": {"c": lambda v: v.x <= v.top}} | options
    return dr.Plan.create(dr.ControlProblem(model, len(inputs), **options), x, inputs)


@ENGINES
def test_a_saturated_feedback_rollout_matches_a_plain_loop(through):
    plan = plan_for(
        lambda v: v.a * through(v.x) + v.u + v.w,
        [0.5, -0.2, 0.1],
        stage_cost=lambda v: v.x**2,
        terminal_cost=lambda v: v.x,
        input_bounds={"u": (-0.6, 0.6)},
        input_rate_bounds={"u": (None, 0.3)},
        profiles={"top": [9, 1, 2, 3]},
    )
    plan = replace(plan, policy=Policy(plan.inputs, np.array([[-0.8]]), np.array([[5], [0.5], [0.3]])))
    noise = {"constant": {"a": stats.uniform(0.5, 1)}, "per_step": {"w": stats.norm()}}
    draws = dr.Uncertainty(**noise, initial_state={"x": stats.norm()}).draw(plan.problem.model, 300, 3, 0)
    rollout = plan.rollout(draws)
    x = draws.initial_state[0]
    before = 0.0
    cost = 0.0
    for step, (planned, reference) in enumerate([(0.5, None), (-0.2, 0.5), (0.1, 0.3)]):
        u = np.clip(planned - 0.8 * (x - reference), -0.6, 0.6) if step else np.full(300, planned)
        cost = cost + x**2
        x = draws.constant[0] * x + u + draws.per_step[step, 0]
        assert_allclose(rollout.margins[:, step], [x - (step + 1), u - before - 0.3], atol=1e-12)
        before = u
    assert_allclose([rollout.states[-1, 0], rollout.costs], [x, cost + x], atol=1e-12)
    assert_array_equal(plan.rollout(draws, steps=1).margins, rollout.margins[:, :1])


@ENGINES
def test_a_lost_sample_violates_from_then_on(through):
    plan = plan_for(lambda v: 0.5 * ca.sqrt(v.w) + through(v.u), [0, 0, 0])
    paths = np.array([[4.0, 4, 4], [4, -1, 4]])
    margins = plan.rollout(dr.Uncertainty(per_step={"w": paths}).draw(plan.problem.model, 2, 3, 0)).margins
    assert_array_equal(margins[0].T, [[1, 1, 1], [1, np.inf, np.inf]])


def test_a_rare_stiff_sample_is_integrated_accurately():
    plan = plan_for(lambda v: -v.a * v.x, [0, 0], kind="continuous", x=[1.0])
    rates = np.full(1000, 0.1)
    rates[777] = 12.0
    margins = plan.rollout(dr.Uncertainty(constant={"a": rates}).draw(plan.problem.model, 1000, 2, 0)).margins
    assert_allclose(margins[0], np.exp(-np.outer([1, 2], rates)), atol=1e-3)


def test_a_stiff_sample_that_does_not_end_furthest_out_is_found_too():
    plan = plan_for(lambda v: -v.w * v.x + v.u, [0, 0, 0], kind="continuous", x=[1.0])
    paths = np.tile(np.linspace(0, 0.3, 1000)[:, None], (1, 3))
    paths[500] = [2.6, 0, 0]  # One explicit step takes x to 0.75 instead of 0.07.
    margins = plan.rollout(dr.Uncertainty(per_step={"w": paths}).draw(plan.problem.model, 1000, 3, 0)).margins
    assert_allclose(margins[0], np.exp(-paths.cumsum(axis=1)).T, atol=1e-3)


def test_peaks_between_instants():
    model = dr.Model.linear([[0, 1], [0, 0]], [0, 1], continuous=True, dt=2, states=["height", "speed"])
    plan = dr.Plan.create(dr.ControlProblem(model, 1, state_bounds={"height": (None, 0.1)}), [0, 1], [-1])
    assert plan.states[-1, 0] == pytest.approx(0, abs=1e-12)
    assert plan.peaks(points=9)[0, 0, 0] == pytest.approx(0.4)
    with pytest.raises(ValueError, match="discrete"):
        plan_for(lambda v: v.u, [0]).peaks()


def test_draws_that_do_not_fit_are_refused():
    plan, other = plan_for(lambda v: v.u, [0, 0]), dr.Model.linear(np.eye(2), [1, 1])
    with pytest.raises(ValueError, match="cover 1 steps"):
        plan.rollout(dr.Uncertainty().draw(plan.problem.model, 5, 1, 0))
    with pytest.raises(ValueError, match="do not fit"):
        plan.rollout(dr.Uncertainty().draw(other, 5, 2, 0))


def test_the_feedback_law_saturates_and_skips_the_first_step():
    policy = Policy(np.array([[0.1, 0.2], [0.3, 0.4]]), np.array([[-1.0], [2.0]]), np.array([[9.0], [0.5]]))
    bounds = np.array([-1.0, 0.0]), np.array([1.0, 1.0])
    x = np.array([[0.6, 3.0]])
    assert_array_equal(policy.input_at(0, x, *bounds), [[0.1, 0.1], [0.2, 0.2]])
    assert_allclose(policy.input_at(1, x, *bounds), [[0.2, -1.0], [0.6, 1.0]])
    assert_allclose(policy.input_at(1, x[:, 0], *bounds), [0.2, 0.6])
    assert_array_equal(Policy(policy.inputs).input_at(1, x[:, 1], *bounds), [0.3, 0.4])
    with pytest.raises(ValueError, match="needs a reference"):
        Policy(policy.inputs, policy.gain)


def test_a_function_of_the_state_rolls_out_as_the_same_policy_does_on_the_tape():
    plan = plan_for(
        lambda v: -v.x + v.u + ca.sqrt(v.w),
        [0.5, -0.2, 0.1],
        kind="continuous",
        stage_cost=lambda v: v.x**2 + (v.u - v.previous.u) ** 2,
        input_bounds={"u": (-0.6, 0.6)},
    )
    problem = plan.problem
    policy = Policy(plan.inputs, np.array([[-0.8]]), np.zeros((3, 1)))
    paths = np.array([[1.0, 0, 4], [4, -1, 4]])  # The second sample is lost at step 1.
    draws = dr.Uncertainty(per_step={"w": paths}).draw(problem.model, 2, 3, 0)

    def act(x, step):
        return np.clip(plan.inputs[step] - 0.8 * x, -0.6, 0.6)

    found = close_loop(problem, plan.x, plan.u, act, draws, plan.parameters, plan.last_input, 3)
    expected = replace(plan, policy=policy).rollout(draws)
    assert type(found) is Rollout and found.draws is draws
    assert np.isinf(found.margins[0, :, 1]).tolist() == [False, True, True]
    for name in ("margins", "states", "inputs", "costs"):
        assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-12)
    assert_allclose(peak_margins(found, 3), peak_margins(expected, 3), atol=1e-12)


@pytest.mark.parametrize("rule", [dr.GradientBackoff(0.1), dr.KernelBackoff(0.1)], ids=["gradient", "kernel"])
def test_back_off_rules_that_read_the_rollout_tighten_a_users_policy(rule):
    problem = plan_for(lambda v: v.x + v.u + v.w, [0, 0], profiles={"top": 1}).problem
    policy = dr.from_policy(lambda x, backoff: 1 - backoff["c"][0] - x, problem, batched=True)
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
    safe = dr.CertifiedMPC(policy, noise, ambiguity=dr.MMDBall(0.01), max_risk=0.05, tighten=rule)
    plan = safe.plan([0.0])
    assert plan.verdict is not None
    true_risk = stats.norm.sf(1 - plan.u[0], scale=0.1)
    assert true_risk <= plan.certificate.risk["c"][0]
