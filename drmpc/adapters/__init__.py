"""Controllers and models from other tools."""
