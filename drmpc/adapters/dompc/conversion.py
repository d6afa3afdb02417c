"""A do-mpc design as a `ControlProblem` for drmpc's own solver."""

from dataclasses import replace
from typing import Any

import numpy as np

from drmpc.adapters.dompc.controller import DoMPCController, from_do_mpc
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.modeling import Constraint, ControlProblem
from drmpc.modeling.model import ACCURACY


def problem_from_do_mpc(mpc: Any, **options: Any) -> ControlProblem:
    """The design's model, costs and constraints, for `ScenarioMPC`. The options are those of `from_do_mpc`.

    Parameters are nominal at the design's first combination. What would make it another problem is refused.
    """
    options.setdefault("accuracy", ACCURACY)
    controller = from_do_mpc(mpc, **options)
    design, problem = controller.design, controller.problem
    _check_program(design)
    _check_forecasts(controller, options.get("profiles") or {})
    constraints = dict(problem.constraints)
    for limit in design.limits:
        if limit.penalty is not None and np.isfinite(limit.maximum_violation):
            hard = replace(limit, value=limit.value + limit.maximum_violation, penalty=None)
            constraints[f"{limit.name}_maximum"] = hard.constraint(None)
        if limit.penalty is not None:
            constraints[limit.name] = _weighted(constraints[limit.name], design)
    return problem.replace(constraints=constraints)


def _weighted(constraint: Constraint, design: DesignReader) -> Constraint:
    """do-mpc averages the cost over its scenarios but sums their penalties."""
    return replace(constraint, soft=(constraint.soft or 0.0) * design.program.counts[-1])


def _check_program(design: DesignReader) -> None:
    program, soft = design.program, any(limit.penalty for limit in design.limits)
    inputs = [bounds[program.u] for bounds in (program.lower, program.upper)]
    unsupported = {
        f"integer inputs ({', '.join(program.integer)})": program.integer,
        f"{program.extra_rows} rows added to nlp_cons by hand": program.extra_rows,
        "nl_cons_single_slack": soft and program.settings["nl_cons_single_slack"],
        "input bounds edited by step": any((bounds != bounds[0, 0]).any() for bounds in inputs),
        "terms added to nlp_obj by hand": not _has_declared_cost(design),
    }
    if found := [name for name, present in unsupported.items() if present]:
        raise ValueError(
            f"a ControlProblem cannot hold {found[0]}; from_do_mpc certifies the design as it is"
        )


def _has_declared_cost(design: DesignReader) -> bool:
    """Whether the program's objective is the declared one, along an arbitrary constant trajectory."""
    program, problem, rng = design.program, design.problem, np.random.default_rng(0)
    x, u, z = (0.5 + rng.random(at.shape[-1:]) / 2 for at in (program.x, program.u, program.z))
    p = problem.model.nominal
    given = program.given(x, u, p[design.tvp], p[design.p])
    actual = float(program.solver.oracle()(program.constant(x, u, z), given)[0])
    stage, terminal = (float(f(x, u, p, z, u)) for f in (problem.stage_function, problem.terminal_function))
    return bool(np.isclose(actual, program.horizon * stage + terminal, rtol=1e-9, atol=0, equal_nan=True))


def _check_forecasts(controller: DoMPCController, profiles: dict[str, Any]) -> None:
    """A profile has one value for each time, whereas `tvp_fun` may revise its forecast at each step."""
    layout, horizon = controller.design.variables.layouts["tvp"], controller.problem.horizon
    names = [name for name in layout if name not in profiles]
    if not names:
        return
    forecast = controller.forecast(0)[:horizon]
    present = controller.problem.parameters_at(0)
    for name in names:
        # int(t / t_step) is often one step off.
        near = [present[np.maximum(np.arange(horizon) + shift, 0), layout[name]] for shift in (-1, 0, 1)]
        if not np.isclose(near, forecast[:, layout[name]]).any(axis=0).all():
            raise ValueError(
                f"tvp_fun's forecast of {name!r} differs from what it gives when the time comes, so it is no "
                f"profile. Pass profiles={{{name!r}: ...}}, and new forecasts as plan(x, parameters=...)"
            )
