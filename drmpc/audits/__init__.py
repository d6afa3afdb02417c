"""Audits: where a finished design is weakest, and the fixed back-offs that would mend it."""
