"""Checks the premises under which the figures of single plans bound the steps of a closed loop.

They are those of Theorem 3 in docs/guarantees.md: what happens between a plan and its reach is independent of the
past, and the constraint that is judged is the one that was certified.
"""

from collections.abc import Iterable

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube import TubeMPC
from drmpc.assurance.wrapping import unwrapped
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.symbols import depends
from drmpc.modeling.samplers import is_normal
from drmpc.results import withheld
from drmpc.results.records import PlanFacts, Records
from drmpc.studies.loop import Loop
from drmpc.studies.plant import inputs_acting, inputs_before

_COMPARED_STEPS = 20_000  # A premise that holds on so many steps of a study is taken to hold on all.
_SAME_MARGIN = 1e-9  # Relative to the row's largest margin


def withheld_rows(loop: Loop, records: Records, facts: PlanFacts) -> dict[str, str]:
    """By judged row, why it gets no certified risk. Rows that get one are left out."""
    if records.certified is None and _own_uncertainty(loop) is None:
        return {}
    problem = loop.plant.problem
    lasting = _lasting_rows(loop, facts)
    unknown_error = _has_unknown_error(loop, records)
    is_approximate = loop.sensing.estimator is not None and not _is_linear_and_normal(loop)
    certified = _certified_rows(loop, records)
    unforeseen = _unforeseen_rows(loop)
    lacks_memory = loop.sampler.log is not None and len(loop.plant.seen) < loop.plant.model.nx
    reasons = {}
    for row in (problem.rows[index] for index in loop.plant.judged):
        if row not in certified:
            reasons[row] = withheld.OTHER_CONSTRAINT
        elif row in lasting:
            reasons[row] = withheld.LASTING_DRAW
        elif lacks_memory:
            reasons[row] = withheld.UNSEEN_MEMORY
        elif row in unforeseen:
            reasons[row] = withheld.LATE_FORECAST
        elif unknown_error:
            reasons[row] = withheld.STATE_ERROR
        elif is_approximate:
            reasons[row] = withheld.APPROXIMATE_FILTER
    return reasons


def _own_uncertainty(loop: Loop) -> Uncertainty | None:
    """What the certificates sample, unless a user's wrapper hides it."""
    controller = unwrapped(loop.controller)
    return controller.uncertainty if isinstance(controller, CertifiedMPC | TubeMPC) else None


def _lasting_rows(loop: Loop, facts: PlanFacts) -> set[str]:
    """The rows that a constant or a recorded trajectory reaches, in the plant or in the certificates."""
    plant = loop.plant
    truth = loop.sampler.uncertainty
    own = _own_uncertainty(loop)
    # A Python function and an estimator have no structure to read, so through them a draw may reach any row.
    is_opaque = plant.is_function or loop.sensing.estimator is not None
    is_hidden = own is None and facts.has_lasting_draws
    if (is_opaque and truth.lasting) or is_hidden or loop.sensing.estimates_constants:
        return set(plant.problem.rows)
    rows = reached_rows(plant.problem, truth.lasting)
    return rows if own is None else rows | reached_rows(loop.controller.problem, own.lasting)


def reached_rows(problem: ControlProblem, parameters: Iterable[str]) -> set[str]:
    """The rows that any of these parameters can move, at once or later."""
    moving = problem.model.parameters.mask(parameters)
    # An effect that arrives at all passes each state at most once on its way.
    reached = problem.influence.of_parameters(moving, problem.model.nx + 1, feedback=False).any(axis=1)
    return {problem.rows[row] for row in np.flatnonzero(reached)}


@symbolic
def _unforeseen_rows(loop: Loop) -> set[str]:
    """The rows that a parameter moves, by their reach, at a step for which the controller was not told its value."""
    problem = loop.controller.problem
    unforeseen = np.zeros(len(problem.rows), bool)
    for name, forecast in loop.forecasts.items():
        mask = problem.model.parameters.mask([name])
        reached = problem.influence.of_parameters(mask, problem.horizon, feedback=False).any(axis=1)
        symbols = problem.row_function.sx_in()
        margins = problem.row_function(*symbols)
        entries = symbols[2][problem.model.parameters[name]]
        reads = np.array([depends(margins[row], entries) for row in range(len(problem.rows))], bool)
        unforeseen |= (reached & (problem.lags > forecast.lead)) | (reads & (problem.reach > forecast.lead))
    return {problem.rows[row] for row in np.flatnonzero(unforeseen)}


