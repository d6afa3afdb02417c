"""Samples, regions, and the losses whose worst mean is bounded."""
