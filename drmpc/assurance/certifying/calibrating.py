"""Draws a calibration, and proves its bounds."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.assurance.certifying.additive import DRAWS, MIXED
from drmpc.assurance.certifying.calibration import Calibration, Entries
from drmpc.assurance.certifying.certifier import Certifier, Observation
from drmpc.assurance.certifying.coverage import Coverage
from drmpc.assurance.certifying.draw_counts import count_draws
from drmpc.assurance.certifying.sample_sizes import calibration_size
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.control import Plan
from drmpc.modeling import Constraint, Policy
from drmpc.modeling.round_off import is_negligible
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.tail_bounds import (
    CountedTail,
    Tail,
    TailBounds,
    TailTask,
    WitnessedTail,
    has_tail_bounds,
)
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import DIVERGED
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.statistics.bounds import binomial_bound

_PROBES = 1_000  # Samples that show whether the reference plan has finite margins with a spread
_ANCHORS = 4  # One gives the offsets. The others show the round-off in them.
# Of every state and input in the reference plan. The second is for equations with a pole at 0.
_REFERENCE_LEVELS = (0.0, 1.0)
_RESOLUTION = 1e-5  # Of an entry's spread: the most that one rounding of its reference margin may be
_BAND_SAMPLES = 20_000
_BAND_VALUES = 2_000_000  # Of all entries together
# Parts of δ
_BESIDE_SAMPLES = 0.5  # The calibration's, where other entries may need fresh samples
_FIRST_STEPS = 0.5  # Of that, for the entries that the applied input decides
_SATURATION = 0.05  # And for the range of the feedback


class Subject(NamedTuple):
    """What is calibrated.

    Attributes:
        certifier: Whose plans it is for.
        replayer: Gives the margins: the same certifier, or that of `with_bounds_as_rows`.
        coverage: The entries of the certificates.
        flags: As from `margin_flags`, for the replayer's rows.
        gain: The fixed feedback, if the flags count on one.
        has_feedback: Whether the plans have any.
        column: Where recorded trajectories start.
        known: The known parameters of the reference plan, if the flags count on them. Else they are nominal.
        start: If it serves one step of a fitted problem, the added states there. The plant's own are NaN.
        fit_limits: The errors of a fit that the plans pay for, if any.
    """

    certifier: Certifier
    replayer: Certifier
    coverage: Coverage
    flags: Indices
    gain: Array | None
    has_feedback: bool
    column: int
    known: Array | None = None
    start: Array | None = None
    fit_limits: Array | None = None

    @property
    def key(self) -> tuple[object, ...]:
        """Subjects of one certifier that share it share their calibration."""
        arrays = (self.flags, self.gain, self.known, self.start, self.fit_limits)
        return (self.coverage, self.column, *[None if part is None else part.tobytes() for part in arrays])

    @property
    def holdout(self) -> Holdout:
        """Its samples. A calibration for one step takes no more of a long log than a certificate does."""
        return self.certifier.all_rows if self.start is None else self.certifier.holdout((), tuning=False)

    @property
    def rows(self) -> Indices:
        """The replayer's row for each of the certifier's."""
        return np.array([self.replayer.problem.rows.index(row) for row in self.certifier.problem.rows])


def can_calibrate(certifier: Certifier) -> bool:
    """Whether the settings allow it. An integrator's error, a support and a largest margin all move with the plan."""
    requirement = certifier.requirement
    return (
        certifier.samples is None
        and certifier.problem.model.integrator is None
        and all(box.whole for box in requirement.support.values())
        and requirement.max_joint_risk is None
        and has_tail_bounds(requirement)
    )


def with_bounds_as_rows(certifier: Certifier) -> Certifier:
    """For the same problem with inputs that never saturate. Their bounds are further rows."""
    problem = certifier.problem
    inputs = problem.model.inputs
    bounds = {
        f"saturation of {name}": Constraint(
            itemgetter(name), lower=problem.input_lower[place], upper=problem.input_upper[place]
        )
        for name, place in inputs.items()
        if np.isfinite([problem.input_lower[place], problem.input_upper[place]]).any()
    }
    unbounded = problem.replace(
        stage_cost=None, terminal_cost=None, input_bounds=None, constraints={**problem.constraints, **bounds}
    )
    requirement = replace(certifier.requirement, support=dict.fromkeys(unbounded.rows, Box()))
    return Certifier(
        unbounded, certifier.uncertainty, requirement, scope="plan", samples=None, seed=certifier.seed
    )


