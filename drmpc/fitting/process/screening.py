"""Shortlists the columns of a wide regression, for several targets at once.

With d disturbances, each has some 37 d lags and averages among its candidates, and a full search over them for each
takes time in d⁴. But the columns are the same for all, so one table of their products serves every shortlist.
"""

from collections.abc import Iterable

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask
from drmpc.fitting.process.regression import COLLINEAR, ROUND_OFF

# The final choice weighs the rows differently, so a column is listed if it gains this share of its penalty.
_SHARE_OF_PENALTY = 0.5


def shortlists(chunks: Iterable[tuple[Array, Array]], penalties: Array, is_joint: Mask) -> Mask:
    """The columns that may be worth their penalty, (target, column).

    Args:
        chunks: For some rows at a time, the columns (column, row) and the targets (target, row).
        penalties: (target, column), as in `choose`. Columns with −inf are listed anyway.
        is_joint: The columns of one regression, in which those show that matter only together, as two neighbouring
            lags can. They must be fewer than the rows. Forward selection then goes through all columns.
    """
    gram = np.zeros((len(is_joint), len(is_joint)))
    products = np.zeros(penalties.shape)
    squares = np.zeros(len(penalties))
    rows = 0
    for columns, targets in chunks:
        gram += columns @ columns.T
        products += targets @ columns.T
        squares += np.vecdot(targets, targets)
        rows += columns.shape[1]
    norms = np.sqrt(gram.diagonal())
    norms[norms == 0] = np.inf
    gram /= np.outer(norms, norms)
    products /= np.outer(np.sqrt(np.maximum(squares, np.finfo(float).tiny)), norms)

    thresholds = _SHARE_OF_PENALTY * penalties
    listed = np.isneginf(penalties)
    gains = _joint_gains(gram[np.ix_(is_joint, is_joint)], products[:, is_joint], rows)
    listed[:, is_joint] |= gains > thresholds[:, is_joint]
    return np.array([_forward(gram, *each, rows) for each in zip(products, thresholds, listed, strict=True)])


def _joint_gains(gram: Array, products: Array, rows: int) -> Array:
    """The squared t-statistics (target, column) in the regression on all columns. Columns and targets have length 1."""
    inverse = scipy.linalg.inv(gram + COLLINEAR * np.eye(len(gram)))
    weights = products @ inverse
    residuals = np.maximum(1 - np.vecdot(weights, products), ROUND_OFF)
    return np.asarray(weights**2 / np.outer(residuals / (rows - len(gram)), inverse.diagonal()))


def _forward(gram: Array, products: Array, thresholds: Array, first: Mask, rows: int) -> Mask:
    """The `first` columns, and then the best further one while its squared t-statistic passes its threshold.

    Each adds a row to a Cholesky factor of the `gram`, which takes it out of the target and of all other columns.
    """
    listed = first.copy()
    waiting = np.flatnonzero(first).tolist()
    factor = np.empty((min(len(gram), rows - 1), len(gram)))
    rank = 0
    products = products.copy()
    squares = gram.diagonal().copy()
    residual = 1.0
    while rank < len(factor) and residual > ROUND_OFF:
        if waiting:
            column = waiting.pop()
        else:
            gains = (rows - rank) * products**2 / (residual * np.maximum(squares, COLLINEAR))
            excess = np.where(listed | (squares <= COLLINEAR), 0.0, gains - thresholds)
            column = int(excess.argmax())
            if excess[column] <= 0:
                break
            listed[column] = True
        if squares[column] > COLLINEAR:
            length = np.sqrt(squares[column])
            factor[rank] = (gram[column] - factor[:rank, column] @ factor[:rank]) / length
            explained = products[column] / length
            products -= explained * factor[rank]
            squares -= factor[rank] ** 2
            residual -= explained**2
            rank += 1
    return listed
