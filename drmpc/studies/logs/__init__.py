"""Certificates for logged runs, from any tool or a real plant."""

from drmpc.studies.logs.certify import certify_log

__all__ = ["certify_log"]
