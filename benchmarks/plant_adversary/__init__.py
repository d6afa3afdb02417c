"""Tests whether the risk figures that a user reads are true of the plant.

Only drmpc's public names are used. The truth comes from closed forms, NumPy recursions and SciPy's integrators.
"""
