"""Around every kind of controller, and inside a certified one."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.adapters.dompc import designs
from tests.assurance.adaptive.loops import Clipped, normal, run

PROBLEM = dr.ControlProblem(
    dr.Model.linear(0.5, 1, 1),
    2,
    stage_cost=lambda v: (v.x - 20) ** 2 + 0.01 * v.u**2,
    state_bounds={"x": (-10, 1)},
    input_bounds={"u": (-20, 20)},
)
MODELLED = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
CERTIFYING = {"ambiguity": dr.KLBall(0), "max_risk": 0.1, "samples": 400}


def certified(controller, **options):
    return dr.CertifiedMPC(controller, MODELLED, scope="first_step", **CERTIFYING, **options)


def adaptive(controller):
    return dr.AdaptiveMPC(controller, 0.1)


CONTROLLERS = {
    "scenarios": lambda: adaptive(dr.ScenarioMPC(PROBLEM, MODELLED, scenarios=10)),
    "discarding": lambda: adaptive(dr.ScenarioMPC(PROBLEM, MODELLED, scenarios=10, discard=2)),
    "tightened": lambda: adaptive(certified(dr.ScenarioMPC(PROBLEM), tighten=True)),
    "tightened outside": lambda: certified(adaptive(dr.ScenarioMPC(PROBLEM)), tighten=True),
    "tube": lambda: adaptive(dr.TubeMPC(PROBLEM, MODELLED, steps=5, **CERTIFYING)),
}


@pytest.mark.parametrize("name", CONTROLLERS)
def test_it_tops_up_what_a_controller_keeps_to_what_a_nominal_one_would_get(name):
    """The noise is three times as wide as modelled, and the two back-offs must not be added in full."""
    noise = 0.3 * normal(60)
    result = run(CONTROLLERS[name](), noise)
    row = result.plans[-1].account["x_upper"]
    distances = 1 - (result.states[:, 0] - noise)
    assert (row.unkept, row.violations) == (0, (result.states > 1).sum())
    alone = run(adaptive(Clipped()), noise).backoffs()
    assert distances[30:].mean() == pytest.approx(alone[30:].mean(), rel=0.1)
    if name not in ("scenarios", "discarding"):
        assert result.plans[-1].certificate.first_step["x_upper"] < 0.03


def test_the_covariance_reaches_the_certificate_inside():
    inner = certified(dr.ScenarioMPC(PROBLEM))
    arguments = {"backoff": {"x_upper": 0.3}, "covariance": [[1.0]]}
    risk = adaptive(inner).plan([0.0], **arguments).certificate.first_step["x_upper"]
    assert risk == inner.plan([0.0], **arguments).certificate.first_step["x_upper"]
    assert risk == pytest.approx(stats.norm.sf(0.3 / np.hypot(0.5, 0.1)), abs=0.1)


def test_a_given_back_off_is_the_least_one():
    result = run(adaptive(Clipped()), normal(60), backoff={"x_upper": 1.0})
    assert result.backoffs().min() == result.backoffs()[0] == 1.0
    assert result.backoffs()[-1] < 1.8


def test_a_controller_that_ignores_the_back_off_has_its_steps_counted_apart():
    class Deaf:
        problem = PROBLEM

        def plan(self, x, *, previous=None, backoff=None):
            return dr.Plan.create(PROBLEM, x, [1 - 0.5 * x[0], 0], previous=previous, backoff=backoff)

    result = run(adaptive(Deaf()), normal(50))
    row = result.plans[-1].account["x_upper"]
    assert row.unkept == 49
    assert row.backoff < 2


def test_a_back_off_that_does_not_fit_never_ends_a_tube():
    tube = dr.TubeMPC(PROBLEM, MODELLED, steps=5, **CERTIFYING)
    first = tube.plan([0.0])
    free = tube.plan(first.states[1], previous=first)
    moved = tube.plan(first.states[1], previous=first, backoff={"x_upper": 2})
    failed = tube.plan(first.states[1], previous=first, backoff={"x_upper": 50})
    assert moved.u == pytest.approx(free.u - 2)
    assert not failed.solved
    assert (failed.recovery.u, failed.recovery.memory.nominal_plan.step) == (free.u, 1)
    with pytest.raises(ValueError, match="negative"):
        tube.plan([0.0], backoff={"x_upper": -1})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_do_mpc_design_learns_a_wrong_gain():
    mpc = designs.oven(kind="discrete")
    controller = adaptive(dr.from_do_mpc(mpc))
    model = controller.problem.model
    mpc.x0 = designs.X0
    states = [designs.X0]
    plan = controller.plan(mpc.x0)
    for w in normal(40):
        states.append(model.step(states[-1], plan.u, {"gain": 1.2 + 0.02 * w, "target": 0}))
        plan = controller.plan(states[-1], previous=plan)
    temperatures = np.array(states)[:, 0]
    assert plan.account["T_upper"].violations == (temperatures > 80).sum() <= 6
    assert temperatures[20:].mean() > 79.8
    assert controller.plan(states[-1], previous=controller.restore(controller.save(plan))).solved
