"""A DataFrame as recorded data goes by its labels, or is refused."""

import numpy as np
import pandas as pd
import pytest

import drmpc as dr

DATA = np.arange(8.0).reshape(4, 2)
VECTOR = dr.Model.linear(A=1, B=1, E=[[1, 1]])
SCALAR = dr.Model.linear(A=1, B=1, E=1)


def test_the_entries_of_a_vector_go_by_name():
    frame = pd.DataFrame(DATA, columns=["w[1]", "w[0]"])
    drawn = dr.Uncertainty(constant={"w": frame}).draw(VECTOR, 4, 1).constant
    np.testing.assert_array_equal(drawn, DATA.T[::-1])


def test_one_named_column_is_flat_data_and_numbered_columns_are_steps():
    column = dr.Uncertainty(per_step={"w": pd.DataFrame({"error": DATA[:, 0]})})
    assert set(column.draw(SCALAR, 4, 3, 0).per_step.ravel()) == set(DATA[:, 0])
    steps = dr.Uncertainty(per_step={"w": pd.DataFrame(DATA)})
    np.testing.assert_array_equal(steps.draw(SCALAR, 4, 2).per_step[:, 0], DATA.T)


@pytest.mark.parametrize(
    ("group", "frame", "message"),
    [
        ("per_step", pd.DataFrame(DATA, columns=["time", "w"]), "Pick one column"),
        ("per_step", pd.DataFrame(DATA, columns=[1, 0]), "out of order"),
        ("per_step", pd.DataFrame(DATA, columns=[0, 0]), "repeated"),
        ("per_step", pd.DataFrame(DATA).rename_axis("step"), "steps in the index"),
        ("constant", pd.DataFrame(DATA, columns=["north", "east"]), r"name them w\[0\], w\[1\]"),
        ("constant", pd.DataFrame(DATA, columns=["w[0]", "w[0]"]), "one for each entry"),
    ],
)
def test_labels_that_do_not_say_what_a_column_is_are_refused(group, frame, message):
    with pytest.raises(ValueError, match=f"{message}.*to_numpy"):
        dr.Uncertainty(**{group: {"w": frame}})
