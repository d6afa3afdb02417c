"""Where a closed loop violated more often than was certified, whether chance explains it, and what else does.

If step t violates (vₜ = 1) with a probability of at most pₜ given the past, then for any odds ρ > 1 the product

    W = Π ρ^vₜ / (1 + (ρ − 1) pₜ)

has a mean of at most 1, however the steps depend on each other. If an outcome takes d steps, that is true of each of
d interleaved products, and so by Hölder's inequality of W^(1/d). It is true of a mean over several ρ too. By Markov's
inequality that mean reaches 1/α with probability at most α.
"""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.text import confidence_level, percent
from drmpc._shared.types import Array, Mask
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData

# Of calling any excess of one controller more than chance, while its certificates are true
FALSE_ALARM = 0.05
# From a slight excess in many steps to one violation that was ruled out
_ODDS = 1 + np.geomspace(0.05, 1000, 12)


class Excess(NamedTuple):
    """More violations of one constraint than were certified, at the steps that had a certificate.

    Attributes:
        constraint: Its name.
        step: The one step that is meant, counted from 1. None stands for all.
        trials: How many steps of all episodes that is.
        violations: How many of them violate.
        certified: The sum of their certified risks.
        is_chance: Whether the excess is too small to tell from chance.
    """

    constraint: str
    step: int | None
    trials: int
    violations: int
    certified: float
    is_chance: bool

    def sentence(self) -> str:
        """The two rates, and whether they can be told apart."""
        rate = percent(self.violations / self.trials)
        noun = "steps" if self.step is None else "episodes"
        where = "" if self.step is None else f" at step {self.step}"
        fact = (
            f"“{self.constraint}” was violated{where} in {self.violations:,} of {self.trials:,} certified {noun} "
            f"({rate}), where {percent(self.certified / self.trials)} was certified"
        )
        if self.is_chance:
            return f"{fact}. They are too few to rule out chance."
        return f"{fact}. That is more than chance, so the certified risk does not hold for this plant."


def excesses(simulation: Simulation) -> list[Excess]:
    """One for each constraint that passed its certified risk overall, or beyond chance at one step."""
    found = (_excess(simulation, row) for row in simulation.rows)
    return [excess for excess in found if excess is not None]


def _excess(simulation: Simulation, constraint: str) -> Excess | None:
    episodes = simulation.held_out if simulation.has_evidence else slice(None)
    risks = simulation.certified_risk(constraint)[episodes]
    is_certified = risks < 1  # The others would hide an excess in a mean.
    violated = simulation.violated(constraint)[episodes] & is_certified
    if not violated.any():
        return None
    # Half of the false alarms go to the whole run, and half to its steps.
    false_alarm = (1 - simulation.at_each_look(1 - FALSE_ALARM)) / (2 * len(simulation.rows))
    delay = simulation.delays.get(constraint, 1)
    whole = _tested(constraint, None, violated[is_certified], risks[is_certified], delay, false_alarm)
    if whole.is_chance and len(risks) > 1:
        step = int((violated - np.where(is_certified, risks, 0.0)).sum(axis=0).argmax())
        kept = is_certified[:, step]
        shared = false_alarm / simulation.steps
        single = _tested(constraint, step + 1, violated[kept, step], risks[kept, step], 1, shared)
        if not single.is_chance:
            return single
    return whole if whole.violations > whole.certified else None


def _tested(
    constraint: str, step: int | None, violated: Mask, risks: Array, delay: int, false_alarm: float
) -> Excess:
    violations = int(violated.sum())
    certified = float(risks.sum())
    is_chance = True
    if violations > certified:
        logs = np.array([violations * math.log(odds) - np.log1p((odds - 1) * risks).sum() for odds in _ODDS])
        is_chance = bool(np.logaddexp.reduce(logs / delay) < math.log(len(_ODDS) / false_alarm))
    return Excess(constraint, step, len(risks), violations, certified, is_chance)


def is_contradicted(simulation: Simulation) -> bool:
    """Whether it passed its certified risk by more than chance, or passed it and is seen to break a premise."""
    return bool(simulation.departures) or any(not excess.is_chance for excess in excesses(simulation))


def explanation(study: StudyData, name: str) -> list[str]:
    """Sentences on the excesses of a controller that `is_contradicted`, and on their causes."""
    simulation = study[name]
    if not is_contradicted(simulation):
        return []
    shown = [excess.sentence() for excess in excesses(simulation)]
    if "backtest" in study.settings:
        return shown if name in study.settings["backtest"]["coverage"] else [*shown, _no_cause(simulation)]
    causes = simulation.departures or _by_settings(study, simulation)
    if simulation.reuses_records or simulation.dependence:
        causes = [
            *causes,
            "The episodes share or depend on recorded rows, so one accident in them can count often.",
        ]
    return shown + (causes or [_no_cause(simulation)])


def _by_settings(study: StudyData, simulation: Simulation) -> list[str]:
    """Differences that the settings show. They may or may not lie outside the set."""
    causes = []
    true = study.settings["uncertainty"]
    sampled = simulation.settings.get("uncertainty", true)
    if sampled != true:
        causes.append(
            f"The plant drew from “{true}”, and the certificates from “{sampled}”. Nothing shows that the set covers "
            "the difference."
        )
    if simulation.statement is None and study.settings["plant"]:
        causes.append("The study was given a plant of its own, which need not be the controller's model.")
    return causes


def _no_cause(simulation: Simulation) -> str:
    confidence = simulation.settings.get("confidence")
    if confidence is None:
        return (
            "The study shows no cause, but no confidence is on record, so sampling error may not be covered."
        )
    return (
        f"The study shows no cause. Each certificate holds with {confidence_level(confidence)} confidence, and "
        "plans that share their samples are all too low if those were unlucky."
    )
