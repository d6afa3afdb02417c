"""Three ways from a log to the series that is fitted: read it, solve for it, or filter for it."""
