"""Sampled margins as a flat list of entries, one for each constraint and step."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from drmpc._shared.frozen import with_fields
from drmpc._shared.types import Array, Indices, Mask
from drmpc.risk.certificates.requirement import MOST_MARGINS
from drmpc.risk.certificates.summary import Summary, summarise
from drmpc.risk.losses.samples import DIVERGED
from drmpc.risk.sets.base import AmbiguitySet, MarginBounds
from drmpc.risk.statistics.bounds import binomial_bound, split

# The floor is the risk with the limit this many of the set's clearances beyond the largest sample, where the
# clearance is that for a risk lower than anyone allows.
_FAR_CLEARANCES = 5
_FAR_RISK = 1e-4
_ABOVE_FLOOR = 0.1  # A back-off aims this share above the floor, since near it more buys nothing.
_UNIT_SAMPLES = 500  # Enough for a standard deviation that serves only as a unit
# Of an entry's spread. Other arithmetic, such as that of a set on the states, may put so small a margin under 0.
_ROUND_OFF = 1e-9

ONLY_ENTRY = np.zeros(1, np.int64)  # The entries of a table that has one
# From the probability of a violation at the centre to the worst one in the set
Inflation = Callable[[Array], Array]


def far_clearance(ambiguity: AmbiguitySet, spread: Array) -> Array:
    """How far beyond the largest sample a limit leaves only the floor."""
    return _FAR_CLEARANCES * ambiguity.clearance(spread, np.full(len(spread), _FAR_RISK))


def aim_above(floor: Array, allowed: Array) -> Array:
    """The risk at which a back-off aims."""
    return np.maximum(allowed, floor + _ABOVE_FLOOR * np.minimum(floor, allowed))


def is_counted(ambiguity: AmbiguitySet, on_draws: bool) -> bool:
    """Whether the set's `inflate` turns a count of violations into its bound."""
    applies = on_draws or ambiguity.counts_violations or ambiguity.is_point
    return applies and ambiguity.inflate(np.zeros(1)) is not None


