"""The controller protocol, plans, and scenario MPC with its solvers."""

from drmpc.control.controller import BaseController, Controller, as_controller
from drmpc.control.plan import Plan, SolverError, Status, clock

__all__ = ["BaseController", "Controller", "Plan", "SolverError", "Status", "as_controller", "clock"]
