"""`simulate`: controllers in closed loop, on common random numbers."""

import json
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

from drmpc._shared.checks import count, known_names, probability
from drmpc.control import Controller
from drmpc.io.files import Location, versions
from drmpc.modeling import ControlProblem, Uncertainty, description
from drmpc.results import storage
from drmpc.results.simulation import Simulation
from drmpc.studies import provenance
from drmpc.studies.actors import FailureRule
from drmpc.studies.checkpoint import Results
from drmpc.studies.loop import Loop
from drmpc.studies.setup import assemble, cost_classes, named_controllers
from drmpc.studies.study import Study
from drmpc.studies.workers import run_batches

MAX_STEPS = 10_000_000
_ATTEMPTS = 3  # How often workers may die without finishing a batch.


def simulate(
    controllers: Mapping[str, Controller] | Controller,
    uncertainty: Uncertainty | None = None,
    *,
    x0: Any,
    steps: int,
    episodes: int = 1,
    seed: int = 0,
    workers: int | None = None,
    plant: Any = None,
    problem: ControlProblem | None = None,
    measure: Mapping[str, Any] | None = None,
    estimator: Any = None,
    on_failure: FailureRule = "follow",
    max_risk: float | Mapping[str, float] | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    origin: Mapping[str, Any] | None = None,
) -> Study:
    """Run each controller for `episodes` episodes of `steps` steps. All meet the same draws of `uncertainty`.

    `x0` is the true first state, one for each episode, or a function `rng -> state`. `plant` is the true
    plant, a `Model` or a function `(x, u[, parameters]) -> next state`, and `problem` holds the costs and
    constraints to judge by; both default to each controller's own. `measure` maps states and outputs to their
    noise, and `estimator` turns those readings into the state that the controller is given.

    After a failed solve, `on_failure` may "follow" the last plan, "hold" the input, "stop" the episode, or be
    a function `(x, failed_plan) -> u`. `max_risk` is the violation rate that the verdict allows, by default
    that of the certified controllers.

    `workers` is joblib's `n_jobs`; the results do not depend on it. With `out`, episodes are written to that
    folder as they end, and the same call resumes. `progress` defaults to a bar on terminals and in notebooks.
    `origin` adds plain JSON values to `study.settings`, such as the "command" that the report should quote.
    """
    sizes: dict[str, Any] = {
        "steps": count("steps", steps, most=MAX_STEPS),
        "episodes": count("episodes", episodes),
        "seed": count("seed", seed, least=0),
    }
    if workers is not None and workers != -1:
        count("workers (or -1 for every core)", workers)
    if out is not None and storage.study_file(out) == Path(out):
        raise ValueError(f"out must be a folder, got {out}")
    parts = {"plant": plant, "measure": measure, "estimator": estimator, "on_failure": on_failure}
    loops = assemble(named_controllers(controllers), uncertainty, x0=x0, problem=problem, **parts, **sizes)
    settings: dict[str, Any] = sizes | {
        k: None if v is None else description.text(v) for k, v in parts.items()
    }
    settings |= {"x0": description.text(x0), "uncertainty": description.text(uncertainty or Uncertainty())}
    settings |= {"max_risk": _allowed(max_risk, loops), "versions": versions()}
    settings = json.loads(json.dumps({**(origin or {}), **settings}))
    settings["identity"] = provenance.identity(loops, settings)

    results = Results(loops, None if out is None else Path(out), settings["identity"])
    if out is not None:
        results.resume(overwrite)
    _finish(results, workers, progress)
    classes = cost_classes(loops)
    simulations = {}
    for name, loop in loops.items():
        fields: dict[str, Any] = {**provenance.describe(name, loop), **results.records[name]}
        simulations[name] = Simulation(**fields, cost_class=classes[name])
    study = Study(simulations, settings, loops)
    if out is not None and results.journal is not None and not results.was_finished:
        study.save(out, overwrite=overwrite)
        results.journal.remove()
    return study


def _allowed(max_risk: Any, loops: Mapping[str, Loop]) -> dict[str, float] | None:
    if max_risk is None:
        return None
    problems = [loop.plant.problem for loop in loops.values()]
    if isinstance(max_risk, Mapping):
        known_names("max_risk", max_risk, dict.fromkeys(name for p in problems for name in p.rows + p.groups))
        max_risk = {name: probability(f"max_risk[{name!r}]", risk) for name, risk in max_risk.items()}
    else:
        max_risk = probability("max_risk", max_risk)
    return {row: risk for problem in problems for row, risk in provenance.by_row(max_risk, problem).items()}


def _finish(results: Results, workers: int | None, progress: bool | None) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter if progress is None else progress
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not shown, transient=progress is None) as bar:
        total = sum(map(len, results.done.values()))
        task, attempts = bar.add_task("Episodes", total=total, completed=results.finished), 0
        while results.finished < total:
            try:
                for batch in run_batches(results.loops, results.done, workers):
                    results.add(batch.name, batch.first, batch.records)
                    bar.update(task, completed=results.finished)
                    attempts = 0
            except BrokenExecutor:  # A worker was killed. Its episodes are still missing, so they run again.
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise
