"""The search for back-offs."""
