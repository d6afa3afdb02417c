"""Whether a certificate fails because of what its samples show, or only because they are few."""

import numpy as np

from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.statistics.bounds import binomial_bound


def is_undecided(certificate: Certificate) -> bool:
    """Whether more samples like these could make a certificate hold that does not.

    They could if it holds without its sampling error. They also could if that error alone lifts the floor above
    the allowed risk, so that no design would pass, and no step violates too often beyond doubt.
    """
    delta = certificate.delta
    if certificate.holds or delta is None:
        return False
    entries = certificate.entries
    ambiguity = certificate.ambiguity
    judged = certificate.listed[certificate.judged]
    lengths = [len(steps) for steps in certificate.steps.values()]
    allowed = np.repeat(list(certificate.allowed.values()), lengths)[certificate.judged]
    if (entries.bounds(ambiguity, judged, np.zeros(len(judged)), None).risk <= allowed).all():
        return True
    if not certificate.is_under_floor or (entries.floors(ambiguity, judged, None) > allowed).any():
        return False
    counts = entries.counts[judged]
    passes = np.round((1 - entries.summary.violated[judged]) * counts).astype(int)
    most_pass_rates = [
        binomial_bound(passed, count, delta / len(judged))
        for passed, count in zip(passes.tolist(), counts.tolist(), strict=True)
    ]
    return bool((1 - np.array(most_pass_rates) <= allowed).all())
