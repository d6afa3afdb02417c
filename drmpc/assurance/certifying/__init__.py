"""From a plan to its certificate and verdict."""
