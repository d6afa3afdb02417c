"""Confidence bounds, and the test that samples are independent."""
