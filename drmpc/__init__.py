"""Distributionally robust model predictive control with proven risk bounds."""
