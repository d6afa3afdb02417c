"""Which Hessian the SQP's next step takes: the cheapest with which steps still shrink fast.

It starts with the cost's along the mean scenario. Slow steps bring in the Lagrangian's, along the mean scenario and
then along each. A step that the line search cut brings in all scenarios. Any of them is kept while little changes.
"""

from drmpc._shared.jit import helper
from drmpc._shared.lanes import LANES, larger, largest, load, spread
from drmpc.control.solvers.compiled.nodes import COST_HESSIAN, KEPT_HESSIAN, MEAN_COST_HESSIAN, Nodes, Point
from drmpc.control.solvers.compiled.run import Run

# A rate is the ratio of two steps' sizes in a row.
_SLOW_RATE = 0.4  # Above this the exact Hessian takes over.
_SLOW_RATE_IF_EXPECTED = 0.1  # The same, if the solve before needed it.
_SLOW_RATE_FOR_MEAN = 0.05  # Above this that of the mean scenario does, which costs less than a step.
# A Hessian is kept while the inputs and states have moved by less than these shares since it was made,
_KEEPS_HESSIAN = 0.5
_KEEPS_EXACT_HESSIAN = 0.02
_SAME_DERIVATIVE = 0.4  # and no step changes a derivative by more than this one.


@helper
def choose_hessian(run: Run, size: float, state_move: float) -> None:
    """Set `hessian`, `curved` and `mean_steps` after a step that moved inputs and states by these shares."""
    step = run.step
    is_whole = run.search.length == 1
    rate = 0.0 if step.remaining or not size else size / run.last_size
    if run.has_mean and not (run.curved or run.expects_curvature) and run.mean_steps < 0 and is_whole:
        is_slow = rate > _SLOW_RATE_FOR_MEAN
        run.mean_steps += is_slow
    else:
        is_slow = rate > (_SLOW_RATE_IF_EXPECTED if run.expects_curvature else _SLOW_RATE)
        # Newton's first step makes up for all the short ones before it.
        is_newtons_first = run.mean_steps == 1 and is_whole
        if is_slow and run.hessian != KEPT_HESSIAN and not is_newtons_first:
            run.curved = not run.is_linear_quadratic

    run.drift = max(size, state_move) + (run.drift if run.hessian == KEPT_HESSIAN else 0.0)
    most_drift = 0.0 if run.expects_curvature else _KEEPS_HESSIAN
    if run.curved or run.mean_steps >= 0:
        most_drift = _KEEPS_EXACT_HESSIAN if run.is_smooth else 0.0
    if not is_whole or run.hessian == COST_HESSIAN:
        run.hessian = COST_HESSIAN
    elif step.may_keep and run.drift < most_drift and not is_slow and not step.remaining:
        run.hessian = KEPT_HESSIAN
    else:
        run.hessian = MEAN_COST_HESSIAN


@helper
def has_changed(nodes: Nodes, before: Point, after: Point) -> bool:
    """Whether a curvature of the cost, or the effect of a variable on the next state, is much changed at any node.

    A Hessian from a stiffer place, as from inside a penalty, would make steps so short that they pass for convergence.
    """
    end = before.values.shape[1]
    excess = spread(0.0)
    for index in range(nodes.hessian.starts[-1]):
        entry = nodes.hessian.entries[index]
        for at in range(0, end, LANES):
            old = load(before.values, (entry, at), end - at)
            change = abs(load(after.values, (entry, at), end - at) - old)
            excess = larger(change - _SAME_DERIVATIVE * abs(old), excess)
    columns = nodes.dynamics_t
    end -= nodes.scenarios.count
    for j in range(nodes.m):
        for at in range(0, end, LANES):
            effect = spread(0.0)
            change = spread(0.0)
            for index in range(columns.starts[j], columns.starts[j + 1]):
                relative = 1 / after.size[columns.columns[index]]
                old = load(before.values, (columns.entries[index], at), end - at)
                new = load(after.values, (columns.entries[index], at), end - at)
                effect = larger(abs(old) * relative, effect)
                change = larger(abs(new - old) * relative, change)
            excess = larger(change - _SAME_DERIVATIVE * effect, excess)
    return largest(excess) > 0
