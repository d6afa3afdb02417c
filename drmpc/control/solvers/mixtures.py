"""A program on mixtures of scenarios: the largest of some weighted costs, subject to some weighted rows.

A worst-case mean or CVaR is the largest of infinitely many mixtures. The solver sees those found so far.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array


class Mixtures(NamedTuple):
    costs: Array  # (mixture, scenario) weights.
    tails: Array  # The same, for the rows.
    applies: Array  # (row, scenario + tail): 0 where a row is held in that scenario or mixture, else -inf.

    def extend(self, rows: Array, holds: np.ndarray) -> Array:
        """From `rows` (row, node) the values (row, step, scenario + tail), or -inf.

        `holds` is (row, step).
        """
        rows = np.where(holds[:, :, None], rows.reshape(*holds.shape, self.costs.shape[1]), 0.0)
        extended = np.concatenate([rows, rows @ self.tails.T], axis=2) + self.applies[:, None]
        extended[~holds] = -np.inf
        return extended

    def weights(self, columns: np.ndarray) -> Array:
        """(column, scenario): the weights behind these columns of `extend`."""
        count = self.costs.shape[1]
        weights, plain = np.zeros((len(columns), count)), columns < count
        weights[plain, columns[plain]] = 1.0
        weights[~plain] = self.tails[columns[~plain] - count]
        return weights
