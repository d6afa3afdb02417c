"""Replays a policy with its feedback on sampled uncertainty."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from drmpc._checks import Array
from drmpc.control import Plan
from drmpc.modeling import Draws


@dataclass(frozen=True)
class ClosedLoop:
    """A policy's run on each sample, in the shapes of `Rollout`."""

    margins: Array
    states: Array
    inputs: Array
    costs: Array


def close_loop(plan: Plan, act: Callable[[Array, int], Array], draws: Draws, steps: int) -> ClosedLoop:
    """The first input is the plan's, and `act(x, step)` gives the later ones. A lost sample stays lost."""
    problem, known = plan.problem, plan.parameters
    x, before = plan.x[:, None] + draws.initial_state, plan.last_input
    states, inputs, margins, costs = [x], [], [], np.zeros(draws.count)
    for step in range(steps):
        u = act(x, step) if step else np.tile(plan.u[:, None], draws.count)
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
