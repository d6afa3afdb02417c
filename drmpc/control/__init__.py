"""The controller protocol, plans, and scenario MPC with its solvers."""

from drmpc.control.counts import scenario_count
from drmpc.control.mpc import ScenarioMPC
from drmpc.control.plan import Controller, Plan, SolverError, Status, clock

__all__ = [
    "Controller",
    "Plan",
    "ScenarioMPC",
    "SolverError",
    "Status",
    "clock",
    "scenario_count",
]
