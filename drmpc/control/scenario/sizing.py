"""How many scenarios a controller takes, and whether a problem of that size is accepted."""

from typing import Any

import numpy as np

from drmpc._shared.checks import count
from drmpc.control.solvers.stages import Stages
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.uncertainty import SCENARIO
from drmpc.risk.statistics.classical import scenario_count

DEFAULT_SCENARIOS = 20
MAX_DECISIONS = 2_000
MAX_NODE_VALUES = 250_000_000


def given_count(uncertainty: Uncertainty | None, scenarios: int | None, weights: Any) -> int:
    """The count asked for, or that of the weights, or the default if there are that many recorded rows."""
    if scenarios is None:
        rows = (uncertainty or Uncertainty()).row_counts.get(SCENARIO, DEFAULT_SCENARIOS)
        scenarios = min(rows, DEFAULT_SCENARIOS) if weights is None else np.size(weights)
    total = count("scenarios", scenarios)
    return 1 if uncertainty is None else total


def count_for_risk(
    problem: ControlProblem,
    uncertainty: Uncertainty,
    policy: str,
    risk: float,
    confidence: float,
    discard: int,
) -> int:
    if policy == "recourse":
        raise ValueError("risk cannot choose the scenarios under recourse, whose decisions grow with them")
    decisions = problem.horizon * problem.model.nu
    needed = scenario_count(risk=risk, confidence=confidence, decisions=decisions, discard=discard)
    if (rows := uncertainty.row_counts.get(SCENARIO, needed)) < needed:
        raise ValueError(f"risk={risk} takes {needed} scenarios, but only {rows} rows are recorded")
    return needed


def check_size(stages: Stages, policy: str, scenarios: int) -> None:
    if policy != "recourse" and (decisions := stages.horizon * stages.nu) > MAX_DECISIONS:
        raise ValueError(f"horizon × inputs is limited to {MAX_DECISIONS:,}, got {decisions:,}")
    per_node = stages.m + len(stages.names) + 2 * stages.problem.model.np
    if stages.matrices is None or policy == "recourse":
        per_node = 3 * stages.width + 2 * stages.m**2
    if (most := MAX_NODE_VALUES // (per_node * (stages.horizon + 1))) < scenarios:
        raise ValueError(f"scenarios is limited to {most:,} for a problem of this size, got {scenarios:,}")
