"""Ambiguity sets."""
