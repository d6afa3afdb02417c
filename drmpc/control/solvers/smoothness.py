"""Where an expression is not smooth. Its derivatives do not tell: the second one of |x| is 0 everywhere."""

import casadi as ca

KINKS = frozenset({ca.OP_FABS, ca.OP_FMAX, ca.OP_FMIN})
# These have a value where they have no derivative, as √x has at 0.
ROOTS = frozenset(
    {ca.OP_SQRT, ca.OP_POW, ca.OP_CONSTPOW, ca.OP_HYPOT, ca.OP_ATAN2, ca.OP_ASIN, ca.OP_ACOS, ca.OP_ACOSH}
)


def applies(operations: frozenset[int], expression: ca.SX, variables: ca.SX) -> bool:
    """Whether `expression` applies one of the `operations` to anything that depends on `variables`."""
    function = ca.Function("whole", ca.symvar(expression), [expression])
    found = [
        index for index in range(function.n_instructions()) if function.instruction_id(index) in operations
    ]
    return bool(found) and bool(ca.depends_on(function.instructions_sx()[found], variables))
