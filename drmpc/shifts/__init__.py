"""Shifted uncertainties, and the monitor that detects them."""
