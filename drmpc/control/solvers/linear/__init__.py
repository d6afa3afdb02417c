"""The solver for linear plants with quadratic costs."""
