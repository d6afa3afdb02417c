"""Counts how often CertifiedMPC's figures are under the truth, through planning, tightening and certifying.

The plant is linear and its noise normal, so each margin of a plan is normal with a known mean and spread.
"""

import argparse
from collections import Counter
from functools import cache

import numpy as np
from scipy import interpolate, optimize, special, stats

import drmpc as dr
from benchmarks.adversary.sets import Cloud, Distribution, Mmd, Term
from benchmarks.plants import header, line

DECAY = 0.9
NOISE = 0.1
WALL = 1.0
HORIZON = 5
MAX_RISK = 0.05
SPREADS = NOISE * np.sqrt(np.cumsum(DECAY ** (2 * np.arange(HORIZON))))
MMD = 0.005
WASSERSTEIN = 0.0005
KL = 0.002
VARIATION = 0.01

SOURCES = {
    "SciPy, 2,000 draws": lambda rng: stats.norm(0, NOISE),
    "1,500 rows per scenario": lambda rng: rng.normal(0, NOISE, (1500, HORIZON)),
    "6,000 rows per step": lambda rng: rng.normal(0, NOISE, 6000),
}


def kl_truth(room, spread, bandwidth):
    """Each truth is the worst P(margin > 0) for a normal margin that has `room` standard deviations."""
    p = max(special.ndtr(-room), 1e-300)
    return optimize.brentq(lambda q: special.rel_entr([q, 1 - q], [p, 1 - p]).sum() - KL, p, 1)


def variation_truth(room, spread, bandwidth):
    return special.ndtr(-room) + VARIATION


def wasserstein_truth(room, spread, bandwidth):
    """All mass between a cut and the limit is moved onto the limit."""

    def cost(cut):
        densities = np.exp(-np.square([cut, room]) / 2) / np.sqrt(2 * np.pi)
        return spread * (room * (special.ndtr(room) - special.ndtr(cut)) - densities[0] + densities[1])

    return special.ndtr(-optimize.brentq(lambda cut: cost(cut) - WASSERSTEIN, -10, room))


def mmd_truth(room, spread, bandwidth):
    return float(np.exp(mmd_table()(room, bandwidth / spread)[0, 0]))


@cache
def mmd_table():
    """The logarithm of the adversary's worst case around a standard normal, by room and bandwidth."""

    def worst(room, bandwidth):
        cells = room + 0.02 * (np.arange(-600, 200) + 0.5)
        centre = Distribution(cells[:, None], special.softmax(-(cells**2) / 2))
        pool = room + 1e-9 + np.arange(-110, 30)[:, None] / 12
        cloud = Cloud(1e3 * np.arange(1.0, 100_001)[:, None], 1.0)
        ball = Mmd(MMD, (Term(1.0, "gaussian", bandwidth),))
        found = ball.best(centre, pool, lambda x: 1.0 * (x[:, 0] > room), cloud)
        return found.weights @ (found.points[:, 0] > room)

    rooms = [*np.arange(0, 4, 0.25), 4, 5, 6]
    widths = np.linspace(0.4, 1.0, 5)
    return interpolate.RectBivariateSpline(
        rooms, widths, np.log([[worst(r, w) for w in widths] for r in rooms])
    )


SETS = {
    "MMD": (dr.MMDBall(MMD), mmd_truth),
    "Wasserstein": (dr.WassersteinBall(WASSERSTEIN), wasserstein_truth),
    "KL": (dr.KLBall(KL), kl_truth),
    "total variation": (dr.TotalVariationBall(VARIATION), variation_truth),
}


@cache
def problem():
    """The cost pulls the state through the wall, so the constraint is active at every step."""
    model = dr.Model.discrete(
        lambda v: {"x": DECAY * v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0}
    )
    return dr.ControlProblem(
        model,
        horizon=HORIZON,
        stage_cost=lambda v: (v.x - 2) ** 2 + 1e-3 * v.u**2,
        terminal_cost=lambda v: (v.x - 2) ** 2,
        constraints={"wall": lambda v: v.x <= WALL},
    )


def true_risks(plan, truth):
    x = plan.x[0]
    risks = []
    for u, spread, bandwidth in zip(
        plan.inputs[:, 0], SPREADS, plan.certificate.bandwidth["wall"], strict=True
    ):
        x = DECAY * x + u
        risks.append(truth((WALL - x) / spread, spread, bandwidth))
    return np.array(risks)


def count(source, name, repeats, steps, *, scenarios=10, **options):
    """Each repeat has new data and seeds. One `Uncertainty` goes to both the controller and the certifier."""
    (ambiguity, truth), tally = SETS[name], Counter()
    for seed in range(repeats):
        rng = np.random.default_rng([11, seed, list(SETS).index(name)])
        noise = SOURCES[source](rng)
        period = 1 if np.ndim(noise) == 2 else None  # Each row is one horizon, from any step on.
        uncertainty = dr.Uncertainty(per_step={"w": noise}, period=period)
        shared_seed = int(rng.integers(2**31))
        mpc = dr.ScenarioMPC(problem(), uncertainty, scenarios=scenarios, seed=shared_seed)
        safe = dr.CertifiedMPC(
            mpc,
            uncertainty,
            ambiguity=ambiguity,
            space="margin",
            max_risk=MAX_RISK,
            samples=2000,
            seed=shared_seed,
            **options,
        )
        x = 0.0
        plan = None
        for _ in range(steps):
            plan = safe.plan([x], previous=plan)
            risks = true_risks(plan, truth)
            tally.update(
                plans=1,
                under=int((plan.certificate.risk["wall"] < risks).sum()),
                false=int(plan.certificate.holds and risks.max() > MAX_RISK),
                met=int(plan.verdict == "met"),
                safe=int(risks.max() <= MAX_RISK),
                risk=risks.mean(),
            )
            x = DECAY * x + plan.u[0] + rng.normal(0, NOISE)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--steps", type=int, default=2, help="of the closed loop in each repeat")
    arguments = parser.parse_args()
    everything = [(source, name) for source in SOURCES for name in SETS]
    studies = {
        "Tightened, 10 scenarios": (everything, {"tighten": True}),
        "Not tightened, 60 scenarios": (everything, {"scenarios": 60}),
        "Not tightened, 60 scenarios, confidence=None": (
            everything[:4],
            {"scenarios": 60, "confidence": None},
        ),
    }
    for title, (rows, options) in studies.items():
        print(f"\n{title}\n")
        header(
            "source",
            "set",
            "entries under the truth",
            "false `holds`",
            '"met"',
            "truly safe",
            "mean true risk",
        )
        for source, name in rows:
            tally = count(source, name, arguments.repeats, arguments.steps, **options)
            shares = [tally["under"] / HORIZON, *(tally[key] for key in ("false", "met", "safe", "risk"))]
            line(source, name, *(f"{share / tally['plans']:.1%}" for share in shares))


if __name__ == "__main__":
    main()
