"""The set of drifts, spreads and outliers."""
