"""Reads tables and writes files."""
