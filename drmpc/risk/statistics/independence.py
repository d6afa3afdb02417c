"""The one test that samples are independent, for recorded data, logged runs and windows alike.

A sample is one row: a draw, a scenario, a run or a window. Its own values may depend on each other in any way.
The bounds assume that the rows are independent draws from one distribution. The test looks for what such rows
do not show, whatever that distribution is: copies and overlaps in any order (`repeats`), and in the given
order correlation and drift (`serial`) and bursts (`events`). A finding must be beyond chance and large enough
to matter.

Passing proves nothing. A shuffled series, or one that was resampled with replacement, looks independent.
"""

from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.statistics import events, repeats, serial

# The chance of a finding in independent samples, however many columns they have. A refusal stops a program, so
# it must be rare. The tail bounds are approximate; the tests count the rate.
FALSE_ALARM = 1e-4
LEAST_SAMPLES = 20  # In fewer, not even a steady rise is beyond chance.
_SHARE_OF_EACH_REPEAT_TEST = 0.1
_SHARE_OF_SERIAL_TESTS = 0.55
_SHARE_OF_EACH_BURST_TEST = 0.05
_FAR_TAIL = 0.01  # The serial tests see the outer 5%, among which a few bursts are lost.
_PROBED_ROWS = 4  # Of sliding windows nearly every row overlaps another, so a few will show it.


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
    samples: Array,
    noun: str = "row",
    *,
    ordered: bool = True,
    are_margins: bool = False,
    tolerance: serial.Tolerance = serial.OF_SAMPLES,
    false_alarm: float = FALSE_ALARM,
) -> Dependence | None:
    """Evidence that the `samples` are not independent, if there is any.

    Sorted samples cannot be told from a trend, so they count as dependent.

    Args:
        samples: (sample, ...). They may be infinite, but not NaN.
        noun: What the evidence calls one sample.
        ordered: Whether they stand in the order in which they arose. If not, only reuse is looked for.
        are_margins: Whether a value above 0 is a violation. The violations are then tested too.
        tolerance: The dependence that is too small to matter.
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
        evidence = serial.correlation_or_drift(rows, noun, _SHARE_OF_SERIAL_TESTS * false_alarm, tolerance)
        evidence = evidence or _bursts(rows, noun, are_margins, _SHARE_OF_EACH_BURST_TEST * false_alarm)
    return Dependence(evidence, reused=False) if evidence else None


def find_plain_reuse(columns: Array, false_alarm: float = FALSE_ALARM) -> str:
    """Evidence of copies or overlaps among the (step, sample) `columns`, or "".

    It is quick enough to precede every bound, since the tests run only where some values are equal at all.
    """
    count = columns.shape[1]
    if count < LEAST_SAMPLES:
        return ""
    level = _SHARE_OF_EACH_REPEAT_TEST * false_alarm
    # Any function of a sample will do for a hash: those of independent samples are independent.
    sums = columns.view(np.uint64).sum(axis=0)
    ordered = np.sort(sums)
    if (ordered[1:] == ordered[:-1]).any():
        hashes = sums[:, None]
        evidence = repeats.copies(hashes, "row", level) or repeats.repeated_stretches(hashes, "row", level)
        if evidence:
            return evidence
    beginnings = columns[0, :: count // _PROBED_ROWS]
    if any((columns[1:] == value).any() for value in beginnings):
        return repeats.overlaps(repeats.running_hashes(columns.T), "row", level)
    return ""


def is_sorted(samples: Array) -> bool:
    """A measured quantity does not rise without one dip, so such values were sorted, and their order is lost."""
    rises = np.diff(samples.ravel())
    return samples.size == len(samples) and bool((rises >= 0).all() or (rises <= 0).all())


def _bursts(rows: Array, noun: str, are_margins: bool, level: float) -> str:
    happened = {"highest values": events.largest(rows, _FAR_TAIL)}
    if are_margins:
        happened["violations"] = rows > 0
    else:
        happened["lowest values"] = events.largest(-rows, _FAR_TAIL)
    findings = (
        events.bursts(events.Events.where(name, mask), noun, level) for name, mask in happened.items()
    )
    return next(filter(None, findings), "")
