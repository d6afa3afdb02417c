"""The reach that structure gives, against the first step at which a changed input changes a margin."""

import casadi as ca
import numpy as np
import pytest

import drmpc as dr


def chain(length):
    return dr.Model.discrete(
        lambda v: {"x": ca.vertcat(v.x[1:], v.u)} if length > 1 else {"x": v.u},
        states={"x": length},
        inputs=["u"],
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_reach_of_a_sparse_linear_plant_is_its_first_markov_parameter(seed):
    rng = np.random.default_rng(seed)
    a = rng.uniform(0.5, 1, (5, 5)) * (rng.random((5, 5)) < 0.3)
    b = np.eye(5, 1)
    problem = dr.ControlProblem(dr.Model.linear(A=a, B=b), 6, state_bounds={"x": (None, 1)})
    moved = np.hstack([np.linalg.matrix_power(a, power) @ b for power in range(6)]) > 0
    np.testing.assert_array_equal(problem.controllable, np.logical_or.accumulate(moved, axis=1))
    np.testing.assert_array_equal(problem.reach, moved.argmax(axis=1) + 1)


def test_rows_on_inputs_are_reached_at_once_and_rows_on_the_last_input_a_step_later():
    constraints = {
        "now": lambda v: v.x[0] + v.u <= 1,
        "before": lambda v: v.previous.u <= 1,
        "state": lambda v: v.x[0] <= 1,
    }
    assert dr.ControlProblem(chain(3), 4, constraints=constraints).reach.tolist() == [0, 1, 3]


def test_a_continuous_chain_is_reached_within_one_step():
    model = dr.Model.continuous(
        lambda v: {"x": ca.vertcat(v.x[1:] ** 3, v.u), "idle": -v.idle},
        states={"x": 9, "idle": 1},
        inputs=["u"],
        dt=0.1,
    )
    problem = dr.ControlProblem(
        model, 3, constraints={"far": lambda v: v.x[0] <= 1, "idle": lambda v: v.idle <= 1}
    )
    assert problem.controllable.tolist() == [[True] * 3, [False] * 3]


def test_a_jump_and_an_algebraic_loop_pass_an_input_on():
    model = dr.Model.discrete(
        lambda v: {"x": v.a, "y": v.c, "q": ca.floor(v.u), "a": v.b - v.q, "b": v.a - v.b, "c": v.c - v.y},
        states=["x", "y", "q"],
        inputs=["u"],
        algebraic={"a": 0.0, "b": 0.0, "c": 0.0},
    )
    problem = dr.ControlProblem(model, 3, state_bounds=dict.fromkeys("xya", (None, 1)))
    assert problem.controllable.tolist() == [[False, True, True], [False] * 3, [True] * 3]