def calibrate(subject: Subject, ambiguity: AmbiguitySet) -> Calibration | None:
    """The calibration, or None if no entry would gain by it."""
    certifier = subject.certifier
    listed = subject.coverage.listed
    flags = subject.flags[subject.rows]
    certain = listed & (flags & (DRAWS | MIXED) == 0)
    uncertain = listed & ~certain & (flags & MIXED == 0)
    is_recorded = bool(certifier.uncertainty.row_counts)
    if not uncertain.any() or (is_recorded and (listed & ~certain & ~uncertain).any()):
        return None
    steps = listed.shape[1] if is_recorded else int(np.flatnonzero(uncertain.any(axis=0))[-1]) + 1
    size = calibration_size(subject.replayer.problem, certifier.uncertainty, certifier.requirement, steps)
    if size is None:
        return None

    batches = _batches(subject, steps, size)
    probe = next(batches)
    found = _reference(subject, probe)
    if found is None:
        return None
    reference, probed = found
    tables: Iterable[MarginTable] = [probed.entries]
    if not is_recorded:
        tables = (
            subject.replayer.observe_within(reference, batch, subject.fit_limits).entries for batch in batches
        )
        # An entry without spread is better off with the rules for round-off that samples get.
        spread = probed.entries.summary.spread.reshape(-1, steps)[subject.rows]
        uncertain[:, :steps] &= ~is_negligible(spread, certifier.problem.tolerances[:, None])
    # After the first step, only the uncertain entries are checked for a saturation before them.
    certain[:, steps if subject.replayer is certifier else 1 :] = False
    return _proven(subject, ambiguity, probed, tables, uncertain, certain) if uncertain.any() else None


def _proven(
    subject: Subject,
    ambiguity: AmbiguitySet,
    probed: Observation,
    tables: Iterable[MarginTable],
    uncertain: Mask,
    certain: Mask,
) -> Calibration:
    """From the reference plan's margins: `probed` gives the anchors, and `tables` the bounds."""
    certifier = subject.certifier
    listed = subject.coverage.listed
    rows = subject.rows
    probe = probed.rollout.draws
    steps = probe.steps
    own = _entries(uncertain, rows, steps)
    saturations = _saturations(subject, rows, steps)
    replayed = np.concatenate([own.replayed, saturations.replayed])
    samples = _gathered(tables, replayed)
    is_mixed = subject.flags[:, :steps].ravel()[saturations.replayed] & MIXED > 0
    reached = np.where(is_mixed, np.inf, [part.max() for part in samples[len(own.own) :]])

    may_sample = subject.replayer is not certifier or (listed & ~certain & ~uncertain).any()
    share = _BESIDE_SAMPLES if may_sample else 1.0
    tasks = _tasks(subject, own, share, len(saturations.replayed), len(samples[0]))
    tails = [
        _tail(probed.entries, ambiguity, *parts) for parts in zip(own.replayed, samples, tasks, strict=False)
    ]
    return Calibration(
        problem=subject.replayer.problem,
        anchors=probe.select(slice(_ANCHORS)),
        on_anchors=probed.rollout.margins.reshape(-1, probe.count)[:, :_ANCHORS].copy(),
        uncertain=own,
        tails=TailBounds(tails),
        mean=np.array([tail.ordered.mean(where=tail.ordered < DIVERGED) for tail in tails]),
        spread=np.array([tail.ordered.std(where=tail.ordered < DIVERGED) for tail in tails]),
        top=np.array([tail.ordered[-1] for tail in tails]),
        certain=_entries(certain, rows, steps),
        saturations=saturations,
        reached=reached,
        draws=count_draws(
            certifier.problem,
            certifier.uncertainty,
            probe,
            feedback=subject.has_feedback,
            steps=listed.shape[1],
            whole_trajectories=ambiguity.shift_sizes is None,
        ),
        share=share,
        rows=certifier.all_rows.certifying_data,
        probe=probe.select(slice(_PROBES)),
    )


def _batches(subject: Subject, steps: int, size: int) -> Iterator[SampleSet]:
    """All recorded rows; or else samples to probe with, and then `size` others in chunks."""
    holdout = subject.holdout
    if holdout.uncertainty.row_counts:
        yield holdout.certifying(subject.column, steps)
        return
    # A gain may follow from back-offs that another calibration set, so each has samples of its own.
    key = [] if subject.gain is None else [zlib.crc32(subject.gain.tobytes())]
    yield holdout.calibrating(steps, _PROBES, [*key, 0])
    chunk = subject.replayer.sizes.chunk * subject.replayer.problem.horizon // steps
    for number, start in enumerate(range(0, size, chunk), start=1):
        yield holdout.calibrating(steps, min(chunk, size - start), [*key, number])


