import io
import json

import numpy as np
import pandas as pd
import pytest
from scipy import io as matlab
from scipy import signal

import drmpc as dr
from drmpc.audits.logs.limit_parser import parse

BALL = dr.MMDBall(radius=0.01)
T = np.round(np.random.default_rng(0).normal(137, 1.5, (60, 4)), 2)
LONG = pd.DataFrame({"run": np.repeat(np.arange(60), 4), "step": np.tile(np.arange(4), 60), "T": T.ravel()})
LIMIT = "T <= 140"


def certify(log, limits=LIMIT, **options):
    return dr.certify_log(log, limits, BALL, max_risk=0.05, **options)


def wide(pattern):
    return pd.DataFrame(T, columns=[pattern.format(k) for k in range(4)]).rename_axis("run")


def write(path, frame, **options):
    frame.to_csv(path, **{"index": False} | options)


TIMED = LONG.assign(step=pd.date_range("2024-01-01", periods=240, freq="10s")).rename(
    columns={"step": "when"}
)
FORMATS = {
    "long.csv": (lambda path: write(path, LONG), {}),
    "german.CSV": (lambda path: write(path, LONG.rename(columns=str.upper), sep=";", decimal=","), {}),
    "by step.txt": (lambda path: write(path, LONG.sort_values(["step", "run"]), sep="\t"), {}),
    "no step.csv": (lambda path: write(path, LONG.drop(columns="step")), {}),
    "named.csv": (
        lambda path: write(path, TIMED.rename(columns={"run": "batch"})),
        {"run": "batch", "step": "when"},
    ),
    "long.xlsx": (lambda path: LONG.to_excel(path, index=False), {}),
    "long.parquet": (lambda path: LONG.set_index(["run", "step"]).to_parquet(path), {}),
    "wide.parquet": (lambda path: wide("T_{}").to_parquet(path), {}),
    "long.csv.gz": (lambda path: write(path, LONG), {}),
    "saved.txt": (lambda path: np.savetxt(path, LONG, header="run step T"), {}),
    "twice.csv": (lambda path: path.write_text(LONG.to_csv(index=False) + LONG[50:].to_csv(index=False)), {}),
    "found times.csv": (
        lambda path: write(path, TIMED.sample(frac=1, random_state=0).sort_values("run")),
        {},
    ),
    "tags.csv": (lambda path: write(path, LONG.assign(P=1).melt(["run", "step"], var_name="tag")), {}),
    "cells.mat": (lambda path: matlab.savemat(path, {"T": pd.Series(list(T)).to_numpy()}), {}),
    "wide.csv": (lambda path: write(path, wide("T_{}").iloc[:, ::-1], index=True), {}),
    "numbers.csv": (lambda path: write(path, wide("{}"), index=True), {}),
    "as pandas saves it.csv": (lambda path: pd.DataFrame(T).to_csv(path), {"rows": "runs"}),
    "bare.csv": (lambda path: write(path, wide("T[{}]")), {"rows": "runs"}),
    "runs across.csv": (
        lambda path: write(path, pd.DataFrame(T.T).add_prefix("Run ").rename_axis("step"), index=True),
        {},
    ),
    "arrays.npz": (lambda path: np.savez(path, T=T, other=np.zeros(3)), {}),
    "long.npz": (lambda path: np.savez(path, **LONG), {}),
    "one.npy": (lambda path: np.save(path, T), {}),
    "records.npy": (lambda path: np.save(path, LONG.to_records()), {}),
    "turned.mat": (lambda path: matlab.savemat(path, {"T": T.T}), {"rows": "steps"}),
    "with steps.mat": (lambda path: matlab.savemat(path, {"T": T.T, "step": np.arange(4)}), {}),
    "struct.mat": (lambda path: matlab.savemat(path, {"log": LONG.to_dict("list")}, oned_as="column"), {}),
    "structs.mat": (
        lambda path: matlab.savemat(path, {"log": np.array([(t,) for t in T], [("T", object)])}),
        {},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_certificate_of_the_margins(name, tmp_path):
    save, options = FORMATS[name]
    save(tmp_path / name)
    certificate = certify(tmp_path / name, **options).certificate
    expected = dr.certify({LIMIT: T - 140}, BALL, max_risk=0.05)
    assert (certificate.scope, certificate.samples) == ("closed_loop", 60)
    assert certificate.risk[LIMIT] == pytest.approx(expected.risk[LIMIT])
    assert certificate.empirical[LIMIT] == pytest.approx((T > 140).mean(axis=0))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 ≤ a ≤ 5", [-1, -3]),
        ("5 >= a", [-3]),
        ("abs(b - a)^2 / 5 <= -max(a, b, 1e1)", [15]),
        ("Temp (°C) <= 10", [-3]),
        ("2 * `Temp (°C)` - 'Temp (°C)' >= x[1]", [2]),
        ("lambda <= 3", [1]),
    ],
)
def test_limits_as_text(text, expected):
    values = {"a": 2.0, "b": -3.0, "Temp (°C)": 7.0, "x[1]": 9.0, "lambda": 4.0}
    arrays = {name: np.array([value]) for name, value in values.items()}
    assert [limit.margins(arrays).item() for limit in parse(text, list(values))] == expected


