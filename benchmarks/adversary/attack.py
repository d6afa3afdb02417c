"""Puts one case to drmpc and tries to refute the answer."""

import time
from dataclasses import dataclass, field

import numpy as np

import drmpc as dr
from benchmarks.adversary import sets
from benchmarks.adversary.cases import make_case
from benchmarks.adversary.search import Search, grid
from benchmarks.adversary.sets import Distribution, Term

ROUNDING = 1e-8  # Allowed to both sides, as a share of the figure's scale
OUTSIDE = 1e-6  # The share by which a distribution may miss the set through rounding


@dataclass
class Outcome:
    case: object
    upper: float = np.nan
    lower: float = np.nan  # NaN for a certificate, which states none
    empirical: float = np.nan  # At the centre of the set
    blind: float = np.nan  # What the adversary attains before it sees drmpc's distribution
    found: float = np.nan
    missed: bool = False  # With a confidence: the bound is under the truth, as it may be now and then.
    dual_checked: bool = False
    seconds: float = 0.0  # drmpc's processor time
    faults: list = field(default_factory=list)


def attack(seed, tamper=lambda upper, empirical: upper):
    """The outcome of one case. `tamper` alters drmpc's bound, to show that the adversary would notice."""
    case = make_case(seed)
    rng = np.random.default_rng([7, seed])
    outcome = Outcome(case)
    start = time.process_time()
    result, upper, ball = _ask(case)
    outcome.seconds = time.process_time() - start
    measure = _measure(case)
    outcome.empirical = measure(case.source)
    upper = outcome.upper = tamper(upper, outcome.empirical)
    scale = case.unit if case.function in ("quantile", "cvar") else 1.0
    rounding = ROUNDING * (scale + abs(outcome.empirical))

    hints = None
    if result is not None:
        hints = Distribution(result.points.reshape(len(result.weights), -1), result.weights)
        outcome.lower = result.lower
        outcome.dual_checked = result.dual is not None
        outcome.faults += _check_distribution(
            case, ball, hints, abs(measure(hints) - result.lower) - rounding
        )
        if result.dual is not None:
            outcome.faults += _check_dual(case, result.dual, np.vstack([grid(case, rng), hints.points]))
    if np.isnan(upper):
        outcome.faults.append("upper is NaN")
    if not upper < np.inf:
        return outcome

    blind, informed = _strike(case, ball, upper, 10 * rounding, outcome.empirical, hints, rng)
    outcome.blind = measure(blind)
    best = max(blind, informed, key=measure)
    outcome.found = measure(best)
    if outcome.found > upper + rounding and ball.overshoot(case.source, best) <= ROUNDING:
        outcome.missed = "confidence" in case.options
        if not outcome.missed:
            outcome.faults.append(
                f"a member of the set attains {outcome.found:.9g}, but upper is {upper:.9g}"
            )
    return outcome


def _ask(case):
    """drmpc's result (None for a certificate), its bound, and the set for which it is claimed."""
    points = case.samples.points
    if case.function == "certify":
        options = {"confidence": None} | case.options
        certificate = dr.certify({"m": points[:, 0]}, case.ambiguity, max_risk=0.05, **options)
        widths = np.nan_to_num(certificate.bandwidth["m"], nan=case.unit)  # If none is stated, any must do.
        return None, certificate.risk["m"][0], _own_set(case, case.ambiguity, widths)
    function = getattr(dr, f"worst_case_{case.function}")
    result = function(points[:, 0] if points.shape[1] == 1 else points, case.ambiguity, **case.options)
    parts = result.ambiguity.kernel.parts if case.terms else ()
    return (
        result,
        result.upper,
        _own_set(case, result.ambiguity, [getattr(k, "bandwidth", 0) for _, k in parts]),
    )


def _own_set(case, stated, bandwidths):
    """A bandwidth or radius that drmpc takes from the samples is read from its answer."""
    if case.family == "wasserstein":
        return sets.Wasserstein(max(stated.radius, 1e-30 * case.unit), stated.order)
    if case.family == "moments":
        return sets.Moments(stated.order)
    if not case.terms:
        return (sets.KullbackLeibler if case.family == "kl" else sets.TotalVariation)(stated.radius)
    terms = []
    for term, width in zip(case.terms, [*bandwidths, 0], strict=False):
        if term.size is None:
            term = Term(
                term.weight, *((term.kind, np.array(width)) if np.all(width) else ("point", case.unit))
            )
        terms.append(term)
    return sets.Mmd(stated.radius, tuple(terms))


