import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.search.consistency import checked_upper


def test_round_off_is_lifted_to_the_attained_value():
    assert checked_upper(0.3, 0.1 + 0.2, scale=1.0) == 0.1 + 0.2
    assert checked_upper(np.inf, np.inf, scale=1.0) == np.inf
    lifted = checked_upper(np.array([0.3, 0.5]), np.array([0.1 + 0.2, 0.4]), scale=1.0)
    assert lifted.tolist() == [0.1 + 0.2, 0.5]


@pytest.mark.parametrize(
    ("upper", "attained", "scale"),
    [
        (0.0, 1e-7, 1.0),
        (1e-12, 2e-12, 1e-12),
        (1e9, 1e9 + 0.01, 1.0),
        (5.0, np.inf, 1.0),
        (np.array([0.5, 0.1]), 0.2, 1.0),
    ],
)
def test_more_than_round_off_is_an_error(upper, attained, scale):
    with pytest.raises(dr.ProofError, match="report"):
        checked_upper(upper, attained, scale=scale)
