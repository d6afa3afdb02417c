"""The controller protocol, plans, and scenario MPC with its solvers."""

from drmpc.control.plan import Controller, Plan, SolverError, Status, clock

__all__ = ["Controller", "Plan", "SolverError", "Status", "clock"]
