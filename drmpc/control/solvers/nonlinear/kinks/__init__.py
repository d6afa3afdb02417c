"""The SQP subproblem for costs and rows with convex kinks: a QP in which the heights of `epigraph` are variables."""
