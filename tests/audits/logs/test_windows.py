"""Windows do not average away a phase, a step of a run, a trip or a burst."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import drmpc as dr
from drmpc.audits.logs import windows


def certify(margins, **options):
    log = margins if isinstance(margins, pd.DataFrame) else {"m": margins}
    return dr.certify_log(log, "m <= 0", dr.KLBall(0), max_risk=0.05, **options).certificate


def noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


HOURS = np.arange(24 * 300)
SPIKES = (HOURS % 24 == 8) * (np.random.default_rng(1).random(len(HOURS)) < 0.4)
CYCLES = {
    "wave": (noise(len(HOURS)) - 2 + 0.5 * np.cos(2 * np.pi * HOURS / 24), stats.norm.sf(1.5)),
    "spike": (noise(len(HOURS)) - 5 + 10 * SPIKES, 0.4),
}


@pytest.mark.parametrize("name", CYCLES)
def test_a_daily_cycle_is_judged_by_phase_or_refused(name):
    margins, worst = CYCLES[name]
    for window in (None, 1, 7, 37):
        with pytest.raises(ValueError, match="set window to 24 or a multiple"):
            certify(margins, window=window)
    assert certify(margins, window=24).risk["m <= 0"].max() >= worst


def test_a_spike_at_one_minute_of_the_day_is_seen_among_other_violations():
    margins = noise(1440 * 30) - 2.3
    margins[500 :: 2 * 1440] = 0.1
    margins[500 + 1440 :: 6 * 1440] = 0.1
    with pytest.raises(ValueError, match="recur every 1,440 steps"):
        certify(margins, window=10)


@pytest.mark.parametrize(("runs", "rise", "window"), [(100, 10, 1), (100, 1, 5), (6, 10, 1)])
def test_a_step_that_is_worse_in_every_run_is_not_averaged(runs, rise, window):
    margins = noise((runs, 100)) - 5
    margins[:, 2] += rise
    with pytest.raises(ValueError, match=r"step number 3,.*leave window out"):
        certify(margins, window=window)


def test_runs_that_end_early_are_not_taken_for_safe():
    log = pd.DataFrame({"run": np.repeat(np.arange(50), 20), "m": noise(1000) - 5}).drop(index=range(35, 40))
    with pytest.raises(ValueError, match="run 1 ends after 15 of the 20 steps"):
        certify(log, window=5)
    assert certify(log, window=5, missing="violation").empirical["m <= 0"].tolist() == [1 / 200] * 5


@pytest.mark.parametrize("burst", [range(4), range(0, 24, 3)], ids=["solid", "flickering"])
def test_one_burst_of_violations_is_refused(burst):
    margins = noise(5000) - 5
    margins[1000 + np.array(burst)] += 10
    with pytest.raises(ValueError, match="come in bursts"):
        certify(margins, window=1)


HONEST = {
    "normal": lambda rng, shape: rng.normal(size=shape) - 2,
    "rounded": lambda rng, shape: np.round(rng.normal(size=shape)) - 1.5,
    "rare events": lambda rng, shape: (rng.random(shape) < 3 / shape[1]) - 0.5,
}


@pytest.mark.parametrize("name", HONEST)
def test_advice_passes_honest_windows_as_often_as_stated(name):
    rng = np.random.default_rng(0)
    cases = [((1, 60), 1), ((1, 600), 20), ((10, 30), 1), ((4, 100), 5)] * 15
    logs = [({"m": HONEST[name](rng, shape)}, size) for shape, size in cases]
    doubted = [(log, size) for log, size in logs if f"to {size} or" not in windows.window_advice(log, size)]
    assert len(doubted) <= 0.05 * len(logs)
    for log, size in doubted:
        windows.check_windows(log, size)


def test_ringing_that_dies_out_within_a_window_is_no_cycle():
    margins = signal.lfilter([1], [1, -1.6, 0.8], noise(30_000)) - 12
    assert certify(margins, window=100).samples == 300
