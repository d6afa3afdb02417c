"""The standard errors of a fitted mean and spread, at any state.

Each is close to a regression on n rows. With its slopes φ in the weights, its variance at a step is

    σ² (h + unseen terms) / n,   where the leverage h = φ · (mean of φ φᵀ over the rows)⁻¹ φ

averages the number of weights, and σ is the standard deviation of one row's score.
"""

from types import ModuleType

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.fitting.process.candidates import PENALTY
from drmpc.fitting.process.process import Channel, Filtered, Process, innovation_name
from drmpc.fitting.process.regression import COLLINEAR, huber_scores
from drmpc.fitting.process.signals import CLOCK, Series
from drmpc.fitting.process.terms import Signals, Value
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.fit_error import FitError
from drmpc.modeling.read_only import read_only

# A term that is left out may have gained nearly its penalty. It then does the harm of so many fitted weights.
_UNSEEN_TERMS = PENALTY
_MOST_ROWS = 20_000  # They give the means over the rows to about 1%.


@symbolic
def fit_error(process: Process, series: Series, filtered: Filtered, rows: Indices) -> FitError:
    """The errors of a process that was fitted to these `rows` of the `series`."""
    if len(rows) > _MOST_ROWS:  # At random, since a stride could keep time with a cycle
        rows = np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False)
    columns = {**series.known, **filtered.states, CLOCK: series.clock}
    logged = {label: values[rows] for label, values in columns.items()}
    reads = tuple(label for label in columns if label != CLOCK or process.periods)
    symbols = ca.SX.sym("reads", len(reads))
    signals = {CLOCK: ca.SX(0), **{label: symbols[place] for place, label in enumerate(reads)}}

    count = process.fitted_count
    typical = np.zeros((2, len(process.channels)))
    errors = ca.SX.zeros(*typical.shape)
    for place, (label, channel) in enumerate(process.channels.items()):
        deviations = _score_deviations(channel, filtered.innovations[label][rows])
        for part, slopes in enumerate((_mean_slopes, _spread_slopes)):
            whitening = _whitening(np.array(slopes(channel, logged, np)))
            leverage = ca.sumsqr(ca.DM(whitening) @ ca.vertcat(*slopes(channel, signals, ca)))
            typical[part, place] = deviations[part] * np.sqrt((len(whitening) + _UNSEEN_TERMS) / count)
            errors[part, place] = deviations[part] * ca.sqrt((leverage + _UNSEEN_TERMS) / count)
    names = tuple(map(innovation_name, process.channels))
    return FitError(names, read_only(typical), reads, ca.Function("fit_error", [symbols], [ca.cse(errors)]))


def _score_deviations(channel: Channel, innovations: Array) -> tuple[float, float]:
    """σ of the mean, which is Huber's estimate, and of the spread, which is Laplace's."""
    sizes = np.abs(innovations)
    of_mean = 0.0 if channel.is_mean_exact else float(huber_scores(innovations).std())
    return of_mean, float(sizes.std() / sizes.mean())


def _mean_slopes(channel: Channel, signals: Signals, library: ModuleType) -> list[Value]:
    """In units of the innovation."""
    stretch = library.exp(channel.correction.log_stretch.value(signals, library))
    unit = channel.spread.usual(signals, library) * channel.spread.factor(signals) * stretch
    slopes = [1 / unit]
    slopes += [term.value(signals, library) / unit for term in channel.mean.weights]
    return slopes + [term.value(signals, library) / stretch for term in channel.correction.shift.weights]


def _spread_slopes(channel: Channel, signals: Signals, library: ModuleType) -> list[Value]:
    """Those of its logarithm, with the size states held still."""
    terms = [*channel.spread.log_usual.weights, *channel.correction.log_stretch.weights]
    slopes = [1 + 0 * signals[CLOCK]]
    slopes += [term.value(signals, library) for term in terms]
    return slopes + [signals[state.name] / channel.spread.factor(signals) for state in channel.spread.sizes]


def _whitening(slopes: Array) -> Array:
    """W such that h = |W φ|², from the (weight, row) `slopes`. It has no row for a slope that repeats others."""
    norms = np.linalg.norm(slopes, axis=1)  # Their units may be far apart.
    norms[norms == 0] = np.inf
    scaled = slopes / norms[:, None]
    variances, axes = np.linalg.eigh(scaled @ scaled.T)
    is_kept = variances > COLLINEAR
    return np.asarray((axes[:, is_kept] * np.sqrt(slopes.shape[1] / variances[is_kept])).T / norms)
