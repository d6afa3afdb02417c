"""What a `ShiftSet` costs against the closed form and against a search, and whether its figures cover true shifts.

The truth comes from plants written out here in NumPy, with the sources' true means and standard deviations.
"""

import argparse
import itertools
import time
from dataclasses import replace

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.plants import header, line
from models import cart_pole, masses, motor, reactor, van_der_pol, vehicle

MEAN = 0.3
SPREAD = 1.2
OUTLIERS = 0.002
MAX_RISK = 0.05
SHIFTS = dr.ShiftSet(MEAN, SPREAD, OUTLIERS)
WALL = 1.5
GUST = 0.5  # Its standard deviation, which moves the position about as much as the state's error does
SUBSTEPS = 2
SEARCHED = 20_000  # Runs for each shift
# With mean 0 and standard deviation 1
SHAPES = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-(3**0.5), 3**0.5, shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape) - 1,
}


def random_walk(samples):
    """Back-offs in standard deviations of one step, beside the closed form."""
    model = dr.Model.linear(A=1, B=1, E=1)
    problem = dr.ControlProblem(
        model,
        10,
        stage_cost=lambda v: (v.x - 2) ** 2,
        terminal_cost=lambda v: (v.x - 2) ** 2,
        state_bounds={"x": (None, 0)},
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm()})
    safe = dr.CertifiedMPC(
        dr.ScenarioMPC(problem), noise, ambiguity=SHIFTS, max_risk=MAX_RISK, tighten=True, **samples
    )
    plan = safe.plan([0.0])
    header("step", "closed form", "back-off", "excess", "excess in the margin's own deviations")
    for step in (1, 2, 5, 10):
        needed = step * MEAN + SPREAD * step**0.5 * stats.norm.ppf((1 - MAX_RISK) / (1 - OUTLIERS) ** step)
        backoff = -plan.states[step, 0]
        line(
            step,
            *(
                f"{value:.3f}"
                for value in (needed, backoff, backoff - needed, (backoff - needed) / step**0.5)
            ),
        )
    print(f"\nVerdict: {plan.verdict}, from {plan.certificate.samples:,} samples.\n")


def positions(plan, errors, gusts):
    """Van der Pol under the plan's policy, (step, run), from (2, run) state errors and (step, run) gusts."""

    def rate(x, force):
        return np.array([x[1], -0.1 * (1 - x[0] ** 2) * x[1] - x[0] + force])

    policy = plan.policy
    x = plan.x[:, None] + errors
    h = 0.1 / SUBSTEPS
    path = []
    for step, gust in enumerate(gusts):
        force = policy.inputs[step, 0]
        if step and policy.gain is not None:
            gain = policy.gain[step] if policy.gain.ndim == 3 else policy.gain
            force = np.clip(force + gain[0] @ (x - policy.reference[step][:, None]), -40, 40)
        for _ in range(SUBSTEPS):
            k1 = rate(x, force + gust)
            k2 = rate(x + h / 2 * k1, force + gust)
            k3 = rate(x + h / 2 * k2, force + gust)
            k4 = rate(x + h * k3, force + gust)
            x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path.append(x[0])
    return np.array(path)


def shifted_runs(plan, shape, gust, spreads, rng, runs=SEARCHED):
    """The positions under each of the shifts that are searched. All use the same random numbers."""
    errors = rng.standard_normal((2, runs))
    gusts = SHAPES[shape](rng, (plan.problem.horizon, runs))
    sizes = list(itertools.product(spreads, (-MEAN, MEAN)))
    for first, second, third in itertools.product(sizes, sizes, sizes if gust else sizes[:1]):
        moved = [0.01 * (first[0] * errors[0] + first[1]), 0.1 * (second[0] * errors[1] + second[1])]
        yield positions(plan, np.array(moved), gust * (third[0] * gusts + third[1]))


def clean_shares(gust):
    """By step, the chance that none of the draws so far is an outlier."""
    return (1 - OUTLIERS) ** (2 + bool(gust) * np.arange(1, 11))


def oscillator(shape, gust, policy, rng, rows=None, **options):
    def source(rng, count):
        return gust * SHAPES[shape](rng, count)

    gusts = {"gust": source if rows is None else source(rng, rows)} if gust else None
    noise = dr.Uncertainty(initial_state=van_der_pol.uncertainty().initial_state, per_step=gusts)
    mpc = dr.ScenarioMPC(van_der_pol.problem(), policy=policy)
    return dr.CertifiedMPC(mpc, noise, ambiguity=SHIFTS, max_risk=MAX_RISK, tighten=True, **options)


