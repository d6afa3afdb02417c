"""A trained kernel classifier as a function that constraints can use."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import casadi as ca

from drmpc.modeling.conversions import dense

if TYPE_CHECKING:
    from sklearn.svm import SVC, NuSVC, OneClassSVM


def from_classifier(classifier: "SVC | NuSVC | OneClassSVM") -> Callable[..., ca.SX]:
    """The decision function of a support vector machine, as an expression that constraints can use.

        decision(x) = offset + Σ_i weight_i exp(−gamma ‖x − centre_i‖²)

    Args:
        classifier: A fitted scikit-learn `SVC`, `NuSVC` or `OneClassSVM` with the RBF kernel. It is read once.

    Returns:
        A function that takes the features in order. A constraint is then `decision(v.x, v.speed) >= 0`.

    Raises:
        TypeError: If the classifier is not fitted, or has another kernel.
        ValueError: If it has more than two classes.

    Example:
        >>> from sklearn.svm import SVC
        >>> decision = dr.from_classifier(SVC().fit([[0.0], [1.0]], ["unsafe", "valid"]))
        >>> model = dr.Model.linear(A=1, B=1)
        >>> dr.ControlProblem(model, 5, constraints={"valid": lambda v: decision(v.x) >= 0}).rows
        ('valid',)
    """
    if getattr(classifier, "kernel", None) != "rbf" or not hasattr(classifier, "support_vectors_"):
        raise TypeError(
            f"classifier must be a fitted support vector machine with kernel='rbf', got {classifier!r}"
        )
    if classifier.dual_coef_.shape[0] != 1:
        raise ValueError(f"classifier must tell two classes apart, got {classifier.dual_coef_.shape[0] + 1}")
    centres = dense("the support vectors", classifier.support_vectors_).copy()
    weights = dense("the dual coefficients", classifier.dual_coef_).copy()
    offset = float(classifier.intercept_[0])
    gamma = float(classifier._gamma)  # Only this private attribute holds the number that "scale" came to.

    def decision(*features: ca.SX | float) -> ca.SX:
        point = ca.vertcat(*features)
        if point.numel() != centres.shape[1]:
            raise ValueError(f"the classifier takes {centres.shape[1]} features, got {point.numel()}")
        squared_distances = ca.sum2((ca.repmat(point.T, len(centres), 1) - centres) ** 2)
        return offset + weights @ ca.exp(-gamma * squared_distances)

    return decision
