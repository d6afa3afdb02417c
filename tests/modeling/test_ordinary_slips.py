"""Constraints, sources, profiles and classifiers that are given in an unexpected form."""

import random

import casadi as ca
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.svm import SVC, OneClassSVM

import drmpc as dr

WINDY = dr.Model.discrete(
    lambda v: {"x": v.x + v.u + v.wind[0] - v.wind[1] + v.rain},
    states=["x"],
    inputs=["u"],
    parameters={"wind": [0.0, 0.0], "rain": 0.0},
)
WEATHER = pd.DataFrame({"wind[1]": [3.0, 4.0], "rain": [5.0, 6.0], "wind[0]": [1.0, 2.0]})


@pytest.mark.filterwarnings("error")
def test_one_entry_of_a_vector_is_drawn_by_holding_the_others_fixed():
    with pytest.raises(ValueError, match="Give the whole of 'wind'"):
        dr.Uncertainty(per_step={"wind[0]": stats.norm()}).draw(WINDY, 1, 1)
    gusts = dr.Uncertainty(per_step={"wind": stats.norm([0, 3], [1, 0])}).draw(WINDY, 50, 1, 0).per_step[0]
    assert gusts[0].std() > 0.5 and (gusts[1] == 3).all()


def test_a_constraint_that_always_holds_is_named():
    with pytest.raises(ValueError, match=r"constraints\['void'\] always holds"):
        dr.ControlProblem(WINDY, 2, constraints={"void": lambda v: -(v.x**2) <= 0})


def test_a_zero_row_of_a_polytope_is_left_out_and_the_others_keep_their_numbers():
    faces = ca.DM([1, 0, -1])
    problem = dr.ControlProblem(WINDY, 2, constraints={"box": lambda v: faces @ v.x <= [1, 2, 3]})
    assert problem.rows == ("box[0]", "box[2]")


@pytest.mark.parametrize(
    "source",
    [np.random.default_rng(0).normal, stats.norm.rvs, stats.norm(0, 1).rvs, random.gauss],
    ids=["generator", "family", "frozen", "standard library"],
)
def test_a_drawing_method_is_told_what_to_become(source):
    with pytest.raises(TypeError, match=r"rain.* is a method that draws.*stats\.norm\(0, 1\)"):
        dr.Uncertainty(per_step={"rain": source})


@pytest.mark.parametrize(
    "wind", [WEATHER, WEATHER[["wind[1]", "wind[0]"]], lambda time: WEATHER.iloc[min(int(time), 1)]]
)
def test_profiles_and_forecasts_go_by_their_labels(wind):
    given = {"wind": wind, "rain": WEATHER}
    expected = [[1, 3, 5], [2, 4, 6]]
    assert_array_equal(dr.ControlProblem(WINDY, 1, profiles=given).parameters_at(0), expected)
    assert_array_equal(dr.ControlProblem(WINDY, 1).parameters_at(0, overrides=given), expected)


def test_a_table_without_a_choice_of_names_goes_by_position():
    given = {"wind": pd.DataFrame([[1.0, 3.0], [2.0, 4.0]]), "rain": pd.DataFrame({"mm": [5.0, 6.0]})}
    assert_array_equal(dr.ControlProblem(WINDY, 1, profiles=given).parameters_at(0), [[1, 3, 5], [2, 4, 6]])


def test_a_table_with_other_names_is_refused():
    with pytest.raises(ValueError, match=r"none for wind\[0\], wind\[1\]"):
        dr.ControlProblem(WINDY, 1, profiles={"wind": pd.DataFrame({"north": [1.0], "east": [2.0]})})


@pytest.mark.parametrize("kind", [SVC, OneClassSVM])
def test_a_classifier_may_be_fitted_on_sparse_data(kind):
    points = np.random.default_rng(0).normal(size=(30, 2))
    classifier = kind().fit(sparse.csr_matrix(points), points[:, 0] > 0)
    decision = dr.from_classifier(classifier)
    assert_allclose(
        [float(decision(*point)) for point in points], classifier.decision_function(points), atol=1e-12
    )
