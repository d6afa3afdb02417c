"""Three ways to write x ↦ x: plainly, as a table that is compiled, and as one that only CasADi evaluates."""

import casadi as ca
import pytest

TABLE = ca.interpolant("identity", "linear", [[-1.0, 1.0]], [-1.0, 1.0])
_VALUES_AS_ARGUMENTS = ca.interpolant("open", "linear", [[-1.0, 1.0]], 1)


def in_casadi(x):
    return _VALUES_AS_ARGUMENTS(x, [-1.0, 1.0])


ENGINES = pytest.mark.parametrize(
    "through", [lambda x: x, TABLE, in_casadi], ids=["plain", "table", "casadi"]
)