def test_a_strict_limit_is_broken_at_the_limit_and_so_is_what_has_no_value():
    values = {"a": np.array([2.0, -1.0])}
    assert [
        (parse(text, ["a"])[0].margins(values) > 0).tolist() for text in ("a < 2", "a <= 2", "sqrt(a) <= 9")
    ] == [
        [True, False],
        [False, False],
        [False, True],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("T = 140", "must compare"),
        ("T <=", "must compare"),
        ("T <= 140,5", "decimal point"),
        ("T <= 140 K", "Leave out units"),
        ("1 <= T >= 3", "both ways"),
        ("1 <= 2", "no logged quantity"),
        ("open('marker', 'w') <= T", "not allowed"),
        ("T.real.imag <= 1", "not allowed"),
        ("T <= 1e999", "not allowed"),
        ("(" * 240 + "T" + ")" * 240 + "<1", "no formula"),
        ("T" * 600, "500 characters"),
        ("TT <= 1", "Did you mean 'T'"),
    ],
)
def test_bad_limits(text, message):
    with pytest.raises(ValueError, match=message):
        certify(LONG, text)


@pytest.mark.parametrize(
    ("log", "message", "steps"),
    [
        (LONG.drop(index=5), "run 1 has no value of 'T' at step 1", [1]),
        (LONG.drop(index=4), "run 1 has no value of 'T' at step 0", [0]),
        (LONG.drop(index=[6, 7]), "run 1 ends after 2 of the 4 steps", [2, 3]),
        (LONG.assign(T=LONG["T"].mask(LONG.index == 6)), "line 8: 'T' has no value", [2]),
    ],
)
def test_a_gap_is_refused_or_counted_as_a_violation(log, message, steps, tmp_path):
    write(path := tmp_path / "log.csv", log)
    with pytest.raises(ValueError, match=message):
        certify(path)
    observed = certify(path, "T <= 999", missing="violation").certificate.empirical["T <= 999"]
    assert observed == pytest.approx(np.isin(np.arange(4), steps) / 60)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (pd.concat([LONG, LONG[:1].assign(T=0)]), "run 0 has step 0 twice"),
        (LONG.rename(columns={"run": "batch"}), "no column of runs"),
        (LONG.assign(step="noon"), "steps must be numbers or times"),
        (wide("T{}").reset_index(drop=True), "Set rows"),
        ({"T": np.zeros((5, 4, 3))}, r"Write x\[0\]"),
        ({"T": [[1, 2], ["a"]]}, "no array of numbers"),
        ({"T": [[1, 2], [3]]}, "run 2 has no value of 'T' at step 2"),
        ({"T": np.ma.masked_greater(T, 140)}, "has no value"),
        ({"T": T + 1j}, "real numbers"),
    ],
)
def test_bad_logs(log, message):
    with pytest.raises(ValueError, match=message):
        certify(log)


def test_bad_files(tmp_path):
    np.save(objects := io.BytesIO(), np.array([{}]))
    contents = {
        "a.npy": (objects.getvalue(), "pickled objects"),
        "a.pkl": (b"", "is a pickle"),
        "a.xlsx": (b"PK", "cannot be read as a workbook"),
        "a.parquet": (b"PAR1", "cannot be read"),
        "a.csv.gz": (b"text", "cannot be unpacked"),
        "a.h5": (b"", "Save it as CSV"),
        "a.mat": (b"MATLAB 7.3".ljust(124) + b"\x00\x02IM" + bytes(500), "v7.3"),
        "b.mat": (b"text", "cannot be read"),
        "a.npz": (b"", "cannot be read"),
    }
    for name, (content, message) in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            certify(tmp_path / name)


