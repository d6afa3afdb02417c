"""Keeps the samples that plan, those that tighten and those that certify apart."""
