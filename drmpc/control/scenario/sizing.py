"""How many scenarios a controller takes, and whether they fit into memory."""

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import count
from drmpc.control.solvers.policies import PolicyKind
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.work import prefers_riccati
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.recorded import SCENARIO
from drmpc.risk.statistics.classical import scenario_count

DEFAULT_SCENARIOS = 20
MAX_NODE_VALUES = 250_000_000  # 2 GB


def given_count(uncertainty: Uncertainty | None, scenarios: int | None, weights: ArrayLike | None) -> int:
    """The count asked for, or that of the weights, or the default if there are that many recorded rows."""
    if scenarios is not None:
        total = count("scenarios", scenarios)
    elif weights is not None:
        total = count("scenarios", np.size(weights))
    else:
        recorded = {} if uncertainty is None else uncertainty.row_counts
        total = min(recorded.get(SCENARIO, DEFAULT_SCENARIOS), DEFAULT_SCENARIOS)
    return 1 if uncertainty is None else total


def count_for_risk(
    problem: ControlProblem,
    uncertainty: Uncertainty,
    policy: PolicyKind,
    risk: float,
    confidence: float,
    discard: int,
) -> int:
    """The count that the scenario approach asks for."""
    if policy.has_recourse:
        raise ValueError("risk cannot choose the scenarios under recourse, whose decisions grow with them")
    if problem.model.integer:
        raise ValueError(
            "risk cannot choose the scenarios for integer inputs, since its bound needs a convex program; "
            "give scenarios, and certify with CertifiedMPC"
        )
    decisions = len(problem.blocks) * problem.model.nu
    needed = scenario_count(risk=risk, confidence=confidence, decisions=decisions, discard=discard)
    rows = uncertainty.row_counts.get(SCENARIO, needed)
    if rows < needed:
        raise ValueError(f"risk={risk} takes {needed} scenarios, but only {rows} rows are recorded")
    return needed


def drawn_entries(problem: ControlProblem, uncertainty: Uncertainty | None) -> tuple[int, ...]:
    """The entries of the flat parameter vector that `uncertainty` draws."""
    names = () if uncertainty is None else (*uncertainty.constant, *uncertainty.per_step)
    parameters = problem.model.parameters
    return tuple(parameters.entries(name for name in parameters if name in names))


def check_memory(stages: Stages, policy: PolicyKind, scenarios: int) -> None:
    """Refuse a program whose nodes would not fit."""
    budget = MAX_NODE_VALUES // (stages.horizon + 1)
    # Three iterates, whose Jacobians may be dense, and a Hessian with its factors.
    squares = 3 * len(stages.involved) ** 2 + 2 * stages.m**2
    if scenarios == 1 and squares <= budget:
        return
    is_affine = not policy.has_recourse and stages.is_linear_quadratic
    if squares > budget and (not is_affine or prefers_riccati(stages)):
        raise ValueError(
            f"the horizon is limited to {max(MAX_NODE_VALUES // squares - 1, 0):,} for {stages.m:,} states and "
            f"inputs, got {stages.horizon:,}; use a shorter horizon or a reduced model"
        )
    if is_affine:
        per_node = stages.m + len(stages.names) + 2 * stages.problem.model.np  # One simulation and its data.
    else:
        per_node = 3 * stages.width + 2 * stages.m**2
    most = budget // per_node
    if scenarios > most:
        raise ValueError(f"scenarios is limited to {most:,} for a problem of this size, got {scenarios:,}")
