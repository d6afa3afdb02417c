import numpy as np
import pytest

import drmpc as dr

MODEL = dr.Model.linear(1.0, 1.0)


@pytest.mark.parametrize(
    ("blocks", "lengths"),
    [
        (None, (1, 1, 1, 1, 1)),
        ([1, 4], (1, 4)),
        ([1, 2], (1, 4)),
        (np.array([2, 1, 1]), (2, 1, 2)),
        ((1,), (5,)),
    ],
)
def test_the_last_block_lasts_to_the_end_of_the_horizon(blocks, lengths):
    problem = dr.ControlProblem(MODEL, 5, blocks=blocks)
    assert problem.blocks == lengths
    assert problem.block_of_step.tolist() == [index for index, n in enumerate(lengths) for _ in range(n)]


def test_another_horizon_starts_from_the_blocks_as_given():
    given = [1, 2]
    problem = dr.ControlProblem(MODEL, 10, blocks=given)
    given.append(3)
    assert problem.replace(horizon=4).blocks == (1, 3)
    assert problem.replace(blocks=None).replace(horizon=2).blocks == (1, 1)
    with pytest.raises(ValueError, match="blocks add up to 3 steps, more than the horizon of 2"):
        problem.replace(horizon=2)


@pytest.mark.parametrize(
    ("blocks", "error", "message"),
    [
        ([], ValueError, "at least one length"),
        ([1, 0], ValueError, r"blocks\[1\] must be at least 1"),
        ([1.5], TypeError, r"blocks\[0\] must be a whole number"),
        (3, TypeError, "list of lengths"),
        ({1, 2}, TypeError, "list of lengths"),
        ([2, 4], ValueError, "more than the horizon of 5"),
    ],
)
def test_bad_blocks_are_refused(blocks, error, message):
    with pytest.raises(error, match=message):
        dr.ControlProblem(MODEL, 5, blocks=blocks)
