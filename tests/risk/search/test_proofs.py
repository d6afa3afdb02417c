"""A proof covers every point of the support, and one that does not is refused."""

import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.losses.losses import FunctionLoss, Violation
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.branch_and_bound import Flat, prove_excess
from drmpc.risk.search.consistency import ProofError
from drmpc.risk.search.loss_maximum import Peak, find_peak
from drmpc.risk.sets.mmd import on_box

SAMPLES = Samples.even(np.linspace(-0.9, -0.1, 9)[:, None])
SUPPORT = dr.Box(-1, 1)


def hill(x):
    return x[:, 0] - x[:, 0] ** 2


class LowEnvelope(FunctionLoss):
    def envelope(self, box):
        return 0.1, np.ones(1)


class LowBoxes(FunctionLoss):
    def bound(self, model, centres, half):
        bounds, offsets = super().bound(model, centres, half)
        return bounds - 0.01, offsets


def test_the_peak_of_a_parabola_is_bracketed():
    peak = find_peak(FunctionLoss(hill), SAMPLES, SUPPORT)
    assert 0.25 - 1e-6 < peak.value <= 0.25 <= peak.upper < 0.25 + 1e-6


def test_a_peak_under_a_value_of_the_loss_is_an_error():
    with pytest.raises(ProofError):
        find_peak(LowEnvelope(hill), SAMPLES, SUPPORT)


def test_branch_and_bound_refuses_a_bound_under_a_point_that_it_tried():
    with pytest.raises(ProofError):
        prove_excess(LowBoxes(hill), Flat(SAMPLES), SUPPORT, 1e-6, attained=0.0)


def test_a_witness_under_the_mean_of_the_samples_is_an_error():
    peak = Peak(-5.0, -5.0, np.zeros(1))
    with pytest.raises(ProofError):
        on_box.solve_continuous(dr.GaussianKernel(1.0), SAMPLES, FunctionLoss(hill), SUPPORT, peak, 0.1, 0.1)


@pytest.mark.parametrize("limit", [0.1, 0.3, 0.7, 1.1, 2.3])
def test_a_support_that_passes_the_limit_by_one_bit_is_seen_to(limit):
    support = dr.Box(-1, np.nextafter(limit, np.inf))
    bound, _ = prove_excess(Violation.above(limit, support), Flat(SAMPLES), support, 1e-6, attained=0.0)
    assert bound == 1
