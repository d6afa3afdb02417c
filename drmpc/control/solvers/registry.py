"""The values of `ScenarioMPC(solver=...)`."""

from drmpc._shared.checks import unknown_name
from drmpc.control.solvers.default import AutoSolver, SqpSolver
from drmpc.control.solvers.nonlinear.ipopt import IpoptSolver
from drmpc.control.solvers.protocol import Solver, Structure

SOLVERS: dict[str, type[Solver]] = {
    "auto": AutoSolver,
    "sqp": SqpSolver,
    "ipopt": IpoptSolver,
}


def solver_type(name: str, structure: Structure) -> type[Solver]:
    """The solver of this name, if there is one and it takes such tasks."""
    if not isinstance(name, str) or name not in SOLVERS:
        raise ValueError(f"solver: {unknown_name(name, SOLVERS)}")
    reason = SOLVERS[name].refusal(structure)
    if reason is not None:
        raise ValueError(f"solver={name!r} cannot take this problem: {reason}")
    return SOLVERS[name]
