"""The race against acados and fatrop."""
