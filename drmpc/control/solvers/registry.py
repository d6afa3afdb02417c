"""The values of `ScenarioMPC(solver=...)`."""

from drmpc._shared.checks import unknown_name
from drmpc.control.solvers.default import AutoSolver, SqpSolver
from drmpc.control.solvers.integer.solver import IntegerSolver
from drmpc.control.solvers.nonlinear.ipopt import IpoptSolver
from drmpc.control.solvers.protocol import Solver, Structure

SOLVERS: dict[str, type[Solver]] = {
    "auto": AutoSolver,
    "sqp": SqpSolver,
    "ipopt": IpoptSolver,
}
_BUILT_IN = list(SOLVERS.values())


def solver_type(name: str, structure: Structure) -> type[Solver]:
    """The solver of this name, if there is one and it takes such tasks."""
    if not isinstance(name, str) or name not in SOLVERS:
        raise ValueError(f"solver: {unknown_name(name, SOLVERS)}")
    kind = SOLVERS[name]
    if structure.stages.problem.model.integer:
        if name != "auto":
            raise ValueError(f"solver={name!r} takes no integer inputs; leave solver out")
        kind = IntegerSolver
    reason = kind.refusal(structure)
    if reason is not None:
        raise ValueError(f"solver={name!r} cannot take this problem: {reason}")
    return kind


def built_in_solver(name: str, structure: Structure) -> Solver | None:
    """The solver of this name if it is ours, and else the first of ours that takes such tasks, if one does.

    A recovery changes which rows are soft from one task to the next, which a user's solver need not expect.
    """
    if structure.stages.problem.model.integer:
        return IntegerSolver(structure)
    wanted = [SOLVERS[name]] if SOLVERS.get(name) in _BUILT_IN else _BUILT_IN
    for kind in wanted:
        if kind.refusal(structure) is None:
            return kind(structure)
    return None
