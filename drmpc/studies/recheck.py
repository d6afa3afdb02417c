"""Whether stored episodes are what the present code gives. Python cannot be compared, so what it computes is."""

from collections.abc import Iterator
from time import process_time
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Mask
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.wrapping import unwrapped
from drmpc.control.scenario.mpc import ScenarioMPC
from drmpc.results.records import STATUSES, PlanFacts, Records
from drmpc.studies.handover import design_of
from drmpc.studies.loop import Loop

_ROUND_OFF = 1e-9  # What another machine may differ by, as a share of the largest value
_LOOP_GAIN = 10  # By how much a closed loop may magnify the error of one step
_BUDGET = 10.0  # CPU seconds for each controller. Slower functions would make resuming pointless.
_LONGEST_RUN = 1_024  # Episodes that are checked at once
_LOG_STEPS = 200  # Of a backtest. To run all of its one episode again would make resuming pointless.
_PATHS = ("states", "inputs", "margins", "stage_costs", "statuses", "estimates")
_CUT_SHORT = [STATUSES.index("feasible"), STATUSES.index("out of budget")]
_BY_STEP = (*_PATHS, "certified", "backoffs")


class Stored(NamedTuple):
    """The episodes of one controller in a folder.

    Attributes:
        records: Of all the study's episodes.
        done: Those that have ended.
        is_first_format: Whether format version 1 wrote any. It stepped the plant with the controller's integrator,
            and kept other figures of the certificates.
    """

    records: Records
    done: Mask
    is_first_format: bool

    def part(self, episodes: range) -> Records:
        arrays = self.records.arrays()
        return Records(**{key: values[episodes.start : episodes.stop] for key, values in arrays.items()})


def recheck(loop: Loop, stored: Stored) -> tuple[str | None, PlanFacts]:
    """How an episode now differs, if one does, and what the plans that were made for this told.

    A few episodes are run again. Then all are checked, as far as the budget goes: a plain policy is run again, and
    for a controller that plans, the plant, the costs and the constraints are evaluated on the stored steps.
    """
    facts = PlanFacts()
    until = None if loop.sampler.log is None else _LOG_STEPS
    is_repeatable = not _depends_on_clock(loop, stored)
    for episode in _telling(stored):
        episodes = range(episode, episode + 1)
        again, told = loop.run(episodes, until=until)
        facts = facts.merged(told)
        if not is_repeatable:
            break
        if until is None:
            difference = _rerun_difference(loop, stored, episodes, again)
        else:
            difference = _start_difference(stored, episodes, again, until)
        if difference:
            return difference, facts

    deadline = process_time() + _BUDGET
    for episodes in _runs(stored.done):
        difference = _difference(episodes, stored.part(episodes), _retraced(loop, stored, episodes))
        if difference is None and loop.is_plain_policy:
            difference = _rerun_difference(loop, stored, episodes, loop.run(episodes)[0])
        if difference or process_time() > deadline:
            return difference, facts
    return None, facts


def _depends_on_clock(loop: Loop, stored: Stored) -> bool:
    """Whether a time limit had a say in the stored plans, so that the same controller would now make others."""
    certified = unwrapped(loop.controller)
    if isinstance(certified, CertifiedMPC) and certified.time_limit is not None:
        return True
    design = design_of(loop.controller)
    has_limit = isinstance(design, ScenarioMPC) and design.time_limit is not None
    return has_limit and bool(np.isin(stored.records.statuses, _CUT_SHORT).any())


def _telling(stored: Stored) -> list[int]:
    """The first episode, the costliest, and the one with most failed solves."""
    done = np.flatnonzero(stored.done)
    costs = stored.records.stage_costs[done].sum(axis=1)
    failures = stored.records.statuses[done].sum(axis=1)
    return sorted({int(done[index]) for index in (0, costs.argmax(), failures.argmax())})


def _runs(done: Mask) -> Iterator[range]:
    """The episodes that are done, in consecutive runs that start short and double."""
    edges = np.flatnonzero(np.diff(done, prepend=False, append=False))
    length = 1
    for start, stop in edges.reshape(-1, 2).tolist():
        while start < stop:
            yield range(start, min(start + length, stop))
            start += length
            length = min(2 * length, _LONGEST_RUN)


class _Expected(NamedTuple):
    """Arrays of some episodes by name, and by how much of its largest value their state may differ."""

    arrays: dict[str, np.ndarray]
    state_slack: float


def _state_slack(loop: Loop, stored: Stored) -> float:
    is_coarse = stored.is_first_format and loop.plant.is_integrated
    return _LOOP_GAIN * loop.plant.model.accuracy if is_coarse else _ROUND_OFF


def _retraced(loop: Loop, stored: Stored, episodes: range) -> _Expected:
    """What the plant, the costs and the constraints make of the stored states and inputs."""
    part = stored.part(episodes)
    states, margins, costs = loop.retrace(episodes, part)
    margins = np.where(part.margins == 0, np.where(np.isfinite(margins), 0.0, margins), margins)  # Round-off
    arrays = {"states": states, "margins": margins, "stage_costs": costs}
    return _Expected(arrays, _state_slack(loop, stored))


def _rerun_difference(loop: Loop, stored: Stored, episodes: range, again: Records) -> str | None:
    part = stored.part(episodes)
    arrays = {key: values for key, values in again.arrays().items() if key != "times"}
    if stored.is_first_format and loop.plant.is_integrated:
        # Inputs and margins magnify the integration error. It must not have hidden a violation, though.
        problem = loop.plant.problem
        tolerances = problem.own_tolerances[loop.plant.judged]
        is_alike = (part.margins > tolerances) == (again.margins > tolerances)
        arrays = {"states": again.states, "margins": np.where(is_alike, part.margins, np.nan)}
    elif stored.is_first_format:
        arrays = {key: values for key, values in arrays.items() if key in _PATHS}
    return _difference(episodes, part, _Expected(arrays, _state_slack(loop, stored)))


def _start_difference(stored: Stored, episodes: range, again: Records, steps: int) -> str | None:
    """Of the first so many steps."""

    def start(records: Records) -> dict[str, np.ndarray]:
        return {key: values[:, :steps] for key, values in records.arrays().items() if key in _BY_STEP}

    return _difference(
        episodes, again._replace(**start(stored.part(episodes))), _Expected(start(again), _ROUND_OFF)
    )


def _difference(episodes: range, part: Records, expected: _Expected) -> str | None:
    stored = part.arrays()
    for key, values in expected.arrays.items():
        agrees = np.zeros(1, bool)
        if key in stored and stored[key].shape == values.shape:
            agrees = _agree(stored[key], values, expected.state_slack if key == "states" else _ROUND_OFF)
        if not agrees.all():
            return f"episode {episodes[int(agrees.argmin())]} now gives other {key.replace('_', ' ')}"
    return None


def _agree(stored: np.ndarray, again: np.ndarray, slack: float) -> Mask:
    """For each episode."""
    stored = stored.reshape(len(stored), -1)
    again = again.reshape(stored.shape)
    sizes = np.abs(again).max(axis=1, where=np.isfinite(again), initial=0, keepdims=True)
    return np.asarray(np.isclose(stored, again, rtol=0, atol=slack * sizes, equal_nan=True).all(axis=1))
