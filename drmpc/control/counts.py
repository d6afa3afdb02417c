"""The scenario approach's sample sizes and risk bounds."""

import math

from scipy.special import betainc, gammaln

from drmpc._checks import count, probability


def scenario_count(*, risk: float, confidence: float, decisions: int, discard: int = 0) -> int:
    """The fewest scenarios N for which a convex program's solution has at most `risk`, with `confidence`.

    With d decisions and k discarded scenarios: C(k+d-1, k) Σ_{i<k+d} C(N,i) riskⁱ (1-risk)^(N-i) ≤ 1 -
    confidence.
    """
    risk, doubt = probability("risk", risk), 1 - probability("confidence", confidence)
    needed = count("decisions", decisions) + count("discard", discard, least=0)
    allowed = doubt * math.exp(-_log_choose(needed - 1, discard))

    def suffices(total: int) -> bool:
        return bool(betainc(total - needed + 1, needed, 1 - risk) <= allowed)

    low, high = needed - 1, needed
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def scenario_risk(*, scenarios: int, support: int, confidence: float) -> float:
    """The risk of any program, convex or not, whose solution is fixed by k = `support` of its N scenarios.

    It is 1 - ((1 - confidence) / (N C(N, k)))^(1 / (N - k)).
    """
    total = count("scenarios", scenarios)
    support, doubt = count("support", support, least=0, most=total), 1 - probability("confidence", confidence)
    if support == total:
        return 1.0
    return -math.expm1((math.log(doubt / total) - _log_choose(total, support)) / (total - support))


def _log_choose(n: int, k: int) -> float:
    return float(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))
