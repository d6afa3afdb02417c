"""Models, control problems, uncertainty and their batched evaluation."""
