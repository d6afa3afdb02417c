"""The one test of independence: what it must see, and how rarely it may cry wolf."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal, stats

import drmpc as dr
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.risk.statistics import serial
from drmpc.risk.statistics.independence import find_dependence


def autoregressive(rng, memory, count):
    return signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=count + 500))[500:]


def with_glitches(rng):
    series = 0.1 * autoregressive(rng, 0.95, 3000)
    series[rng.choice(3000, 6)] -= 5
    return series


def in_one_column(rng):
    table = rng.normal(size=(2000, 30))
    table[:, 17] = autoregressive(rng, 0.3, 2000)
    return table


def with_bursts(rng):
    series = rng.normal(size=5000)
    for start in rng.choice(4990, 12):
        series[start : start + 5] += 5
    return series


def with_a_daily_peak(rng):
    return rng.normal(size=5000) + 5 * (np.arange(5000) % 24 == 0)


def pasted_twice(rng):
    series = np.round(rng.normal(size=1000), 1)
    return np.concatenate([series, series[-300:]])


def shuffled_windows(rng, series, length, stride=1):
    return rng.permutation(sliding_window_view(series, length, axis=0)[::stride])


DEPENDENT = {
    "weak memory": (lambda rng: autoregressive(rng, 0.25, 2000), "neighbouring rows"),
    "alternating": (lambda rng: autoregressive(rng, -0.3, 2000), "correlation of -0"),
    "glitches": (with_glitches, "correlation of 0.9"),
    "one column": (in_one_column, "neighbouring rows"),
    "shared by all columns": (
        lambda rng: rng.normal(size=(300, 100)) + 0.2 * autoregressive(rng, 0.8, 300)[:, None],
        "neighbouring rows",
    ),
    "spread": (lambda rng: rng.normal(size=3000) * np.exp(autoregressive(rng, 0.9, 3000) / 2), "spread"),
    "bursts": (with_bursts, "extremes"),
    "daily peak": (with_a_daily_peak, "rows 24 apart"),
    "slow drift": (lambda rng: rng.normal(size=20_000) + 0.2 * autoregressive(rng, 0.99, 20_000), "drift"),
    "short trend": (lambda rng: np.sort(rng.normal(size=20)), "neighbouring rows"),
    "sliding windows": (lambda rng: shuffled_windows(rng, rng.normal(size=300), 20), "last 19 values"),
    "half overlap": (lambda rng: shuffled_windows(rng, rng.normal(size=3000), 20, 10), "last 10 values"),
    "rounded windows": (lambda rng: shuffled_windows(rng, rng.integers(4, size=1000), 20), "overlap"),
    "shuffled copies": (lambda rng: rng.permutation(np.tile(rng.normal(size=(40, 6)), (25, 1))), "only 40"),
    "doubled": (lambda rng: rng.permutation(np.tile(np.round(rng.normal(size=500), 2), 2)), "copies"),
    "pasted twice": (pasted_twice, "repeat an earlier stretch"),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependence_is_found(name):
    make, evidence = DEPENDENT[name]
    for seed in range(3):
        assert evidence in find_dependence(make(np.random.default_rng(seed))).evidence


INDEPENDENT = {
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "coin": lambda rng, shape: rng.integers(2, size=shape),
    "rare events": lambda rng, shape: rng.random(shape) < 4 / shape[0],
    "finely rounded": lambda rng, shape: np.round(rng.normal(size=shape) * shape[0] / 4),
    "mostly dry": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.1),
    "rounded walks": lambda rng, shape: np.round(rng.normal(size=shape).cumsum(axis=1)),
    "few modes": lambda rng, shape: rng.normal(size=(15, shape[1]))[rng.integers(15, size=shape[0])],
    "diverged": lambda rng, shape: np.where(rng.random(shape) < 0.1, np.inf, rng.normal(size=shape)),
    "constant": lambda rng, shape: np.full(shape, 0.1),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_false_alarms_are_as_rare_as_stated(name):
    rng = np.random.default_rng(0)
    shapes = [(20, 1), (20, 30), (100, 1), (100, 4), (1000, 1)] * 30
    tables = [INDEPENDENT[name](rng, shape) for shape in shapes]
    alarms = [table for table in tables if find_dependence(table, false_alarm=0.05)]
    assert len(alarms) <= 0.05 * len(tables)
    assert not any(find_dependence(table) for table in alarms)


def test_long_pieces_of_a_series_with_a_short_memory_pass():
    assert find_dependence(autoregressive(np.random.default_rng(0), 0.7, 200_000).reshape(-1, 40)) is None


def test_ranks_agree_with_scipy():
    columns = np.round(np.random.default_rng(0).normal(size=(3, 50)))
    np.testing.assert_array_equal(serial.ranks_of(columns), 2 * stats.rankdata(columns, axis=1) - 51)


def is_refused(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except ValueError as error:
        assert "independent" in str(error)
        return True
    return False


def test_a_series_gets_one_answer_wherever_it_enters():
    rng = np.random.default_rng(0)
    candidates = [with_glitches(rng), *(autoregressive(rng, memory, 600) for memory in np.arange(8) / 20)]
    judged = {"limits": "w <= 9", "ambiguity": dr.KLBall(0.01), "max_risk": 0.1}
    answers = {
        (
            is_refused(check_independent, dr.Uncertainty(per_step={"w": series})),
            is_refused(check_independent, dr.Uncertainty(constant={"w": series})),
            is_refused(dr.certify_log, {"w": series}, window=1, **judged),
            is_refused(dr.certify_log, {"w": series, "run": np.arange(len(series))}, **judged),
        )
        for series in candidates
    }
    assert answers == {(True,) * 4, (False,) * 4}
