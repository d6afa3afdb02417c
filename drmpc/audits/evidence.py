"""Whether a certificate fails because of what its samples show, or only because they are few."""

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.statistics.bounds import binomial_bound


def is_refuted(certificate: Certificate) -> bool:
    """Whether some step violates too often beyond doubt, even without a shift."""
    if certificate.holds or certificate.delta is None:
        return False
    judged, allowed = _judged(certificate)
    return bool((_least_rates(certificate.entries, judged, certificate.delta) > allowed).any())


def is_undecided(certificate: Certificate) -> bool:
    """Whether more samples could make a certificate hold that does not.

    They could if it holds without its sampling error, once each margin is lowered until it violates as seldom as
    its samples allow. They also could if that error alone lifts the floor above the allowed risk, so that no
    design would pass.
    """
    if certificate.holds or certificate.delta is None or is_refuted(certificate):
        return False
    entries = certificate.entries
    ambiguity = certificate.ambiguity
    judged, allowed = _judged(certificate)
    rates = _least_rates(entries, judged, certificate.delta)
    shifts = np.array([_shift_to(entries, entry, rate) for entry, rate in zip(judged, rates, strict=True)])
    if (entries.bounds(ambiguity, judged, shifts, None).risk <= allowed).all():
        return True
    return certificate.is_under_floor and bool((entries.floors(ambiguity, judged, None) <= allowed).all())


def _judged(certificate: Certificate) -> tuple[Indices, Array]:
    """The entries that `holds` speaks of, and the risk that each is allowed."""
    lengths = [len(steps) for steps in certificate.steps.values()]
    allowed = np.repeat(list(certificate.allowed.values()), lengths)
    return certificate.listed[certificate.judged], allowed[certificate.judged]


def _least_rates(entries: MarginTable, judged: Indices, delta: float) -> Array:
    """Lower bounds on the probabilities of a violation. They share `delta`, since any one may fail the design."""
    counts = entries.counts[judged]
    rates = entries.summary.violated[judged]
    passes = np.round((1 - rates) * counts)
    least = 1 - binomial_bound(passes, counts, delta / len(judged))
    return np.where(entries.certain[judged], rates, least)


def _shift_to(entries: MarginTable, entry: int, rate: float) -> float:
    """By how much an entry's margins must come down for at most that share of them to violate."""
    margins = entries.values[entry]
    if rate >= entries.summary.violated[entry]:
        return 0.0
    return float(
        np.clip(np.quantile(margins, 1 - rate, method="higher"), 0, max(entries.summary.top[entry], 0))
    )
