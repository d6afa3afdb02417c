"""Checks and factors covariances, in units of each entry's own spread so that no unit hides another."""

import numpy as np

from drmpc._shared.types import Array

_ROUND_OFF = 1e-6  # In a correlation. It lets a filter in single precision pass.


def check_covariance(argument: str, covariance: Array) -> None:
    """Raise a `ValueError` unless the square matrix is symmetric and positive semi-definite."""
    variances = np.diag(covariance)
    if (variances < 0).any():
        raise ValueError(
            f"{argument} has the negative variance {variances.min():.3g}. If round-off is the cause, update the "
            "filter in Joseph's form"
        )
    spreads = np.sqrt(variances)
    slack = _ROUND_OFF * np.outer(spreads, spreads)
    if (np.abs(covariance - covariance.T) > slack).any():
        raise ValueError(f"{argument} must be symmetric: the covariance itself, and not a factor of it")
    has_stray_entries = covariance[variances == 0].any()
    if has_stray_entries or np.linalg.eigvalsh(_correlation(covariance, spreads))[0] < -_ROUND_OFF:
        raise ValueError(
            f"{argument} must be positive semi-definite, but some direction has a negative variance"
        )


def square_root(covariance: Array) -> Array:
    """L with L Lᵀ = covariance, less what round-off has made negative.

    It is continuous in the covariance, even a singular one, so that back-offs which are tuned on L times fixed
    normal samples do not jump from step to step.
    """
    spreads = np.sqrt(np.maximum(np.diag(covariance), 0.0))
    values, vectors = np.linalg.eigh(np.clip(_correlation(covariance, spreads), -1.0, 1.0))
    return spreads[:, None] * (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T


def without_round_off(covariance: Array) -> Array:
    """A filter's own covariance as one that passes `check_covariance`. NaN stays."""
    symmetric = (covariance + covariance.T) / 2
    if not np.isfinite(symmetric).all():
        return symmetric
    try:
        np.linalg.cholesky(symmetric)
    except np.linalg.LinAlgError:
        root = square_root(symmetric)
        return root @ root.T
    return symmetric


def _correlation(covariance: Array, spreads: Array) -> Array:
    units = np.where(spreads > 0, spreads, 1.0)
    return (covariance + covariance.T) / 2 / units[:, None] / units