def against_a_search(samples):
    """At the steps where the wall binds: the distance that was kept, over the one that the worst shift needs."""
    rng = np.random.default_rng(0)
    header("gusts", "policy", "verdict", "least ratio", "largest ratio", "worst true risk")
    cases = [("normal", 0.0, "shared"), ("normal", GUST, "shared"), ("normal", GUST, "feedback")]
    for shape, gust, policy in [*cases, ("uniform", GUST, "shared"), ("exponential", GUST, "feedback")]:
        plan = oscillator(shape, gust, policy, rng, **samples).plan(van_der_pol.x0)
        nominal = positions(plan, np.zeros((2, 1)), np.zeros((10, 1)))[:, 0]
        clean = clean_shares(gust)
        needed = np.zeros(10)
        risk = np.zeros(10)
        for path in shifted_runs(plan, shape, gust, (0, SPREAD), rng):
            levels = [np.quantile(*pair) for pair in zip(path, (1 - MAX_RISK) / clean, strict=True)]
            needed = np.maximum(needed, levels - nominal)
            risk = np.maximum(risk, 1 - clean * (path <= WALL).mean(axis=1))
        binds = np.isclose(WALL - nominal, plan.backoff["wall"], atol=1e-3)
        ratios = ((WALL - nominal) / needed)[binds]
        line(
            shape if gust else "none",
            policy,
            f"{plan.verdict}"[:3],
            f"{ratios.min():.2f}",
            f"{ratios.max():.2f}",
            f"{risk.max():.2%}",
        )
    print()


def coverage(plans):
    """How many of the wall's figures are under the true risk of the worst shift, with few samples."""
    header("gusts", "figures", "under the truth", "plans that met 5% but truly do not")
    for shape, rows in [("normal", None), ("uniform", None), ("exponential", None), ("exponential", 20_000)]:
        too_low = []
        false_verdicts = 0
        for seed in range(plans):
            rng = np.random.default_rng(seed)
            safe = oscillator(shape, GUST, "shared", rng, rows, samples=1000, seed=seed)
            plan = safe.plan(van_der_pol.x0)
            # Over this horizon the position rises with each draw, so the widest shift upwards is the worst.
            errors = np.array([[0.01], [0.1]]) * (SPREAD * rng.standard_normal((2, 5 * SEARCHED)) + MEAN)
            gusts = GUST * (SPREAD * SHAPES[shape](rng, (10, 5 * SEARCHED)) + MEAN)
            truth = 1 - clean_shares(GUST) * (positions(plan, errors, gusts) <= WALL).mean(axis=1)
            too_low += list(plan.certificate.risk["wall"] < truth)
            false_verdicts += plan.certificate.holds and truth.max() > MAX_RISK
        line(
            shape if rows is None else f"{rows:,} {shape} rows",
            len(too_low),
            sum(too_low),
            f"{false_verdicts} of {plans}",
        )
    print()


def other_plants():
    """The 95% quantile of the worst margins, over that of the worst corner shift. Both are taken from the mean."""
    header(
        "plant",
        "policy",
        "median ratio",
        "largest ratio",
        "samples without a bound",
        "ms",
        "ms with a KL ball",
    )
    for plant, policy in itertools.product(
        (van_der_pol, vehicle, masses, motor, cart_pole, reactor), ("shared", "feedback")
    ):
        noise = plant.uncertainty()
        mpc = dr.ScenarioMPC(plant.problem(), noise, scenarios=5, policy=policy)
        plan = mpc.plan(plant.x0)
        plan = replace(plan if plan.solved else plan.recovery, scope="plan")
        tables = []
        times = []
        for ambiguity in (dr.ShiftSet(MEAN, SPREAD), dr.KLBall(0.01)):
            safe = dr.CertifiedMPC(mpc, noise, ambiguity=ambiguity, max_risk=MAX_RISK, samples=5000)
            safe.certify(plan)
            start = time.process_time()
            tables.append(safe.certify(plan).entries)
            times.append(f"{1e3 * (time.process_time() - start):.0f}")
        shifted, plain = tables
        names = [*noise.constant, *noise.per_step, *noise.initial_state]
        searched = -np.inf
        for drifts in itertools.product((-MEAN, MEAN), repeat=len(names)):
            truth = dr.shift(noise, mean=dict(zip(names, drifts, strict=True)), spread=SPREAD)
            margins = plan.rollout(truth.draw(plan.problem.model, SEARCHED, plan.problem.horizon, 1)).margins
            searched = np.maximum(searched, np.quantile(margins, 1 - MAX_RISK, axis=2).ravel())
        proven = np.quantile(shifted.values, 1 - MAX_RISK, axis=1, method="higher")
        varies = ~plain.certain
        ratios = (proven - plain.summary.mean)[varies] / (searched - plain.summary.mean)[varies]
        lost = f"{shifted.summary.diverged.max():.1%}"
        line(
            plant.__name__.removeprefix("models."),
            policy,
            f"{np.median(ratios):.2f}",
            f"{ratios.max():.2f}",
            lost,
            *times,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", type=int, default=25, help="for each source, in the count of coverage")
    parser.add_argument("--samples", type=int, help="for the back-offs, in place of the default")
    options = parser.parse_args()
    samples = {} if options.samples is None else {"samples": options.samples}
    random_walk(samples)
    against_a_search(samples)
    coverage(options.plans)
    other_plants()


if __name__ == "__main__":
    main()
