"""Types, checks and helpers that every layer uses."""
