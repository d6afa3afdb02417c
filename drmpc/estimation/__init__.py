"""Sensors, state estimators and their errors."""
