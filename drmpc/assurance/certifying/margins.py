"""Replays a plan on samples and hands its margins to the risk layer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices, Mask
from drmpc.assurance.certifying.draw_counts import count_draws, over_whole_steps
from drmpc.assurance.certifying.fit_allowance import FitAllowance
from drmpc.assurance.certifying.shifted_margins import ShiftedMargins
from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.control import Plan
from drmpc.control.planning_data import PlanningData
from drmpc.modeling import ControlProblem, Draws, Uncertainty
from drmpc.modeling.peaks import peak_margins
from drmpc.modeling.round_off import is_negligible, is_round_off, round_off_tolerances
from drmpc.risk.certificates.margin_table import DrawCounts, MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.certificates.summary import Summary, statistics
from drmpc.risk.losses.samples import DIVERGED

INSTANTS = 10  # Inside each step, for the risk between the sampling instants
_KEPT = 64  # One for each length of rollout, which varies only where recorded trajectories end.


class _Limits(NamedTuple):
    """For each entry: the ends of its stated support, its row's tolerance, and the part of that for round-off."""

    ends: Array
    tolerances: Array
    round_off: Array

    @classmethod
    def of(cls, problem: ControlProblem, requirement: Requirement, steps: int) -> "_Limits":
        return cls(
            requirement.ends(dict.fromkeys(problem.rows, steps)),
            np.repeat(problem.tolerances, steps),
            np.repeat(round_off_tolerances(problem), steps),
        )


class MarginReader:
    """Turns the margins of rollouts into the entries of a certificate.

    Args:
        requirement: Gives the support of each margin, and where the ambiguity set sits.
        uncertainty: What is sampled.

    Attributes:
        set_aside: The recorded rows that have a say in the ambiguity set, and so must not certify.
        allowance: Pays for the error of a fit, if the uncertainty has one and the bounds have a confidence.
    """

    def __init__(self, requirement: Requirement, uncertainty: Uncertainty) -> None:
        self._requirement = requirement
        sizes = requirement.ambiguity.shift_sizes if requirement.space == "draws" else None
        hold_out = requirement.confidence is not None
        self._shifted = None if sizes is None else ShiftedMargins(sizes, uncertainty, hold_out=hold_out)
        self._needs_lowest = sizes is not None and sizes.needs_lowest
        self.set_aside: PlanningData = () if self._shifted is None else self._shifted.set_aside
        self.allowance = None
        if uncertainty.fit_error is not None and requirement.delta is not None:
            self.allowance = FitAllowance(uncertainty.fit_error, requirement.delta)
        self._counts: Cache[tuple[object, ...], DrawCounts] = Cache(_KEPT)
        self._limits: Cache[tuple[ControlProblem, int], _Limits] = Cache(_KEPT)

    def fit_limits(self, plan: Plan, steps: int) -> Array | None:
        """The errors of the fit that `plan` pays for over so many steps, if any."""
        return None if self.allowance is None else self.allowance.limits(plan, steps)

    def fit_rises(
        self,
        plan: Plan,
        samples: SampleSet,
        margins: Array,
        limits: Array | None,
        *,
        whole_steps: bool = False,
    ) -> Array | None:
        """What such `limits` add to the `margins`. The other arguments are as in `read`."""
        if self.allowance is None or limits is None:
            return None

        def replay(draws: Draws) -> Array:
            if self._shifted is not None:
                ranges, _ = self._shifted.read(
                    plan, replace(samples, draws=draws), INSTANTS if whole_steps else 0
                )
                return ranges.highest
            rollout = plan.rollout(draws, steps=draws.steps)
            return peak_margins(rollout, INSTANTS) if whole_steps else rollout.margins

        if self._shifted is not None:  # A shift may take a sample to where the error does more harm.
            margins = replay(samples.draws)
        return self.allowance.rises(limits, plan.problem.model, samples.draws, margins, replay)

    def read(
        self,
        plan: Plan,
        samples: SampleSet,
        margins: Array,
        errors: Array,
        *,
        rises: Array | None = None,
        whole_steps: bool = False,
        may_overwrite: bool = False,
    ) -> MarginTable:
        """One entry for each row and step of `margins`, (row, step, sample), which `plan` has on `samples`.

        The entries are upper bounds for the real plant: they include `errors`, as in `Rollout.errors`, and any
        `rises` from `fit_rises`. With `whole_steps` they are the largest within each step. For a set that moves the
        draws, they are each sample's largest over its shifts. With `may_overwrite` the table takes over the memory of
        `margins`, which spares as much time as a simple rollout takes.
        """
        problem = plan.problem
        steps = samples.draws.steps
        lowest = None
        if self._shifted is not None:
            ranges, shifted_errors = self._shifted.read(plan, samples, INSTANTS if whole_steps else 0)
            margins = np.maximum(margins, ranges.highest)
            errors = np.maximum(errors, shifted_errors)
            if self._needs_lowest:
                lowest = np.maximum(_by_entry(problem, ranges.lowest - errors), -DIVERGED)
        values = _by_entry(problem, margins if may_overwrite else margins.copy())
        draws = self.draw_counts(plan, samples, steps)
        if whole_steps:
            draws = over_whole_steps(problem, draws, self.draw_counts(plan, samples, steps + 1))
        if rises is not None:  # Where no draw reaches, a rise is only the integrator's noise.
            values += np.where(draws.per_entry[:, None] > 0, rises.reshape(values.shape), 0.0)
        limits = self._limits.get((problem, steps), lambda: _Limits.of(problem, self._requirement, steps))
        is_unreached = draws.per_entry == 0
        if errors.any():
            errors = np.ascontiguousarray(errors.reshape(len(values), -1))
            _add_errors(values, errors, is_unreached, limits.round_off)
        entries = MarginTable(
            values,
            ends=limits.ends.copy(),
            strides=np.concatenate([samples.strides] * len(problem.rows)),
            certain=is_unreached,
            draws=draws,
            on_draws=self._requirement.space == "draws",
            most_samples=samples.most,
            lowest=lowest,
        )
        touching = _reconcile(entries.summary, limits, entries.ends, entries.certain)
        if touching.any():
            _drop_round_off(entries, np.flatnonzero(touching), limits.round_off)
        return entries

    def draw_counts(self, plan: Plan, samples: SampleSet, steps: int) -> DrawCounts:
        """How many draws reach each margin of `plan` over so many steps."""
        draws = samples.draws
        has_gain = plan.policy is not None and plan.policy.gain is not None
        feedback = has_gain or plan.replay is not None
        uncertain_states = draws.initial_state.any(axis=1).tobytes()
        key = (
            plan.problem,
            steps,
            feedback,
            uncertain_states,
            draws.constant_index,
            draws.per_step_index,
            samples.estimated,
        )
        return self._counts.get(
            key,
            lambda: count_draws(
                plan.problem,
                samples.uncertainty,
                draws,
                feedback=feedback,
                steps=steps,
                estimated=samples.estimated,
                whole_trajectories=self._shifted is None,
            ),
        )


