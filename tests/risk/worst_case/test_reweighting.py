import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.worst_case.reweighting import Reweighting


@pytest.mark.parametrize(
    "ambiguity",
    [dr.MMDBall(0.01), dr.MMDBall(0.2), dr.MMDBall(0), dr.KLBall(0.05), dr.WassersteinBall(0.05)],
    ids=repr,
)
@pytest.mark.parametrize("risk", [0.01, 0.1, 0.4])
def test_the_weights_attain_the_worst_case(ambiguity, risk):
    samples, extra = np.random.default_rng(0).normal(size=40), np.linspace(-4, 4, 12)
    values = np.append(samples, extra)
    weights = Reweighting(ambiguity, values[:, None], np.append(np.ones(40), np.zeros(12)))
    mean = dr.worst_case_expectation(samples, ambiguity, loss=lambda x: x[:, 0] ** 2, support=extra)
    assert weights.mean_weights(values**2) @ values**2 == pytest.approx(mean.upper, abs=1e-5)
    cvar = dr.worst_case_cvar(samples, ambiguity, risk=risk, support=extra)
    assert weights.tail_weights(values, risk) @ values == pytest.approx(cvar.upper, abs=1e-3)
