"""Back-off beyond what the set needs, with default samples: python -m benchmarks.assurance.slack [part ...]

The parts are additive, recorded, nonlinear, coverage and time. Back-offs are in standard deviations of the margin.
"""

import importlib
import sys

import numpy as np
from scipy import optimize, special, stats

import drmpc as dr
from benchmarks.plants import KINDS, closed_loop, header, line, timed

RISK = 0.05
NOISES = {"normal": stats.norm(), "Student 3": stats.t(3), "exponential": stats.expon(-1)}
SETS = {
    "radius 0": dr.KLBall(0),
    "MMD 0.01": dr.MMDBall(0.01),
    "KL 0.01": dr.KLBall(0.01),
    "total variation 0.002": dr.TotalVariationBall(0.002),
}
GRID = (np.arange(5_000) + 0.5) / 5_000  # Quantiles at these stand for a distribution.
WALK = dr.Model.linear(A=1, B=1, E=1)


def walk(noise, ambiguity, horizon, seed=0):
    """x⁺ = x + u + w, pulled against a wall at 0. Its plans stand exactly their back-off under the wall."""
    problem = dr.ControlProblem(
        WALK,
        horizon,
        stage_cost=lambda v: (v.x - 1) ** 2,
        terminal_cost=lambda v: (v.x - 1) ** 2,
        constraints={"wall": lambda v: v.x <= 0},
    )
    uncertainty = dr.Uncertainty(per_step={"w": noise})
    return dr.CertifiedMPC(
        dr.ScenarioMPC(problem), uncertainty, ambiguity=ambiguity, max_risk=RISK, tighten=True, seed=seed
    )


def needed(margins, ambiguity, draws):
    """The set's worst quantile around the distribution for which the many `margins` stand."""
    if isinstance(ambiguity, dr.MMDBall):
        return dr.worst_case_quantile(np.quantile(margins, GRID), ambiguity, risk=RISK).upper
    if isinstance(ambiguity, dr.TotalVariationBall):
        return np.quantile(margins, 1 - (RISK - 1 + (1 - ambiguity.radius) ** draws))

    def excess(share):
        return (
            special.rel_entr(RISK, share) + special.rel_entr(1 - RISK, 1 - share) - draws * ambiguity.radius
        )

    return np.quantile(margins, 1 - optimize.brentq(excess, 1e-12, RISK))


def additive(seeds=5, horizon=5):
    header(
        "noise",
        "set",
        "needed at one step",
        "above it: mean",
        "most",
        f"at {horizon} steps: mean",
        "most",
        "plans under it",
    )
    for noise_name, noise in NOISES.items():
        sums = noise.rvs((horizon, 4_000_000), random_state=0).cumsum(axis=0)
        sums.sort(axis=1)
        spreads = noise.std() * np.sqrt(np.arange(1, horizon + 1))
        for set_name, ambiguity in SETS.items():
            least = np.array([needed(sums[step], ambiguity, step + 1) for step in range(horizon)])
            cells = []
            under = 0
            for steps in (1, horizon):
                plans = [walk(noise, ambiguity, steps, seed).plan([-1.0]) for seed in range(seeds)]
                assert all(plan.verdict == "met" for plan in plans)
                above = np.array([plan.backoff["wall"] - least[:steps] for plan in plans]) / spreads[:steps]
                cells += [f"{above.mean():.3f}", f"{above.max():.3f}"]
                under += (above < 0).any(axis=1).sum()
            line(noise_name, set_name, f"{least[0] / spreads[0]:.2f}", *cells, f"{under} of {2 * seeds}")


def recorded(records=200):
    header(
        "rows",
        "horizon",
        "median back-off at step 1",
        "with samples=5000",
        "met",
        "records with a figure under the truth",
    )
    for horizon in (1, 3):
        first = []
        split = []
        too_low = []
        met = []
        for seed in range(records):
            safe = walk(np.random.default_rng(seed).normal(size=500), dr.KLBall(0), horizon, seed)
            plan = safe.plan([-1.0])
            backoff = plan.backoff["wall"] / np.sqrt(np.arange(1, horizon + 1))
            first.append(backoff[0])
            met.append(plan.verdict == "met")
            too_low.append((plan.certificate.risk["wall"] < stats.norm.sf(backoff)).any())
            split.append(safe.replace(samples=5000).plan([-1.0]).backoff["wall"][0])
        line(
            500,
            horizon,
            f"{np.median(first):.2f}",
            f"{np.median(split):.2f}",
            f"{sum(met)} of {records}",
            f"{sum(too_low)} of {records}",
        )


