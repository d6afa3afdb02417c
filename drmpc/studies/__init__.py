"""Closed-loop simulation of any controller."""
