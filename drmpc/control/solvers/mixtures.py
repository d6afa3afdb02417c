"""A program on mixtures of scenarios: the largest of some weighted costs, subject to some weighted rows.

A worst-case mean or CVaR is the largest of infinitely many mixtures. The solver sees those found so far.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask


class Mixtures(NamedTuple):
    """A member is a scenario, or after those a tail."""

    costs: Array  # (mixture, scenario) weights.
    tails: Array  # The same, for the rows.
    applies: Array  # (row, member): 0 where a row is held in that member, else -inf.

    def extend(self, rows: Array, holds: Mask) -> Array:
        """From `rows` (row, node) the values (row, step, member). They are -inf unless `holds` (row, step)."""
        rows = np.where(holds[:, :, None], rows.reshape(*holds.shape, self.costs.shape[1]), 0.0)
        extended = np.concatenate([rows, rows @ self.tails.T], axis=2) + self.applies[:, None]
        extended[~holds] = -np.inf
        return extended

    def weights(self, members: Indices) -> Array:
        """The scenarios' weights in each of these members, (member, scenario)."""
        count = self.costs.shape[1]
        is_scenario = members < count
        weights = np.zeros((len(members), count))
        weights[is_scenario, members[is_scenario]] = 1.0
        weights[~is_scenario] = self.tails[members[~is_scenario] - count]
        return weights
