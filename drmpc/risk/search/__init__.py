"""Searches over a continuous support, and the proofs that nothing was missed."""
