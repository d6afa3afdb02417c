"""The drmpc command."""