def _reference(subject: Subject, probe: SampleSet) -> tuple[Plan, Observation] | None:
    """A plan that shows g. It is the same whichever is certified first, so that the cache changes no result."""
    problem = subject.replayer.problem
    model = problem.model
    known = np.tile(model.nominal, (problem.horizon + 1, 1)) if subject.known is None else subject.known
    for level in _REFERENCE_LEVELS:
        inputs = np.full((problem.horizon, model.nu), level)
        states = np.full((problem.horizon + 1, model.nx + model.dead_time.size), level)
        if subject.start is not None:
            np.copyto(states[0, : model.nx], subject.start, where=~np.isnan(subject.start))
        plan = Plan.create(
            problem, states[0, : model.nx], inputs, known=known, states=states, step=subject.column
        )
        plan = replace(plan, policy=Policy(inputs, subject.gain, states))
        observation = subject.replayer.observe_within(plan, probe, subject.fit_limits)
        if _shows_draws(subject, observation.rollout.margins):
            return plan, observation
    return None


def _shows_draws(subject: Subject, margins: Array) -> bool:
    """Whether a reference plan's `margins`, (row, step, sample), are small enough for f not to round g away."""
    if not np.isfinite(margins).all():
        return False
    is_calibrated = subject.flags[:, : margins.shape[1]] & (DRAWS | MIXED) == DRAWS
    rounding = np.spacing(np.abs(margins).max(axis=2))
    is_resolved = rounding <= _RESOLUTION * (margins - margins[:, :, :1]).std(axis=2)
    is_resolved |= is_negligible(rounding, subject.replayer.problem.tolerances[:, None])
    return bool(is_resolved[is_calibrated].all())


def _entries(chosen: Mask, rows: Indices, steps: int) -> Entries:
    row, step = np.nonzero(chosen)
    return Entries(np.flatnonzero(chosen), rows[row] * steps + step, step)


def _saturations(subject: Subject, rows: Indices, steps: int) -> Entries:
    """The first input has no feedback."""
    is_bound = np.ones((len(subject.flags), steps), bool)
    is_bound[rows] = False
    is_bound[:, 0] = False
    return _entries(is_bound, np.arange(len(is_bound)), steps)


def _gathered(tables: Iterable[MarginTable], entries: Indices) -> list[Array]:
    """The independent samples of each of the `entries`."""
    parts: list[list[Array]] = [[] for _ in entries]
    for table in tables:
        for own, entry in zip(parts, entries, strict=True):
            own.append(table.outcomes(entry))
    # Each entry's chunks are freed as they are joined.
    return [np.concatenate(parts.pop(0)) for _ in entries]


def _tasks(subject: Subject, entries: Entries, share: float, faces: int, size: int) -> list[TailTask]:
    """A plan may go wrong at whichever entry was unlucky, so the entries divide δ among them."""
    requirement = subject.certifier.requirement
    assert requirement.delta is not None
    delta = share * requirement.delta
    outside = 0.0
    if faces:
        # Each face of the samples' bounding box cuts off one of their statistically equivalent blocks.
        outside = float(binomial_bound(faces - 1, size, _SATURATION * delta))
        delta *= 1 - _SATURATION
    is_first = subject.coverage.first.ravel()[entries.own]
    weights = np.where(
        is_first, _FIRST_STEPS / max(is_first.sum(), 1), (1 - _FIRST_STEPS) / max((~is_first).sum(), 1)
    )
    kept = min(_BAND_SAMPLES, _BAND_VALUES // len(weights))
    rows = subject.certifier.problem.rows
    return [
        TailTask(
            requirement.allowed[rows[entry // subject.coverage.steps]],
            part * delta,
            kept,
            outside * (step > 0),
        )
        for entry, step, part in zip(entries.own, entries.steps, weights / weights.sum(), strict=True)
    ]


def _tail(table: MarginTable, ambiguity: AmbiguitySet, entry: int, samples: Array, task: TailTask) -> Tail:
    inflate = table.inflation(ambiguity, entry)
    return WitnessedTail(samples, ambiguity, task) if inflate is None else CountedTail(samples, inflate, task)
