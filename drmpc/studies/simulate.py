"""`simulate`: controllers in closed loop, on common random numbers."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from drmpc._shared.checks import count
from drmpc.control import BaseController, Controller
from drmpc.estimation.ekf import Estimator
from drmpc.io.files import Location, locked
from drmpc.modeling import ControlProblem, Model, Uncertainty
from drmpc.results import storage
from drmpc.results.journal import Journal
from drmpc.studies import provenance
from drmpc.studies.checkpoint import Results
from drmpc.studies.conditions import Conditions, FailureRule
from drmpc.studies.finishing import simulations_of
from drmpc.studies.forecasts import read_forecasts
from drmpc.studies.loop import Loop
from drmpc.studies.plant import PlantFunction
from drmpc.studies.setup import assemble, read_controllers
from drmpc.studies.starts import Starts
from drmpc.studies.study import Study
from drmpc.studies.workers import run_batches

_ATTEMPTS = 3  # How often workers may die without finishing a batch.


def simulate(
    controllers: Mapping[str, Controller] | Controller,
    uncertainty: Uncertainty | None = None,
    *,
    x0: Starts,
    steps: int,
    episodes: int = 1,
    seed: int = 0,
    workers: int | None = None,
    plant: Model | PlantFunction | None = None,
    problem: ControlProblem | None = None,
    forecasts: Mapping[str, ArrayLike] | None = None,
    measure: Mapping[str, object] | None = None,
    estimator: Estimator | None = None,
    on_failure: FailureRule = "recover",
    max_risk: float | Mapping[str, float] | None = None,
    max_joint_risk: float | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    origin: Mapping[str, object] | None = None,
) -> Study:
    """Run controllers in closed loop. All meet the same draws.

    An episode that meets a recorded row with which the controller planned is run and kept, but it counts in no
    interval and no certificate.

    Args:
        controllers: A mapping by name, or one controller, which is then named "controller".
        uncertainty: The true plant's. Constants are drawn once per episode, and the error of the state afresh
            at each step.
        x0: The true first state: one, an (episode, nx) array or pandas table, or a function `rng -> state`.
        steps: The length of each episode.
        episodes: Their number.
        seed: Fixes the draws.
        workers: joblib's `n_jobs`, with -1 for every core. The results do not depend on it.
        plant: The true plant, a `Model` or a function `(x, u[, parameters]) -> next state`. By default each
            controller's own model.
        problem: The costs and constraints to judge by. By default each controller's own.
        forecasts: By parameter, known values that differ by episode: (episode, step) or (episode, step, size). They
            replace its profile, for the plant and the controllers. Past their end they keep their last value.
        measure: Maps the measured states and outputs to their noise: a standard deviation, or any per-step source.
        estimator: Turns those readings into the state that the controller is given.
        on_failure: After a failed solve, "recover" with the plan that violates least, "follow" the last plan,
            "hold" the input or "stop" the episode; or a function `(x, failed_plan) -> u`. A controller that
            offers no recovery follows its last plan.
        max_risk: The violation rate that the verdict allows, for all constraints or by name. By default that
            of the certified controllers.
        max_joint_risk: The probability that the verdict allows of any violation in a whole episode. That of a
            controller is about one plan, and is not taken over.
        out: A folder to which episodes are written as they end. The same call resumes.
        overwrite: Whether another study in `out` may be replaced.
        progress: Whether to show a bar. By default it shows on terminals and in notebooks.
        origin: Plain JSON values to add to `study.settings`, such as the "command" that the report should quote.

    Raises:
        TypeError: If a controller cannot plan, or cannot be sent to a worker.
        ValueError: If the plant does not fit a controller, the controllers' models differ and no `plant` is
            given, the study is too large, or the state has an error that a tube or a wrapped `CertifiedMPC`
            cannot be told of.
        FileExistsError: If `out` holds another study.

    Example:
        >>> model = dr.Model.discrete(lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0})
        >>> problem = dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)})
        >>> bold = dr.from_policy(lambda x: 1.0, problem)
        >>> wary = dr.from_policy(lambda x: 0.5, problem)
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> study = dr.simulate({"bold": bold, "wary": wary}, noise, x0=[0], steps=5, episodes=100, max_risk=0.05)
        >>> [finding.outcome for finding in study.findings()]
        ['exceeds', 'within']
    """
    conditions = Conditions(
        uncertainty=Uncertainty() if uncertainty is None else uncertainty,
        x0=x0,
        steps=steps,
        episodes=episodes,
        seed=seed,
        plant=plant,
        problem=problem,
        measure=measure,
        estimator=estimator,
        on_failure=on_failure,
        max_risk=max_risk,
        max_joint_risk=max_joint_risk,
    )
    return run_study(
        read_controllers(controllers),
        replace(conditions, forecasts=read_forecasts(forecasts, conditions.episodes, conditions.steps)),
        workers=workers,
        progress=progress,
        folder=None if out is None else Path(out),
        overwrite=overwrite,
        origin=origin,
    )


def run_study(
    controllers: Mapping[str, BaseController],
    conditions: Conditions,
    *,
    workers: int | None,
    progress: bool | None,
    folder: Path | None = None,
    overwrite: bool = False,
    origin: Mapping[str, object] | None = None,
) -> Study:
    """`simulate`, on arguments that have been read."""
    if folder is not None and storage.study_file(folder) == folder:
        raise ValueError(f"out must be a folder, got {folder}")
    _check_workers(workers)
    loops = assemble(controllers, conditions)
    settings = provenance.study_settings(conditions, loops, origin or {})
    results = Results(loops, dict(settings["identity"]))
    only_loads = folder is not None and not overwrite and storage.study_file(folder).exists()
    with nullcontext() if folder is None or only_loads else locked(folder):
        was_finished = folder is not None and results.resume(folder, overwrite)
        if results.is_first_format:
            del settings["identity"][provenance.EQUATIONS]  # Those of the stored episodes are not known.
        _run_first(conditions.episodes, results, loops, workers, progress)
        simulations = simulations_of(conditions.episodes, results, loops, conditions)
        study = Study(simulations, settings, loops)
        if folder is not None and not was_finished:
            study.save(folder, overwrite=overwrite)
            Journal(folder).remove()
    return study


def growing_study(
    controllers: Mapping[str, BaseController],
    conditions: Conditions,
    sizes: Sequence[int],
    *,
    workers: int | None,
    progress: bool | None,
) -> Iterator[Study]:
    """One study as it stands at each of the rising `sizes`. Its figures hold at whichever the caller stops."""
    _check_workers(workers)
    conditions = replace(conditions, episodes=sizes[-1])
    loops = assemble(controllers, conditions)
    settings = provenance.study_settings(conditions, loops, {})
    results = Results(loops, dict(settings["identity"]))
    for size in sizes:
        _run_first(size, results, loops, workers, progress)
        simulations = simulations_of(size, results, loops, conditions)
        stopped = {name: replace(simulation, looks=len(sizes)) for name, simulation in simulations.items()}
        yield Study(stopped, settings | {"episodes": size}, loops)


def _check_workers(workers: int | None) -> None:
    if workers is not None and workers != -1:
        count("workers (or -1 for every core)", workers)


def _run_first(
    size: int, results: Results, loops: Mapping[str, Loop], workers: int | None, progress: bool | None
) -> None:
    """Run those of the first `size` episodes that are missing."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if progress is None else progress
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    total = size * len(loops)
    with Progress(*columns, console=console, disable=not shown, transient=progress is None) as bar:
        task = bar.add_task("Episodes", total=total, completed=results.finished)
        failed_attempts = 0
        while results.finished < total:
            done = {name: episodes.done[:size] for name, episodes in results.episodes.items()}
            try:
                for batch in run_batches(loops, done, workers):
                    results.add(batch)
                    bar.update(task, completed=results.finished)
                    failed_attempts = 0
            except BrokenExecutor:  # A worker was killed. Its episodes are still missing, so they run again.
                failed_attempts += 1
                if failed_attempts == _ATTEMPTS:
                    raise
