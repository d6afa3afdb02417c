"""The plan that violates least, which stands in for a failed one."""
