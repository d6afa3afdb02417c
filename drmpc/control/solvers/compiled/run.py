"""The state of one SQP run, and how it can end."""

from drmpc._shared.jit import helper, helper_inline
from drmpc._shared.structs import Cube, Hook, Matrix, Struct, Vector
from drmpc.control.solvers.compiled.line_search import LineSearch
from drmpc.control.solvers.compiled.measure import is_feasible
from drmpc.control.solvers.compiled.nodes import (
    WHOLE,
    Nodes,
    Point,
    Proposal,
    evaluate,
)
from drmpc.control.solvers.compiled.trajectories import simulate

(  # How a run ends. The first three give a plan.
    SOLVED,
    AT_KINK,
    FEASIBLE_IN_BUDGET,
    OUT_OF_BUDGET,
    LEAST_VIOLATION,
    START_NOT_FINITE,
    TOO_COARSE,
    NO_CONVERGENCE,
    STALLED,
    NO_BOTTOM,
    NO_STEP,
    GOES_ON,
) = range(12)
RECENT = 2  # Under a budget, so many earlier iterates are kept, since one may be the last that is feasible.


class Run(Struct):
    """One run from one start."""

    nodes: Nodes
    step: Proposal
    search: LineSearch
    iterate: Point
    spare: Point
    # The first two hooks return `PROPOSED`, or why they failed.
    propose: Hook  # It is given the kind of Hessian.
    propose_lifted: Hook  # It is given 1 if the last step's costate may give the dynamics their curvature.
    differentiate: Hook
    differentiate_mean: Hook
    search_line: Hook
    crosses_kink: Hook
    straddles_kink: Hook
    is_rough: Hook  # Whether the discretisation will have to be refined anyway.
    clock: Hook  # In nanoseconds
    # Of the problem
    is_linear_quadratic: bool
    is_smooth: bool
    has_cost: bool
    has_epigraph: bool
    refines: bool
    has_mean: bool  # Whether the mean scenario's exact Hessian may stand for that of all.
    # Of this run
    expects_curvature: bool
    deadline: float  # In nanoseconds
    most_iterations: float
    # What it has found
    iterations: int
    has_step: bool
    curved: bool
    is_lifted: bool
    failure: int  # Of the last proposal
    elastic_steps: int
    first_shortfall: float  # What the first of them expected to leave.
    violation: float  # What the last of them started from.
    # What it goes on from
    hessian: int  # The kind for the next step, unless that is curved.
    mean_steps: int  # Those that took the mean scenario's exact Hessian. -1 until it is needed.
    drift: float  # How far the iterate has moved since the Hessian was made.
    doubts: int  # How often a new piece or damping has kept it from ending.
    last_size: float
    largest_input: float  # That any step has led to.
    moves: Vector  # Each variable's largest in the last step.
    kept: int  # The iterates that have been kept under a budget.
    recent: Cube  # Their w, and then that of the start.
    aim: Matrix  # The w that a whole step leads to.
    went_back: bool  # The outcome is older than the latest of them.


@helper_inline
def meets_constraints(run: Run, point: Point, gaps: float, round_off: float) -> bool:
    return is_feasible(point.cost, point.summary, run.nodes.tolerances, gaps, round_off)


@helper
def simulated(run: Run, w: Matrix) -> Point:
    """The spare point, at the trajectories that the policy in `w` really gives."""
    simulate(run.nodes.scenarios, w, run.nodes.substeps, run.spare.point)
    evaluate(run.nodes, run.spare, WHOLE)
    return run.spare


@helper
def largest_move(run: Run, first: int, sizes: Vector, stop: int) -> float:
    """That of the variables from `first` to before `stop`, relative to their `sizes`."""
    largest = 0.0
    for i in range(first, stop):
        largest = max(largest, run.moves[i] / sizes[i - first] if run.moves[i] else 0.0)
    return largest


@helper_inline
def adopt_simulation(run: Run) -> None:
    """Make the last `simulated` point the iterate."""
    true = run.spare
    run.spare = run.iterate
    run.iterate = true


@helper_inline
def is_trusted(run: Run) -> bool:
    """Whether the step's QP was the problem itself."""
    return run.is_linear_quadratic or (run.is_lifted and run.step.exact)
