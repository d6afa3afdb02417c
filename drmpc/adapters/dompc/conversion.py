"""A do-mpc design as a `ControlProblem` for drmpc's own solver."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.types import Array, Parameters
from drmpc.adapters.dompc.controller import from_do_mpc
from drmpc.adapters.dompc.foreign import MpcOrBuilder
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.modeling import Constraint, ControlProblem
from drmpc.modeling.expressions.symbols import UserFunction
from drmpc.modeling.model import ACCURACY

_SAME_COST = 1e-9  # Relative. The two sums differ only in their order.
_PROBED_RANGE = (0.5, 1.0)  # Positive and near 1, where roots and logarithms in a cost are defined
_CLOCK_ERRORS = (-1, 0, 1)  # int(t / t_step) is often one step off.


def problem_from_do_mpc(
    mpc: MpcOrBuilder,
    *,
    noise: Iterable[str] = (),
    limits: Mapping[str, ArrayLike] | None = None,
    constraints: Mapping[str, Constraint | UserFunction] | None = None,
    tolerances: Mapping[str, ArrayLike] | None = None,
    profiles: Parameters | None = None,
    algebraic: Mapping[str, ArrayLike] | None = None,
    accuracy: float = ACCURACY,
) -> ControlProblem:
    """A do-mpc design's model, costs and constraints, for `ScenarioMPC`.

    Parameters are nominal at the design's first combination. `tvp_fun` and `p_fun` become profiles as they
    stand now, so pass a later forecast as `plan(x, parameters=...)`.

    Args:
        mpc: An `MPC` that is set up, or a function that builds one.
        noise: States that get a parameter `<state>_noise`, which is added to their right-hand side.
        limits: The real limit by name, where the design has none or already keeps a distance. `inf` drops one.
        constraints: Others, as in `ControlProblem`.
        tolerances: By name, the overshoot that counts as none.
        profiles: Values that replace those of `tvp_fun` and `p_fun`, as in `ControlProblem`.
        algebraic: Guesses that pick the root of a DAE. By default `mpc.z0`, moved inside its bounds.
        accuracy: The relative error of each step of the model.

    Raises:
        TypeError: If `mpc` is no do-mpc `MPC`.
        ValueError: Where `from_do_mpc` does, and for what would make it another problem: integer inputs,
            `nl_cons_single_slack`, rows or costs added by hand, input bounds edited by step, and a `tvp_fun`
            that revises its forecast.

    Example:
        >>> import do_mpc
        >>> model = do_mpc.model.Model("discrete")
        >>> x = model.set_variable("_x", "x")
        >>> model.set_rhs("x", x + model.set_variable("_u", "u"))
        >>> model.setup()
        >>> mpc = do_mpc.controller.MPC(model)
        >>> mpc.set_param(n_horizon=3, t_step=1.0)
        >>> mpc.set_objective(lterm=(x - 2) ** 2, mterm=(x - 2) ** 2)
        >>> mpc.set_rterm(u=0.0)
        >>> mpc.bounds["upper", "_x", "x"] = 1.0
        >>> mpc.setup()
        >>> dr.problem_from_do_mpc(mpc).rows
        ('x_upper',)
    """
    controller = from_do_mpc(
        mpc,
        noise=noise,
        limits=limits,
        constraints=constraints,
        tolerances=tolerances,
        profiles=profiles,
        algebraic=algebraic,
        accuracy=accuracy,
    )
    design = controller.design
    _check_nlp(design)
    # Each plan looks up H + 1 times. Calling tvp_fun for each of them would cost more than the solve.
    all_profiles = {**controller.imported_profiles(live=False), **design.problem.profiles}
    problem = design.problem.replace(constraints=_constraints(design), profiles=all_profiles)
    _check_forecast(design, controller.forecast(0), problem.parameters_at(0))
    return design.watching(problem)


def _constraints(design: DesignReader) -> dict[str, Constraint | UserFunction]:
    """The design's constraints, with the soft ones as do-mpc's program has them."""
    constraints = dict(design.problem.constraints)
    for limit in design.limits:
        if limit.penalty is None:
            continue
        soft = constraints[limit.name]
        assert isinstance(soft, Constraint)
        # do-mpc averages the cost over its scenarios but sums their penalties.
        constraints[limit.name] = replace(soft, soft=limit.penalty * design.nlp.leaves)
        if np.isfinite(limit.maximum_violation):
            hard = replace(limit, value=limit.value + limit.maximum_violation, penalty=None)
            constraints[f"{limit.name}_maximum"] = hard.constraint(None)
    return constraints


def _check_nlp(design: DesignReader) -> None:
    nlp = design.nlp
    has_soft_limits = any(limit.penalty for limit in design.limits)
    input_bounds = (nlp.lower[nlp.u], nlp.upper[nlp.u])
    unsupported = {
        f"integer inputs ({', '.join(nlp.integer_inputs)})": nlp.integer_inputs,
        f"{nlp.extra_rows} rows added to nlp_cons by hand": nlp.extra_rows,
        "nl_cons_single_slack": has_soft_limits and nlp.single_slack,
        "input bounds edited by step": any((bounds != bounds[0, 0]).any() for bounds in input_bounds),
        "terms added to nlp_obj by hand": not _has_declared_cost(design),
    }
    for feature, is_present in unsupported.items():
        if is_present:
            raise ValueError(
                f"a ControlProblem cannot hold {feature}; from_do_mpc certifies the design as it is"
            )


def _has_declared_cost(design: DesignReader) -> bool:
    """Whether the program's objective is the declared one, along an arbitrary constant trajectory."""
    nlp = design.nlp
    problem = design.problem
    rng = np.random.default_rng(0)
    x = rng.uniform(*_PROBED_RANGE, problem.model.nx)
    u = rng.uniform(*_PROBED_RANGE, problem.model.nu)
    z = rng.uniform(*_PROBED_RANGE, problem.model.algebraic.size)
    p = problem.model.nominal
    given = nlp.given(x, u, p[design.tvp], p[design.p])
    actual = float(nlp.solver.oracle()(nlp.constant(x, u, z), given)[0])
    stage = float(problem.stage_function(x, u, p, z, u))
    terminal = float(problem.terminal_function(x, u, p, z, u))
    return bool(np.isclose(actual, nlp.horizon * stage + terminal, rtol=_SAME_COST, atol=0, equal_nan=True))


def _check_forecast(design: DesignReader, forecast: Array, present: Array) -> None:
    """A profile has one value for each time, whereas `tvp_fun` may revise its forecast at each step."""
    steps = np.arange(design.nlp.horizon)
    for name, place in design.variables.layouts["tvp"].items():
        if name in design.problem.profiles:
            continue
        near = [present[np.maximum(steps + error, 0), place] for error in _CLOCK_ERRORS]
        if not np.isclose(near, forecast[steps, place]).any(axis=0).all():
            raise ValueError(
                f"tvp_fun's forecast of {name!r} differs from what it gives when the time comes, so it is no "
                f"profile. Pass profiles={{{name!r}: ...}}, and new forecasts as plan(x, parameters=...)"
            )
