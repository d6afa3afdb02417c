"""A flat series becomes the steps of one sample, so even weak dependence changes the risk."""

import numpy as np
import pytest
from scipy import signal

import drmpc as dr
from drmpc.assurance.holdout.dependence import recorded_dependence


def autoregressive(memory, count, seed=0):
    noise = np.random.default_rng(seed).normal(size=count + 500)
    return signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise)[500:]


def complaint(**series):
    return recorded_dependence(dr.Uncertainty(per_step=series))


@pytest.mark.parametrize("count", [3000, 200_000])
def test_memory_and_drift_are_refused_at_any_size(count):
    white = autoregressive(0, count, seed=1)
    assert "correlation" in complaint(w=autoregressive(0.25, count))
    assert "independent rows" in complaint(w=white + 0.5 * autoregressive(0.99, count))
    assert not complaint(w=white)


def test_a_weak_correlation_matters_to_steps_and_not_to_samples():
    series = autoregressive(0.06, 30_000)
    assert "correlation of 0.0" in complaint(w=series)
    assert not recorded_dependence(dr.Uncertainty(constant={"w": series}))


def test_a_weak_cycle_is_refused():
    wave = 0.12 * np.sin(2 * np.pi * np.arange(20_000) / 7)
    assert "cycle of about 7.0 steps" in complaint(w=autoregressive(0, 20_000) + wave)


@pytest.mark.parametrize("lag", [1, 60])
def test_one_name_that_follows_another_is_refused(lag):
    upstream = autoregressive(0, 3000)
    downstream = 0.3 * np.roll(upstream, lag) + autoregressive(0, 3000, seed=1)
    found = complaint(c=np.zeros(3000), b=downstream, a=upstream)
    assert f"per_step['b'] follows per_step['a'] at a lag of {lag}," in found


def test_names_may_depend_on_each_other_within_a_row():
    rng = np.random.default_rng(0)
    for count in [30, 300, 1000] * 10:
        values = rng.standard_cauchy(count)
        assert not complaint(a=values, b=values + rng.normal(size=count), rare=1.0 * (values > 30))
