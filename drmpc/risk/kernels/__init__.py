"""Kernels, their bandwidths, and their fast evaluation."""
