"""Turns the episodes that have ended into simulations, with what their loops tell of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict

import numpy as np

from drmpc.adapters.dompc import DoMPCController
from drmpc.adapters.dompc.notes import NO_RECOVERY, caveats
from drmpc.assurance.holdout.dependence import recorded_dependence
from drmpc.modeling import ControlProblem
from drmpc.modeling.statement import Statement, statement
from drmpc.results.excess import excesses
from drmpc.results.simulation import Simulation
from drmpc.risk.statistics.blocks import LEAST_STEPS
from drmpc.studies import provenance
from drmpc.studies.checkpoint import Results
from drmpc.studies.comparability import cost_classes
from drmpc.studies.conditions import Conditions
from drmpc.studies.departures import departures
from drmpc.studies.handover import design_of
from drmpc.studies.loop import Loop
from drmpc.studies.premises import decided_rows, withheld_rows

_FEW_EPISODES = 10  # So few cannot bound a rate under 30%, however long they are.
FIT_AS_IT_IS = (
    "These episodes meet the fitted model as it is, whose mean and spread may be off the plant's. dr.audit with a "
    "confidence pays for that error."
)


def simulations_of(
    size: int, results: Results, loops: Mapping[str, Loop], conditions: Conditions
) -> dict[str, Simulation]:
    """Each controller's first `size` episodes."""
    log = conditions.log
    # Such episodes are worth seeing, though not certifying. A log keeps its order, and so its dependence.
    dependence = recorded_dependence(conditions.uncertainty) if log is None else ""
    is_fitted = log is None and conditions.uncertainty.fit_error is not None
    classes = cost_classes(loops)
    simulations = {}
    for name, episodes in results.episodes.items():
        loop = loops[name]
        records = episodes.first(size)
        in_sample = np.isin(np.arange(size), list(episodes.facts.in_sample))
        description = provenance.describe(name, loop, episodes.facts)
        if results.is_first_format:
            description["settings"].pop("space", None)  # Its sets sat on the margin.
        simulation = Simulation(
            **description,
            **records._asdict(),
            cost_class=classes[name],
            in_sample=in_sample if in_sample.any() else None,
            dependence=dependence,
            warnings=[FIT_AS_IT_IS] if is_fitted else [],
            withheld=withheld_rows(loop, records, episodes.facts),
            decided_rows=decided_rows(loop, records),
            late_rows=loop.plant.late_rows,
            is_long_run=_is_long_run(size, loop),
            log_times=None if log is None else log.times,
            timezone="" if log is None else log.timezone,
            **_written_out(loop),
            design_notes=_design_notes(loop),
            delays=_delays(loop.controller.problem),
            covers="" if results.is_first_format else episodes.facts.covers,
        )
        simulations[name] = simulation if log is not None else _explained(simulation, loop)
    return simulations


def _is_long_run(episodes: int, loop: Loop) -> bool:
    """Whether the episodes are few and long, and their blocks can stand for other episodes."""
    sampler = loop.sampler
    # Blocks do not show what another constant would do, and a repeated trajectory adds no new ones.
    repeats = bool(sampler.uncertainty.trajectories) and sampler.reuses_records
    has_blocks = not (sampler.uncertainty.constant or repeats)
    return has_blocks and episodes <= _FEW_EPISODES and sampler.steps >= LEAST_STEPS


class _WrittenOut(TypedDict):
    statement: Statement
    planned_statement: Statement | None
    has_function_plant: bool


def _written_out(loop: Loop) -> _WrittenOut:
    judged = statement(loop.plant.problem)
    planned = statement(loop.controller.problem)
    return {
        "statement": judged,
        "planned_statement": None if planned == judged else planned,
        "has_function_plant": loop.plant.is_function,
    }


def _design_notes(loop: Loop) -> list[str]:
    design = design_of(loop.controller)
    return [*caveats(design.design), NO_RECOVERY] if isinstance(design, DoMPCController) else []


def _delays(problem: ControlProblem) -> dict[str, int]:
    return dict(zip(problem.rows, (problem.lags + 1).tolist(), strict=True))


def _explained(simulation: Simulation, loop: Loop) -> Simulation:
    """With the causes of an excess over the certified risk. A stored study has no plant left to look for them."""
    rows = [excess.constraint for excess in excesses(simulation)]
    return replace(simulation, departures=departures(loop, simulation, rows)) if rows else simulation
