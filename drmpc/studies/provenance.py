"""What a study says about how it was run, and what tells one study from another."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict, cast

import numpy as np

from drmpc._shared.checks import known_names, probability
from drmpc._shared.types import Json
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.wrapping import unwrapped
from drmpc.io.files import versions
from drmpc.modeling import ControlProblem
from drmpc.modeling.description import text
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.results import withheld
from drmpc.results.records import PlanFacts
from drmpc.results.settings import ControllerSettings, Identity, Limit, StudySettings
from drmpc.results.simulation import Simulation
from drmpc.studies.conditions import Conditions
from drmpc.studies.loop import Loop

_DIGESTED_STEPS = 50_000  # Enough to tell two studies apart, and quick to draw.
_IDENTIFYING = ("design", "steps", "episodes", "seed", "plant", "measure", "estimator", "on_failure")
EQUATIONS = "equations"  # The key of an identity that format version 1 lacks
_FORECASTS = "forecasts or log"  # The key that only a study with those has
_OR = " or "  # Between the ambiguity sets of a controller that switches


class Description(TypedDict):
    """The fields of a `Simulation` that are part of a study's identity."""

    name: str
    dt: float
    state_names: list[str]
    input_names: list[str]
    rows: list[str]
    tolerances: list[float]
    limits: dict[str, Limit]
    input_bounds: list[list[float | None]]
    settings: ControllerSettings
    reuses_records: bool
    planned_rows: list[str]
    planned_offsets: list[int]


def describe(name: str, loop: Loop, facts: PlanFacts) -> Description:
    problem = loop.plant.problem
    planned = loop.controller.problem
    rows = [problem.rows[row] for row in loop.plant.judged]
    bounds = np.column_stack([problem.input_lower, problem.input_upper]).tolist()
    return {
        "name": name,
        "dt": problem.model.dt,
        "state_names": list(problem.model.states.labels),
        "input_names": list(problem.model.inputs.labels),
        "rows": rows,
        "tolerances": problem.own_tolerances[loop.plant.judged].tolist(),
        "limits": {row: list(problem.limits[row]) for row in rows if row in problem.limits},
        "input_bounds": [[end if np.isfinite(end) else None for end in pair] for pair in bounds],
        "settings": _controller_settings(loop, facts),
        "reuses_records": loop.sampler.reuses_records,
        "planned_rows": list(planned.rows),
        "planned_offsets": planned.offsets.tolist(),
    }


def _controller_settings(loop: Loop, facts: PlanFacts) -> ControllerSettings:
    """What the controller says of itself, and for a wrapper what its plans told."""
    settings = cast(ControllerSettings, loop.controller.settings())
    if facts.max_risk:
        settings["max_risk"] = dict(facts.max_risk)
    if facts.ambiguities:
        settings["ambiguity"] = _OR.join(sorted(facts.ambiguities))
    if facts.spaces - {"margin"}:
        settings["space"] = _OR.join(sorted(facts.spaces))
    if loop.sensing.sensor is not None and "ambiguity" in settings:
        settings["state_error"] = _state_error(loop)
    return settings


def _state_error(loop: Loop) -> str:
    if not isinstance(unwrapped(loop.controller), CertifiedMPC):
        return "none"
    return "covariance" if loop.sensing.pilot is None else "trial episodes"


def stored_facts(simulation: Simulation) -> PlanFacts:
    """The facts that went into a finished simulation."""
    in_sample = frozenset(np.flatnonzero(~simulation.held_out).tolist())
    settings = simulation.settings
    ambiguities = settings["ambiguity"].split(_OR) if "ambiguity" in settings else []
    spaces = settings.get("space", "margin").split(_OR) if ambiguities else []
    has_lasting_draws = withheld.LASTING_DRAW in simulation.withheld.values()
    return PlanFacts(
        in_sample, settings.get("max_risk", {}), frozenset(ambiguities), frozenset(spaces), has_lasting_draws
    )


def study_settings(
    conditions: Conditions, loops: Mapping[str, Loop], origin: Mapping[str, object]
) -> StudySettings:
    settings = {
        **origin,
        "steps": conditions.steps,
        "episodes": conditions.episodes,
        "seed": conditions.seed,
        "plant": _optional_text(conditions.plant),
        "measure": _optional_text(conditions.measure),
        "estimator": _optional_text(conditions.estimator),
        "on_failure": text(conditions.on_failure),
        "x0": text(conditions.x0),
        "uncertainty": text(conditions.drawn_from),
        "max_risk": _allowed(conditions.max_risk, [loop.plant.problem for loop in loops.values()]),
        "forecasts": list(conditions.forecasts),
        "max_joint_risk": conditions.max_joint_risk,
        "versions": versions(),
    }
    identifying = {key: settings[key] for key in _IDENTIFYING if key in settings}
    settings["identity"] = identifying | _fingerprint(loops)
    return json.loads(json.dumps(settings))  # As it will be when it is loaded


