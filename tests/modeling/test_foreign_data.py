"""Objects of pandas, SciPy and python-control are read as their owners mean them."""

import control
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import drmpc as dr

A = np.array([[0.9, 0.1], [0.0, 0.8]])
B = np.array([[0.0], [1.0]])
CART = dr.Model.linear(A, B, np.eye(2), states=["x", "speed"], disturbances=["a", "b"])
LOG = pd.DataFrame({"note": ["on", "off"], "speed": [3.0, 4.0], "x": [1.0, 2.0]})


@pytest.mark.parametrize(
    "state",
    [LOG.tail(1), LOG.tail(1).T, LOG.iloc[-1], LOG.set_index("note").tail(1), list(LOG.itertuples())[-1]],
)
def test_a_labelled_state_goes_by_its_labels(state):
    policy = dr.from_policy(lambda x: 0.0, dr.ControlProblem(CART, 1))
    assert_array_equal(policy.plan(state).x, [2, 4])
    assert_allclose(CART.step(state, [0]).ravel(), A @ [2, 4])


def test_a_table_is_a_batch_and_a_vector_goes_by_its_labels():
    assert_allclose(CART.step(LOG, [0]), A @ [[1, 2], [3, 4]])
    vector = dr.Model.linear(A, B).states
    assert_array_equal(vector.flatten("x", {"x": pd.Series({"x[1]": 4, "x[0]": 2})}), [2, 4])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (LOG[["x"]], "none for speed"),
        (LOG.tail(1).rename(columns=str.upper), "none for x, speed"),
        (LOG[["x", "x", "speed"]].tail(1), "several entries named x"),
        (LOG, "must have 2 entries"),
    ],
)
def test_labels_that_do_not_fit_are_refused(state, message):
    with pytest.raises(ValueError, match=message):
        CART.states.flatten("x", state)


@pytest.mark.parametrize("group", ["constant", "per_step"])
def test_recorded_series_are_paired_by_their_index(group):
    a = pd.Series(np.arange(9.0), pd.date_range("2024", periods=9))
    draws = dr.Uncertainty(**{group: {"a": a, "b": -a.sample(frac=1, random_state=0)}}).draw(CART, 9, 1, 0)
    assert_array_equal(draws.parameters(CART.nominal, 0).sum(axis=0), 0)
    with pytest.raises(ValueError, match="different indexes"):
        dr.Uncertainty(**{group: {"a": a, "b": a.shift(1, freq="D")}})


@pytest.mark.parametrize(
    ("source", "mean"),
    [
        (stats.rv_histogram(([1, 3], [0, 1, 2])), 1.25),
        (stats.rv_discrete(values=([-0.5, 2.5], [0.5, 0.5])), 1.0),
        (stats.gaussian_kde([0.0, 1.0, 2.0]), 1.0),
    ],
)
def test_distributions_that_scipy_builds_from_data_are_sources(source, mean):
    drawn = dr.Uncertainty(per_step={"a": source}).draw(CART, 5000, 2, 0).per_step
    assert drawn.mean() == pytest.approx(mean, abs=0.05)


def test_sparse_matrices_make_a_model():
    model = dr.Model.linear(sparse.csc_matrix(A), sparse.csr_array(B), C=sparse.eye(2))
    assert_allclose(model.step([1, 2], [3]), A @ [1, 2] + B @ [3])


def test_a_system_without_a_timebase_is_refused():
    with pytest.raises(ValueError, match="continuous or discrete"):
        dr.Model.from_system(control.ss(A, B, np.eye(2), 0, None), dt=0.2)


def test_an_output_may_have_a_states_name_only_if_it_is_that_state():
    names = {"states": ["level", "flow"], "outputs": ["level"]}
    assert not dr.Model.from_system(control.ss(A, B, [[1, 0]], 0, 0.2, **names)).outputs
    for C, D in (([[100, 0]], 0), ([[1, 0]], 1)):
        with pytest.raises(ValueError, match="another quantity"):
            dr.Model.from_system(control.ss(A, B, C, D, 0.2, **names))
