"""The one test that samples are independent, for recorded data, logged runs and windows alike.

A sample is one row: a draw, a scenario, a run or a window. Its own values may depend on each other in any way.
The bounds assume that the rows are independent draws from one distribution. The test looks for what such rows
do not show, whatever that distribution is: copies and overlaps in any order (`repeats`), and correlation and
drift in the given order (`serial`). A finding must be beyond chance and large enough to matter.

Passing proves nothing. A shuffled series, or one that was resampled with replacement, looks independent.
"""

from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.statistics import repeats, serial

# The chance of a finding in independent samples, however many columns they have. A refusal stops a program, so
# it must be rare. The tail bounds are approximate; the tests count the rate.
FALSE_ALARM = 1e-4
LEAST_SAMPLES = 20  # In fewer, not even a steady rise is beyond chance.
_SHARE_OF_EACH_REPEAT_TEST = 0.1
_SHARE_OF_SERIAL_TESTS = 0.7


@dataclass(frozen=True)
class Dependence:
    """Evidence that samples are not independent.

    Attributes:
        evidence: What was found, as a clause.
        reused: Whether the same values occur in several samples. No other order or spacing mends that.
    """

    evidence: str
    reused: bool


def find_dependence(
    samples: Array, noun: str = "row", *, ordered: bool = True, false_alarm: float = FALSE_ALARM
) -> Dependence | None:
    """Evidence that the `samples` are not independent, if there is any.

    Sorted samples cannot be told from a trend, so they count as dependent.

    Args:
        samples: (sample, ...). They may be infinite, but not NaN.
        noun: What the evidence calls one sample.
        ordered: Whether they stand in the order in which they arose. If not, only reuse is looked for.
        false_alarm: The chance of a finding if they are independent.
    """
    if len(samples) < LEAST_SAMPLES:
        return None
    rows = np.asarray(samples, dtype=float).reshape(len(samples), -1)

    level = _SHARE_OF_EACH_REPEAT_TEST * false_alarm
    hashes = repeats.running_hashes(rows)
    evidence = repeats.copies(hashes, noun, level) or repeats.overlaps(hashes, noun, level)
    if not evidence and ordered:
        evidence = repeats.repeated_stretches(hashes, noun, level)
    if evidence:
        return Dependence(evidence, reused=True)

    if ordered:
        evidence = serial.correlation_or_drift(rows, noun, _SHARE_OF_SERIAL_TESTS * false_alarm)
    return Dependence(evidence, reused=False) if evidence else None
