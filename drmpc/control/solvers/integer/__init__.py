"""The solver for plants with integer inputs."""
