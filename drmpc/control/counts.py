"""The scenario approach's sample size."""

import math

import scipy

from drmpc._checks import count, probability


def scenario_count(*, risk: float, confidence: float, decisions: int, discard: int = 0) -> int:
    """The fewest scenarios N for which a convex program's solution has at most `risk`, with `confidence`.

    With d decisions and k discarded scenarios: C(k+d-1, k) Σ_{i<k+d} C(N,i) riskⁱ (1-risk)^(N-i) ≤ 1 -
    confidence.
    """
    risk, doubt = probability("risk", risk), 1 - probability("confidence", confidence)
    needed = count("decisions", decisions) + count("discard", discard, least=0)
    allowed = math.exp(math.log(doubt) - math.log(math.comb(needed - 1, discard)))

    def suffices(total: int) -> bool:
        return bool(scipy.special.betainc(total - needed + 1, needed, 1 - risk) <= allowed)

    low, high = needed - 1, needed
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
