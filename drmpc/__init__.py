"""Distributionally robust model predictive control with proven risk bounds."""

from drmpc.control import Controller, Plan, SolverError, Status
from drmpc.modeling import Constraint, ControlProblem, Model, Uncertainty
from drmpc.studies.tables import read_table

__all__ = [
    "Constraint",
    "ControlProblem",
    "Controller",
    "Model",
    "Plan",
    "SolverError",
    "Status",
    "Uncertainty",
    "read_table",
]
