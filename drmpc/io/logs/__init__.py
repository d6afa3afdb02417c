"""The one reader of plant logs."""
