"""CasADi expressions as tapes that run on many samples at once."""
