"""python -m benchmarks.risk.own_set: the time of a user's own set at each entry point, over the built-in one's."""

import time
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy import stats

import drmpc as dr

RADIUS = 0.01
REPEATS = 3


@dataclass(frozen=True)
class Delegating(dr.DelegatingSet):
    radius: float

    def stands_for(self):
        return dr.MMDBall(self.radius)


@dataclass(frozen=True)
class Least(dr.AmbiguitySet):
    """Only the two members that a set must have."""

    radius: float

    def solve(self, samples, loss, support, slack=0.0):
        return dr.MMDBall(self.radius).solve(samples, loss, support, slack)

    def clearance(self, spread, risk):
        return 2 * spread


def entry_points(samples):
    """By name, functions from a set to a figure, on so many samples."""
    rng = np.random.default_rng(0)
    margins = rng.normal(-2.5, 1, samples)
    drifted = rng.normal(-1.0, 1, samples // 2)
    few = margins[: samples // 50]
    grid = np.linspace(-7, 2, 19)
    gusts = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
    problem = dr.ControlProblem(
        dr.Model.linear(A=0.5, B=1, E=1),
        2,
        stage_cost=lambda v: (v.x - 2) ** 2 + 0.01 * v.u**2,
        terminal_cost=lambda v: (v.x - 2) ** 2,
        constraints={"wall": lambda v: v.x <= 1},
        input_bounds={"u": (-5, 5)},
    )
    mpc = dr.ScenarioMPC(problem)
    policy = dr.from_policy(lambda x: 0.75 - 0.5 * x, problem, batched=True)
    simulation = dr.simulate({"policy": policy}, gusts, x0=[0.0], steps=1, episodes=samples, workers=1)[
        "policy"
    ]
    limits = {"max_risk": 0.1}

    def certified(ball, **options):
        return dr.CertifiedMPC(mpc, gusts, ambiguity=ball, samples=samples, **limits, **options)

    def worst_shift(ball):
        safe = certified(ball)
        return dr.worst_case_shift(safe, safe.plan([0.0]), samples=100).risk

    def sweep(ball):
        safe = certified(ball, tighten=True)
        return dr.sweep(safe, gusts, radius=[2 * ball.radius], x0=[0.0], steps=2, workers=1)["cost"].iloc[0]

    def audit(ball):
        found = dr.audit(policy, gusts, x0=[0.0], ambiguity=ball, steps=1, episodes=samples, **limits)
        return found.certificate.joint

    def monitor(ball):
        watcher = dr.ShiftMonitor(margins, ball)
        return watcher.observe(drifted)

    def minimize(ball):
        theta = cp.Variable()
        return dr.minimize_worst_case(lambda x: cp.square(theta - x[0]), few, ball, support=grid).upper

    def chance(ball):
        theta = cp.Variable()
        constraint = dr.ChanceConstraint(lambda x: x[0] - theta, risk=0.2, confidence=None)
        decision = dr.minimize_worst_case(theta, few, ball, support=grid, constraints=[constraint])
        return decision.upper if decision.proven else np.inf

    def robust(**options):
        return dr.ScenarioMPC(problem, gusts, scenarios=20, **options).plan([0.0]).cost

    return {
        "worst_case_probability": lambda ball: dr.worst_case_probability(margins, ball).upper,
        "with confidence": lambda ball: dr.worst_case_probability(margins, ball, confidence=0.95).upper,
        "worst_case_expectation": lambda ball: (
            dr.worst_case_expectation(few, ball, loss=lambda x: x[:, 0] ** 2, support=grid).upper
        ),
        "worst_case_quantile": lambda ball: dr.worst_case_quantile(few, ball, risk=0.2, support=grid).upper,
        "worst_case_cvar": lambda ball: dr.worst_case_cvar(few, ball, risk=0.2, support=grid).upper,
        "certify": lambda ball: dr.certify({"a": margins}, ball, **limits).joint,
        "largest_radius": lambda ball: dr.certify({"a": margins}, ball, **limits).largest_radius(),
        "risk_curve": lambda ball: dr.risk_curve(few, ball, [2 * ball.radius], support=grid).upper[0],
        "explain_radius": lambda ball: dr.explain_radius(ball, few).mean_shift,
        "covering_radius": lambda ball: dr.covering_radius(margins, drifted, ball, confidence=0.9),
        "CertifiedMPC": lambda ball: certified(ball).plan([0.0]).certificate.risk["wall"][0],
        "tighten": lambda ball: certified(ball, tighten=True).plan([0.0]).backoff["wall"][0],
        "space=state": lambda ball: certified(ball, space="state").plan([0.0]).certificate.risk["wall"][0],
        "TubeMPC": lambda ball: (
            dr.TubeMPC(problem, gusts, ambiguity=ball, steps=10, samples=samples, **limits).plan([0.0]).u[0]
        ),
        "ShiftMonitor": monitor,
        "worst_case_shift": worst_shift,
        "sweep": sweep,
        "audit": audit,
        "certify_log": lambda ball: (
            dr.certify_log(
                {"x": margins}, "x <= 0", ball, window=1, independent=True, **limits
            ).certificate.joint
        ),
        "Simulation.certify": lambda ball: simulation.certify(ball, **limits).joint,
        "minimize_worst_case": minimize,
        "ChanceConstraint": chance,
        "robust_cost": lambda ball: robust(robust_cost=ball),
        "robust_cvar": lambda ball: robust(robust_cvar=ball),
    }


def seconds(entry, ball):
    start = time.process_time()
    entry(ball)
    return time.process_time() - start


def main():
    balls = [dr.MMDBall(RADIUS), Delegating(RADIUS), Least(RADIUS)]
    print(f"{'entry point':24}{'MMDBall, ms':>12}{'DelegatingSet':>15}{'solve alone':>13}")
    for name, entry in entry_points(samples=2000).items():
        rounds = [[seconds(entry, ball) for ball in balls] for _ in range(REPEATS + 1)]
        built_in, delegating, least = np.min(rounds, axis=0)
        print(f"{name:24}{1000 * built_in:12.1f}{delegating / built_in:14.2f}×{least / built_in:12.2f}×")


if __name__ == "__main__":
    main()
