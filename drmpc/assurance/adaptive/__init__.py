"""Tightening from what really happens, with a bound on the violations of any sequence."""