def _mean_loss(case):
    return case.loss if case.function == "expectation" else lambda x: 1.0 * (case.loss(x) > 0)


def _quantile(some, risk):
    order = np.argsort(-some.points[:, 0])
    return some.points[order[np.argmax(np.cumsum(some.weights[order]) > risk * (1 + 1e-12))], 0]


def _measure(case):
    """The figure that the case asks about, as a function of a distribution."""
    risk = case.options.get("risk")

    def cvar(some):
        level = _quantile(some, risk)
        return level + some.weights @ np.maximum(some.points[:, 0] - level, 0) / risk

    others = {"quantile": lambda some: _quantile(some, risk), "cvar": cvar}
    return others.get(case.function, lambda some: some.weights @ _mean_loss(case)(some.points))


def _check_distribution(case, ball, stated, misfit):
    inside = (stated.points >= case.lower) & (stated.points <= case.upper)
    if case.extra is not None:
        inside = (stated.points[:, None] == case.extra).all(axis=2).any(axis=1)
    if stated.weights.min() < 0 or abs(stated.weights.sum() - 1) > ROUNDING or not inside.all():
        return ["points and weights are no distribution on the support"]
    outside = ball.overshoot(case.samples, stated)
    faults = (
        [] if outside <= OUTSIDE else [f"points and weights lie outside the set by the share {outside:.3g}"]
    )
    return faults if misfit <= 0 else [*faults, f"points and weights miss lower by {misfit:.3g}"]


def _check_dual(case, dual, points):
    losses = _mean_loss(case)(points)
    short = (losses - dual(points)) / (1 + np.abs(losses))
    if short.max() <= ROUNDING:
        return []
    return [f"the dual function is {short.max():.3g} under the loss at {points[short.argmax()]}"]


def _strike(case, ball, upper, hair, empirical, hints, rng):
    """The worst distribution that is found unaided, and one that starts from drmpc's `hints`."""
    if case.function == "cvar":
        return _strike_cvar(case, ball, hints, rng)
    if case.function != "quantile":
        search = Search(case, ball, _mean_loss(case), case.function != "expectation", rng)
        blind = search.run()
        return blind, blind if hints is None else search.improve(blind, 0.01, hints)

    def beyond(level):
        return Search(case, ball, lambda x: 1.0 * (x[:, 0] > level), True, rng)

    # A search gains nothing from mass that stops short of its level, so lower levels show how close it gets.
    search = beyond(upper + hair)
    informed = search.improve(search.run(1), 0.01, hints)
    for share in (0.995, 0.96, 0.8, 0.5):
        level = empirical + share * (upper - empirical) - hair
        blind = beyond(level).run(1)
        if _quantile(blind, case.options["risk"]) > level:
            break
    return blind, informed


def _strike_cvar(case, ball, hints, rng):
    """CVaR is the least t + E[(x − t)₊] / risk. Bisect on t, and mix the distributions on its two sides."""
    risk = case.options["risk"]
    measure = _measure(case)

    def above(level):
        return Search(case, ball, lambda x: np.maximum(x[:, 0] - level, 0), False, rng)

    low = _quantile(case.source, risk) - 0.1 * case.unit
    high = min(case.source.points.max() + 8 * case.unit, case.upper[0])
    sides = {}
    for _ in range(7):
        level = (low + high) / 2
        found = above(level).run(0)
        heavy = found.weights @ (found.points[:, 0] > level) > risk
        sides[heavy], low, high = found, level if heavy else low, high if heavy else level
    first = sides.get(True, found)
    second = sides.get(False, found)
    blind = max((first.mixed(second, share) for share in np.linspace(0, 1, 21)), key=measure)
    search = above(_quantile(hints, risk))
    return blind, search.improve(search.run(0), 0.01, hints)
