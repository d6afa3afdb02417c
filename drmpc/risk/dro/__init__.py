"""Kernel DRO: decisions in cvxpy that minimise a worst case. Only a solve loads cvxpy."""