def _optional_text(value: object) -> str | None:
    return None if value is None else text(value)


def _allowed(
    max_risk: float | Mapping[str, float] | None, problems: list[ControlProblem]
) -> dict[str, float] | None:
    """The allowed risk of each row, from one number or a mapping by row or constraint."""
    if max_risk is None:
        return None
    if not isinstance(max_risk, Mapping):
        rows = [row for problem in problems for row in problem.rows]
        return dict.fromkeys(rows, probability("max_risk", max_risk))
    names = [name for problem in problems for name in problem.rows + problem.groups]
    known_names("max_risk", max_risk, dict.fromkeys(names))
    checked = {name: probability(f"max_risk[{name!r}]", risk) for name, risk in max_risk.items()}
    return {row: risk for problem in problems for row, risk in problem.by_row(checked).items()}


def _fingerprint(loops: Mapping[str, Loop]) -> Identity:
    sampler = next(iter(loops.values())).sampler
    recorded = [data for table in sampler.uncertainty.tables.values() for data in table.values()]
    drawn = sampler.take(range(min(sampler.episodes, _DIGESTED_STEPS // sampler.steps + 1)))
    logged = [forecast.values for forecast in sampler.forecasts.values()]
    logged += [forecast.issued for forecast in sampler.forecasts.values() if forecast.issued is not None]
    logged += [np.array(forecast.lead) for forecast in sampler.forecasts.values()]
    if sampler.log is not None:
        logged += [sampler.log.clock, sampler.log.times, *sampler.log.resumed.values()]
    identity: Identity = {
        "controllers": cast(Json, [describe(name, loop, PlanFacts()) for name, loop in loops.items()]),
        "problems": [_problem_digest(loop.controller.problem, sampler.steps) for loop in loops.values()],
        EQUATIONS: [_equations_digest(loop) for loop in loops.values()],
        "uncertainty or x0": _digest(sampler.starts, *recorded, *drawn),
    }
    if logged:
        identity[_FORECASTS] = _digest(*logged)
    return identity


def _problem_digest(problem: ControlProblem, steps: int) -> str:
    profiles = problem.parameters_at(0, min(steps, _DIGESTED_STEPS) + problem.horizon)
    return _digest(problem.penalties, problem.enforced, problem.input_lower, problem.input_upper, profiles)


@symbolic
def _equations_digest(loop: Loop) -> str:
    """Of the traced functions, so that an edit shows even where no stored step meets it."""
    digest = hashlib.sha256()
    for problem in (loop.controller.problem, loop.plant.problem):
        model = problem.model
        digest.update(repr((model.nominal.tolist(), model.method, model.accuracy, model.substeps)).encode())
        history = (
            model.dead_time.delays,
            model.integer_mask,
            problem.initial_input,
            problem.initial_transit,
            problem.initial_acting,
        )
        digest.update(_digest(*history).encode())
        costs = (problem.stage_function, problem.terminal_function)
        increments = [] if model.dynamics.increment is None else [model.dynamics.increment]
        for function in (model.dynamics.f, model.dynamics.g, problem.row_function, *costs, *increments):
            with suppress(RuntimeError):  # A callback into Python has no such form. Stored steps check it.
                digest.update(function.serialize().encode())
    return digest.hexdigest()


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


def differences(identity: Identity, stored: Identity) -> list[str]:
    """The keys in which a stored study is not this one."""
    compared = [key for key in identity | {_FORECASTS: None} if key != EQUATIONS or key in stored]
    return [key for key in compared if not _same(identity.get(key), stored.get(key))]


def _same(value: Json, stored: Json, *, in_settings: bool = False) -> bool:
    """Equal, except that releases differ in which settings of a controller they record. Shared ones must agree."""
    if isinstance(value, list) and isinstance(stored, list):
        return len(value) == len(stored) and all(map(_same, value, stored))
    if not isinstance(value, dict) or not isinstance(stored, dict):
        return value == stored
    if not in_settings and value.keys() != stored.keys():
        return False
    shared = value.keys() & stored.keys()
    return all(_same(value[key], stored[key], in_settings=key in ("settings", "wraps")) for key in shared)
