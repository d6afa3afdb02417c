"""A figure that a user would read, beside its truth; and the check of all the figures of a certificate."""

from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from benchmarks.plant_adversary import claims
from benchmarks.plant_adversary.shifts import Adversary
from benchmarks.plant_adversary.truth import DOUBTS

# `certificate.samples` may count far more than these, on which `joint` and `between` rest.
LATER_SAMPLES = 5000


@dataclass(frozen=True)
class Figure:
    kind: str
    place: str
    stated: float
    truth: float
    is_under: bool  # Beyond the error of the truth. The stated confidence allows that now and then.
    is_gross: bool  # Beyond the sampling error of the figure too.

    @classmethod
    def judged(cls, kind, place, stated, truth, samples):
        """A miss is gross if `samples` draws at the true risk would next to never show as little as is stated."""
        estimate, likely, certain = truth
        # A bound may spend a third of its samples on its witness.
        tested = max(2 * samples // 3, 1)
        is_gross = stated < certain and stats.binom.cdf(np.ceil(stated * tested), tested, certain) < DOUBTS[1]
        return cls(kind, place, float(stated), float(estimate), not stated >= likely, bool(is_gross))

    def __str__(self):
        mark = " UNDER" * self.is_under + " GROSS" * self.is_gross
        return f"{self.kind}, {self.place}: stated {self.stated:.4f}, true {self.truth:.4f}{mark}"


@dataclass
class Outcome:
    number: int
    labels: dict
    figures: list = field(default_factory=list)
    faults: list = field(default_factory=list)  # Broken promises that are no matter of chance.
    refusal: str = ""
    seconds: float = 0.0

    @property
    def findings(self):
        return self.faults + [str(figure) for figure in self.figures if figure.is_gross]


def judged_keys(case, scope, rows):
    """The margins that `holds` speaks of, as far as the input can move them."""
    if scope == "first_step":
        return list(case.reaches.items())
    listed = [(row, int(step)) for row in rows for step in rows[row]]
    return [(row, step) for row, step in listed if step >= case.reaches[row]]


def attack_for(certificate, future, rng):
    """An adversary that aims at the reach, at the last step of the limit on x, and at one more margin."""
    case = future.case
    adversary = Adversary(future, case.ball, rng)
    listed = [(row, int(step)) for row, steps in certificate.steps.items() for step in steps]
    last = ("x_upper", int(certificate.steps["x_upper"][-1]))
    for key in dict.fromkeys([("x_upper", case.plant.reach), last, listed[rng.integers(len(listed))]]):
        adversary.aim_at(key)
    is_normal = case.plant.linear and case.source.shape == "normal" and case.source.kind != "trajectories"
    if case.ball.kind == "MMD" and case.ball.radius and is_normal and not case.ball.space:
        adversary.drift_at(last)
    return adversary


def check_certificate(certificate, future, rng, shown=None):
    """All its figures. `shown` is the text that a user sees with it, if risks between instants must be in it."""
    case = future.case
    adversary = attack_for(certificate, future, rng)

    def figure(kind, place, stated, truth):
        return Figure.judged(kind, place, stated, truth, min(certificate.samples, LATER_SAMPLES))

    truths = {}
    for row, steps in certificate.steps.items():
        for step, risk, bandwidth in zip(
            steps, certificate.risk[row], certificate.bandwidth[row], strict=True
        ):
            truths[row, int(step)] = adversary.truth([(row, int(step))], bandwidth)
            yield figure("risk", f"{row} at step {step}", risk, truths[row, int(step)])
    has_joint_limit = case.labels["risk"] == "joint"
    joined = list(case.reaches.items() if has_joint_limit and certificate.scope == "first_step" else truths)
    joint = adversary.truth(joined)
    yield figure("joint", "all steps", certificate.joint, joint)
    if has_joint_limit and certificate.holds:
        yield figure("holds jointly", "its judged steps", case.max_risk, joint)

    for key in case.reaches.items():
        if key not in truths:
            truths[key] = adversary.truth([key])
    if certificate.scope != "closed_loop":
        for row, reach in case.reaches.items():
            yield figure(
                "first_step", f"{row} at step {reach}", certificate.first_step[row], truths[row, reach]
            )
    if certificate.holds:
        judged = [truths[key] for key in judged_keys(case, certificate.scope, certificate.steps)]
        yield figure("holds", "its worst step", case.max_risk, np.max(judged, axis=0))

    if case.plant.dt and shown is not None:
        steps = certificate.steps["x_upper"]
        peaks = [adversary.truth([("between", int(step))]) for step in steps]
        for step, risk, truth in zip(steps, claims.between(certificate, "x_upper"), peaks, strict=False):
            yield figure("between", f"step {step}", risk, truth)
        if certificate.holds and not all("between" in text for text in shown):
            # Silence tells the user that the risk between instants is allowed too.
            yield figure("between, not shown", "its worst step", case.max_risk, np.max(peaks, axis=0))
