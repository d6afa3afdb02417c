"""Estimates of the time that each way of solving a QP takes, by which the faster one is chosen.

They were fitted on one processor, and `python -m benchmarks.control.long_horizons crossover` checks them. They depend
on sizes alone, so a problem is solved the same way on every machine. All are in nanoseconds.
"""

from drmpc.control.solvers.stages import Stages

# One node of the dense recursion, with m variables: BLAS calls, passes over m² entries, and m³ multiplications.
_DENSE_CALLS = 2_000
_DENSE_ENTRY = 6
_DENSE_PRODUCT = 0.03
# One listed product of the sparse recursion, and each scenario that it runs along.
_LISTED_PRODUCT = 2.4
_LANE = 0.5

_ITERATIONS = 12  # Of the interior-point method, for one QP.
_ITERATION = 60_000  # Its calls from Python.
_ROW = 15  # Each row at each step, in one iteration.

# The condensed QP in N decisions: N³, and the sensitivity of each variable and row at each step to each decision.
_FACTOR = 0.12
_SENSITIVITY = 3.0
# A nonlinear plant needs new factors for each QP, and new sensitivities from products with each step's Jacobian.
_NEW_FACTOR = 0.2
_SENSITIVITY_PRODUCT = 0.35
MAX_DECISIONS = 2_000  # It is dense in them.
_MOST_SENSITIVITIES = 2_000_000  # They are kept in several forms, and grow with the square of the horizon.


def dense_recursion(stages: Stages, count: int) -> float:
    """One step of one iteration, for `count` scenarios."""
    m = stages.m
    return count * (_DENSE_CALLS + _DENSE_ENTRY * m**2 + _DENSE_PRODUCT * m**3)


def sparse_recursion(stages: Stages, count: int, products_in_rows: int, slopes: int) -> float:
    """The same, with so many nonzero `slopes` in the dynamics, and so many products of two slopes of one row."""
    m = stages.m
    products = products_in_rows + slopes * (stages.n + m / 2) + stages.nu * m**2 / 2
    return products * (_LISTED_PRODUCT + _LANE * count)


def prefers_riccati(stages: Stages) -> bool:
    """Whether a QP on one scenario is better solved by the interior-point method than condensed."""
    rows = stages.own_rows + 2 * stages.nu
    involved = len(stages.involved)
    passing = stages.m - involved  # An input in transit has one slope, and condensing skips it.
    slopes = (involved - stages.nu) * involved + passing
    recursion = min(dense_recursion(stages, 1), sparse_recursion(stages, 1, rows, slopes))
    riccati = _ITERATIONS * (_ITERATION + stages.horizon * (recursion + _ROW * rows))

    decisions = len(stages.problem.blocks) * stages.nu
    sensitivities = decisions * stages.horizon * (involved + stages.own_rows)
    condensing = _FACTOR * decisions**3 + _SENSITIVITY * sensitivities
    if riccati < condensing or decisions > MAX_DECISIONS or sensitivities > _MOST_SENSITIVITIES:
        return True
    renewing = _NEW_FACTOR * decisions**3 + _SENSITIVITY_PRODUCT * decisions * stages.horizon * slopes
    return riccati < condensing + renewing and not stages.is_linear_quadratic
