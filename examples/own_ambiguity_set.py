"""Two ambiguity sets of your own: one that stands for a built-in set, and one written from scratch."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

import drmpc as dr


@dataclass(frozen=True)
class Drift(dr.DelegatingSet):
    """Mass moves by `radius` percent of a standard deviation on average."""

    radius: float

    def stands_for(self):
        return dr.WassersteinBall(self.radius / 100, relative=True)


@dataclass(frozen=True)
class BoundedOdds(dr.RadiusBall):
    """No outcome is more than 1 + `radius` times as likely as at the centre."""

    def solve(self, samples, loss, support, slack=0.0):
        # The worst case gives the full factor to the largest losses, until the mass is used up.
        factor = 1 + self.radius
        losses = loss(samples.points)
        order = np.argsort(-losses)
        mass = np.minimum(factor * np.cumsum(samples.weights[order]), 1.0)
        weights = np.diff(mass, prepend=0.0)
        worst = dr.Samples(samples.points[order][weights > 0], weights[weights > 0])

        # Around any centre, P(violation) is at most the centre's mean of factor · loss.
        witness = None
        if isinstance(loss, dr.Violation):
            witness = dr.Witness(lambda points: factor * loss(points), price=0.0, ceiling=lambda: factor)
        return dr.Bracket(float(weights @ losses[order]), worst, self, witness)

    def clearance(self, spread, risk):
        return 0.01 * spread


model = dr.Model.linear(A=1, B=1, E=1)
problem = dr.ControlProblem(
    model,
    3,
    terminal_cost=lambda v: (v.x - 2) ** 2,
    stage_cost=lambda v: (v.x - 2) ** 2,
    state_bounds={"x": (None, 1)},
)
gusts = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
margins = np.random.default_rng(0).normal(-2.2, 1, 5000)

for ambiguity in (Drift(radius=1), BoundedOdds(radius=0.5)):
    print(dr.worst_case_probability(margins, ambiguity, confidence=0.95))
    certificate = dr.certify({"wall": margins}, ambiguity, max_risk=0.05)
    print(f"5% holds up to a radius of {certificate.largest_radius():.3g}.")
    safe = dr.CertifiedMPC(dr.ScenarioMPC(problem), gusts, ambiguity=ambiguity, max_risk=0.05, tighten=True)
    print("Back-offs:", safe.plan([0.0]).backoff["x_upper"].round(3), end="\n\n")
