"""Counts wrong statuses on seeded random convex problems, against cvxpy, and on integer ones against enumeration.

    python -m benchmarks.control.random_problems [count] [first seed] [convex | options | integer]

A problem has a linear plant, one of the policies, and costs and limits with or without kinks. Its inputs may have
no bounds, and it may start at rest on a limit. The controller sees it in units from 1e-9 to 1e9, and cvxpy in
units of 1. Each problem is planned from cold, and then warm with a back-off of either sign.
Under `options` each controller also has one of `OPTIONS`, none of which can fall back on IPOPT.
`integer_problems.py` has the integer ones.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import casadi as ca
import cvxpy as cp
import numpy as np

import drmpc as dr
from benchmarks.control import integer_problems

COST_TOLERANCE = 1e-5  # Relative to 1 + the cost, in units of 1.
ROW_TOLERANCE = 1e-6
BORDERLINE = 1e-5  # A problem that limits this much tighter would make infeasible has no one right status.
SOFT_PRICE = 3.0
RADIUS = 0.2  # In total variation
CVAR_RISK = 0.6
OPTIONS = {
    "sqp": {"solver": "sqp"},
    "iterations": {"max_iterations": 40},
    "time": {"time_limit": 60.0},
    "robust_cost": {"robust_cost": dr.TotalVariationBall(RADIUS)},
    "robust_cvar": {"robust_cvar": dr.TotalVariationBall(RADIUS), "cvar_risk": CVAR_RISK},
}

CASADI = SimpleNamespace(
    squares=ca.sumsqr,
    one=ca.norm_1,
    largest=ca.norm_inf,
    above=lambda x: ca.sum1(ca.fmax(x, 0)),
    below_squared=lambda x: ca.sumsqr(ca.fmin(x, 0)),
)
CVXPY = SimpleNamespace(
    squares=cp.sum_squares,
    one=cp.norm1,
    largest=cp.norm_inf,
    above=lambda x: cp.sum(cp.pos(x)),
    below_squared=lambda x: cp.sum_squares(cp.neg(x)),
)
PENALTIES = ("squares", "squares", "one", "largest", "above", "below_squared")
LIMITS = ("plain", "plain", "one", "largest")


@dataclass
class Case:
    """One problem in units of 1, and the units in which the controller sees it."""

    A: np.ndarray
    B: np.ndarray
    disturbances: np.ndarray  # (scenario,), added to the first state.
    horizon: int
    policy: str
    gain: np.ndarray
    x: np.ndarray
    target: np.ndarray
    state_penalty: str
    input_penalty: str
    limit_kind: str
    limit: float
    is_soft: bool
    bound: float | None
    backoff: float
    state_unit: float
    input_unit: float
    cost_unit: float
    option: str = ""

    @property
    def feedback(self) -> np.ndarray:
        return self.gain * (self.policy == "feedback")

    def cost(self, library: SimpleNamespace, x: object, u: object = None) -> object:
        cost = getattr(library, self.state_penalty)(x - self.target)
        return cost if u is None else cost + 0.3 * getattr(library, self.input_penalty)(u)

    def limited(self, library: SimpleNamespace, x: object) -> object:
        return x[0] if self.limit_kind == "plain" else getattr(library, self.limit_kind)(x)

    def total(self, costs: cp.Expression) -> cp.Expression:
        """From the scenarios' costs."""
        return worst_cvar(costs, 1.0) if self.option == "robust_cost" else cp.mean(costs)

    def worst(self, margins: cp.Expression) -> cp.Expression:
        """From the scenarios' margins at one step."""
        return worst_cvar(margins, CVAR_RISK) if self.option == "robust_cvar" else cp.max(margins)


def worst_cvar(values: cp.Expression, risk: float) -> cp.Expression:
    """Over the ball. The worst case moves its mass to the largest value, from the smallest ones."""
    rest = risk - RADIUS
    return (RADIUS * cp.max(values) + cp.sum_largest(values, rest * values.size) / values.size) / risk


def with_option(case: Case, seed: int) -> Case:
    """The robust ones take several scenarios, and no recourse."""
    can_be_robust = len(case.disturbances) > 1 and case.policy != "recourse"
    names = [name for name in OPTIONS if can_be_robust or not name.startswith("robust")]
    return replace(case, option=names[seed % len(names)])


