"""Certificates for logged runs, from any tool or a real plant."""
