"""Replays any function of the state on sampled uncertainty."""

from drmpc._shared.types import Array
from drmpc.modeling.draws import Draws
from drmpc.modeling.policy import ControlLaw, FunctionPolicy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.rollout import Rollout


def close_loop(
    problem: ControlProblem,
    state: Array,
    first_input: Array,
    act: ControlLaw,
    draws: Draws,
    known: Array,
    last_input: Array,
    steps: int,
    in_transit: Array | None = None,
) -> Rollout:
    """The rollout of `first_input`, followed by the inputs that `act(x, step)` gives.

    `act` maps states (nx, n) to inputs (nu, n). The states of a lost sample are +inf.
    """
    policy = FunctionPolicy(first_input, act, steps)
    return Rollout(problem, state, policy, draws, known, last_input, in_transit=in_transit)