class DrawCounts(NamedTuple):
    """How many independent draws the margins of a rollout are functions of.

    Attributes:
        per_entry: (entry,).
        in_all: Of all entries together.
        lasting: The names of the constants and recorded trajectories, which a running loop meets again.
        joint: The names of vectors, and of quantities that are recorded together.
    """

    per_entry: Indices
    in_all: int
    lasting: tuple[str, ...] = ()
    joint: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class MarginTable:
    """The sampled margins behind a certificate. An entry is one constraint at one step.

    Attributes:
        values: (entry, sample). A margin above 0 is a violation; it is +inf where a rollout diverged.
        ends: (entry, 2): the lower and upper end of each entry's support.
        strides: (entry,): samples this far apart are independent. It exceeds 1 where rollouts share recorded rows.
        certain: (entry,): where nothing uncertain reaches the margin, so that its risk is 0 or 1, as observed.
        draws: The draws behind the margins, where those come from rollouts.
        on_draws: Whether the ambiguity set sits on each of those draws, and not on the margin.
        most_samples: The most samples that could be asked for in place of these, if there is a limit.
        lowest: (entry, sample): the least margins over the shifts of a set that needs them. `values` has the largest.
        planned: How many samples a certificate would draw at most, if these are only a few of them.
    """

    values: Array
    ends: Array
    strides: Indices
    certain: Mask
    _: KW_ONLY
    draws: DrawCounts | None = None
    on_draws: bool = False
    most_samples: int | None = None
    lowest: Array | None = None
    planned: int | None = None

    @cached_property
    def summary(self) -> Summary:
        """The mean, spread, extremes and violations of each entry."""
        return summarise(self.values)

    @cached_property
    def overshoot(self) -> Array:
        """The largest margin of each entry: 0 if none violates, and infinite if a rollout diverged."""
        return np.where(self.summary.diverged > 0, np.inf, np.maximum(self.summary.top, 0))

    @property
    def counts(self) -> Indices:
        """The number of independent samples of each entry."""
        return self.values.shape[1] // self.strides

    def standing_for(self, planned: int, most: int) -> "MarginTable":
        """The same table, as a few of the samples that can be drawn.

        Args:
            planned: As the attribute.
            most: As `most_samples`.
        """
        return with_fields(self, planned=planned, most_samples=most)  # What is cached stays true.

    def overwrite(self, chosen: Indices, values: Array) -> None:
        """Change the samples of some entries, while the table is being made.

        Args:
            chosen: The entries.
            values: Their margins, (entry, sample).
        """
        self.values[chosen] = values
        for whole, part in zip(self.summary, summarise(values), strict=True):
            whole[chosen] = part

    def independent(self, stride: int) -> slice:
        """The columns of `values` that are independent of each other.

        Args:
            stride: An entry's value in `strides`.
        """
        return slice(0, self.values.shape[1] // stride * stride, stride)

    def outcomes(self, entry: int) -> Array:
        """The independent samples of what the ambiguity set is on: here, the margin.

        Args:
            entry: The row of `values`.
        """
        return np.minimum(self.values[entry, self.independent(self.strides[entry])], DIVERGED)

    def on_outcomes(self, ambiguity: AmbiguitySet) -> AmbiguitySet:
        """The set as it applies to `outcomes`.

        Args:
            ambiguity: The set as the user gave it.
        """
        return ambiguity

    def inflation(self, ambiguity: AmbiguitySet, entry: int) -> Inflation | None:
        """How the set raises an entry's probability of a violation, or None if that takes a witness.

        Args:
            ambiguity: The set of distributions that is covered.
            entry: The row of `values`.
        """
        if not is_counted(ambiguity, self.on_draws):
            return None
        draws = max(int(self.draws.per_entry[entry]), 1) if self.on_draws and self.draws else 1
        return cast(Inflation, partial(ambiguity.inflate, draws=draws))

    def centre_risk(self, chosen: Indices) -> Array:
        """The share of independent samples that violate by more than round-off.

        A set that is centred on the samples holds their distribution, so no true bound over it is lower.

        Args:
            chosen: The entries.
        """
        shares = np.zeros(len(chosen))
        for place in np.flatnonzero(self.summary.violated[chosen]):
            entry = chosen[place]
            margins = self.values[entry, self.independent(self.strides[entry])]
            shares[place] = np.count_nonzero(margins > _ROUND_OFF * self.summary.spread[entry]) / len(margins)
        return shares

    def bounds(
        self, ambiguity: AmbiguitySet, chosen: Indices, shifts: Array, delta: float | None
    ) -> MarginBounds:
        """The worst-case risk of some entries, and the bandwidth that was used for each.

        Args:
            ambiguity: The set of distributions that each margin may have.
            chosen: The entries, in rising order.
            shifts: For each of them, by how much its margins are taken to be lower.
            delta: The probability with which a bound may be false. None centres the set on the samples.
        """
        strides = self.strides[chosen]
        uncertain = ~self.certain[chosen]
        seen = (self.summary.top[chosen] > shifts) | (self.summary.diverged[chosen] > 0)
        bounds = MarginBounds(seen.astype(float), np.full(len(chosen), np.nan))
        for stride in set(strides[uncertain].tolist()):
            group = (strides == stride) & uncertain
            samples = self.independent(stride)
            found = self._uncertain_bounds(ambiguity, chosen[group], samples, shifts[group], delta)
            bounds.risk[group] = found.risk
            bounds.bandwidth[group] = found.bandwidth
        return bounds

    def _uncertain_bounds(
        self, ambiguity: AmbiguitySet, chosen: Indices, samples: slice, shifts: Array, delta: float | None
    ) -> MarginBounds:
        everything = len(chosen) == len(self.values)  # Then a view will do.
        values = self.values[:, samples] if everything else self.values[chosen, samples]
        if self.summary.diverged.any():
            values = np.minimum(values, DIVERGED)
        # The support belongs to the margin, so it does not move down with the samples.
        ends = self.ends[chosen]
        ends[:, 0] += np.minimum(shifts, 0)
        ends[:, 1] += np.maximum(shifts, 0)
        draws = None if self.draws is None else self.draws.per_entry[chosen]
        lowest = None if self.lowest is None else self.lowest[chosen, samples]
        return self._set_bounds(ambiguity, values, shifts, ends, delta, draws, lowest)

    def _set_bounds(
        self,
        ambiguity: AmbiguitySet,
        values: Array,
        limits: Array,
        ends: Array,
        delta: float | None,
        draws: Indices | None,
        lowest: Array | None = None,
    ) -> MarginBounds:
        if lowest is not None and draws is not None:
            bounds = ambiguity.enclosed_bounds(lowest, values, limits, ends, delta, np.maximum(draws, 1))
        elif self.on_draws and draws is not None:
            bounds = ambiguity.composed_bounds(values, limits, ends, delta, np.maximum(draws, 1))
        else:
            bounds = ambiguity.margin_bounds(values, limits, ends, delta)
        ruled_out = ends[:, 1] <= limits
        if draws is not None and delta is not None and ruled_out.any():
            # A rollout's support moves with the plan. That no sample has left it shows only that few outcomes do.
            bounds.risk[ruled_out] = binomial_bound(0, values.shape[1], delta)
        return bounds

    def floors(self, ambiguity: AmbiguitySet, chosen: Indices, delta: float | None) -> Array:
        """The risk that is left when the limit is far beyond every sample.

        Args:
            ambiguity: The set of distributions that each margin may have.
            chosen: The entries, in rising order.
            delta: The probability with which a bound may be false. None centres the set on the samples.
        """
        shifts = np.maximum(
            self.summary.top[chosen] + far_clearance(ambiguity, self.summary.spread[chosen]), 0
        )
        if delta is not None and self.planned is not None:
            # The sampling error follows ln(1/δ) / n, so this δ gives the error of the planned samples.
            delta **= min(self.values.shape[1] / self.planned, 1.0)
        return self.bounds(ambiguity, chosen, shifts, delta).risk

    def on_largest(self, ambiguity: AmbiguitySet) -> AmbiguitySet:
        """The set as it applies to the table that `largest` gives.

        Args:
            ambiguity: The set as the user gave it.
        """
        return ambiguity

    def units(self, ambiguity: AmbiguitySet, chosen: Indices, delta: float | None) -> Array:
        """By what some entries are divided before the largest is taken: their spreads, or 1 for a set with units.

        They are part of the function that is fitted, so the testing samples have no say.

        Args:
            ambiguity: The set of distributions that the largest margin may have.
            chosen: The entries.
            delta: The probability with which the bound may be false. None centres the set on the samples.
        """
        if not self.on_largest(ambiguity).scale_free:
            return np.ones(len(chosen))
        values = self.values[:, self.independent(self.strides[chosen].max())]
        if delta is not None:
            fitting, _ = split(values.shape[1])
            values = values[:, fitting[:_UNIT_SAMPLES]]
        return summarise(values).spread[chosen]

    def largest(self, chosen: Indices, units: Array) -> "MarginTable":
        """A table of one entry, which is violated where any of some entries is: their largest margin.

        Args:
            chosen: The entries.
            units: By what each is divided.
        """
        samples = self.independent(self.strides[chosen].max())
        largest, ends = self._largest_margin(self.values[:, samples], chosen, units)
        lowest = None
        if self.lowest is not None:
            lowest = self._largest_margin(self.lowest[:, samples], chosen, units)[0][None]
        return MarginTable(
            largest[None],
            ends[None],
            strides=np.ones(1, np.int64),
            certain=np.zeros(1, bool),
            draws=None
            if self.draws is None
            else self.draws._replace(per_entry=np.array([self.draws.in_all])),
            on_draws=self.on_draws,
            most_samples=self.most_samples or MOST_MARGINS // len(self.values),
            lowest=lowest,
            planned=self.planned,
        )

    def _largest_margin(self, values: Array, chosen: Indices, units: Array) -> tuple[Array, Array]:
        """Each sample's largest margin in `units`, which is above 0 if any margin is; and the ends of its support."""
        largest = np.full(values.shape[1], -np.inf)
        ends = np.full(2, -np.inf)
        for entry, unit in zip(chosen, units, strict=True):
            if unit > 0:
                np.maximum(largest, values[entry] * (1 / unit), out=largest)
                np.maximum(ends, self.ends[entry] * (1 / unit), out=ends)
            else:  # In a unit of 0, any violation is infinite.
                largest[values[entry] > 0] = np.inf
                ends[1] = np.inf
        # Where no entry has a unit, any negative number stands for "not violated".
        return np.where(largest == -np.inf, -1.0, np.clip(largest, -DIVERGED, DIVERGED)), ends
