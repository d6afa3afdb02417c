"""The steps at which a solve failed, or a plan was applied that was not certified to the allowed risk."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Mask
from drmpc.results.records import STATUSES, VERDICTS
from drmpc.results.simulation import Simulation

_STATUS_WORDS = {
    "infeasible": "no input meets the constraints",
    "out of budget": "time or iterations ran out",
    "failed": "the solver broke down",
    "recovery": "the controller gave a recovery",
}
_VERDICT_WORDS = {
    "exceeded": "its risk is too high",
    "floor": "the allowed risk is under the set's floor",
    "infeasible": "the back-off that it needs is not feasible",
    "no effect": "the controller does not follow the back-off",
    "out of rounds": "its back-offs did not settle",
    "out of time": "its time limit ran out",
    "expired": "the tube's run has outlasted its steps",
}


class Trouble(NamedTuple):
    """One kind of failed solve or of uncertified plan.

    Attributes:
        words: What happened.
        steps: Where, (episode, step).
    """

    words: str
    steps: Mask


def failed_solves(simulation: Simulation) -> list[Trouble]:
    """One for each way in which a solve failed."""
    kinds = [
        Trouble(f"failed solve: {words}", simulation.statuses == STATUSES.index(status))
        for status, words in _STATUS_WORDS.items()
    ]
    return [kind for kind in kinds if kind.steps.any()]


def uncertified_plans(simulation: Simulation) -> list[Trouble]:
    """One for each verdict under which a plan or a recovery was applied without meeting the allowed risk."""
    kinds = [
        Trouble(f"plan not certified: {words}", np.asarray(simulation.verdicts == VERDICTS.index(verdict)))
        for verdict, words in _VERDICT_WORDS.items()
    ]
    return [kind for kind in kinds if kind.steps.any()]