def draw_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    nx = rng.integers(1, 4)
    nu = rng.integers(1, 3)
    A = rng.normal(size=(nx, nx))
    A *= rng.uniform(0.5, 1.1) / np.abs(np.linalg.eigvals(A)).max()
    B = rng.normal(size=(nx, nu))
    B[0, 0] += np.sign(B[0, 0]) * 0.2
    gain = -0.3 * np.linalg.pinv(B, rcond=0.2) @ A
    is_stable = np.abs(np.linalg.eigvals(A + B @ gain)).max() < 1
    is_at_rest = rng.random() < 0.3
    limit_kind = str(rng.choice(LIMITS))
    units = 10.0 ** rng.integers(-9, 10, size=3) if rng.random() < 0.6 else np.ones(3)
    return Case(
        A=A,
        B=B,
        disturbances=np.zeros(1) if is_at_rest else 0.1 * rng.normal(size=rng.integers(1, 4)),
        horizon=int(rng.integers(2, 7)),
        policy=str(rng.choice(["shared", "feedback", "recourse"])),
        gain=gain * is_stable,
        x=np.zeros(nx) if is_at_rest else rng.normal(size=nx),
        target=rng.normal(size=nx) * (rng.random() < 0.8),
        state_penalty=str(rng.choice(PENALTIES)),
        input_penalty=str(rng.choice(PENALTIES[:4])),
        limit_kind=limit_kind,
        limit=0.0 if is_at_rest and limit_kind == "plain" else rng.uniform(0.3, 2.5),
        is_soft=rng.random() < 0.25,
        bound=rng.uniform(0.2, 2.0) if rng.random() < 0.5 else None,
        backoff=float(rng.choice([-1.0, 0.1, 0.5, 2.0])),
        state_unit=units[0],
        input_unit=units[1],
        cost_unit=units[2],
    )


def controller(case: Case) -> dr.ScenarioMPC:
    nx, nu = case.B.shape
    unit = case.state_unit
    B = case.B * unit / case.input_unit
    model = dr.Model.discrete(
        lambda v: {"x": case.A @ v.x + B @ v.u + ca.DM(np.eye(nx)[0]) * v.w},
        states={"x": nx},
        inputs={"u": nu},
        parameters={"w": 0.0},
    )
    limit = dr.Constraint(
        lambda v: case.limited(CASADI, v.x) <= case.limit * unit,
        soft=SOFT_PRICE * case.cost_unit / unit if case.is_soft else None,
        tolerance=1e-8 * unit,
    )
    bound = None if case.bound is None else case.bound * case.input_unit
    problem = dr.ControlProblem(
        model,
        case.horizon,
        stage_cost=lambda v: case.cost_unit * case.cost(CASADI, v.x / unit, v.u / case.input_unit),
        terminal_cost=lambda v: case.cost_unit * case.cost(CASADI, v.x / unit),
        constraints={"limit": limit},
        input_bounds={} if bound is None else {"u": (-bound, bound)},
    )
    uncertainty = dr.Uncertainty(constant={"w": case.disturbances * unit})
    gain = case.gain * case.input_unit / unit if case.policy == "feedback" else None
    return dr.ScenarioMPC(
        problem,
        uncertainty,
        scenarios=len(case.disturbances),
        policy=case.policy,
        gain=gain,
        **OPTIONS.get(case.option, {}),
    )


def least_cost(case: Case, backoff: float) -> float:
    """The same program in cvxpy. Infinite if it is infeasible."""
    nx, nu = case.B.shape
    count = len(case.disturbances)
    states = [cp.Variable((case.horizon + 1, nx)) for _ in range(count)]
    inputs = [cp.Variable((case.horizon, nu)) for _ in range(count)]
    costs = []
    constraints = []
    for x, u, w in zip(states, inputs, case.disturbances, strict=True):
        pushes = np.tile(np.eye(nx)[0] * w, (case.horizon, 1))
        constraints += [x[0] == case.x, x[1:] == x[:-1] @ case.A.T + u @ case.B.T + pushes]
        if case.bound is not None:
            constraints += [u <= case.bound, u >= -case.bound]
        if case.policy == "recourse":
            constraints.append(u[0] == inputs[0][0])
        else:
            constraints.append(u - inputs[0] == (x - states[0])[:-1] @ case.feedback.T)
        stage_costs = sum(case.cost(CVXPY, x[step], u[step]) for step in range(case.horizon))
        costs.append(stage_costs + case.cost(CVXPY, x[-1]))
    cost = case.total(cp.hstack(costs))
    for step in range(1, case.horizon + 1):
        margins = cp.hstack([case.limited(CVXPY, x[step]) - case.limit + backoff for x in states])
        if not case.is_soft:
            constraints.append(case.worst(margins) <= 0)
        elif case.policy == "recourse":
            cost += SOFT_PRICE * cp.sum(cp.pos(margins)) / count
        else:
            cost += SOFT_PRICE * cp.pos(case.worst(margins))
    program = cp.Problem(cp.Minimize(cost), constraints)
    try:
        return program.solve(solver="CLARABEL")
    except cp.SolverError:  # As on some programs that are barely infeasible
        return program.solve(solver="SCS", eps=1e-9)


