"""Tube MPC for linear plants: back-offs that are found once, and one QP at each step."""

from drmpc.assurance.tube.mpc import TubeMPC

__all__ = ["TubeMPC"]
