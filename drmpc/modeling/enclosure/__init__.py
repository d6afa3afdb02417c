"""Proven bounds on the margins of samples whose draws may move."""
