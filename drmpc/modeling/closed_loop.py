"""Replays a policy with its feedback on sampled uncertainty."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.uncertainty import Draws


@dataclass(frozen=True)
class ClosedLoop:
    """A policy's run on each sample, in the shapes of `Rollout`."""

    margins: Array
    states: Array
    inputs: Array
    costs: Array


def close_loop(
    problem: ControlProblem,
    state: Array,
    first_input: Array,
    act: Callable[[Array, int], Array],
    draws: Draws,
    known: Array,
    last_input: Array,
    steps: int,
) -> ClosedLoop:
    """`act(x, step)` gives the inputs that follow `first_input`. A lost sample stays lost."""
    x, before = state[:, None] + draws.initial_state, last_input
    states, inputs, margins, costs = [x], [], [], np.zeros(draws.count)
    for step in range(steps):
        u = act(x, step) if step else np.tile(first_input[:, None], draws.count)
        p, p_next = draws.parameters(known[step], step), draws.parameters(known[step + 1], step)
        x_next = problem.model.step(x, u, p)
        margins.append(problem.margins(x, u, x_next, p, p_next, before))
        lost = ~np.isfinite(np.vstack([x, u, x_next])).all(axis=0)
        margins[-1][:, lost], x_next[:, lost] = np.inf, np.nan
        costs += problem.stage_cost(x, u, p, before)
        x, before = x_next, u
        states.append(x)
        inputs.append(u)
    costs += problem.terminal_cost(x, p_next)
    costs[~np.isfinite(costs)] = np.inf
    return ClosedLoop(np.stack(margins, axis=1), np.array(states), np.array(inputs), costs)
