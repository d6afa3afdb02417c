"""Worst-case risk from samples. Knows no CasADi and no control."""
