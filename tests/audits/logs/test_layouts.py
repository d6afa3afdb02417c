"""No column of a log is dropped or misread without a word."""

import numpy as np
import pandas as pd
import pytest
from scipy import io as matlab

import drmpc as dr

# All violate at the second step.
T = np.random.default_rng(0).normal(135, 1, (60, 4)) + np.array([0, 10, 0, 0])
LONG = pd.DataFrame({"run": np.repeat(np.arange(60), 4), "step": np.tile(np.arange(4), 60), "T": T.ravel()})


def certify(log, **options):
    return dr.certify_log(log, "T <= 140", dr.KLBall(0.01), max_risk=0.1, **options).certificate


def violated(log, **options):
    return certify(log, **options).empirical["T <= 140"].tolist()


def wide(names):
    return pd.DataFrame(T, columns=names.split("|")).rename_axis("run")


@pytest.mark.parametrize(
    "names", ["T_0|T_0.5|T_1|T_1.5", "0|0.5|1|1.5", "T[0]|T[0,5]|T[2]|T[10]", "T0|T1|T2|T3"]
)
def test_columns_may_be_numbered_by_time(names, tmp_path):
    wide(names).to_csv(tmp_path / "log.csv")
    assert violated(tmp_path / "log.csv") == violated(wide(names).iloc[:, ::-1]) == [0, 1, 0, 0]


@pytest.mark.parametrize("stray", ["T_final", "Tend", "final T", "T_1 (degC)", "T_-1", "T1b", "last"])
def test_a_column_that_may_be_a_step_is_refused(stray):
    with pytest.raises(ValueError, match="may hold values of 'T'"):
        certify(wide(f"T_0|{stray}|T_2|T_3"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0|peak|2|3", "'peak' may hold"),
        ("T|T.1|T.2|T.3", "both 'T' and 'T.1'"),
        ("T1|T1|T2|T3", "same number"),
    ],
)
def test_other_doubtful_columns_are_refused(names, message):
    with pytest.raises(ValueError, match=message):
        certify(wide(names))


def test_columns_of_other_quantities_are_named_and_left():
    log = wide("T_0|T_1|T_2|T_3").assign(Tank="A", t=0.0, **{f"T_ref_{step}": 150.0 for step in range(4)})
    assert violated(log) == [0, 1, 0, 0]
    assert "not read: 'Tank', 't', 'T_ref_0'" in certify(log).notes[0]


@pytest.mark.parametrize("index", ["step", ["run", "step"]])
def test_a_named_index_is_a_column(index):
    shuffled = LONG.sample(frac=1, random_state=0)
    assert (
        violated(shuffled.set_index(index)) == violated(shuffled.set_index(index, drop=False)) == [0, 1, 0, 0]
    )
    with pytest.raises(ValueError, match="no value of 'T' at step 1"):
        certify(LONG.drop(index=5).set_index(index))


def test_a_column_that_occurs_twice_is_refused_if_it_is_read():
    with pytest.raises(ValueError, match="2 columns are named 'T'"):
        certify(pd.concat([LONG, LONG[["T"]]], axis=1))
    assert violated(pd.concat([LONG.assign(x=0), LONG.assign(x=1)[["x"]]], axis=1)) == [0, 1, 0, 0]


@pytest.mark.parametrize("array", [T, T.T], ids=["runs", "steps"])
@pytest.mark.parametrize("clock", ["t", "Time", "tout"])
def test_a_time_vector_tells_the_axes_apart(array, clock, tmp_path):
    matlab.savemat(tmp_path / "log.mat", {"out": {"T": array, clock: np.arange(4) / 10}, "title": "test"})
    assert violated(tmp_path / "log.mat") == [0, 1, 0, 0]


def test_axes_in_doubt_are_refused():
    for log in ({"T": T.T, "hours": np.arange(4)}, {"T": T[:4], "t": np.arange(4)}):
        with pytest.raises(ValueError, match="may be the time of each row"):
            certify(log)
    assert violated({"T": T.T, "hours": np.arange(4)}, rows="steps") == [0, 1, 0, 0]
    assert violated({"T": T, "seed": np.arange(60)}) == [0, 1, 0, 0]
