"""The lock that every caller of IPOPT takes."""

from threading import RLock

# IPOPT and MUMPS keep state of their own, and a CasADi solver's `stats()` are those of its latest call. Hold this
# from the call until its statistics are read. It belongs to the process, so no pickled object may store it.
# Whoever needs `SYMBOLIC_LOCK` as well takes this one first, so never run IPOPT inside `problem.compiled`.
IPOPT_LOCK = RLock()
