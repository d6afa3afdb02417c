"""What the episodes of a fitted problem pay for the error of the fit.

As the samples of a plan are, each episode is run again with the innovations moved to the limits of that error. The
controller is not told, and plans anew at each step, so an error that its feedback rejects costs little.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drmpc.assurance.certifying.fit_allowance import FitAllowance, Move
from drmpc.results.simulation import Simulation
from drmpc.studies.conditions import Conditions
from drmpc.studies.plant import Plant
from drmpc.studies.starts import first_states

_STARTS = 20  # The errors are the largest from so many first states.


def moves_of(allowance: FitAllowance, plant: Plant, conditions: Conditions) -> list[list[Move]]:
    """For each disturbance, the ways in which the fit may be off over the steps of an episode."""
    starts = first_states(conditions.x0, plant.model.states, _STARTS, np.random.default_rng(conditions.seed))
    known = plant.problem.parameters_at(0, conditions.steps)[: conditions.steps]
    limits = [allowance.limits_along(plant.model, start, known) for start in np.unique(starts.T, axis=0)]
    return allowance.moves(np.max(limits, axis=0))


def raised(simulation: Simulation, moved: Sequence[Sequence[Simulation]], note: str) -> Simulation:
    """The episodes with the margins that they are judged by.

    Args:
        simulation: Under the innovations as they were measured.
        moved: For each disturbance, the same episodes under each of its moves.
        note: What a certificate says of the raised margins.
    """
    margins = simulation.margins
    highest = np.array([np.max([margins, *(run.margins for run in runs)], axis=0) for runs in moved])
    largest = highest.max(axis=0)
    with np.errstate(invalid="ignore"):  # A lost episode has infinite margins, which stay so.
        summed = np.fmax(highest[0] + (highest[1:] - margins).sum(axis=0), largest)
    # The rises of several disturbances add, unless the controller decides the margin and stops it at the limit.
    is_decided = np.isin(simulation.rows, simulation.decided_rows)
    return replace(simulation, margins=np.where(is_decided, largest, summed), warnings=[note])
