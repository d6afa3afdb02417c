"""Proven bounds on each sample's margins, when its draws may be stretched and may drift.

A draw may be any  centre + a · stretch + b · drift  with |a| ≤ 1 and |b| ≤ 1. Each entry has one a for the whole
run, and a new b at every step. What a step carries is then held in a zonotope, with a generator for each a, each b,
and each remainder of a linearised step that is not negligible. A step multiplies the generators by its slopes, so a
stable loop damps the old ones, as it does real errors. Affine steps whose feedback does not saturate leave no
remainder, and then the bounds are attained.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.lanes import PANEL
from drmpc._shared.types import Array, Indices
from drmpc.modeling.draws import Draws
from drmpc.modeling.enclosure.propagation import Feedback, Propagation, propagate
from drmpc.modeling.enclosure.step import EnclosedStep
from drmpc.modeling.enclosure.zonotope import LinearMap, Zonotope
from drmpc.modeling.error_budget import error_bounds, is_affordable
from drmpc.modeling.expressions.native.runner import Runner
from drmpc.modeling.policy import Policy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.rollout_tape import PolicyScan
from drmpc.modeling.step_gains import step_gains

_MEMORY = 24  # Generators for each variable. Older ones join the box, so that long runs stay quick.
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
    draws = ranges.centre
    step = _enclosed_step(problem, scan, draws, policy.gain is not None, substeps)
    start = _in_panels(scan.start(draws)[scan.carried.start :])
    axes, lengths = _first_generators(scan, ranges)
    feedback = _feedback(problem, policy)
    inputs = len(feedback.lower)
    drifts = ranges.drift.per_step[: policy.steps, :, 0].copy()
    variables = len(start) + inputs + drifts.shape[1]
    most_generators = _MEMORY * len(start)
    # Besides those: the first ones, the drifts once they are no longer common, and what one step takes from the box.
    room = most_generators + drifts.shape[1] + len(axes) + drifts.size + variables
    shape = (len(problem.rows), policy.steps, start.shape[1])
    run = Propagation(
        step=Runner(step.tape),
        linear=LinearMap(step.starts, step.columns),
        margin_rows=step.margin_rows,
        feedback=feedback,
        zonotope=Zonotope(variables, most_own=room, most_common=drifts.size),
        most_generators=most_generators,
        shared=np.ascontiguousarray(scan.per_step),
        start=start,
        start_axes=axes,
        start_lengths=_in_panels(lengths),
        centres=_in_panels(draws.per_step),
        stretches=_in_panels(ranges.stretch.per_step),
        drifts=drifts,
        lowest=np.empty(shape),
        highest=np.empty(shape),
        health=np.empty(PANEL),
    )
    run.step.substeps = substeps
    propagate(run)
    return MarginRanges(run.lowest[:, :, : draws.count], run.highest[:, :, : draws.count])


def _enclosed_step(
    problem: ControlProblem, scan: PolicyScan, draws: Draws, feedback: bool, substeps: int
) -> EnclosedStep:
    one_substep = substeps == 1
    return problem.compiled(
        ("enclosure", scan.bound(draws).tape, one_substep),
        lambda: EnclosedStep(problem, scan, draws, feedback=feedback, one_substep=one_substep),
    )


def _in_panels(values: Array) -> Array:
    """A copy whose last sample is repeated until it fills a panel."""
    count = values.shape[-1]
    return values.take(np.arange(count + -count % PANEL), axis=-1, mode="clip")


def _first_generators(scan: PolicyScan, ranges: DrawRanges) -> tuple[Indices, Array]:
    """The stretches and drifts of the state's error and the constants: the variable of each, and its lengths."""
    constants = scan.carried.stop + np.arange(len(ranges.centre.constant))
    places = np.append(np.arange(scan.states.start, scan.states.stop), constants) - scan.carried.start
    stretch, drift = (np.concatenate([part.initial_state, part.constant]) for part in ranges[1:])
    lengths = np.concatenate([stretch, np.broadcast_to(drift, stretch.shape)])
    is_moved = lengths.any(axis=1)
    return np.tile(places, 2)[is_moved], lengths[is_moved]


def _feedback(problem: ControlProblem, policy: Policy) -> Feedback:
    """The policy's law on the first variables, which are the whole state."""
    gains = np.empty((policy.steps, 0, 0))
    offsets = np.empty((policy.steps, 0))
    if policy.gain is not None and policy.reference is not None:
        gains = step_gains(policy.gain, policy.steps)
        offsets = policy.inputs - np.einsum("kij,kj->ki", gains, policy.reference[: policy.steps])
        # A gain acts on the state and then the inputs in transit, which a scan carries in the other order.
        gains = np.roll(gains, problem.model.dead_time.size, axis=2)
    _, inputs, states = gains.shape
    return Feedback(
        law=LinearMap(states * np.arange(inputs + 1), np.tile(np.arange(states), inputs)),
        offsets=np.ascontiguousarray(offsets),
        gains=np.ascontiguousarray(gains).reshape(policy.steps, -1),
        lower=problem.input_lower[:inputs].copy(),
        upper=problem.input_upper[:inputs].copy(),
        chords=np.empty(PANEL),
    )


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
