"""How the search for a step ends, and what a user is told of a failure."""

PROPOSED, NOT_FINITE, NOT_CONVEX, TOO_UNSTABLE, QP_BROKE_DOWN, NO_LEAST_VIOLATION, FAILED_IN_PYTHON = range(7)
CAUSES = {
    NOT_FINITE: "the derivatives are not finite",
    NOT_CONVEX: "the cost is not convex",
    TOO_UNSTABLE: "the plant is too unstable to be condensed over this horizon",
    QP_BROKE_DOWN: "the active rows did not settle",
    NO_LEAST_VIOLATION: "the least violation was not found",
}
NO_ROOM = "the constraints are met to round-off, but leave no room for a step"


class QPFailure(Exception):
    """A QP solver in Python broke down."""
