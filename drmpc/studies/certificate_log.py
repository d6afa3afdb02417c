"""Keeps the figures of the certificates in a closed loop. The certificates themselves are too large to keep."""

import numpy as np

from drmpc.control import BaseController, Plan
from drmpc.modeling.description import text
from drmpc.results.records import VERDICTS, PlanFacts, Records
from drmpc.risk.certificates.certificate import Certificate


class CertificateLog:
    """The verdicts, risks and back-offs of `count` episodes of `steps` steps.

    Attributes:
        facts: What the certificates were asked to show, unless the controller's settings say so already.
    """

    def __init__(self, controller: BaseController, count: int, steps: int) -> None:
        self._problem = controller.problem
        rows = len(self._problem.rows)
        self._verdicts = np.zeros((count, steps), np.int8)
        self._certified = np.full((count, steps, rows), np.nan)
        self._backoffs = np.full((count, steps, rows), np.nan)
        # Over each episode's plans: the sums of the risk, the observed share and the back-off, and their count
        self._sums = np.zeros((4, count, rows, self._problem.horizon))
        self._states_requirement = "max_risk" in controller.settings()
        self.facts = PlanFacts()

    def add(self, plan: Plan, episode: int, step: int) -> None:
        if plan.verdict in VERDICTS:
            self._verdicts[episode, step] = VERDICTS.index(plan.verdict)
        certificate = plan.certificate
        if certificate is None:
            return
        if not self._states_requirement:
            self._note_requirement(certificate)
        problem = self._problem
        for row, name in enumerate(problem.rows):
            if name not in certificate.risk:
                continue
            at = np.asarray(certificate.steps[name]) - problem.offsets[row]
            risk = certificate.risk[name]
            backoff = plan.backoff[name][at]
            covered = problem.enforced[row, at]
            figures = risk, certificate.empirical[name], backoff, covered
            self._sums[:, episode, row, at] += np.where(covered, figures, 0.0)
            if at[0] == 0 and covered[0]:
                self._certified[episode, step, row] = risk[0]
                self._backoffs[episode, step, row] = backoff[0]

    def _note_requirement(self, certificate: Certificate) -> None:
        asked = certificate.requirement
        facts = PlanFacts(max_risk=asked.allowed, ambiguities=frozenset([text(asked.ambiguity)]))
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
