"""The solvers behind `ScenarioMPC`."""
