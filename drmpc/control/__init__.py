"""The controller protocol, plans, and scenario MPC with its solvers."""
