"""The tolerances that several solvers share."""

ROUND_OFF = 1e-9  # Relative to a row's scale.
INSIDE = 1e-12  # Rows are met with this relative room, so that round-off does not show as a violation.
USABLE_TOLERANCE = 0.9  # The share of a row's tolerance that a QP may use up. The rest is for round-off.
PROXIMAL = 1e-7  # Relative to the gradient. It makes a linear cost definite, and vanishes with the step.
DIAGONAL_ROUND_OFF = 1e-13  # A Hessian's diagonal grows by this share, so that round-off leaves it definite.
LEAST_DAMPING = 1e-6  # Of the steps that violate least, it picks the shortest.
# Penalties alone have nearly flat edges, along which proximal steps creep. A relative gain under this ends a solve.
FLAT = 1e-8
UNBOUNDED = 1e30
TINY = 1e-300  # Added to a divisor that may be 0.
MAX_GROWTH = 1e5  # Of a deviation over the horizon. Condensing squares it, and loses that many digits.
