"""Certifying and tightening a controller: where risk and control meet."""
