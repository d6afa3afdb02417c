"""Declaring inputs that take whole numbers only."""

import copy

import numpy as np
import pytest

import drmpc as dr


def valves(integer):
    return dr.Model.continuous(
        lambda v: {"x": v.pump + v.valve[0] + v.valve[1] - v.x},
        states=["x"],
        inputs={"pump": 1, "valve": 2},
        dt=1.0,
        integer=integer,
    )


@pytest.mark.parametrize(
    ("given", "names", "mask"),
    [
        ([], (), [False, False, False]),
        (["valve", "pump"], ("pump", "valve"), [True, True, True]),
        (["valve[1]"], ("valve[1]",), [False, False, True]),
        (["valve[1]", "valve[0]"], ("valve",), [False, True, True]),
    ],
)
def test_names_and_labels_mark_their_entries(given, names, mask):
    model = valves(given)
    for same in (model, model.resampled(2.0), copy.deepcopy(model)):
        assert same.integer == names
        assert same.integer_mask.tolist() == mask


@pytest.mark.parametrize("continuous", [False, True])
def test_a_linear_model_takes_integers(continuous):
    model = dr.Model.linear(1, np.ones((1, 2)), continuous=continuous, dt=1, integer=["u[0]"])
    assert model.integer_mask.tolist() == [True, False]
    assert "integer=['u[0]']" in repr(model)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [("pump", TypeError, "list"), (["pmup"], ValueError, "pump"), (["x"], ValueError, "integer")],
)
def test_what_is_no_list_of_inputs_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        valves(given)
