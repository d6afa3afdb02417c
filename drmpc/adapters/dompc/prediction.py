"""What a design predicts of its margins, and how far that is from an accurate rollout."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.solution import NlpSolution
from drmpc.control import Plan
from drmpc.modeling import Uncertainty


class Transitions(NamedTuple):
    """The arguments of `problem.margins` for each step of each path, (entry, step × leaf)."""

    x: Array
    u: Array
    x_next: Array
    p: Array
    p_next: Array
    last_input: Array


def transitions(design: DesignReader, solution: NlpSolution, known: Array) -> Transitions:
    """`known` has the (H + 1, np) parameters. Each path has its own values of do-mpc's p."""
    nlp = design.nlp
    states, inputs, path_p = nlp.paths(solution)
    p = np.repeat(known[:-1, None], nlp.leaves, axis=1)
    p_next = np.repeat(known[1:, None], nlp.leaves, axis=1)
    p[..., design.p] = path_p
    p_next[..., design.p] = path_p
    first_before = np.broadcast_to(solution.given[nlp.before], inputs[:1].shape)
    before = np.concatenate([first_before, inputs[:-1]])
    by_step_and_leaf = (states[:-1], inputs, states[1:], p, p_next, before)
    count = nlp.horizon * nlp.leaves
    return Transitions(*(values.reshape(count, values.shape[2]).T for values in by_step_and_leaf))


def predicted_margins(design: DesignReader, predicted: Transitions) -> Array:
    """The margins along each path, (row, step, leaf)."""
    return design.problem.margins(*predicted).reshape(*design.problem.enforced.shape, design.nlp.leaves)


def accurate_margins(plan: Plan, steps: int) -> Array:
    """The margins of a rollout with no uncertainty, (row, step)."""
    nominal = Uncertainty().draw(plan.problem.model, 1, steps, 0)
    return plan.rollout(nominal, steps=steps).margins[..., 0]


def discretisation_error(design: DesignReader, plan: Plan) -> Array:
    """The accurate margins less the predicted ones, (row, step), over the steps that the plan's scope covers."""
    solution = plan.warm_start
    if not isinstance(solution, NlpSolution):
        raise ValueError("plan must be a solved plan of a do-mpc design")
    steps = 1 if plan.scope == "first_step" else design.problem.horizon
    first_path = predicted_margins(design, transitions(design, solution, plan.parameters))[:, :steps, 0]
    return np.where(design.problem.enforced[:, :steps], accurate_margins(plan, steps) - first_path, 0.0)
