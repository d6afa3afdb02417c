"""Scenario MPC."""
