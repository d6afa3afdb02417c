"""The solvers behind `ScenarioMPC`. `protocol` says what one is, and `registry` lists them."""
