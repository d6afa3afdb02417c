"""Counts the independent draws that reach each margin.

A draw is one named quantity at one step. A constant, the error of a state and a recorded trajectory are one draw
each, however many steps they act on. An estimator's error is one draw as a whole, since its entries are correlated.
A set that has outliers at single steps of a trajectory, as `dr.shift` does, counts each of those steps.
"""

from collections.abc import Iterable

import numpy as np

from drmpc._shared.types import Indices, Mask
from drmpc.modeling import ControlProblem, Draws, Model, Uncertainty
from drmpc.modeling.expressions.layout import Layout
from drmpc.risk.certificates.margin_table import DrawCounts


def count_draws(
    problem: ControlProblem,
    uncertainty: Uncertainty,
    draws: Draws,
    *,
    feedback: bool,
    steps: int,
    estimated: tuple[str, ...] | None = None,
    whole_trajectories: bool = True,
) -> DrawCounts:
    """The draws behind the entries of a rollout.

    Args:
        problem: What is replayed.
        uncertainty: Names the quantities.
        draws: Samples of it. They may hold quantities that it does not name, which then count as one more.
        feedback: Whether the inputs after the first react to the state.
        steps: How many steps are replayed.
        estimated: As in `SampleSet`.
        whole_trajectories: Whether a recorded trajectory is one draw, and not one for each step.
    """
    model = problem.model
    influence = problem.influence
    parameters = np.arange(model.np)
    per_entry = np.zeros((len(problem.rows), steps), np.int64)
    in_all = 0

    def add_single(reached: Mask) -> None:
        nonlocal per_entry, in_all
        per_entry += reached
        in_all += int(reached.any())

    def reached_by_lasting(group: Mask) -> Mask:
        return np.logical_or.accumulate(influence.of_parameters(group, steps, feedback=feedback), axis=1)

    uncertain_states = np.asarray(draws.initial_state.any(axis=1))
    in_estimate = model.parameters.mask(estimated or ())
    if estimated is None:
        for states in _groups(model.states, uncertainty.initial_state, uncertain_states):
            add_single(influence.of_state(states, steps, feedback=feedback))
    else:
        add_single(
            influence.of_state(uncertain_states, steps, feedback=feedback) | reached_by_lasting(in_estimate)
        )

    once = tuple(dict.fromkeys((*uncertainty.lasting, *(estimated or ()))))
    trajectories = uncertainty.trajectories if whole_trajectories else ()
    single = dict.fromkeys((*uncertainty.constant, *trajectories, *(estimated or ())))
    for group in _groups(model.parameters, single, np.isin(parameters, draws.constant_index)):
        if not (group & in_estimate).any():
            add_single(reached_by_lasting(group))

    each_step = [name for name in uncertainty.per_step if name not in trajectories]
    drawn = np.isin(parameters, draws.per_step_index) & ~model.parameters.mask(trajectories)
    for group in _groups(model.parameters, each_step, drawn):
        lags = influence.of_parameters(group, steps, feedback=feedback)
        per_entry += np.cumsum(lags, axis=1)  # The entry at step j holds the draw of step j − lag.
        in_all += _steps_that_count(lags)
    joint = joint_names(model, uncertainty)
    if estimated is not None:
        joint = (*joint, "the estimate's error")
    return DrawCounts(per_entry.ravel(), in_all, once, joint)


def over_whole_steps(problem: ControlProblem, own: DrawCounts, longer: DrawCounts) -> DrawCounts:
    """The draws behind the largest margins within each step, given the counts of a rollout one step `longer`.

    A row that is read at a step's start also meets that step's draws before the next one starts.
    """
    at_instants = own.per_entry.reshape(len(problem.rows), -1)
    at_next = longer.per_entry.reshape(len(problem.rows), -1)[:, 1:]
    within = np.where(problem.offsets[:, None] == 0, np.maximum(at_instants, at_next), at_instants)
    return longer._replace(per_entry=within.ravel())


def _steps_that_count(lags: Mask) -> int:
    """A draw that comes less than its shortest lag before the end reaches no entry."""
    effective: Indices = np.flatnonzero(lags.any(axis=0))
    return lags.shape[1] - int(effective[0]) if len(effective) else 0


def _groups(layout: Layout, names: Iterable[str], drawn: Mask) -> list[Mask]:
    """The entries of each name, and then those that are `drawn` under no name."""
    names = list(names)
    unnamed = drawn & ~layout.mask(names)
    return [layout.mask([name]) for name in names] + ([unnamed] if unnamed.any() else [])


def joint_names(model: Model, uncertainty: Uncertainty) -> tuple[str, ...]:
    """The quantities whose entries need not be independent: vectors, and those that are recorded together."""
    recorded = [key.name for table in uncertainty.tables.values() if len(table) > 1 for key in table]
    vectors = [
        name for name in (*uncertainty.constant, *uncertainty.per_step) if model.parameters.width(name) > 1
    ]
    vectors += [name for name in uncertainty.initial_state if model.states.width(name) > 1]
    return tuple(dict.fromkeys(recorded + vectors))
