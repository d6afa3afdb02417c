"""What a study says about how it was run, and what tells one study from another."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import as_controller
from drmpc.modeling import ControlProblem
from drmpc.studies.loop import Loop

_DIGESTED_STEPS = 50_000


def by_row(max_risk: Any, problem: ControlProblem) -> dict[str, float]:
    """The allowed risk of each row, from one number or a mapping by row or constraint."""
    if not isinstance(max_risk, Mapping):
        return dict.fromkeys(problem.rows, float(max_risk))
    return {row: float(risk) for row, risk in problem.by_row(max_risk).items() if risk}


def describe(name: str, loop: Loop) -> dict[str, Any]:
    """The fields of a `Simulation` that are known before it runs."""
    problem, judged, planned = loop.plant.problem, loop.plant.judged, loop.controller.problem
    rows = [problem.rows[row] for row in judged]
    bounds = np.column_stack([problem.input_lower, problem.input_upper]).tolist()
    settings = as_controller("controller", loop.controller).settings()
    if loop.sampler.sensor is not None and "ambiguity" in settings:
        source = "covariance" if loop.pilot is None else "trial episodes"
        settings["state_error"] = source if isinstance(loop.controller, CertifiedMPC) else "none"
    return {
        "name": name,
        "dt": problem.model.dt,
        "state_names": list(problem.model.states.labels),
        "input_names": list(problem.model.inputs.labels),
        "rows": rows,
        "tolerances": (problem.tolerances * problem.tolerance_given)[judged].tolist(),
        "limits": {row: list(problem.limits[row]) for row in rows if row in problem.limits},
        "input_bounds": [[end if np.isfinite(end) else None for end in pair] for pair in bounds],
        "settings": settings,
        "reuses_records": loop.sampler.reuses_records,
        "planned_rows": list(planned.rows),
        "planned_offsets": planned.offsets.tolist(),
    }


def _digest(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


def _problem_digest(problem: ControlProblem, steps: int) -> str:
    profiles = problem.parameters_at(0, min(steps, _DIGESTED_STEPS) + problem.horizon)
    return _digest(problem.penalties, problem.enforced, problem.input_lower, problem.input_upper, profiles)


def identity(loops: Mapping[str, Loop], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Studies that differ in any of these must not be mixed. The keys are shown to the user."""
    sampler = next(iter(loops.values())).sampler
    recorded = [data for table in sampler.uncertainty.tables.values() for data in table.values()]
    drawn = sampler.take(range(min(sampler.episodes, _DIGESTED_STEPS // sampler.steps + 1)))
    shared = ("design", "steps", "episodes", "seed", "plant", "measure", "estimator", "on_failure")
    return {key: settings[key] for key in shared if key in settings} | {
        "controllers": [describe(name, loop) for name, loop in loops.items()],
        "problems": [_problem_digest(loop.controller.problem, sampler.steps) for loop in loops.values()],
        "uncertainty or x0": _digest(sampler.starts, *recorded, *vars(drawn).values()),
    }
