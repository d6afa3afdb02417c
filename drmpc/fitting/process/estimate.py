"""Estimates a process, its terms and their weights, from a log in which the held-out rows are gaps."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.fitting.process.candidates import STATED, Candidates, Structure, waves
from drmpc.fitting.process.correction import NO_CORRECTION, fit_correction
from drmpc.fitting.process.periods import Period, find_periods
from drmpc.fitting.process.process import Channel, Correction, Process, Spread, bounded
from drmpc.fitting.process.regression import huber_scores, robust_regression
from drmpc.fitting.process.screening import shortlists
from drmpc.fitting.process.signals import CLOCK, Kind, Series, State, average_before, runs_of
from drmpc.fitting.process.spread import fit_spread
from drmpc.fitting.process.terms import Known, Past, Sum, Term, Wave, columns_of, lag_of, states_of
from drmpc.risk.statistics.independence import find_dependence
from drmpc.risk.statistics.serial import OF_STEPS

_MOST_LAGS = 33  # One more than the test of independence looks at, which reaches past a day of hourly data
_LEAST_ROWS = 50
_ROWS_PER_LAG = 20
_LEAST_ROWS_PER_STATED_LAG = 5
# Each gap costs as many rows as the longest lag. So long lags are tried only if this share stays.
_LEAST_KEPT = 0.5
_MOST_VALUES = 8_000_000  # In one regression, which is 64 MB
# Of a long log, so many rows serve for a first look, and so many to choose the terms. The weights need all rows,
# since the test of the held-out ones sees an error of their size.
_PILOT_ROWS = 20_000
_CHOOSING_ROWS = 100_000
_CHUNK = 2_000  # A long log is thinned in stretches of so many rows, within which the running averages work.
_LEAST_ATOM = 0.1  # The share of the steps at one value from which ties decide the test of independence
_EXACT = 1e-11  # Surprises of this size, relative to the values, are round-off.


def estimate(series: Series, structure: Structure) -> tuple[Process, list[Period]]:
    """The process, and the periods of its cycles.

    Raises:
        ValueError: If there are too few rows, or a disturbance has nothing random.
    """
    estimation = _Estimation(series, structure)
    periods = estimation.periods()
    channels = estimation.channels(periods)
    process = Process(channels, estimation.means, estimation.count)
    return process, sorted(period for period in periods if period.steps in process.periods)


class _Estimation:
    """The rows that can be fitted, and what is known at each.

    Attributes:
        count: The fewest rows on which any terms have been chosen or weighed for good.
        means: Of each disturbance and known quantity.
    """

    def __init__(self, series: Series, structure: Structure) -> None:
        columns = {**series.disturbances, **series.known}
        is_seen = np.all([np.isfinite(values) for values in columns.values()], axis=0)
        runs = runs_of(is_seen)
        longest = _longest_lag(runs) if structure.memory is None else structure.memory
        self._rows = np.flatnonzero(runs > max(longest, 1))
        least = max(_LEAST_ROWS, _LEAST_ROWS_PER_STATED_LAG * longest)
        if len(self._rows) < least:
            advice = "Record more" if longest <= 1 else "Record more, or state a shorter memory="
            raise ValueError(
                f"fitting needs {least} steps that each follow {max(longest, 1)} without a gap, and the half of "
                f"the log that is fitted has {len(self._rows)}. {advice}"
            )
        self.count = len(self._thinned(_CHOOSING_ROWS))
        self.means = {label: float(values[is_seen].mean()) for label, values in columns.items()}
        known = [Known(label, self.means[label]) for label in series.known]
        self._series = series
        self._candidates = Candidates(structure, list(series.disturbances), known, longest, len(self._rows))
        self._signals = series.signals(self._candidates.past, self.means)
        # For each disturbance, the terms of the others that are worth a closer look, with their penalties
        self._listed: dict[str, dict[Term, float]] = {label: {} for label in series.disturbances}
        self._screen([values - self.means[label] for label, values in series.disturbances.items()], [])

    def _screen(self, targets: Sequence[Array], periods: list[Period]) -> None:
        """For each disturbance, list further terms of the others that may explain its target."""
        candidates = self._candidates
        if len(targets) == 1 or not candidates.remembered:
            return
        rows = self._thinned(_CHOOSING_ROWS)
        cycles = waves(periods, is_stated=False)
        terms = [*candidates.known, *cycles, *map(Past, candidates.remembered)]
        others = [candidates.others(label) for label in self._listed]
        penalties = np.full((len(targets), 1 + len(terms)), STATED)
        for row, further, listed in zip(penalties, others, self._listed.values(), strict=True):
            row[1:] = [STATED if term in listed else further.get(term, STATED) for term in terms]
        # Averages nearly repeat the lags, and in one regression each would hide the other.
        longest = len(rows) // (_LEAST_ROWS_PER_STATED_LAG * len(self.means))
        is_joint = np.array([True, *(0 < lag_of(term) <= longest for term in terms)])
        chunks = (
            (columns_of(terms, self._at(part, terms)), np.array([target[part] for target in targets]))
            for part in np.array_split(rows, -(-len(rows) // _CHUNK))
        )
        found = shortlists(chunks, penalties, is_joint)
        for row, further, listed in zip(found, others, self._listed.values(), strict=True):
            listed.update((term, further[term]) for term in compress(terms, row[1:]) if term in further)

    def periods(self) -> list[Period]:
        """Those that are stated, or else those that show in any disturbance's surprises or in their size."""
        structure = self._candidates.structure
        if structure.periods is not None:
            return [Period(steps) for steps in structure.periods]
        periods: list[Period] = []
        for label in self._series.disturbances:
            periods = self._with_periods_of(label, periods)
        return periods

    def _with_periods_of(self, label: str, earlier: list[Period]) -> list[Period]:
        """A memory that is fitted without the cycles takes in a part of them, so a second look is sharper."""
        calendar = self._candidates.structure.calendar
        listed = self._listed[label]
        mean = self._fit_mean(label, self._candidates.memory(label, listed, short=True), None, _PILOT_ROWS)
        periods = find_periods(self._surprises(label, mean), earlier, calendar)

        rows = self._thinned(_PILOT_ROWS)
        terms = self._candidates.mean(label, listed, self._drivers_at(rows), periods)
        mean = self._fit_mean(label, terms, None, _PILOT_ROWS)
        surprises = self._surprises(label, mean)
        spread = fit_spread(surprises[rows], self._at(rows, []), {}, self._candidates.sizes(label))
        spreads = spread.over(surprises, dict(self._signals))
        others: dict[Term, float] = {
            term: one for term, one in mean.weights.items() if not isinstance(term, Wave)
        }
        with_cycles = self._surprises(label, Sum(mean.constant, others))
        periods = find_periods(with_cycles / spreads, earlier, calendar)
        return find_periods(np.abs(surprises) / spreads, periods, calendar)

    def channels(self, periods: list[Period]) -> dict[str, Channel]:
        """The mean is fitted with the weights 1 / spread, and the spread to the mean's surprises, in turns."""
        signals = self._drivers_at(self._thinned(_CHOOSING_ROWS))
        spread_terms = {label: self._candidates.spread(label, signals, periods) for label in self._listed}
        spreads = {}
        scores = []
        for label, listed in self._listed.items():
            mean = self._fit_mean(
                label, self._candidates.mean(label, listed, signals, periods), None, _PILOT_ROWS
            )
            surprises = self._surprises(label, mean)
            spread = self._fit_spread(
                surprises, spread_terms[label], self._candidates.sizes(label), _PILOT_ROWS
            )
            spreads[label] = spread.over(surprises, dict(self._signals))
            score = np.zeros(len(surprises))
            score[self._rows] = huber_scores((surprises / spreads[label])[self._rows])
            scores.append(score / spreads[label])
        self._screen(scores, periods)  # They show weaker terms than the values themselves did.
        return {
            label: self._channel(
                label,
                self._candidates.mean(label, listed, signals, periods),
                spread_terms[label],
                spreads[label],
            )
            for label, listed in self._listed.items()
        }

    def _channel(
        self, label: str, mean_terms: Mapping[Term, float], spread_terms: Mapping[Term, float], spreads: Array
    ) -> Channel:
        """From the candidates, and a first estimate of the spread at each step."""
        sizes = self._candidates.sizes(label)
        terms = self._candidates.correction(label, spread_terms)
        most_terms = max(len(mean_terms), len(spread_terms), len(terms))
        self.count = min(self.count, len(self._thinned(_CHOOSING_ROWS, most_terms)))
        atom = self._memoryless_atom(label)
        if atom is not None:
            surprises = self._series.disturbances[label] - atom
            spread = self._fit_spread(surprises, spread_terms, {}, _CHOOSING_ROWS)
            return Channel(Sum(atom, {}), spread, NO_CORRECTION, is_mean_exact=True)

        surprises = self._surprises(label, self._fit_mean(label, mean_terms, spreads, _PILOT_ROWS))
        spread = self._fit_spread(surprises, spread_terms, sizes, _CHOOSING_ROWS)
        spreads = spread.over(surprises, dict(self._signals))
        mean = self._fit_mean(label, mean_terms, spreads, _CHOOSING_ROWS)
        is_thinned = len(self._thinned(_CHOOSING_ROWS, most_terms)) < len(self._rows)
        if is_thinned:
            chosen = {term: mean_terms[term] for term in mean.weights}
            mean = self._fit_mean(label, chosen, spreads, len(self._rows))

        surprises = self._surprises(label, mean)
        z = surprises / spread.over(surprises, dict(self._signals))
        correction = self._fit_correction(label, z, terms, spread, _CHOOSING_ROWS)
        if is_thinned:
            chosen = {term: terms[term] for term in correction.terms}
            correction = self._fit_correction(label, z, chosen, spread, len(self._rows))
        return Channel(mean, spread, correction)

    def _fit_spread(
        self, surprises: Array, terms: Mapping[Term, float], sizes: Mapping[State, float], most: int
    ) -> Spread:
        rows = self._thinned(most, len(terms))
        return fit_spread(surprises[rows], self._at(rows, terms), terms, sizes)

    def _fit_correction(
        self, label: str, z: Array, terms: Mapping[Term, float], spread: Spread, most: int
    ) -> Correction:
        rows = self._thinned(most, len(terms))
        signals = self._at(rows, terms)
        for state in self._candidates.correcting_states(label):
            if Past(state) in terms:
                signals[state.name] = average_before(bounded(state.kind, z[rows], np), state.steps)
        return fit_correction(z[rows], signals, terms, is_linear=not spread.sizes)

    def _memoryless_atom(self, label: str) -> float | None:
        """The value that a disturbance often has, as a fault has 0, if it comes with no memory.

        It must then be the mean exactly. Any term would put the tied steps in an order, and so make them dependent.
        """
        values = self._series.disturbances[label][self._thinned(_CHOOSING_ROWS)]
        distinct, counts = np.unique(values, return_counts=True)
        is_atom = counts.max() >= _LEAST_ATOM * len(values) and len(distinct) > 1
        if not is_atom or self._candidates.structure.memory or find_dependence(values, tolerance=OF_STEPS):
            return None
        return float(distinct[counts.argmax()])

    def _surprises(self, label: str, mean: Sum) -> Array:
        return self._series.disturbances[label] - mean.value(self._signals, np)

    def _thinned(self, most: int, columns: int = 0) -> Indices:
        """Stretches from all over the rows: about `most` at most, and as many as a regression has room for."""
        room = min(most, _MOST_VALUES // (columns + 1))
        stride = -(-len(self._rows) // room)
        return self._rows[np.arange(len(self._rows)) // _CHUNK % stride == 0]

    def _at(self, rows: Indices, terms: Iterable[Term]) -> dict[str, Array]:
        """At these rows the clock, the known quantities, and the lags and averages that the `terms` read."""
        read = {state.name for term in terms for state in states_of(term)} & self._signals.keys()
        return {name: self._signals[name][rows] for name in (CLOCK, *self._series.known, *read)}

    def _drivers_at(self, rows: Indices) -> dict[str, Array]:
        """The signals in which there may be curves."""
        return self._at(rows, [Past(State(label, Kind.LAG, 1)) for label in self.means])

    def _fit_mean(self, label: str, terms: Mapping[Term, float], spreads: Array | None, most: int) -> Sum:
        rows = self._thinned(most, len(terms))
        units = 1.0 if spreads is None else spreads[rows]
        values = self._series.disturbances[label][rows]
        columns = columns_of(terms, self._at(rows, terms))
        columns /= units
        target = (values - self.means[label]) / units
        weights = robust_regression(columns, target, np.array([STATED, *terms.values()]))
        deviation = np.std(target - weights @ columns)
        if deviation <= _EXACT * np.mean(np.abs(values) / units):
            raise ValueError(
                f"{label!r} has nothing random in the half of the log that is fitted: it is constant, or follows "
                "from its past, the time or a known quantity. Give it to the problem as a profile"
            )
        weights[0] += self.means[label]
        return Sum.of(terms, weights)


def _longest_lag(runs: Indices) -> int:
    runs = runs[runs > 1]
    if not len(runs):
        return 1
    allowed = min(_MOST_LAGS, len(runs) // _ROWS_PER_LAG, int(np.quantile(runs, 1 - _LEAST_KEPT)) - 1)
    return max(allowed, 1)
