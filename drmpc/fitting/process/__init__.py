"""The time-series model of the disturbances, and its estimation. Knows no plant."""
