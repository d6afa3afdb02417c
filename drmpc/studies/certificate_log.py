"""Keeps the figures of the certificates in a closed loop. The certificates themselves are too large to keep."""

import numpy as np

from drmpc._shared.text import confidence_level
from drmpc._shared.types import Indices
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube.steering import Memory as TubeMemory
from drmpc.assurance.wrapping import unwrapped
from drmpc.control import BaseController, Plan
from drmpc.modeling.description import text
from drmpc.results.records import VERDICTS, PlanFacts, Records
from drmpc.risk.certificates import coverage
from drmpc.risk.certificates.certificate import Certificate


class CertificateLog:
    """The verdicts, risks and back-offs of the applied plans, in some `episodes` of `steps` steps.

    Attributes:
        facts: What the certificates were asked to show, unless the controller's settings say so already.
        needs_exact_state: Whether a certificate was a tube's own.
        lacks_state_error: Whether one was made without being told of an estimate's error.
    """

    def __init__(self, controller: BaseController, episodes: range, steps: int) -> None:
        count = len(episodes)
        self._has_first_episode = episodes.start == 0
        self._problem = controller.problem
        rows = len(self._problem.rows)
        self._verdicts = np.zeros((count, steps), np.int8)
        self._certified = np.full((count, steps, rows), np.nan)
        self._backoffs = np.full((count, steps, rows), np.nan)
        # Over each episode's plans: the sums of the risk, the observed share and the back-off, and their count
        self._sums = np.zeros((4, count, rows, self._problem.horizon))
        settings = controller.settings()
        self._states_ambiguity = "ambiguity" in settings
        self._states_risk = "max_risk" in settings
        self._certifies_anew = isinstance(unwrapped(controller), CertifiedMPC)
        self._first_step = 0
        self.facts = PlanFacts()
        self.needs_exact_state = False
        self.lacks_state_error = False

    def restart(self, step: int) -> None:
        """After a gap in a log, earlier plans say nothing of the steps from this one on."""
        self._first_step = step
        self._certified[:, step:] = np.nan

    def add(self, plan: Plan, episode: int, step: int, *, knows_error: bool) -> None:
        if plan.verdict in VERDICTS:
            self._verdicts[episode, step] = VERDICTS.index(plan.verdict)
        certificate = plan.certificate
        if certificate is None:
            return
        self.needs_exact_state |= isinstance(plan.memory, TubeMemory) and not self._certifies_anew
        self.lacks_state_error |= not knows_error
        if not self._states_ambiguity:
            self._note_requirement(certificate)
        if self._has_first_episode and episode == 0 and not self.facts.covers:
            self.facts = self.facts.merged(PlanFacts(covers=_fine_print(certificate)))
        problem = self._problem
        reaches = _reaches(certificate)
        for row, name in enumerate(problem.rows):
            if name not in certificate.risk:
                continue
            at = np.asarray(certificate.steps[name]) - problem.offsets[row]
            risk = certificate.risk[name]
            backoff = plan.backoff[name][at]
            covered = problem.enforced[row, at]
            figures = risk, certificate.empirical[name], backoff, covered
            self._sums[:, episode, row, at] += np.where(covered, figures, 0.0)
            if name not in reaches:
                continue
            lag = reaches[name] - problem.offsets[row]
            self._backoffs[episode, step, row] = plan.backoff[name][lag]
            # The first plan also speaks for the steps before the reach, which no input moves.
            for ahead, bound in zip(at.tolist(), risk.tolist(), strict=True):
                if ahead == lag or (step == self._first_step and ahead < lag):
                    self._bound(episode, step + ahead, row, bound)

    def _bound(self, episode: int, step: int, row: int, risk: float) -> None:
        if step < self._certified.shape[1]:
            self._certified[episode, step, row] = risk

    def _note_requirement(self, certificate: Certificate) -> None:
        asked = certificate.requirement
        draws = certificate.evidence.draws
        facts = PlanFacts(
            max_risk={} if self._states_risk else asked.allowed,
            ambiguities=frozenset([text(asked.ambiguity)]),
            spaces=frozenset([asked.space]),
            has_lasting_draws=draws is not None and bool(draws.lasting),
        )
        self.facts = self.facts.merged(facts)

    def added_to(self, records: Records) -> Records:
        *sums, plans = self._sums
        with np.errstate(invalid="ignore"):
            risk, observed, backoff = (total / plans for total in sums)
        return records._replace(
            verdicts=self._verdicts,
            certified=self._certified,
            backoffs=self._backoffs,
            horizon_risk=risk,
            horizon_observed=observed,
            horizon_backoff=backoff,
        )


def _reaches(certificate: Certificate) -> dict[str, int]:
    """By row, the step that its figure in `first_step` speaks of."""
    steps: Indices = np.concatenate(list(certificate.steps.values()))
    return dict(zip(certificate.first_step, steps[certificate.first].tolist(), strict=True))


def _fine_print(certificate: Certificate) -> str:
    """What its figures cover, with which confidence, and on which premises."""
    basis = "It is centred on the samples themselves, so their sampling error is not covered."
    if certificate.confidence is not None:
        basis = f"Each figure holds with {confidence_level(certificate.confidence)} confidence."
    return " ".join([_covers(certificate), basis, *certificate.premises])


def _covers(certificate: Certificate) -> str:
    """As `certificate.covers`, but of the figures in `first_step`: by the one that most draws reach."""
    if not certificate.first_step:
        return certificate.covers
    entries = certificate.listed[certificate.first]
    draws = certificate.evidence.draws
    place = 0 if draws is None else int(draws.per_entry[entries].argmax())
    name, step = list(_reaches(certificate).items())[place]
    return coverage.describe(certificate.requirement, certificate.entries, int(entries[place]), name, step)
