"""Seeded small problems with integer inputs, and their optima by enumeration. `random_problems.py` runs them.

A plant is linear, has an uncertain gain, or is not linear. Beside one or two integers it may have a continuous input,
whose best values cvxpy finds for each sequence of integers. The controller sees the states, that input and the cost
in units from 1e-9 to 1e9.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import casadi as ca
import cvxpy as cp
import numpy as np

import drmpc as dr

COST_TOLERANCE = 1e-5  # Relative to 1 + the cost, in units of 1.
ROW_TOLERANCE = 1e-6
BORDERLINE = 1e-7  # A plan this near a limit may or may not count as meeting it.
MOST_SEQUENCES = 750
MOST_CONVEX_PROGRAMS = 16

# Each takes a vector. NumPy's take one for each sequence and scenario, along further axes.
CASADI = SimpleNamespace(
    squares=ca.sumsqr,
    one=ca.norm_1,
    largest=ca.norm_inf,
    above=lambda x: ca.sum1(ca.fmax(x, 0)),
    fourth=lambda x: ca.sum1(x**4),
    total=ca.sum1,
    none=lambda x: 0,
)
NUMPY = SimpleNamespace(
    squares=lambda x: (x**2).sum(axis=0),
    one=lambda x: np.abs(x).sum(axis=0),
    largest=lambda x: np.abs(x).max(axis=0),
    above=lambda x: np.maximum(x, 0).sum(axis=0),
    fourth=lambda x: (x**4).sum(axis=0),
    total=lambda x: x.sum(axis=0),
    none=lambda x: 0,
)
CVXPY = SimpleNamespace(
    squares=cp.sum_squares,
    one=cp.norm1,
    largest=cp.norm_inf,
    above=lambda x: cp.sum(cp.pos(x)),
    fourth=lambda x: cp.sum(cp.power(x, 4)),
    total=cp.sum,
    none=lambda x: 0,
)


@dataclass
class Case:
    """x⁺ = A x + (1 + spread w) B k + b u + w e₁ + bend sin(x) k₁, with integers k and a continuous input u."""

    A: np.ndarray
    B: np.ndarray
    b: np.ndarray | None  # None without a continuous input.
    spread: float
    bend: float
    disturbances: np.ndarray  # w, (scenario,)
    gain: np.ndarray | None  # Of u, (nx,)
    horizon: int
    blocks: list[int]
    delay: int  # Of k.
    lowest: int
    highest: int
    is_bound_a_row: bool  # Then the controller's integers have no upper bound.
    bound: float | None  # Of u.
    x: np.ndarray
    target: np.ndarray
    state_penalty: str
    input_penalty: str
    switch_penalty: str
    limit_kind: str
    limit: float
    price: float | None  # Of a soft limit.
    backoff: float
    state_unit: float
    input_unit: float
    cost_unit: float

    def state_cost(self, library: SimpleNamespace, error: object) -> object:
        return getattr(library, self.state_penalty)(error)

    def integer_cost(self, library: SimpleNamespace, k: object, before: object) -> object:
        switching = getattr(library, self.switch_penalty)(k - before)
        return 0.3 * getattr(library, self.input_penalty)(k) + 0.2 * switching

    def continuous_cost(self, library: SimpleNamespace, u: object) -> object:
        return 0.3 * (library.squares if self.input_penalty == "squares" else library.one)(u)

    def limited(self, library: SimpleNamespace, x: object) -> object:
        return x[0] if self.limit_kind == "plain" else getattr(library, self.limit_kind)(x)


def draw_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    nx = rng.integers(1, 4)
    A = rng.normal(size=(nx, nx))
    A *= rng.uniform(0.5, 1.1) / np.abs(np.linalg.eigvals(A)).max()
    is_mixed = rng.random() < 0.35
    integers = 1 if is_mixed else int(rng.integers(1, 3))
    lowest, highest = [(0, 1), (0, 1), (0, 2), (-1, 1), (-2, 2), (1, 4)][rng.integers(4 if is_mixed else 6)]
    choices = (highest - lowest + 1) ** integers
    most_moves = int(np.log(MOST_CONVEX_PROGRAMS + 0.5 if is_mixed else MOST_SEQUENCES) / np.log(choices))
    moves = int(rng.integers(2, most_moves + 1))
    blocks = rng.integers(1, 3, moves).tolist() if rng.random() < 0.25 else [1] * moves
    B = 0.6 * rng.normal(size=(nx, integers))
    b = rng.normal(size=nx) if is_mixed else None
    gain = -0.3 * b @ A / (0.2 + b @ b) if is_mixed and rng.random() < 0.5 else None
    if gain is not None and np.abs(np.linalg.eigvals(A + np.outer(b, gain))).max() >= 1:
        gain = 0 * gain
    is_at_rest = rng.random() < 0.25
    limit_kind = str(rng.choice(["plain", "plain", "one", "largest"]))
    bend = 0.0 if is_mixed else float(rng.choice([0.0, 0.0, 0.5]))
    units = 10.0 ** rng.integers(-9, 10, size=3) if rng.random() < 0.6 else np.ones(3)
    return Case(
        A=A,
        B=B,
        b=b,
        spread=float(rng.choice([0.0, 0.0, 2.0])),
        bend=bend,
        disturbances=np.zeros(1) if is_at_rest else 0.1 * rng.normal(size=rng.integers(1, 4)),
        gain=gain,
        horizon=sum(blocks),
        blocks=blocks,
        delay=int(rng.random() < 0.25),
        lowest=lowest,
        highest=highest,
        is_bound_a_row=rng.random() < 0.1 and not bend,  # Else only a local search is left.
        bound=rng.uniform(0.2, 2.0) if rng.random() < 0.5 else None,
        x=np.zeros(nx) if is_at_rest else 0.7 * rng.normal(size=nx),
        target=rng.normal(size=nx) * (rng.random() < 0.8),
        state_penalty=str(rng.choice(["squares"] * 3 + ["one", "largest", "above", "fourth", "none"])),
        input_penalty=str(rng.choice(["squares", "one", "total", "none"])),
        switch_penalty=str(rng.choice(["squares", "one", "above", "none"])),
        limit_kind=limit_kind,
        limit=0.0 if is_at_rest and limit_kind == "plain" else rng.uniform(0.3, 2.5),
        price=float(rng.choice([3.0, 1e3] if is_mixed else [3.0, 1e3, 1e6])) if rng.random() < 0.3 else None,
        backoff=float(rng.choice([-1.0, 0.1, 0.5, 1.0])),
        state_unit=units[0],
        input_unit=units[1],
        cost_unit=units[2],
    )


def _model(case: Case) -> dr.Model:
    nx, integers = case.B.shape
    unit = case.state_unit

    def step(v: SimpleNamespace) -> dict[str, ca.SX]:
        x = v.x / unit
        following = case.A @ x + (1 + case.spread * v.w) * (case.B @ v.k) + ca.DM(np.eye(nx)[0]) * v.w
        following += case.bend * ca.sin(x) * v.k[0]
        if case.b is not None:
            following += ca.DM(case.b) * v.u / case.input_unit
        return {"x": following * unit}

    return dr.Model.discrete(
        step,
        states={"x": nx},
        inputs={"k": integers} if case.b is None else {"k": integers, "u": 1},
        parameters={"w": 0.0},
        integer=["k"],
        delay={"k": case.delay},
    )


def controller(case: Case) -> dr.ScenarioMPC:
    unit = case.state_unit

    def terminal_cost(v: SimpleNamespace) -> ca.SX:
        return case.cost_unit * case.state_cost(CASADI, v.x / unit - case.target)

    def stage_cost(v: SimpleNamespace) -> ca.SX:
        cost = case.integer_cost(CASADI, v.k, v.previous.k)
        if case.b is not None:
            cost += case.continuous_cost(CASADI, v.u / case.input_unit)
        return terminal_cost(v) + case.cost_unit * cost

    limit = dr.Constraint(
        lambda v: case.limited(CASADI, v.x) <= case.limit * unit,
        soft=None if case.price is None else case.price * case.cost_unit / unit,
        tolerance=1e-8 * unit,
    )
    constraints = {"limit": limit}
    bounds = {"k": (case.lowest, None if case.is_bound_a_row else case.highest)}
    if case.is_bound_a_row:
        constraints["most"] = lambda v: v.k <= case.highest
    if case.b is not None and case.bound is not None:
        bounds["u"] = (-case.bound * case.input_unit, case.bound * case.input_unit)
    problem = dr.ControlProblem(
        _model(case),
        case.horizon,
        stage_cost=stage_cost,
        terminal_cost=terminal_cost,
        constraints=constraints,
        input_bounds=bounds,
        blocks=case.blocks,
    )
    uncertainty = dr.Uncertainty(constant={"w": case.disturbances})
    options = {}
    if case.gain is not None:
        options = {
            "policy": "feedback",
            "gain": np.vstack([0 * case.gain, case.gain * case.input_unit / unit]),
        }
    return dr.ScenarioMPC(problem, uncertainty, scenarios=len(case.disturbances), **options)


def _sequences(case: Case) -> np.ndarray:
    """Every sequence of integers, (step, integer, sequence)."""
    shape = (len(case.blocks), case.B.shape[1])
    moves = np.array(list(itertools.product(range(case.lowest, case.highest + 1), repeat=np.prod(shape))))
    return moves.T.reshape(*shape, -1).repeat(case.blocks, axis=0).astype(float)


def _with_past(k: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The integers of the step before each step."""
    return np.concatenate([np.broadcast_to(last[: k.shape[1], None], k.shape[1:])[None], k[:-1]])


