"""Chooses the columns of a linear regression, and fits it."""

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask

COLLINEAR = 1e-9  # A column of which the chosen ones leave this share of the variance adds only round-off.
ROUND_OFF = 1e-13  # Of a residual sum of squares, as a share of the target's
_MOST_ROUNDS_PER_COLUMN = 4  # Each round lowers the criterion, so this only guards against round-off.
_HUBER_CLIP = 1.7  # In mean absolute residuals. It loses 5% of the efficiency on normal noise.
_HUBER_STEPS = 4


def choose(columns: Array, target: Array, penalties: Array, start: Mask | None = None) -> Mask:
    """Stepwise regression: add or drop one of the (column, row) `columns` while that lowers

        n log(residual sum of squares) + Σ penalties of the chosen columns.

    A column whose penalty is −inf is always chosen, unless it only repeats others. The search runs from `start`
    and from all columns, since two neighbouring lags can matter together while neither does alone.
    """
    gram = columns @ columns.T
    norms = np.sqrt(gram.diagonal())
    norms[norms == 0] = np.inf
    gram /= np.outer(norms, norms)
    products = columns @ target / norms
    table = np.block([[gram, products[:, None]], [products, target @ target]])
    is_stated = np.isneginf(penalties)
    starts = (is_stated if start is None else is_stated | start, penalties < np.inf)
    results = [_descend(table.copy(), len(target), penalties, first) for first in starts]
    return min(results, key=lambda result: result[0])[1]


def _descend(table: Array, rows: int, penalties: Array, first: Mask) -> tuple[float, Mask]:
    """The criterion and the columns at which no single change helps. The target is last in the `table`."""
    least_residual = max(ROUND_OFF * table[-1, -1], np.finfo(float).tiny)
    chosen = np.zeros(len(penalties), bool)
    for column in np.argsort(penalties, kind="stable"):
        if first[column] and table[column, column] > COLLINEAR:
            _sweep(table, column)
            chosen[column] = True

    is_free = np.isfinite(penalties)
    for _ in range(_MOST_ROUNDS_PER_COLUMN * len(penalties)):
        pivots = table.diagonal()[:-1]  # Negative for the chosen columns
        is_open = is_free & (chosen | (pivots > COLLINEAR))
        residual = max(table[-1, -1], least_residual)
        gains = table[-1, :-1] ** 2 / np.where(is_open, pivots, np.inf)
        changes = rows * np.log(np.maximum(residual - gains, least_residual) / residual)
        changes = np.where(is_open, changes + np.where(chosen, -penalties, penalties), np.inf)
        column = int(changes.argmin())
        if changes[column] >= 0:
            break
        _sweep(table, column)
        chosen[column] = not chosen[column]
    return rows * np.log(max(table[-1, -1], least_residual)) + penalties[chosen & is_free].sum(), chosen


def _sweep(table: Array, column: int) -> None:
    """The sweep operator on a table of products: it takes a column into the regression, or out again."""
    pivot = table[column, column]
    row = table[column].copy()
    scipy.linalg.blas.dger(-1 / pivot, row, row, a=table.T, overwrite_a=True)  # table -= row rowᵀ / pivot
    table[column] = table[:, column] = row / abs(pivot)
    table[column, column] = -1 / pivot


def least_squares(columns: Array, target: Array) -> Array:
    """The weights in the regression of `target` on the (column, row) `columns`."""
    from statsmodels.regression.linear_model import OLS

    norms = np.linalg.norm(columns, axis=1)  # The columns' units may be far apart.
    return np.asarray(OLS(target, columns.T / norms, hasconst=False).fit().params / norms)


def robust_regression(columns: Array, target: Array, penalties: Array) -> Array:
    """Huber's regression on the columns that `choose` picks. The others get the weight 0.

    Each Newton step is least squares on the fitted values plus the residuals' scores, and those have the variance
    by which a column is to be judged.
    """
    weights = np.zeros(len(columns))
    working = target
    for _ in range(_HUBER_STEPS):
        chosen = choose(columns, working, penalties, weights != 0)
        weights[:] = 0.0
        weights[chosen] = least_squares(columns[chosen], working)
        fitted = weights @ columns
        working = fitted + huber_scores(target - fitted)
    return weights


def huber_scores(residuals: Array) -> Array:
    """The clipped residuals, over the share that is not clipped."""
    most = _HUBER_CLIP * np.abs(residuals).mean()
    return np.asarray(residuals.clip(-most, most) / np.mean(np.abs(residuals) <= most))
