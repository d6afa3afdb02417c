"""The work before a loop with a time limit: it runs and times what a step may need, so that no step is the first to."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Parameters
from drmpc.assurance.certifying.calibrator import Calibrator
from drmpc.assurance.certifying.certifier import Certifier, Hurry
from drmpc.assurance.certifying.pace import Level, Pace
from drmpc.assurance.certifying.sample_sizes import hurried_sizes
from drmpc.assurance.certifying.schedule import Schedule
from drmpc.assurance.tightening.quantile_rule import needed_shifts
from drmpc.assurance.tightening.rules import BackoffRule, QuantileBackoff
from drmpc.assurance.tightening.samples import StepSamples
from drmpc.assurance.tightening.step import as_planned
from drmpc.control import BaseController, Plan, SolverError, verdict
from drmpc.control.deadline import Due
from drmpc.risk.certificates.margin_table import ONLY_ENTRY, MarginTable
from drmpc.risk.certificates.sequential import Looks, can_stream, sequential_figures

_CAUTION = 2.0  # About that of a step. It has no say in the time.
_SEARCH_FACTOR = 1.3  # A precise search takes so many times as long as replaying its samples.
_FULL_SHARE = 0.5  # Of δ, for all the recorded rows. The smaller numbers of them divide the rest.
_FEW = 40  # Samples that reach every method of integration
_MADE_UP = 500
_MADE_UP_RISK = 0.1
_FAR = 1e3  # Times the size of the margins: a back-off that hardly any plan can keep
_FAILING_SECONDS = 10.0  # For such a solve and its recovery, compiling included


class Rehearsal(NamedTuple):
    """What the steps of a controller with a time limit start from.

    Attributes:
        plan: A plan or recovery that was made without the limit.
        pace: How long the parts of a step take.
    """

    plan: Plan
    pace: Pace


def rehearse(
    plan: Plan,
    controller: BaseController,
    parameters: Parameters | None,
    certifier: Certifier,
    calibrator: Calibrator,
    rule: BackoffRule | None,
    limit: float,
) -> Rehearsal:
    """Run and time the parts of a step.

    Args:
        plan: A certified first plan or recovery.
        controller: The wrapped one, which made it.
        parameters: Those that it was given.
        certifier: As it works without a limit.
        calibrator: Has that plan's calibration, if there is one.
        rule: The one that tightens, if any.
        limit: The seconds that a step may take.

    Raises:
        SolverError: If the plan has no inputs.
    """
    if not plan.solved:
        raise SolverError(
            f"a time limit is prepared with a plan, but there is none from {plan.x}: {plan.message}"
        )
    solve = _rehearse_solves(as_planned(plan), controller, parameters)
    levels = _rehearse_levels(plan, certifier, calibrator, rule, limit)
    floor = plan.verdict if plan.verdict == verdict.FLOOR else None
    return Rehearsal(plan, Pace(levels, solve, tightened=rule is not None, floor=floor))


def _rehearse_levels(
    plan: Plan, certifier: Certifier, calibrator: Calibrator, rule: BackoffRule | None, limit: float
) -> list[Level]:
    """The numbers of samples that might fit in the `limit`, the most first."""
    is_recorded = bool(certifier.uncertainty.row_counts)
    if is_recorded and certifier.rests_on_all_rows(plan.planning_data):
        return [Level(certifier, is_full=True, share=1.0)]
    _run_rare_code(plan, certifier)

    sizes = hurried_sizes(certifier.problem, certifier.uncertainty, certifier.sizes)
    is_divided = is_recorded and bool(sizes)
    levels: list[Level] = []
    for size in [*reversed(sizes), None]:
        share = 1.0
        if is_divided:
            share = _FULL_SHARE if size is None else (1 - _FULL_SHARE) / len(sizes)
        own = certifier if size is None else certifier.with_samples(size)
        levels.append(_timed_level(plan, own, calibrator, rule, size is None, share))
        # With recorded rows not even this may depend on how long they took.
        if levels[-1].table > limit and not is_recorded:
            break
    return levels[::-1]


def _rehearse_solves(plan: Plan, controller: BaseController, parameters: Parameters | None) -> float:
    """The seconds of a warm solve, once the controller has also been late, and has failed."""
    backoff = np.array(list(plan.backoff.values()))
    solve = partial(controller.plan, plan.x, parameters=parameters)
    with Due(time.perf_counter()):
        solve()
    with Due(time.perf_counter() + _FAILING_SECONDS):
        if not controller.takes_backoff:
            return _seconds(partial(solve, previous=plan))
        margins = backoff if plan.margins is None else plan.margins
        solve(backoff=backoff + _FAR * (1 + np.abs(margins).max(where=np.isfinite(margins), initial=0.0)))
    with Due(time.perf_counter() + _FAILING_SECONDS):
        return _seconds(
            partial(controller.replan, plan, plan.x, previous=None, parameters=parameters, backoff=backoff)
        )


def _timed_level(
    plan: Plan,
    certifier: Certifier,
    calibrator: Calibrator,
    rule: BackoffRule | None,
    is_full: bool,
    share: float,
) -> Level:
    """As if nothing were calibrated, since a later plan may not be."""
    sizes = certifier.sizes
    samples = StepSamples(Schedule(certifier), calibrator, rule or QuantileBackoff(), plan)
    holdout = certifier.holdout(plan.planning_data, tuning=False)
    if rule is not None:
        plan = as_planned(plan)
        holdout = samples.holdout(plan, certifier)
    without_looks = Hurry(serial=0, has_time=lambda seconds: False, may_sample=True)
    table = _seconds(partial(certifier.certify, plan, lambda _: holdout, hurry=without_looks))

    per_sample = 0.0
    if sizes.looks is not None:
        count = min(sizes.chunk, sizes.looks.sizes[0])
        per_sample = _seconds(partial(certifier.table, plan, holdout, (0, 0), 1, count)) / count
    if rule is None:
        return Level(certifier, is_full, share, table=table, per_sample=per_sample)

    backoff = np.array(list(plan.backoff.values()))
    adjustable = certifier.coverage(plan).adjustable.ravel()
    trial = partial(samples.by_rule, plan, backoff, adjustable, _CAUTION)
    _, memory = trial(None)
    search = 0.0
    if sizes.few is not None and isinstance(rule, QuantileBackoff):
        search = _SEARCH_FACTOR * _seconds(partial(samples.observe, plan, sizes.precise))
    return Level(certifier, is_full, share, _seconds(partial(trial, memory)), search, table, per_sample)


def _seconds(work: Callable[[], object]) -> float:
    """Of the processor, which other programs do not add to. A first run fills the caches."""
    work()
    began = time.thread_time()
    work()
    return max(time.thread_time() - began, time.get_clock_info("thread_time").resolution)


def _run_rare_code(plan: Plan, certifier: Certifier) -> None:
    """Load what only a plan near its limits needs, or one that is hard to integrate."""
    holdout = certifier.holdout(plan.planning_data, tuning=False)
    draws = holdout.certifying(plan.step, certifier.coverage(plan).steps, count=_FEW).draws
    if plan.replay is None and plan.problem.model.integrator is not None:
        for count in (1, _FEW):
            plan.rollout(draws.select(slice(count)), steps=draws.steps).stepped  # noqa: B018

    requirement = certifier.requirement
    if requirement.space == "state" or not can_stream(requirement):
        return
    rng = np.random.default_rng(0)
    ends = requirement.ends({certifier.problem.rows[0]: 1})

    def made_up(chunk: int, count: int) -> MarginTable:
        margins = np.clip(rng.normal(-2, 1, (1, count)), *ends[0])
        return MarginTable(margins, ends, np.ones(1, np.int64), np.zeros(1, bool))

    first = made_up(0, _MADE_UP)
    allowed = np.array([_MADE_UP_RISK])
    needed_shifts(first, np.ones(1, bool), requirement, allowed, _CAUTION, None)
    looks = Looks((_MADE_UP,), _MADE_UP, first_share=0.0)
    sequential_figures(first, made_up, requirement.ambiguity, ONLY_ENTRY, allowed, looks, _MADE_UP_RISK)
