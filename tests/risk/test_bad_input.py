import numpy as np
import pytest

import drmpc as dr

BALL = dr.MMDBall(0.01)
GOOD = np.linspace(-3, -1, 20)
PLANE = np.c_[GOOD, GOOD**2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dr.MMDBall(-0.1), "radius must be at least 0"),
        (lambda: dr.KLBall(np.nan), "radius must be finite"),
        (lambda: dr.MMDBall(0.1, dr.GaussianKernel), "kernel must be"),
        (lambda: dr.GaussianKernel(0), "bandwidth must be a positive"),
        (lambda: dr.GaussianKernel("peraxis"), "Did you mean 'per_axis'"),
        (lambda: -1 * dr.GaussianKernel(), "factor"),
        (lambda: dr.WassersteinBall(0.1, order=3), "order must be 1 or 2"),
        (lambda: dr.Box(1, 0), "lower <= upper"),
        (lambda: dr.Polytope([[1, 0]], [1, 2]), "shape"),
        (lambda: dr.Ellipsoid([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: dr.worst_case_probability([-1, np.nan], BALL), "NaN at index 1"),
        (lambda: dr.worst_case_probability([], BALL), "empty"),
        (lambda: dr.worst_case_probability(GOOD, 0.01), "ambiguity must be"),
        (lambda: dr.worst_case_probability(PLANE, BALL), "safe="),
        (lambda: dr.worst_case_probability(PLANE, BALL, safe=dr.Box([0, 0, 0], 1)), "safe has dimension 3"),
        (lambda: dr.worst_case_probability(PLANE, BALL, safe=lambda x: x), r"safe must map"),
        (
            lambda: dr.worst_case_probability(
                PLANE, dr.MMDBall(0.1, dr.GaussianKernel([1, 2, 3])), safe=dr.Box(-9, 9)
            ),
            "does not fit",
        ),
        (lambda: dr.worst_case_probability(GOOD, BALL, support=dr.Box(-2, 1)), "outside the support"),
        (lambda: dr.worst_case_probability(GOOD, BALL, support=(-5, 1)), r"dr\.Box"),
        (lambda: dr.worst_case_probability(GOOD, BALL, weights=-GOOD - 2), "weights must be at least 0"),
        (lambda: dr.worst_case_probability(GOOD, BALL, weights=-GOOD, confidence=0.9), "equal weight"),
        (
            lambda: dr.worst_case_probability(GOOD, BALL, support=[1.0], confidence=0.9),
            "every possible outcome",
        ),
        (lambda: dr.worst_case_probability(GOOD, BALL, confidence=95), "write 95% as 0.95"),
        (
            lambda: dr.worst_case_probability(
                GOOD, dr.MMDBall(0.1, lambda a, b: np.abs(a - b.T)), support=[1.0]
            ),
            "positive definite",
        ),
        (lambda: dr.worst_case_expectation(GOOD, BALL, loss=lambda x: np.sqrt(-x[:, 0])), "NaN at"),
        (lambda: dr.worst_case_quantile(GOOD, BALL, risk=0), "risk must lie"),
        (lambda: dr.worst_case_cvar(PLANE, BALL, risk=0.1), r"shape \(n,\)"),
        (lambda: dr.certify(GOOD, BALL, max_risk=0.05), "map names to arrays"),
        (
            lambda: dr.certify({"a": np.append(GOOD, np.nan)}, BALL, max_risk=0.05),
            r"margins\['a'\].*NaN at index 20",
        ),
        (lambda: dr.certify({"a": GOOD, "b": GOOD[1:]}, BALL, max_risk=0.05), "'b' has 19"),
        (lambda: dr.certify({"wall": GOOD}, BALL, max_risk={"wal": 0.05}), "Did you mean 'wall'"),
        (lambda: dr.certify({"a": GOOD}, BALL, max_risk=0.05, support=dr.Box(-2, 0)), "outside the support"),
        (lambda: dr.mmd(GOOD, PLANE), "one dimension"),
        (
            lambda: dr.certify(dict.fromkeys("abc", np.broadcast_to(-1.0, (10**6, 70))), BALL, max_risk=0.05),
            "limited to",
        ),
        (lambda: dr.mmd(np.zeros((3, 5000)), np.zeros((3, 5000))), "limited to"),
    ],
)
def test_the_error_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_confidence_is_refused_for_copied_samples():
    copies = np.tile(np.random.default_rng(0).normal(-2, 1, 40), 25)
    with pytest.raises(ValueError, match="copies of only 40"):
        dr.worst_case_probability(copies, dr.KLBall(0.01), confidence=0.95)
