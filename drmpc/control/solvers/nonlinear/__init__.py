"""The solvers for nonlinear plants."""
