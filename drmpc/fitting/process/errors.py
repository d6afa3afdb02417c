"""The standard errors of a fitted mean and spread, at any state.

Each is close to a regression on n rows. With its slopes φ in the weights, its variance at a step is

    σ² (h + unseen terms) / n,   where the leverage h = φ · (mean of φ φᵀ over the rows)⁻¹ φ

averages the number of weights, and σ is the standard deviation of one row's score. The error of a skew counts
as that of the spread in the tails. Two more variances are added, which
the log's own rows do not have: that of a cycle whose estimated period takes it out of phase, and that of a curve
beyond the logged range, where it is flat and the plant's need not be.
"""

from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.fitting.process.candidates import PENALTY, coupling_penalty
from drmpc.fitting.process.correction import TAIL, skew_step
from drmpc.fitting.process.periods import Period
from drmpc.fitting.process.process import Channel, Filtered, Process, bend, innovation_name
from drmpc.fitting.process.regression import COLLINEAR, huber_scores
from drmpc.fitting.process.signals import CLOCK, Kind, Series, State
from drmpc.fitting.process.terms import Curve, Driver, Past, Signals, Sum, Value, Wave
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.symbols import concatenated
from drmpc.modeling.expressions.tape import Tape
from drmpc.modeling.fit_error import FitError
from drmpc.modeling.read_only import read_only

_MOST_ROWS = 20_000  # They give the means over the rows to about 1%.
_MEAN = 0
_SPREAD = 1


class _Regression(NamedTuple):
    """One that a disturbance's fit is close to.

    Attributes:
        error: Which error it adds to, `_MEAN` or `_SPREAD`.
        sums: What it fits, each with the amount that makes an error of 1.
        others: Its slopes in the weights that are no terms of those.
    """

    error: int
    sums: list[tuple[Sum, "Value | float"]]
    others: list[Value]

    def slopes(self, signals: Signals, library: ModuleType) -> list[Value]:
        of_terms = [term.value(signals, library) / unit for one, unit in self.sums for term in one.weights]
        return self.others + of_terms


@symbolic
def fit_error(
    process: Process, periods: Sequence[Period], series: Series, filtered: Filtered, rows: Indices
) -> FitError:
    """The errors of a process with these `periods` that was fitted to these `rows` of the `series`."""
    missed = _missed_couplings(process, series, filtered, rows)
    if len(rows) > _MOST_ROWS:  # At random, since a stride could keep time with a cycle
        rows = np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False)
    columns = {**series.known, **filtered.states, CLOCK: series.clock}
    logged = {label: values[rows] for label, values in columns.items()}
    states = {name: ca.SX.sym(name) for name in filtered.states}
    known = {label: ca.SX.sym(label) for label in [*series.known, *([CLOCK] if periods else [])]}
    signals = {CLOCK: ca.SX(0), **states, **known}
    elapsed = signals[CLOCK] - logged[CLOCK].mean()

    # A term that is left out may have gained nearly its penalty. It then does the harm of so many fitted weights.
    unseen_terms = np.tile([coupling_penalty(len(process.channels)), PENALTY], (len(process.channels), 1))
    unseen_terms[:, _MEAN] += missed
    typical = np.zeros((2, len(process.channels)))
    variances = ca.SX.zeros(*typical.shape)
    for place, (label, channel) in enumerate(process.channels.items()):
        of_scores = _score_variances(channel, filtered.innovations[label][rows]) / process.fitted_count
        typical[:, place] = of_scores[[_MEAN, _SPREAD]] * unseen_terms[place]
        variances[:, place] = typical[:, place]
        on_log = _regressions(channel, logged, np)
        for fitted, here, of_score in zip(
            on_log, _regressions(channel, signals, ca), of_scores, strict=False
        ):
            whitening = _whitening(np.array(fitted.slopes(logged, np)))
            leverage = ca.sumsqr(ca.DM(whitening) @ ca.vertcat(*here.slopes(signals, ca)))
            typical[here.error, place] += of_score * len(whitening)
            variances[here.error, place] += of_score * leverage
            for one, unit in here.sums:
                beyond_log = _out_of_phase(one, periods, elapsed, signals) + _out_of_range(one, signals)
                variances[here.error, place] += beyond_log / unit**2
    outputs = ca.vertcat(ca.vec(ca.sqrt(variances).T), _expected_states(process, signals))
    tape = Tape([concatenated(states.values()), concatenated(known.values())], ca.cse(outputs))
    names = tuple(map(innovation_name, process.channels))
    return FitError(names, read_only(np.sqrt(typical)), tuple(states), tuple(known), tape)


def _missed_couplings(process: Process, series: Series, filtered: Filtered, rows: Indices) -> Array:
    """For each disturbance, the harm of leaving out the last values of others, in fitted weights.

    Many can matter together while each is too weak to be chosen. It is what they would gain together, beyond chance.
    """
    labels = list(process.channels)
    if len(labels) == 1:
        return np.zeros(1)
    rows = np.intersect1d(
        rows, 1 + np.flatnonzero(np.isfinite(list(series.disturbances.values())).all(axis=0))
    )
    last = np.array([series.disturbances[label][rows - 1] for label in labels])
    last -= last.mean(axis=1, keepdims=True)
    basis = _whitening(last) @ last
    missed = []
    for label, channel in process.channels.items():
        scores = huber_scores(filtered.innovations[label][rows])
        gain = float(np.sum((basis @ scores) ** 2) / (scores @ scores))
        left_out = sum(Past(State(other, Kind.LAG, 1)) not in channel.mean.weights for other in labels)
        missed.append(max(gain - left_out, 0.0) * process.fitted_count / len(rows))
    return np.array(missed)


def _expected_states(process: Process, signals: Signals) -> ca.SX:
    """A step later. Innovations of 0 would pass for a calm spell, so the states that tell of their size stand still."""
    at_zero = dict.fromkeys(map(innovation_name, process.channels), ca.SX(0))
    _, following = process.step({**signals, **at_zero})
    return concatenated(
        (signals if state.kind in (Kind.SIZE, Kind.STRENGTH) else following)[state.name]
        for state in process.states
    )


def _regressions(channel: Channel, signals: Signals, library: ModuleType) -> list[_Regression]:
    """Those of the mean, of the spread's logarithm with the size states held still, and of any skew."""
    spread = channel.spread
    correction = channel.correction
    stretch = library.exp(correction.log_stretch.value(signals, library))
    unit = spread.at(signals, library) * stretch
    sizes = [signals[state.name] / spread.factor(signals) for state in spread.sizes]
    regressions = [
        _Regression(_MEAN, [(channel.mean, unit), (correction.shift, stretch)], [1 / unit]),
        _Regression(
            _SPREAD,
            [(spread.log_usual, 1.0), (correction.log_stretch, 1.0)],
            [1 + 0 * signals[CLOCK], *sizes],
        ),
    ]
    if correction.skew.weights:
        regressions.append(_Regression(_SPREAD, [(correction.skew, TAIL / bend(np.array(TAIL), np))], []))
    return regressions


def _score_variances(channel: Channel, innovations: Array) -> Array:
    """σ² of the same. The mean is Huber's estimate, and the spread Laplace's."""
    sizes = np.abs(innovations)
    of_mean = 0.0 if channel.is_mean_exact else huber_scores(innovations).var()
    of_skew = skew_step(innovations).var() * (bend(np.array(TAIL), np) / TAIL) ** 2
    return np.array([of_mean, sizes.var() / sizes.mean() ** 2, of_skew])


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
