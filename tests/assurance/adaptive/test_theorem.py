"""Adversaries that see every plan, against the bound of docs/guarantees.md. All is counted from the plant's states."""

import numpy as np
import pytest

import drmpc as dr
from tests.assurance.adaptive.loops import LIMITED, Clipped, normal, run, worst_excess

RISK = 0.1
CONSTANT = 18


def delayed(lag):
    model = dr.Model.linear(A=0, B=1, E=1, delay={"u": lag})
    return dr.ControlProblem(model, lag + 1, state_bounds={"x": (None, 1)})


def just_enough(plans):
    """The disturbance that makes this step a violation, and hardly more."""
    return 1.01 * (1 - plans[-1].acting_input[0]) + 1e-6


def up_to(most):
    """Violates whenever a disturbance up to `most` can, and otherwise teaches a wrong scale."""
    return lambda plans: just_enough(plans) if just_enough(plans) <= most else -1e-6


def outside_alarms(plans):
    return just_enough(plans) if plans[-1].account["x_upper"].debt <= 12 else 0.0


SEQUENCES = {
    "bounded": [up_to(1.0)] * 400,
    "lulls, then strikes": ([-1e-7, -2e-7] * 85 + [up_to(1.0)] * 60) * 2,
    "outside alarms": [0.0] * 60 + [outside_alarms] * 140,
    "unbounded": [just_enough] * 80,
    "growing": 1.1 ** np.arange(150),
    "heavy-tailed": np.random.default_rng(0).standard_cauchy(200) ** 3,
}


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("name", SEQUENCES)
def test_no_sequence_beats_the_bound_in_any_window(name, lag):
    result = run(dr.AdaptiveMPC(Clipped(delayed(lag)), RISK), SEQUENCES[name])
    row = result.plans[-1].account["x_upper"]
    steps = len(result.states)
    # Each of these has one entry for each step from the first reach on.
    violated = result.states[lag:, 0] > 1
    inputs = np.array([plan.u[0] for plan in result.plans])[: steps - lag]
    errors = result.states[lag:, 0] - inputs
    in_alarm = np.array([plan.account["x_upper"].debt > 12 for plan in result.plans])[: steps - lag]
    surges = violated & in_alarm

    assert (row.steps, row.violations - row.unkept_violations) == (steps, violated.sum())
    assert (row.unkept, row.surges) == (lag, surges.sum())
    assert row.bound(100) == RISK * 100 + CONSTANT + lag
    assert worst_excess(violated & ~surges, RISK) <= CONSTANT + lag
    for step in np.flatnonzero(surges):
        known = slice(step - lag)
        assert errors[step] > 2 * errors[known][violated[known]][-1]
    doublings = np.log2(errors[violated].max() / errors[violated].min())
    assert worst_excess(violated, RISK) <= CONSTANT - 1 + (lag + 1) * (1 + doublings)
    assert result.backoffs().max() <= 2.01 * np.abs(errors).max()


def test_the_constant_is_nearly_attained():
    result = run(dr.AdaptiveMPC(Clipped(), RISK), SEQUENCES["outside alarms"])
    assert CONSTANT - 1.2 < worst_excess(result.states[:, 0] > 1, RISK) <= CONSTANT


def test_a_plant_that_cannot_keep_the_back_off_has_those_steps_counted_apart_and_a_bounded_debt():
    problem = LIMITED.replace(input_bounds={"u": (-3, 3)})
    result = run(dr.AdaptiveMPC(dr.ScenarioMPC(problem), RISK), [0.5] * 5 + list(1e3 + 1.2 ** np.arange(40)))
    row = result.plans[-1].account["x_upper"]
    violated = result.states[:, 0] > 1
    is_unkept = result.backoffs() > 4.01  # The input can keep 4.

    assert is_unkept.sum() == row.unkept > 30
    assert row.unkept_violations == (violated & is_unkept).sum()
    assert max(plan.account["x_upper"].debt for plan in result.plans) <= 12
    assert all(plan.status is dr.Status.SOLVED for plan in result.plans)
    # Of a back-off that is hundreds of times too large, it keeps a good part of what it can.
    assert max(plan.u[0] for plan in result.plans[15:]) < -2


@pytest.mark.parametrize("size", [1e200, 1e308])
def test_an_error_that_no_back_off_can_cover_is_counted_apart_and_teaches_nothing(size):
    result = run(dr.AdaptiveMPC(Clipped(), RISK), [*normal(30), size, 0.1])
    before, after = (plan.account["x_upper"] for plan in result.plans[30:32])
    assert after.unkept_violations == before.unkept_violations + 1
    assert after.backoff == pytest.approx(before.backoff, rel=0.05)
