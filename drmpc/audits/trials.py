"""The episodes of an audit. Recorded rows are split between the controller, the audit and the validation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from drmpc._shared.checks import count
from drmpc.assurance.certifying.fit_allowance import FitAllowance
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.assurance.holdout.rows import split_rows
from drmpc.audits import fitted
from drmpc.audits.evidence import is_refuted, is_undecided
from drmpc.audits.sizes import Sizes
from drmpc.control import BaseController
from drmpc.control.planning_data import Ledger, PlanningData, UsedRows
from drmpc.modeling.recorded import STEP
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.requirement import Requirement
from drmpc.studies.conditions import Conditions
from drmpc.studies.plant import Plant
from drmpc.studies.setup import assemble
from drmpc.studies.simulate import growing_study, run_study
from drmpc.studies.study import Study

_LEAST_EPISODES = 2  # A confidence needs a spread.
_FRESH_SEED = 1_000_003  # Added to the seed for the validation, so that no neighbouring seed shares its draws


class Judgement(NamedTuple):
    """Some episodes as they were drawn, and by controller their certificate."""

    study: Study
    certificates: dict[str, Certificate]


@dataclass(frozen=True, eq=False)
class Trials:
    """Two sets of episodes that share no draws and no recorded rows.

    Attributes:
        requirement: What they are judged by.
        audited: Those that judge the design, and on which back-offs are found.
        fresh: Those that validate the back-offs.
        sizes: At how many episodes the audit may stop. Both sets have the `ample` number.
        workers: As in `simulate`.
        progress: As in `simulate`.
    """

    requirement: Requirement
    audited: Conditions
    fresh: Conditions
    sizes: Sizes
    workers: int | None
    progress: bool | None

    @property
    def audited_rows(self) -> PlanningData:
        """What back-offs that were found on the `audited` episodes rest on."""
        rows = self.audited.rows
        return (UsedRows(self.audited.uncertainty, rows),) if rows else ()

    def run(self, controllers: Mapping[str, BaseController], conditions: Conditions) -> Study:
        return run_study(controllers, conditions, workers=self.workers, progress=self.progress)

    def judge(self, controllers: Mapping[str, BaseController], conditions: Conditions) -> Judgement:
        """Run the episodes of these `conditions`, and certify them."""
        return next(self._judgements(controllers, conditions, [conditions.episodes]))

    def _judgements(
        self, controllers: Mapping[str, BaseController], conditions: Conditions, sizes: Sequence[int]
    ) -> Iterator[Judgement]:
        """One at each of the rising numbers of episodes. With a confidence, they pay for the error of a fit."""

        def studies(met: Conditions) -> Iterator[Study]:
            return growing_study(controllers, met, sizes, workers=self.workers, progress=self.progress)

        error = conditions.uncertainty.fit_error
        if error is None or self.requirement.delta is None:
            for study in studies(conditions):
                yield Judgement(study, {name: self._certify(study[name]) for name in study})
            return

        allowance = FitAllowance(error, self.requirement.delta)
        plant = Plant(next(iter(controllers.values())).problem, conditions.problem, conditions.plant)
        growing = [
            [studies(replace(conditions, move=move)) for move in moves]
            for moves in fitted.moves_of(allowance, plant, conditions)
        ]
        for study in studies(conditions):
            moved = [[next(one) for one in of_name] for of_name in growing]
            certificates = {}
            for name in study:
                runs = [[one[name] for one in of_name] for of_name in moved]
                certificates[name] = self._certify(fitted.raised(study[name], runs, allowance.note))
            yield Judgement(study, certificates)

    def _certify(self, simulation: Simulation) -> Certificate:
        asked = self.requirement
        allowed = {name: asked.allowed[name] for name in simulation.rows}
        return simulation.certify(
            asked.ambiguity,
            max_risk=allowed,
            max_joint_risk=asked.max_joint_risk,
            confidence=asked.confidence,
        )

    def run_until_decided(self, design: BaseController) -> tuple[Study, Certificate]:
        """The audit's own episodes of the controller "design", and their certificate."""
        for study, certificates in self._judgements({"design": design}, self.audited, self.sizes.looks):
            simulation = study["design"]
            certificate = certificates["design"]
            if certificate.holds or simulation.failed.any() or is_refuted(certificate):
                break
            # Short of a refutation, the shape of the margins decides, and few episodes show it poorly.
            if simulation.episodes >= self.sizes.ample and not is_undecided(certificate):
                break
        return study, certificate


def split_conditions(
    controller: BaseController,
    conditions: Conditions,
    requirement: Requirement,
    *,
    episodes: int | None,
    validate: bool,
) -> tuple[Conditions, Conditions, Sizes]:
    """The `audited`, `fresh` and `sizes` of `Trials`. Rows are kept for the fresh episodes if `validate`.

    Raises:
        ValueError: If the recorded rows are too few, or not independent.
    """
    check_independent(conditions.uncertainty)
    planning_data = _planning_data(controller, conditions)
    split = split_rows(conditions.uncertainty, planning_data, seed=conditions.seed, tuning=validate)
    rows = split.tuning if validate else split.certifying
    if episodes is None:
        covered = [len(kept) // (conditions.steps if kind == STEP else 1) for kind, kept in rows.items()]
        most = max(min(covered, default=math.inf), _LEAST_EPISODES)
        sizes = Sizes.choose(requirement, conditions.steps, most)
    else:
        sizes = Sizes.fixed(count("episodes", episodes, least=_LEAST_EPISODES))
    audited = replace(conditions, rows=rows, episodes=sizes.ample)
    return audited, replace(audited, rows=split.certifying, seed=conditions.seed + _FRESH_SEED), sizes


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
