"""Whether a certificate fails because of what its samples show, or only because they are few."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.statistics.bounds import binomial_bound


class Judged(NamedTuple):
    """Margins whose risks have a limit.

    Attributes:
        table: Their samples.
        entries: Their rows in it.
        allowed: The risk that each may have.
        ambiguity: The set, as it applies to them.
        units: If this is the largest of a certificate's judged margins, by what each of those was divided.
    """

    table: MarginTable
    entries: Indices
    allowed: Array
    ambiguity: AmbiguitySet
    units: Array | None = None


def each_step(certificate: Certificate) -> Judged:
    """The margins that `max_risk` is about."""
    lengths = [len(steps) for steps in certificate.steps.values()]
    allowed = np.repeat(list(certificate.allowed.values()), lengths)[certificate.judged]
    return Judged(certificate.entries, certificate.listed[certificate.judged], allowed, certificate.ambiguity)


def any_step(certificate: Certificate) -> Judged | None:
    """The one margin that `max_joint_risk` is about, if there is that limit."""
    if certificate.max_joint_risk is None:
        return None
    table, entries, _, ambiguity, _ = each_step(certificate)
    units = table.units(ambiguity, entries, certificate.delta)
    allowed = np.array([certificate.max_joint_risk])
    return Judged(table.largest(entries, units), np.arange(1), allowed, table.on_largest(ambiguity), units)


def is_refuted(certificate: Certificate) -> bool:
    """Whether violations are too frequent beyond doubt, even without a shift."""
    if certificate.holds:
        return False
    return any((rates > judged.allowed).any() for judged, rates in _least_rates(certificate))


def is_undecided(certificate: Certificate) -> bool:
    """Whether more samples could make a certificate hold that does not.

    They could if it holds without its sampling error, once each margin is lowered until it violates as seldom as
    its samples allow. They also could if that error alone lifts the floor above the allowed risk, so that no
    design would pass.
    """
    if certificate.holds or certificate.delta is None or is_refuted(certificate):
        return False
    evidence = _least_rates(certificate)
    if all(_holds_at_best(judged, rates) for judged, rates in evidence):
        return True
    return certificate.is_under_floor and all(
        (table.floors(ambiguity, entries, None) <= allowed).all()
        for (table, entries, allowed, ambiguity, _), _ in evidence
    )


def _least_rates(certificate: Certificate) -> list[tuple[Judged, Array]]:
    """Lower bounds on the probabilities of a violation. They share δ, since any one may fail the design."""
    if certificate.delta is None:
        return []
    parts = [judged for judged in (each_step(certificate), any_step(certificate)) if judged is not None]
    delta = certificate.delta / sum(len(judged.entries) for judged in parts)
    found = []
    for judged in parts:
        counts = judged.table.counts[judged.entries]
        rates = judged.table.summary.violated[judged.entries]
        least = 1 - binomial_bound(np.round((1 - rates) * counts), counts, delta)
        found.append((judged, np.where(judged.table.certain[judged.entries], rates, least)))
    return found


def _holds_at_best(judged: Judged, rates: Array) -> bool:
    """Whether the risks are allowed if the samples are exact, but lowered until they violate only at these rates."""
    table = judged.table
    shifts = np.zeros(len(rates))
    for place in np.flatnonzero(rates < table.summary.violated[judged.entries]):
        entry = judged.entries[place]
        quantile = np.quantile(table.values[entry], 1 - rates[place], method="higher")
        shifts[place] = max(min(quantile, table.summary.top[entry]), 0.0)
    return bool((table.bounds(judged.ambiguity, judged.entries, shifts, None).risk <= judged.allowed).all())
