"""The standard errors of a fitted mean and spread, at any state.

Each is close to a regression on n rows. With its slopes φ in the weights, its variance at a step is

    σ² (h + unseen terms) / n,   where the leverage h = φ · (mean of φ φᵀ over the rows)⁻¹ φ

averages the number of weights, and σ is the standard deviation of one row's score. Two more variances are added, which
the log's own rows do not have: that of a cycle whose estimated period takes it out of phase, and that of a curve
beyond the logged range, where it is flat and the plant's need not be.
"""

from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.fitting.process.candidates import PENALTY
from drmpc.fitting.process.periods import Period
from drmpc.fitting.process.process import Channel, Filtered, Process, innovation_name
from drmpc.fitting.process.regression import COLLINEAR, huber_scores
from drmpc.fitting.process.signals import CLOCK, Kind, Series
from drmpc.fitting.process.terms import Curve, Driver, Signals, Sum, Value, Wave
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.symbols import concatenated
from drmpc.modeling.expressions.tape import Tape
from drmpc.modeling.fit_error import FitError
from drmpc.modeling.read_only import read_only

# A term that is left out may have gained nearly its penalty. It then does the harm of so many fitted weights.
_UNSEEN_TERMS = PENALTY
_MOST_ROWS = 20_000  # They give the means over the rows to about 1%.


@symbolic
def fit_error(
    process: Process, periods: Sequence[Period], series: Series, filtered: Filtered, rows: Indices
) -> FitError:
    """The errors of a process with these `periods` that was fitted to these `rows` of the `series`."""
    if len(rows) > _MOST_ROWS:  # At random, since a stride could keep time with a cycle
        rows = np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False)
    columns = {**series.known, **filtered.states, CLOCK: series.clock}
    logged = {label: values[rows] for label, values in columns.items()}
    states = {name: ca.SX.sym(name) for name in filtered.states}
    known = {label: ca.SX.sym(label) for label in [*series.known, *([CLOCK] if periods else [])]}
    signals = {CLOCK: ca.SX(0), **states, **known}
    elapsed = signals[CLOCK] - logged[CLOCK].mean()

    count = process.fitted_count
    typical = np.zeros((2, len(process.channels)))
    errors = ca.SX.zeros(*typical.shape)
    for place, (label, channel) in enumerate(process.channels.items()):
        deviations = _score_deviations(channel, filtered.innovations[label][rows])
        for part, (sums, slopes) in enumerate([(_mean_sums, _mean_slopes), (_spread_sums, _spread_slopes)]):
            whitening = _whitening(np.array(slopes(channel, logged, np)))
            leverage = ca.sumsqr(ca.DM(whitening) @ ca.vertcat(*slopes(channel, signals, ca)))
            variance = deviations[part] ** 2 * (leverage + _UNSEEN_TERMS) / count
            for one, unit in sums(channel, signals, ca):
                variance += (
                    _out_of_phase(one, periods, elapsed, signals) + _out_of_range(one, signals)
                ) / unit**2
            typical[part, place] = deviations[part] * np.sqrt((len(whitening) + _UNSEEN_TERMS) / count)
            errors[part, place] = ca.sqrt(variance)
    outputs = ca.vertcat(ca.vec(errors.T), _expected_states(process, signals))
    tape = Tape([concatenated(states.values()), concatenated(known.values())], ca.cse(outputs))
    names = tuple(map(innovation_name, process.channels))
    return FitError(names, read_only(typical), tuple(states), tuple(known), tape)


def _expected_states(process: Process, signals: Signals) -> ca.SX:
    """A step later. Innovations of 0 would pass for a calm spell, so the states that tell of their size stand still."""
    at_zero = dict.fromkeys(map(innovation_name, process.channels), ca.SX(0))
    _, following = process.step({**signals, **at_zero})
    return concatenated(
        (signals if state.kind in (Kind.SIZE, Kind.STRENGTH) else following)[state.name]
        for state in process.states
    )


def _score_deviations(channel: Channel, innovations: Array) -> tuple[float, float]:
    """σ of the mean, which is Huber's estimate, and of the spread, which is Laplace's."""
    sizes = np.abs(innovations)
    of_mean = 0.0 if channel.is_mean_exact else float(huber_scores(innovations).std())
    return of_mean, float(sizes.std() / sizes.mean())


def _mean_sums(channel: Channel, signals: Signals, library: ModuleType) -> list[tuple[Sum, Value]]:
    """Those that make the mean, each with what an innovation of 1 is in its units."""
    stretch = library.exp(channel.correction.log_stretch.value(signals, library))
    spread = channel.spread.usual(signals, library) * channel.spread.factor(signals)
    return [(channel.mean, spread * stretch), (channel.correction.shift, stretch)]


def _spread_sums(channel: Channel, signals: Signals, library: ModuleType) -> list[tuple[Sum, Value]]:
    """Likewise for the spread's logarithm, which has no units."""
    return [(channel.spread.log_usual, 1.0), (channel.correction.log_stretch, 1.0)]


def _mean_slopes(channel: Channel, signals: Signals, library: ModuleType) -> list[Value]:
    """In units of the innovation."""
    sums = _mean_sums(channel, signals, library)
    _, unit = sums[0]
    return [1 / unit, *(term.value(signals, library) / own for one, own in sums for term in one.weights)]


def _spread_slopes(channel: Channel, signals: Signals, library: ModuleType) -> list[Value]:
    """Those of its logarithm, with the size states held still."""
    sums = _spread_sums(channel, signals, library)
    slopes = [1 + 0 * signals[CLOCK]]
    slopes += [term.value(signals, library) for one, _ in sums for term in one.weights]
    return slopes + [signals[state.name] / channel.spread.factor(signals) for state in channel.spread.sizes]


def _out_of_phase(one: Sum, periods: Sequence[Period], elapsed: ca.SX, signals: Signals) -> ca.SX:
    """The variance of a sum that the errors of its periods cause, `elapsed` steps after the middle of the log."""
    variance = ca.SX(0)
    for period in periods:
        waves = {term: weight for term, weight in one.weights.items() if isinstance(term, Wave)}
        slope = sum(
            weight * wave.slope(signals) for wave, weight in waves.items() if wave.period == period.steps
        )
        variance += (slope * elapsed * period.error / period.steps) ** 2
    return variance


def _out_of_range(one: Sum, signals: Signals) -> ca.SX:
    """The square of what each curve of a sum would add beyond its range, if it went on changing as much as within."""
    heights: dict[tuple[Driver, float, float], Array | float] = defaultdict(float)
    for term, weight in one.weights.items():
        if isinstance(term, Curve):
            heights[term.of, term.knots[0], term.knots[-1]] += weight * term.at_rank(np.array(term.ranks))
    variance = ca.SX(0)
    for (driver, lowest, highest), at_knots in heights.items():
        value = driver.value(signals, ca)
        beyond = ca.fmax(ca.fmax(value - highest, lowest - value), 0)
        variance += (np.ptp(at_knots) * beyond / (highest - lowest)) ** 2
    return variance


def _whitening(slopes: Array) -> Array:
    """W such that h = |W φ|², from the (weight, row) `slopes`. It has no row for a slope that repeats others."""
    norms = np.linalg.norm(slopes, axis=1)  # Their units may be far apart.
    norms[norms == 0] = np.inf
    scaled = slopes / norms[:, None]
    variances, axes = np.linalg.eigh(scaled @ scaled.T)
    is_kept = variances > COLLINEAR
    return np.asarray((axes[:, is_kept] * np.sqrt(slopes.shape[1] / variances[is_kept])).T / norms)