def binding_slacks(safe, plan, seed):
    """For each entry that its back-off holds, by how much its worst quantile on many new samples is under 0."""
    problem = plan.problem
    margins = plan.rollout(safe.uncertainty.draw(problem.model, 200_000, problem.horizon, seed)).margins
    spreads = margins.std(axis=2)
    backoff = problem.backoff_array(plan.backoff)
    for row, step in np.argwhere((backoff > 0) & (plan.margins + backoff > -0.01 * spreads) & (spreads > 0)):
        name = problem.rows[row]
        draws = plan.certificate.draws[name][plan.certificate.steps[name] == step + problem.offsets[row]][0]
        yield -needed(margins[row, step], safe.ambiguity, draws) / spreads[row, step]


def nonlinear(seeds=3, steps=8):
    header("plant", "set", "plans met", "binding entries", "above what is needed: mean", "least", "most")
    for plant in KINDS["nonlinear"]:
        module = importlib.import_module(f"models.{plant}")
        for set_name in ("radius 0", "MMD 0.01"):
            slacks = []
            met = []
            for seed in range(seeds):
                safe = certified(module, SETS[set_name], seed)
                plans = [plan for plan, _ in closed_loop(module, safe, steps, seed)]
                met += [plan.verdict == "met" for plan in plans]
                if met[-1]:
                    slacks += binding_slacks(safe, plans[-1], seed)
            figures = [f"{summary(slacks):.2f}" if slacks else "" for summary in (np.mean, min, max)]
            line(plant, set_name, f"{sum(met)} of {len(met)}", len(slacks), *figures)


def certified(module, ambiguity, seed=0, **options):
    mpc = dr.ScenarioMPC(module.problem())
    return dr.CertifiedMPC(
        mpc, module.uncertainty(), ambiguity=ambiguity, max_risk=RISK, tighten=True, seed=seed, **options
    )


def coverage(trials=300):
    """Plans whose true risk is just too high must hardly ever hold."""
    header("samples", "true risk", "certificates that hold", "figures under the truth")
    level = stats.norm.isf(1.002 * RISK)
    noise = dr.Uncertainty(per_step={"w": stats.norm()})
    for name, disturbance in {"calibrated": lambda v: v.w, "sequential": lambda v: v.u * v.w}.items():
        model = dr.Model.discrete(
            lambda v, moved=disturbance: {"x": v.x + moved(v)},
            states=["x"],
            inputs=["u"],
            parameters={"w": 0.0},
        )
        problem = dr.ControlProblem(model, 1, constraints={"wall": lambda v: v.x <= 0})
        safe = dr.CertifiedMPC(dr.ScenarioMPC(problem), noise, ambiguity=dr.KLBall(0), max_risk=RISK)
        plan = dr.Plan.create(problem, [-level], [1.0])
        certificates = [safe.replace(seed=seed).certify(plan) for seed in range(trials)]
        held = sum(certificate.holds for certificate in certificates)
        under = sum(certificate.risk["wall"][0] < stats.norm.sf(level) for certificate in certificates)
        line(name, f"{stats.norm.sf(level):.2%}", f"{held} of {trials}", f"{under} of {trials}")


def time(steps=60):
    """The plain and the certified step take turns.

    Fixed samples have a loop of their own. Between the others they would empty the processor's caches for the
    certified step, whose solve would then fill them for the plain one.
    """
    header(
        "plant",
        "set",
        "building and first plan",
        "plain step",
        "certified step",
        "ratio",
        "with samples=5000",
        "met",
    )
    for plant in KINDS["linear"]:
        module = importlib.import_module(f"models.{plant}")
        for set_name in ("radius 0", "MMD 0.01"):
            for samples in (None, 5000):  # Compiles and loads all that the loops need
                list(closed_loop(module, certified(module, SETS[set_name], samples=samples), steps, 0))
            safe, building = timed(certified, module, SETS[set_name])
            building += timed(safe.plan, module.x0)[1]
            fixed = [seconds for _, seconds in closed_loop(module, safe.replace(samples=5000), steps, 0)]
            seconds = []
            met = []
            plain = None
            for plan, own_seconds in closed_loop(module, safe, steps, 0):
                plain, plain_seconds = timed(safe.controller.plan, plan.x, previous=plain)
                seconds.append([plain_seconds, own_seconds, fixed[plan.step]])
                met.append(plan.verdict == "met")
            means = 1e3 * np.mean(seconds[1:], axis=0)
            cells = [f"{mean:.3g} ms" for mean in means]
            line(
                plant,
                set_name,
                f"{building:.2f} s",
                *cells[:2],
                f"{means[1] / means[0]:.1f}×",
                cells[2],
                f"{np.mean(met):.0%}",
            )


PARTS = {part.__name__: part for part in (additive, recorded, nonlinear, coverage, time)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"\n{part}\n")
        PARTS[part]()
