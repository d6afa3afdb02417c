"""A trained kernel classifier as a function that constraints can use."""

from collections.abc import Callable
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import finite_array


def from_classifier(classifier: Any) -> Callable[..., Any]:
    """The decision function of a fitted scikit-learn `SVC`, `NuSVC` or `OneClassSVM` with the RBF kernel.

    The result takes the features in order, as in `lambda v: decision(v.position, v.velocity) >= 0`.
    """
    if getattr(classifier, "kernel", None) != "rbf" or not hasattr(classifier, "support_vectors_"):
        raise TypeError(
            f"classifier must be a fitted support vector machine with kernel='rbf', got {classifier!r}"
        )
    if len(classifier.dual_coef_) != 1:
        raise ValueError(f"classifier must tell two classes apart, got {len(classifier.dual_coef_) + 1}")
    centres = finite_array("the support vectors", classifier.support_vectors_)
    # Only the private attribute holds the number that gamma="scale" came to.
    weights, offset, gamma = (
        np.array(classifier.dual_coef_),
        float(classifier.intercept_[0]),
        float(classifier._gamma),
    )

    def decision(*features: Any) -> Any:
        point = ca.vertcat(*features)
        if point.numel() != centres.shape[1]:
            raise ValueError(f"the classifier takes {centres.shape[1]} features, got {point.numel()}")
        return offset + weights @ ca.exp(
            -gamma * ca.sum2((ca.repmat(point.T, len(centres), 1) - centres) ** 2)
        )

    return decision
