"""Counts wrong statuses on seeded random nonlinear problems, against IPOPT on a program written out here.

    python -m benchmarks.control.nonlinear_problems [count] [first seed]

A problem has a plant with a saturating actuator whose gain differs widely by scenario, one of the policies, and a
cost that need not be quadratic. It is planned from cold, and then along a closed loop. A plan that is SOLVED must meet
its limit and cost what it says, and IPOPT must find no cheaper one nearby. The solver is "sqp", so nothing falls
back on IPOPT.
"""

import sys
from collections import Counter
from dataclasses import dataclass

import casadi as ca
import numpy as np

import drmpc as dr

STEPS = 5
COST_TOLERANCE = 1e-6
COST_ROUND_OFF = 1e-8  # Relative. A penalty that no input can avoid may make up most of the cost.
ROW_TOLERANCE = 1e-6
NEARBY = 0.05  # IPOPT may move an input this far, so that it stays in the plan's valley.
SOFT_PRICE = 3.0
IPOPT = {"print_level": 0, "sb": "yes", "tol": 1e-9, "max_iter": 100, "bound_relax_factor": 0.0}

EFFECTS = {
    "linear": lambda u: u,
    "saturating": ca.tanh,
    "steep": lambda u: 0.3 * u + 0.3 * ca.tanh(8 * u),
}
COSTS = {
    "squares": lambda error, weight: ca.sumsqr(error),
    "quartic": lambda error, weight: ca.sumsqr(error**2) + 0.1 * ca.sumsqr(error),
    "huber": lambda error, weight: ca.sum1(ca.sqrt(0.01 + error**2)),
    "exponential": lambda error, weight: ca.sumsqr(error) + ca.exp(4 * error[0]),
    "penalty": lambda error, weight: ca.sumsqr(error) + weight * ca.fmax(error[0] - 0.5, 0) ** 2,
}
SPREADS = {
    "narrow": lambda rng, count: 1 + 0.05 * rng.normal(size=count),
    "wide": lambda rng, count: np.exp(rng.normal(size=count)),
    "either sign": lambda rng, count: rng.normal(size=count),
    "one dead": lambda rng, count: np.minimum(np.arange(count, 0, -1) - (count > 1), 1.0),
}


@dataclass
class Case:
    """x⁺ = A x + bend sin(x, reversed) + strength B effect(u), with a strength for each scenario."""

    A: np.ndarray
    B: np.ndarray
    bend: float
    effect: str
    spread: str
    strengths: np.ndarray
    horizon: int
    policy: str
    gain: np.ndarray
    x: np.ndarray
    target: np.ndarray
    cost_kind: str
    weight: float
    input_weight: float
    is_round: bool
    limit: float
    is_soft: bool
    bound: float

    def following(self, x: object, u: object, strength: object) -> object:
        return self.A @ x + self.bend * ca.sin(x[::-1]) + strength * (self.B @ EFFECTS[self.effect](u))

    def cost(self, x: object, u: object = 0.0) -> object:
        return COSTS[self.cost_kind](x - self.target, self.weight) + self.input_weight * ca.sumsqr(u)

    def limited(self, x: object) -> object:
        return ca.sumsqr(x) if self.is_round else x[0]


def draw_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    nx = rng.integers(1, 4)
    nu = rng.integers(1, 3)
    A = rng.normal(size=(nx, nx))
    A *= rng.uniform(0.5, 1.05) / np.abs(np.linalg.eigvals(A)).max()
    B = 0.5 * rng.normal(size=(nx, nu))
    spread = str(rng.choice(list(SPREADS)))
    return Case(
        A=A,
        B=B,
        bend=float(rng.choice([0.0, 0.05, 0.3])),
        effect=str(rng.choice(list(EFFECTS))),
        spread=spread,
        strengths=SPREADS[spread](rng, rng.choice([1, 2, 3, 5, 9])),
        horizon=int(rng.integers(1, 10)),
        policy=str(rng.choice(["shared", "shared", "feedback", "recourse"])),
        gain=-0.1 * np.linalg.pinv(B, rcond=0.2) @ A,
        x=rng.normal(size=nx),
        target=rng.normal(size=nx),
        cost_kind=str(rng.choice(list(COSTS))),
        weight=10.0 ** rng.integers(1, 7),
        input_weight=10.0 ** rng.integers(-3, 1),
        is_round=rng.random() < 0.3,
        limit=rng.uniform(0.5, 5.0),
        is_soft=rng.random() < 0.3,
        bound=rng.uniform(0.5, 3.0) if rng.random() < 0.7 else np.inf,
    )


def controller(case: Case) -> dr.ScenarioMPC:
    nx, nu = case.B.shape
    model = dr.Model.discrete(
        lambda v: {"x": case.following(v.x, v.u, v.strength)},
        states={"x": nx},
        inputs={"u": nu},
        parameters={"strength": 1.0},
    )
    limit = dr.Constraint(
        lambda v: case.limited(v.x) <= case.limit, soft=SOFT_PRICE if case.is_soft else None
    )
    problem = dr.ControlProblem(
        model,
        case.horizon,
        stage_cost=lambda v: case.cost(v.x, v.u),
        terminal_cost=lambda v: case.cost(v.x),
        constraints={"limit": limit},
        input_bounds={"u": (-case.bound, case.bound)} if case.bound < np.inf else {},
    )
    return dr.ScenarioMPC(
        problem,
        dr.Uncertainty(constant={"strength": case.strengths}),
        scenarios=len(case.strengths),
        policy=case.policy,
        gain=case.gain if case.policy == "feedback" else None,
        solver="sqp",
    )


