"""Proven bounds on each sample's margins, when its draws may be stretched and may drift.

A draw may be any  centre + a · stretch + b · drift  with |a| ≤ 1 and |b| ≤ 1. Each entry has one a for the whole
run, and a new b at every step. What a step carries is then held in a zonotope, with a generator for each a, each b,
and each remainder of a linearised step. A step multiplies the generators by its slopes, so a stable loop damps the old
ones, as it does real errors. Affine steps whose feedback does not saturate leave no remainder, and then the bounds
are attained.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.draws import Draws
from drmpc.modeling.enclosure.step import EnclosedStep
from drmpc.modeling.enclosure.zonotope import Zonotope
from drmpc.modeling.error_budget import error_bounds, is_affordable
from drmpc.modeling.policy import Policy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.rollout_tape import PolicyScan
from drmpc.modeling.step_gains import step_gains

_BATCH_VALUES = (
    200_000  # Of all generators in a batch of samples, so that they stay near the processor's cache
)
_LEAST_BATCH = 256  # With fewer samples, Python's overhead shows.
_MOST_BATCH = 8192
_MEMORY = 24  # Generators for each variable. Older ones join a remainder, so that long runs stay quick.
_MOST_DOUBLINGS = 6  # Of the planned substeps. The error that is then left is added to the margins.
_MOST_DOUBLINGS_AT_JUMPS = 3  # There each one only halves the error.


class DrawRanges(NamedTuple):
    """Each field holds that part of every draw. `drift` has a single sample, which stands for all."""

    centre: Draws
    stretch: Draws
    drift: Draws

    def widest(self) -> Draws:
        """All samples at the largest stretch, first with the drift upwards and then with it downwards."""

        def both(centre: Array, stretch: Array, drift: Array) -> Array:
            return np.concatenate([centre + stretch + drift, centre + stretch - drift], axis=-1)

        return replace(
            self.centre,
            initial_state=both(*(part.initial_state for part in self)),
            constant=both(*(part.constant for part in self)),
            per_step=both(*(part.per_step for part in self)),
            rows={},
        )


class MarginRanges(NamedTuple):
    """Bounds on the margins, (row, step, sample). They are infinite from the step on at which none is found."""

    lowest: Array
    highest: Array


def enclose(
    problem: ControlProblem, scan: PolicyScan, policy: Policy, ranges: DrawRanges, substeps: int
) -> MarginRanges:
    """The bounds for the scan of a `policy`, as it is integrated with `substeps`, over all instants that it reads."""
    laws = _feedback_laws(problem, scan, policy, ranges.centre)
    key = ("enclosure", scan.bound(ranges.centre).tape)
    step = problem.compiled(key, lambda: EnclosedStep(problem, scan, ranges.centre, feedback=bool(laws)))
    rows = len(problem.rows)
    shape = (rows, policy.steps, ranges.centre.count)
    bounds = MarginRanges(np.empty(shape), np.empty(shape))
    batch = slice(0, 0)
    per_batch = _LEAST_BATCH
    while batch.stop < ranges.centre.count:
        batch = slice(batch.stop, batch.stop + per_batch)
        centre = ranges.centre.select(batch)
        stretch = ranges.stretch.select(batch)
        zonotope = _first_zonotope(scan, DrawRanges(centre, stretch, ranges.drift))
        is_lost = np.zeros(centre.count, bool)
        for index, shared in enumerate(scan.per_step):
            size = len(zonotope.centre)
            if laws:
                zonotope = zonotope.with_feedback(*laws[index], problem.input_lower, problem.input_upper)
            zonotope = zonotope.with_draws(
                centre.per_step[index], stretch.per_step[index], ranges.drift.per_step[index]
            )
            linear = step(shared, zonotope.centre, zonotope.radii(), substeps)
            image = zonotope.mapped(linear.centre, linear.slopes)
            zonotope = image.rows(slice(size)).with_remainder(linear.remainder[:size], most=_MEMORY * size)

            is_lost |= linear.is_lost
            reach = image.rows(slice(size, None)).radii() + linear.remainder[size:]
            low = np.fmax(linear.centre[size:] - reach, linear.low).reshape(-1, rows, centre.count)
            high = np.fmin(linear.centre[size:] + reach, linear.high).reshape(-1, rows, centre.count)
            bounds.lowest[:, index, batch] = np.where(is_lost, -np.inf, low.min(axis=0))
            bounds.highest[:, index, batch] = np.where(is_lost, np.inf, high.max(axis=0))
        per_sample = max(zonotope.own[:, :, 0].size, 1)  # A linear plant has few, and so takes large batches.
        per_batch = min(max(_BATCH_VALUES // per_sample, _LEAST_BATCH), _MOST_BATCH)
    return bounds


def _feedback_laws(
    problem: ControlProblem, scan: PolicyScan, policy: Policy, draws: Draws
) -> list[tuple[Array, Array]]:
    """For each step, the offset and the gain on the zonotope's variables. Empty without feedback."""
    if policy.gain is None or policy.reference is None:
        return []
    gains = step_gains(policy.gain, policy.steps)
    offsets = policy.inputs - np.einsum("kij,kj->ki", gains, policy.reference[: policy.steps])
    # A gain acts on the state and then the inputs in transit, which a scan carries in the other order.
    on_carried = np.roll(gains, problem.model.dead_time.size, axis=2)
    padding = ((0, 0), (0, 0), (0, problem.model.nu + len(draws.constant)))
    return list(zip(offsets, np.pad(on_carried, padding), strict=True))


def _first_zonotope(scan: PolicyScan, ranges: DrawRanges) -> Zonotope:
    """What a scan carries, less the roughness, and then the constant draws."""
    stretch, drift = np.zeros((2, scan.carried.stop + len(ranges.centre.constant), ranges.centre.count))
    for lengths, part in ((stretch, ranges.stretch), (drift, ranges.drift)):
        lengths[scan.states] = part.initial_state
        lengths[scan.carried.stop :] = part.constant
    kept = slice(scan.carried.start, None)
    centre = scan.start(ranges.centre)
    return Zonotope.of(centre[kept], [stretch[kept], drift[kept]], draws=len(ranges.centre.per_step_index))


def integration_errors(
    problem: ControlProblem, scan: PolicyScan, widest: Draws, accurate: tuple[Array, Array], substeps: int
) -> tuple[int, Array]:
    """The substeps that suit the `widest` draws, and each sample's error with them, (row, step, sample).

    `accurate` has the margins of those draws and their errors, as a `Rollout` gives them.
    """
    margins, known_errors = accurate
    stored = scan.bound(widest).tape.size - scan.carried.stop
    doublings = _MOST_DOUBLINGS_AT_JUMPS if problem.model.dynamics.has_jumps else _MOST_DOUBLINGS
    for factor in (2**doubling for doubling in range(doublings + 1)):
        scanned, _ = scan.run(widest, stored, factor * substeps)
        scanned = scanned.reshape(-1, *margins.shape).max(axis=0)
        gaps = error_bounds(margins, scanned)
        if is_affordable(problem, margins, gaps):
            break
    errors = np.where(np.isfinite(margins), gaps + known_errors, np.inf)
    return factor * substeps, np.maximum(*np.split(errors, 2, axis=2))