def _has_unknown_error(loop: Loop, records: Records) -> bool:
    """Whether the state has an error, in the plant or in the certificates, that no covariance describes."""
    sensing = loop.sensing
    if sensing.sensor is None:
        own = _own_uncertainty(loop)
        return loop.has_state_error(records) or (own is not None and bool(own.initial_state))
    is_filtered = sensing.estimator is not None and sensing.pilot is None
    if is_filtered and not sensing.sensor.noise.trajectories:
        return False
    return loop.has_state_error(records)


def _is_linear_and_normal(loop: Loop) -> bool:
    """Whether a Kalman filter's covariance can be the law of its error, given all that it has seen."""
    truth = loop.sampler.uncertainty
    sensor = loop.sensing.sensor
    sources = [*truth.constant.values(), *truth.per_step.values(), *truth.initial_state.values()]
    is_unshifted = type(truth) is Uncertainty
    has_normal_noise = sensor is not None and sensor.is_normal and all(map(is_normal, sources))
    is_linear = not loop.plant.is_function and loop.plant.model.is_affine_in(
        [*truth.constant, *truth.per_step]
    )
    return is_unshifted and has_normal_noise and is_linear


def compared_episodes(episodes: int, steps: int) -> range:
    """The first of so many `episodes` of so many `steps`, on which premises are checked."""
    return range(min(episodes, _COMPARED_STEPS // steps + 1))


def _certified_rows(loop: Loop, records: Records) -> set[str]:
    """The judged rows that have the same margins, on the study's own steps, as the controller's rows of that name."""
    judge = loop.plant.problem
    planned = loop.controller.problem
    if judge is planned:
        return set(planned.rows)
    episodes = compared_episodes(len(records.states), loop.sampler.steps)
    x = records.states[: len(episodes)].T
    u = records.inputs[: len(episodes)].T
    drawn = loop.sampler.take(episodes)
    known, known_next = loop.sampler.known(judge, episodes)
    p = loop.sampler.parameters(drawn, known)
    p_next = loop.sampler.parameters(drawn, known_next)
    planned_known, planned_known_next = loop.sampler.known(planned, episodes)
    planned_p = with_draws(loop, planned_known, p)
    planned_p_next = with_draws(loop, planned_known_next, p_next)

    ends = loop.ends(x, u, p)
    seen = loop.plant.seen
    lived = np.asarray(np.isfinite(ends).all(axis=0))
    judged = _excesses(judge, x[:, :-1], u, ends, p, p_next, lived)
    certified = _excesses(planned, x[seen, :-1], u, ends[seen], planned_p, planned_p_next, lived)
    return {row for row in judged.keys() & certified.keys() if _are_same(judged[row], certified[row])}


def with_draws(loop: Loop, known: Array, true: Array) -> Array:
    """The controller's parameters, (np, step, n): those that it knows, with the `true` values of the drawn ones."""
    own = loop.controller.problem.model.parameters
    plants = loop.plant.model.parameters
    truth = loop.sampler.uncertainty
    values = known.copy()
    for name in (*truth.constant, *truth.per_step):
        if name in own and own.width(name) == plants.width(name):
            values[own[name]] = true[plants[name]]
    return values


def _excesses(
    problem: ControlProblem, x: Array, u: Array, x_next: Array, p: Array, p_next: Array, kept: Mask
) -> dict[str, Array]:
    """By row, the margins of the `kept` steps, less the user's own tolerance."""
    before = inputs_before(problem, u)
    margins = problem.margins(
        x[:, kept],
        u[:, kept],
        x_next[:, kept],
        p[:, kept],
        p_next[:, kept],
        before[:, kept],
        inputs_acting(problem, u)[:, kept],
    )
    return dict(zip(problem.rows, margins - problem.own_tolerances[:, None], strict=True))


def _are_same(first: Array, second: Array) -> bool:
    size = np.abs(first[np.isfinite(first)]).max(initial=0.0)
    return np.allclose(first, second, rtol=0, atol=_SAME_MARGIN * size)


def decided_rows(loop: Loop, records: Records) -> list[str]:
    """The judged rows whose margin the controller decides: no draw and no error comes between its input and them."""
    problem = loop.plant.problem
    if loop.has_state_error(records):
        return []
    truth = loop.sampler.uncertainty
    drawn = problem.model.parameters.mask([*truth.constant, *truth.per_step])
    disturbed = problem.influence.of_parameters(drawn, 1, feedback=False)[:, 0]
    if loop.plant.is_function:
        disturbed = disturbed | (problem.offsets == 1)
    decided = problem.controllable[:, 0] & ~disturbed
    return [problem.rows[row] for row in loop.plant.judged if decided[row]]