class Reference:
    """The same program by single shooting. Its decisions are the mean inputs, or under recourse each scenario's."""

    def __init__(self, case: Case) -> None:
        nx, nu = case.B.shape
        count = len(case.strengths)
        self.has_recourse = case.policy == "recourse"
        start = ca.SX.sym("x", nx)
        states = [start] * count
        decisions = []
        margins = []
        inputs = []
        cost = 0
        for step in range(case.horizon):
            planned = ca.SX.sym("u", nu, count if self.has_recourse and step else 1)
            decisions.append(ca.vec(planned))
            applied = ca.repmat(planned, 1, count // planned.shape[1])
            if case.policy == "feedback":
                applied += case.gain @ ca.hcat([x - sum(states) / count for x in states])
            inputs.append(ca.vec(applied if case.policy == "feedback" else planned))
            cost += sum(map(case.cost, states, ca.horzsplit(applied))) / count
            states = list(map(case.following, states, ca.horzsplit(applied), case.strengths))
            margins.append(ca.vcat([case.limited(x) - case.limit for x in states]))
        cost += sum(map(case.cost, states)) / count
        decisions = ca.vcat(decisions)
        margins = ca.hcat(margins)
        inputs = ca.vcat(inputs)

        worst = margins if self.has_recourse else ca.hcat([ca.mmax(step) for step in ca.horzsplit(margins)])
        price = SOFT_PRICE / worst.shape[0]
        excess = ca.vec(ca.fmax(worst, 0))
        violation = ca.mmax(ca.vertcat(ca.fabs(inputs) - case.bound, 0 if case.is_soft else excess))
        total = cost + case.is_soft * price * ca.sum1(excess)
        self.replayed = ca.Function("replayed", [decisions, start], [total, violation, excess])

        slacks = ca.SX.sym("slacks", worst.shape)
        rows = ca.vec(margins - ca.repmat(slacks, count // worst.shape[0], 1))
        program = {
            "x": ca.vertcat(decisions, ca.vec(slacks)),
            "p": start,
            "f": cost + price * ca.sum1(ca.vec(slacks)),
            "g": ca.vertcat(rows, inputs),
        }
        self.solver = ca.nlpsol("reference", "ipopt", program, {"ipopt": IPOPT, "print_time": False})
        self.most_slack = np.full(slacks.numel(), np.inf if case.is_soft else 0.0)
        self.lower = np.append(np.full(rows.numel(), -np.inf), np.full(inputs.numel(), -case.bound))
        self.upper = np.append(np.zeros(rows.numel()), np.full(inputs.numel(), case.bound))
        self.size = decisions.numel()

    def decisions(self, plan: dr.Plan) -> np.ndarray:
        if not self.has_recourse:
            return plan.inputs.ravel()
        later = plan.warm_start.w[-len(plan.u) :, 1:-1]
        return np.append(plan.u, later.transpose(1, 2, 0))

    def least_cost(self, x: np.ndarray, decisions: np.ndarray, reach: float) -> float:
        """What IPOPT finds within `reach` of these decisions. Infinite if that violates a limit."""
        excess = self.replayed(decisions, x)[2].full().ravel()
        found = self.solver(
            x0=np.append(decisions, excess),
            p=x,
            lbx=np.append(decisions - reach, np.zeros(len(excess))),
            ubx=np.append(decisions + reach, self.most_slack),
            lbg=self.lower,
            ubg=self.upper,
        )
        cost, violation, _ = self.replayed(found["x"][: self.size], x)
        return float(cost) if violation <= 1e-9 else np.inf


def judge(case: Case, reference: Reference, plan: dr.Plan) -> str:
    """The plan's status, with what IPOPT holds against it."""
    name = plan.status.name
    if not plan.solved:
        has_plan = reference.least_cost(plan.x, np.zeros(reference.size), np.inf) < np.inf
        return f"{name} with a plan" if has_plan else name
    decisions = reference.decisions(plan)
    cost, violation, _ = reference.replayed(decisions, plan.x)
    allowed = COST_TOLERANCE + COST_ROUND_OFF * plan.cost
    if violation > ROW_TOLERANCE or abs(float(cost) - plan.cost) > allowed:
        return f"wrong {name}"
    gain = plan.cost - reference.least_cost(plan.x, decisions, NEARBY)
    return f"wrong {name}" if plan.status is dr.Status.SOLVED and gain > allowed else name


def outcomes(seed: int) -> list[str]:
    """Along a closed loop on the first scenario's plant."""
    case = draw_case(seed)
    mpc = controller(case)
    reference = Reference(case)
    x = case.x
    plan = None
    found = []
    for _ in range(STEPS):
        plan = mpc.plan(x, previous=plan)
        found.append(judge(case, reference, plan))
        if not plan.solved:
            break
        x = case.following(ca.DM(x), ca.DM(plan.u), case.strengths[0]).full().ravel()
    return found


if __name__ == "__main__":
    total = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000  # The solver was developed on lower ones.
    counts: Counter[str] = Counter()
    for seed in range(first, first + total):
        found = outcomes(seed)
        counts.update(found)
        if set(found) - {"SOLVED", "INFEASIBLE"}:
            print(f"seed {seed}: {found}", flush=True)
    print(dict(counts))