def _by_entry(problem: ControlProblem, margins: Array) -> Array:
    """(row, step, sample) `margins` as (entry, sample), less the tolerances that the user gave."""
    if problem.tolerance_given.any():
        margins = margins - problem.own_tolerances[:, None, None]
    return np.ascontiguousarray(margins).reshape(-1, margins.shape[2])


@jit
def _add_errors(values: Array, errors: Array, is_unreached: Mask, tolerances: Array) -> None:
    """Add their integration errors to `values`, (entry, sample). The `errors` may have one column for all samples.

    An entry that nothing uncertain reaches is one number, though each sample may be integrated differently. An
    error within the row's round-off tolerance is not added to it, or it would turn a risk of 0 into one of 1.
    """
    for entry in range(len(values)):
        margins = values[entry]
        if is_unreached[entry]:
            error = 0.0
            for sample in range(errors.shape[1]):
                error = max(error, errors[entry, sample])
            _, _, top, bottom, _, diverged = statistics(margins)
            if not diverged and top <= bottom + error:
                margins.fill(top if error <= tolerances[entry] else top + error)
                continue
        if errors.shape[1] == 1:
            error = errors[entry, 0]
            for sample in range(len(margins)):
                margins[sample] += error
        else:
            for sample in range(len(margins)):
                margins[sample] += errors[entry, sample]


@jit
def _reconcile(summary: Summary, limits: _Limits, ends: Array, certain: Mask) -> Mask:
    """Withdraw the `ends` and the `certain` marks that the samples refute. Returns whose top is round-off."""
    is_touching = np.empty(len(certain), np.bool_)
    for entry in range(len(certain)):
        top = summary.top[entry]
        spread = summary.spread[entry]
        has_diverged = summary.diverged[entry] > 0
        if summary.bottom[entry] < ends[entry, 0]:
            ends[entry, 0] = -np.inf
        if has_diverged or top > ends[entry, 1]:
            ends[entry, 1] = np.inf
        # A policy that draws its own random numbers, or a run that is lost in another row, moves them all the same.
        if has_diverged or not is_negligible(spread, limits.tolerances[entry]):
            certain[entry] = False
        is_touching[entry] = is_round_off(top, spread, limits.round_off[entry])
    return is_touching


def _drop_round_off(entries: MarginTable, touching: Indices, tolerances: Array) -> None:
    """Put 0 in place of the margins by which a solver ended a hair off an active limit, in the `touching` entries."""
    values = entries.values[touching]
    values[is_round_off(values, entries.summary.spread[touching, None], tolerances[touching, None])] = 0.0
    entries.overwrite(touching, values)