def replayed(case: Case, inputs: np.ndarray, backoff: float) -> tuple[float, float]:
    """The cost and the largest violation of these mean inputs, under shared inputs or feedback."""
    states = np.tile(case.x, (len(case.disturbances), 1))
    costs = np.zeros(len(states))
    penalty = 0.0
    violation = 0.0
    for mean in inputs:
        applied = mean + (states - states.mean(axis=0)) @ case.feedback.T
        costs += [float(case.cost(CASADI, x, u)) for x, u in zip(states, applied, strict=True)]
        violation = max(violation, np.abs(applied).max() - (case.bound or np.inf))
        states = states @ case.A.T + applied @ case.B.T
        states[:, 0] += case.disturbances
        limited = cp.Constant([float(case.limited(CASADI, x)) for x in states])
        margin = case.worst(limited).value - case.limit + backoff
        if case.is_soft:
            penalty += SOFT_PRICE * max(margin, 0.0)
        else:
            violation = max(violation, margin)
    costs += [float(case.cost(CASADI, x)) for x in states]
    return case.total(cp.Constant(costs)).value + penalty, violation


def judge(case: Case, plan: dr.Plan, backoff: float) -> str:
    """The plan's status, with "wrong" in front if cvxpy refutes it."""
    name = plan.status.name
    if plan.status is dr.Status.INFEASIBLE:
        return name if least_cost(case, backoff + BORDERLINE) == np.inf else f"wrong {name}"
    if plan.status is not dr.Status.SOLVED:
        return name
    costs = [plan.cost / case.cost_unit]
    violations = [0.0 if case.is_soft else plan.margins.max() / case.state_unit + backoff]
    if case.policy != "recourse":
        cost, violation = replayed(case, plan.inputs / case.input_unit, backoff)
        costs.append(cost)
        violations.append(violation)
    is_optimal = np.allclose(costs, least_cost(case, backoff), rtol=COST_TOLERANCE, atol=COST_TOLERANCE)
    return name if is_optimal and max(violations) <= ROW_TOLERANCE else f"wrong {name}"


def outcomes(seed: int, *, options: bool = False) -> list[str]:
    """Of the cold plan and the warm one."""
    case = with_option(draw_case(seed), seed) if options else draw_case(seed)
    mpc = controller(case)
    x = case.x * case.state_unit
    cold = mpc.plan(x)
    warm = mpc.plan(x, previous=cold, backoff={"limit": case.backoff * case.state_unit})
    return [judge(case, cold, 0.0), judge(case, warm, case.backoff)]


FAMILIES = {
    "convex": outcomes,
    "options": partial(outcomes, options=True),
    "integer": integer_problems.outcomes,
}
COUNTS = {"convex": 1_500, "options": 900, "integer": 600}
FIRST_SEED = 500_000  # The solvers were developed on lower ones.


def count_outcomes(
    seeds: Iterable[int], report: Callable[[str], None] = print, family: str = "convex"
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for seed in seeds:
        found = FAMILIES[family](seed)
        counts.update(found)
        if set(found) - {"SOLVED", "INFEASIBLE"}:
            report(f"seed {seed}: {found}")
    return counts


if __name__ == "__main__":
    for family in sys.argv[3:] or FAMILIES:
        total = int(sys.argv[1]) if len(sys.argv) > 1 else COUNTS[family]
        first = int(sys.argv[2]) if len(sys.argv) > 2 else FIRST_SEED
        print(family, dict(count_outcomes(range(first, first + total), family=family)))