def series(memory, length, seed=0):
    noise = np.random.default_rng(seed).normal(size=length + 500)
    return {"T": 137 + signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise)[500:]}


def test_one_long_log_needs_windows_longer_than_its_memory():
    log = series(0.95, 20_000)
    with pytest.raises(ValueError, match=r"no set of independent samples.*set window to 64"):
        certify(log)
    with pytest.raises(ValueError, match=r"neighbouring windows have a correlation of 0\.[56]"):
        certify(log, window=10)
    assert certify(log, window=100).certificate.samples == 200
    assert certify(log, window=10, confidence=None).certificate.samples == 2000


def test_a_slow_drift_under_noise_is_refused():
    log = {"T": series(0, 20_000)["T"] + 0.3 * np.sin(np.arange(20_000) / 2_000)}
    with pytest.raises(ValueError, match="times as much as chance allows"):
        certify(log, window=2)


def test_the_steps_left_over_are_not_dropped():
    log = series(0, 1_005)
    log["T"][-1] = 200
    assert certify(log, "T <= 150", window=10).certificate.empirical["T <= 150"][4] == 0.01


def test_pieces_of_one_series_do_not_pass_as_runs():
    pieces = {"T": series(0.99, 4_000)["T"].reshape(-1, 4)}
    with pytest.raises(ValueError, match="neighbouring runs have a correlation"):
        certify(pieces)
    assert certify(pieces, independent=True).certificate.samples == 1000


@pytest.mark.parametrize("independent", [False, True])
def test_copies_of_runs_are_refused_whoever_vouches(independent):
    with pytest.raises(ValueError, match="1,000 runs are copies of only 40"):
        certify({"T": np.tile(T[:40], (25, 1))}, independent=independent)


def test_sorted_runs_need_vouching_for():
    log = {"T": T[np.argsort(T[:, 2])]}
    with pytest.raises(ValueError, match="set independent"):
        certify(log)
    assert certify(log, independent=True).certificate.samples == 60


def test_no_window_is_advised_only_because_it_leaves_too_few_to_test():
    for seed in range(10):
        with pytest.raises(ValueError, match="no window is long enough"):
            certify({"T": series(0, 5_000, seed)["T"] + np.linspace(0, 1, 5_000)})


@pytest.mark.parametrize("window", [None, 4])
def test_the_joint_risk_is_that_of_a_whole_run_or_window(window):
    log = {"T": T if window is None else T.ravel()}
    violating = (T > 140).any(axis=1).mean()
    options = {"confidence": None, "window": window, "rows": "runs"}
    for allowed, holds in ((violating + 0.01, True), (violating - 0.01, False)):
        found = dr.certify_log(log, LIMIT, dr.KLBall(0), max_joint_risk=allowed, **options)
        assert found.holds == holds
        assert ("any violation in a run" if window is None else "in a window of 4 steps") in found.verdict
    with pytest.raises((TypeError, ValueError), match="max_risk"):
        dr.certify_log(log, LIMIT, BALL, **options)


def test_the_record(tmp_path):
    write(tmp_path / "log.csv", LONG)
    audit = certify(tmp_path / "log.csv", "130 <= T <= 140")
    record = json.loads(audit.save(tmp_path / "audit.json").read_text())
    assert (record["format"], record["version"], record["holds"]) == ("drmpc-audit", 1, False)
    (entry,) = record["audits"]
    assert list(entry["limits"]) == ["130 <= T", "T <= 140"]
    assert entry["certificate"]["constraints"]["T <= 140"]["steps"] == [0, 1, 2, 3]
    assert (entry["settings"]["radius"], entry["versions"]["numpy"]) == (0.01, np.__version__)
    with pytest.raises(FileExistsError):
        audit.save(tmp_path / "audit.json")


@pytest.mark.parametrize(("shape", "limit"), [((10**5, 1000), "50,000,000"), ((2, 100_001), "100,000")])
def test_arrays_past_a_limit_are_refused(shape, limit):
    with pytest.raises(ValueError, match=f"limit of {limit}"):
        dr.certify_log({"T": np.broadcast_to(137.0, shape)}, LIMIT, BALL, max_risk=0.05)
