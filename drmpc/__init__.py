"""Distributionally robust model predictive control with proven risk bounds."""

from drmpc.control import Controller, Plan, ScenarioMPC, SolverError, Status, scenario_count, scenario_risk
from drmpc.modeling import Constraint, ControlProblem, Model, Riccati, Uncertainty
from drmpc.studies.tables import read_table

__all__ = [
    "Constraint",
    "ControlProblem",
    "Controller",
    "Model",
    "Plan",
    "Riccati",
    "ScenarioMPC",
    "SolverError",
    "Status",
    "Uncertainty",
    "read_table",
    "scenario_count",
    "scenario_risk",
]