def replayed(
    case: Case, plan: dr.Plan, k: np.ndarray, u: np.ndarray, backoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """The cost and the largest violation of each sequence of `k`, with the mean continuous input `u`, (step,)."""
    w = case.disturbances
    x = np.tile(case.x[:, None, None], (1, k.shape[2], len(w)))
    target = case.target[:, None, None]
    before = _with_past(k, plan.last_input)
    cost = np.zeros(x.shape[1:])
    violation = np.full(k.shape[2], -np.inf)
    for step in range(case.horizon):
        acting = (before if case.delay else k)[step]
        cost += case.state_cost(NUMPY, x - target)
        cost += case.integer_cost(NUMPY, k[step, ..., None], before[step, ..., None])
        following = np.tensordot(case.A, x, 1) + (case.B @ acting)[..., None] * (1 + case.spread * w)
        following += case.bend * np.sin(x) * acting[0, :, None]
        following[0] += w
        if case.b is not None:
            applied = np.full(x.shape[1:], u[step])
            if case.gain is not None:
                applied += np.tensordot(case.gain, x - x.mean(axis=2, keepdims=True), 1)
            cost += case.continuous_cost(NUMPY, applied[None])
            violation = np.maximum(violation, np.abs(applied).max(axis=1) - (case.bound or np.inf))
            following += case.b[:, None, None] * applied
        x = following
        if plan.problem.controllable[0, step]:
            margin = case.limited(NUMPY, x).max(axis=1) - case.limit + backoff
            if case.price is None:
                violation = np.maximum(violation, margin)
            else:
                cost += case.price * np.maximum(margin, 0.0)[:, None]
    return (cost + case.state_cost(NUMPY, x - target)).mean(axis=1), violation


def _costs_with_continuous(case: Case, plan: dr.Plan, backoff: float) -> Iterator[float]:
    """The least cost of each sequence of integers. Infinite if it has no plan."""
    count = len(case.disturbances)
    first = np.eye(len(case.x))[0]
    acting = cp.Parameter(case.horizon)
    moves = cp.Variable(len(case.blocks))
    states = [cp.Variable((case.horizon + 1, len(case.x))) for _ in range(count)]
    mean = sum(states) / count
    cost = 0
    constraints = []
    for x, w in zip(states, case.disturbances, strict=True):
        u = np.eye(len(case.blocks)).repeat(case.blocks, axis=0) @ moves
        if case.gain is not None:
            u = u + (x - mean)[:-1] @ case.gain
        pushes = cp.outer(acting, (1 + case.spread * w) * case.B[:, 0]) + np.tile(
            first * w, (case.horizon, 1)
        )
        constraints += [x[0] == case.x, x[1:] == x[:-1] @ case.A.T + cp.outer(u, case.b) + pushes]
        if case.bound is not None:
            constraints += [u <= case.bound, u >= -case.bound]
        cost += case.continuous_cost(CVXPY, u) / count
        cost += sum(case.state_cost(CVXPY, x[step] - case.target) for step in range(case.horizon + 1)) / count
    for step in np.flatnonzero(plan.problem.controllable[0]) + 1:
        margins = cp.hstack([case.limited(CVXPY, x[step]) - case.limit + backoff for x in states])
        if case.price is None:
            constraints.append(margins <= 0)
        else:
            cost += case.price * cp.pos(cp.max(margins))
    program = cp.Problem(cp.Minimize(cost), constraints)

    k = _sequences(case)
    before = _with_past(k, plan.last_input)
    own_costs = sum(case.integer_cost(NUMPY, *pair) for pair in zip(k, before, strict=True)) + np.zeros(
        k.shape[2]
    )
    for sequence, own in zip((before if case.delay else k)[:, 0].T, own_costs, strict=True):
        acting.value = sequence
        yield own + program.solve(solver="CLARABEL")


def least_cost(case: Case, plan: dr.Plan, backoff: float) -> float:
    """Of the problem that `plan` is about. Infinite if it is infeasible."""
    if case.b is not None:
        return min(_costs_with_continuous(case, plan, backoff))
    costs, violations = replayed(case, plan, _sequences(case), np.empty(0), backoff)
    return costs[violations <= 0].min(initial=np.inf)


def _is_admissible(case: Case, plan: dr.Plan) -> bool:
    k = plan.inputs[:, : case.B.shape[1]]
    return bool((k[..., None] == _sequences(case)).all(axis=(0, 1)).any())


def judge(case: Case, plan: dr.Plan, backoff: float) -> str:
    """The plan's status, with "wrong" in front if enumeration refutes it."""
    name = plan.status.name
    if not _is_admissible(case, plan.recovery or plan):
        return f"wrong {name}"
    if plan.status is dr.Status.INFEASIBLE:
        return name if least_cost(case, plan, backoff + BORDERLINE) == np.inf else f"wrong {name}"
    if not plan.solved:
        return name
    k = plan.inputs[:, : case.B.shape[1], None]
    (cost,), (violation,) = replayed(case, plan, k, plan.inputs[:, -1] / case.input_unit, backoff)
    allowed = COST_TOLERANCE * (1 + abs(cost))
    is_right = violation <= ROW_TOLERANCE and abs(plan.cost / case.cost_unit - cost) <= allowed
    if is_right and plan.status is dr.Status.SOLVED:
        is_right = cost <= least_cost(case, plan, backoff) + allowed
    return name if is_right else f"wrong {name}"


def plans(case: Case) -> list[dr.Plan]:
    """From cold, and then warm with a back-off."""
    mpc = controller(case)
    x = case.x * case.state_unit
    cold = mpc.plan(x)
    return [
        cold,
        mpc.plan(x, previous=cold.recovery or cold, backoff={"limit": case.backoff * case.state_unit}),
    ]


def outcomes(seed: int) -> list[str]:
    """Of the cold plan and the warm one."""
    case = draw_case(seed)
    cold, warm = plans(case)
    return [judge(case, cold, 0.0), judge(case, warm, case.backoff)]
