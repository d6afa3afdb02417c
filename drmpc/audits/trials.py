"""The episodes of an audit. Recorded rows are split between the controller, the audit and the validation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from drmpc._shared.checks import count
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.assurance.holdout.rows import split_rows
from drmpc.control import BaseController
from drmpc.control.planning_data import Ledger, PlanningData, UsedRows
from drmpc.modeling.recorded import STEP
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.certify import certify
from drmpc.risk.certificates.requirement import Requirement
from drmpc.studies.conditions import Conditions
from drmpc.studies.setup import assemble
from drmpc.studies.simulate import run_study
from drmpc.studies.study import Study

_LEAST_EPISODES = 2  # A confidence needs a spread.
_EPISODES = (1_000, 2_000, 5_000)  # With fewer, a skewed margin often has its floor above the allowed risk.
_FLOOR_SHARE = 0.75  # By default the floor takes up at most this share of the allowed risk.
_FAR = 100  # Standard deviations from a limit at which only the floor is left of the risk
_FRESH_SEED = 1_000_003  # Added to the seed for the validation, so that no neighbouring seed shares its draws


@dataclass(frozen=True, eq=False)
class Trials:
    """Two sets of episodes that share no draws and no recorded rows.

    Attributes:
        requirement: What they are judged by.
        audited: Those that judge the design, and on which back-offs are found.
        fresh: Those that validate the back-offs.
        workers: As in `simulate`.
        progress: As in `simulate`.
    """

    requirement: Requirement
    audited: Conditions
    fresh: Conditions
    workers: int | None
    progress: bool | None

    @property
    def audited_rows(self) -> PlanningData:
        """What back-offs that were found on the `audited` episodes rest on."""
        rows = self.audited.rows
        return (UsedRows(self.audited.uncertainty, rows),) if rows else ()

    def run(self, controllers: Mapping[str, BaseController], conditions: Conditions) -> Study:
        return run_study(controllers, conditions, workers=self.workers, progress=self.progress)

    def judge(self, simulation: Simulation) -> Certificate:
        asked = self.requirement
        allowed = {name: asked.allowed[name] for name in simulation.rows}
        return simulation.certify(asked.ambiguity, max_risk=allowed, confidence=asked.confidence)


def split_conditions(
    controller: BaseController,
    conditions: Conditions,
    requirement: Requirement,
    *,
    episodes: int | None,
    validate: bool,
) -> tuple[Conditions, Conditions]:
    """The conditions of the audited episodes, and of the fresh ones. Rows are kept for those if `validate`.

    Raises:
        ValueError: If the recorded rows are too few, or not independent.
    """
    check_independent(conditions.uncertainty)
    planning_data = _planning_data(controller, conditions)
    split = split_rows(conditions.uncertainty, planning_data, seed=conditions.seed, tuning=validate)
    rows = split.tuning if validate else split.certifying
    if episodes is None:
        covered = [len(kept) // (conditions.steps if kind == STEP else 1) for kind, kept in rows.items()]
        episodes = max(min([_enough_episodes(requirement), *covered]), _LEAST_EPISODES)
    audited = replace(conditions, rows=rows, episodes=count("episodes", episodes, least=_LEAST_EPISODES))
    return audited, replace(audited, rows=split.certifying, seed=conditions.seed + _FRESH_SEED)


def _planning_data(controller: BaseController, conditions: Conditions) -> PlanningData:
    """What the plans of one episode rest on. A wrapper or a policy cannot tell that beforehand.

    Should other episodes rest on further rows, `Simulation.certify` still leaves out those that meet them.
    """
    if not conditions.uncertainty.row_counts:
        return ()
    loop = assemble({"design": controller}, conditions)["design"]
    with Ledger() as ledger:
        loop.run(range(1))
    return ledger.data


def _enough_episodes(requirement: Requirement) -> int:
    """The fewest that would certify a design far from its limits, with room to spare."""
    allowed = min(requirement.allowed.values())
    rng = np.random.default_rng(0)
    for episodes in _EPISODES:
        margins = {"far": rng.standard_normal(episodes) - _FAR}
        certificate = certify(
            margins, requirement.ambiguity, max_risk=allowed, confidence=requirement.confidence
        )
        floor = certificate.risk["far"][0]
        if floor <= _FLOOR_SHARE * allowed:
            return episodes
    # Where even the most would not do, they are not worth their time.
    return _EPISODES[-1] if floor <= allowed else _EPISODES[0]
