"""An account that is saved, and taken up by another controller."""

import json

import numpy as np
import pytest

import drmpc as dr
from tests.assurance.adaptive.loops import LIMITED, normal, run

PROBLEM = dr.ControlProblem(
    dr.Model.linear(0.5, 1, 1, delay={"u": 2}),
    5,
    stage_cost=lambda v: (v.x - 20) ** 2,
    input_rate_costs={"u": 0.1},
    state_bounds={"x": (-30, 1)},
)


def build(problem=PROBLEM, max_risk=0.1):
    return dr.AdaptiveMPC(dr.ScenarioMPC(problem), max_risk)


def rounded(plan):
    return plan.u.round(1)


@pytest.fixture(scope="module")
def whole():
    return run(build(), normal(60), applied=rounded)


@pytest.mark.parametrize("step", [0, 40])
def test_a_restart_gives_the_same_later_inputs(whole, step):
    text = build().save(whole.plans[step])
    controller = build()
    restored = controller.restore(text.encode())
    later = run(controller, normal(60)[step + 1 :], whole.states[step], restored, rounded)
    assert controller.save(restored) == text
    np.testing.assert_array_equal(later.states, whole.states[step + 1 :])
    assert later.plans[-1].u == pytest.approx(whole.plans[-1].u, abs=1e-9)
    assert repr(later.plans[-1].account) == repr(whole.plans[-1].account)


def test_in_a_gap_the_held_input_goes_through_the_dead_time(whole):
    controller = build()
    last = whole.plans[40]
    held = last.applied_input[0]
    previous = controller.restore(controller.save(controller.skip(last, 1).applied([7.0])))
    plan = controller.plan([0.0], previous=previous)
    assert (plan.step, list(plan.in_transit)) == (42, [held, 7.0])
    assert plan.account["x_upper"].pending[:2] == (None, None)
    assert repr(plan.account).endswith("Skipped steps, which are in no count: 2.")


def edited(text, *path, to):
    document = json.loads(text)
    place = document
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = to
    return json.dumps(document)


def test_what_is_not_this_controllers_account_is_refused(whole):
    text = build().save(whole.plans[40])
    row = ("account", "rows", "x_upper")
    for controller, stored, message in [
        (build(), text[:-20], "cut short"),
        (build(), "[]", "no account"),
        (build(), edited(text, "version", to=2), "upgrade"),
        (build(), edited(text, *row, "debt", to=-1e3), "damaged: debt"),
        (build(), edited(text, *row, "peak", to=float("nan")), "damaged: peak"),
        (build(), edited(text, *row, "pending", to=[]), "damaged: pending"),
        (build(), edited(text, *row, "errors", "tail", to=[1.0]), "damaged: tail"),
        (build(max_risk=0.2), text, "max_risk"),
        (build(LIMITED), text, "for a model with"),
    ]:
        with pytest.raises(ValueError, match=message):
            controller.restore(stored)
