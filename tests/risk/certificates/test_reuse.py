"""`certify` gives no confidence to samples that are plainly used more than once."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import drmpc as dr

RNG = np.random.default_rng(0)
RUNS = RNG.normal(-3, 1, (40, 6))
SERIES = RNG.normal(-3, 1, 2000)


def certify(margins, **options):
    return dr.certify(margins, dr.KLBall(0.01), max_risk=0.05, **options)


@pytest.mark.parametrize(
    ("margins", "evidence"),
    [
        (RNG.permutation(np.tile(RUNS, (25, 1))), "copies of only 40"),
        (np.repeat(RUNS[:, 0], 25), "copies of only 40"),
        (np.append(SERIES, SERIES[:500]), "repeat an earlier stretch"),
        (sliding_window_view(SERIES, 20), "overlap"),
        (RNG.permutation(sliding_window_view(SERIES, 20)[::10]), "overlap"),
    ],
)
def test_copies_and_overlaps_are_refused(margins, evidence):
    both = {"fresh": RNG.normal(size=len(margins)), "reused": margins}
    with pytest.raises(ValueError, match=rf"margins\['reused'\].*{evidence}"):
        certify(both)
    assert certify(both, confidence=None).samples == len(margins)


@pytest.mark.parametrize("shape", [(20, 1), (1000, 1), (1000, 5)])
def test_ties_of_discrete_margins_are_no_copies(shape):
    for values in (1, 2, 10, 300):
        assert certify({"a": -1.0 - RNG.integers(values, size=shape)}).samples == shape[0]
