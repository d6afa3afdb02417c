"""A do-mpc design as a `ControlProblem` for drmpc's own solver."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import known_names
from drmpc.adapters.dompc.controller import from_do_mpc
from drmpc.adapters.dompc.converted_profiles import converted_profiles
from drmpc.adapters.dompc.foreign import MpcOrBuilder
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.sameness import check_same_program
from drmpc.modeling import Constraint, ControlProblem
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.expressions.symbols import UserFunction
from drmpc.modeling.integer import whole_bounds
from drmpc.modeling.model import ACCURACY

_SAME_BOUND = 1e-12  # The relative error that scaling a bound and scaling it back may leave


def problem_from_do_mpc(
    mpc: MpcOrBuilder,
    *,
    noise: Iterable[str] = (),
    limits: Mapping[str, ArrayLike] | None = None,
    constraints: Mapping[str, Constraint | UserFunction] | None = None,
    tolerances: Mapping[str, ArrayLike] | None = None,
    profiles: Mapping[str, ArrayLike | Callable[[float], ArrayLike] | None] | None = None,
    algebraic: Mapping[str, ArrayLike] | None = None,
    accuracy: float = ACCURACY,
    units: Mapping[str, str] | None = None,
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
        profiles: Values that replace those of `tvp_fun` and `p_fun`, as in `ControlProblem`. None leaves a
            parameter at its first value with no profile, so that an `Uncertainty` can draw it.
        algebraic: Guesses that pick the root of a DAE. By default `mpc.z0`, moved inside its bounds.
        accuracy: The relative error of each step of the model.
        units: For reports and plots, as in `Model.continuous`.

    Raises:
        TypeError: If `mpc` is no do-mpc `MPC`.
        ValueError: Where `from_do_mpc` does, and for what would make it another problem: a scaled integer input,
            a cost or constraint that differs from that of do-mpc's own program at random points, a `p_fun` that
            varies, a `tvp_fun` that revises its forecast, and either of them reading the running controller.
            A function that varies or revises only later is refused by the first plan that looks that far.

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
    stated = by_name("profiles", profiles)
    controller = from_do_mpc(
        mpc,
        noise=noise,
        limits=limits,
        constraints=constraints,
        tolerances=tolerances,
        profiles={name: profile for name, profile in stated.items() if profile is not None},
        algebraic=algebraic,
        accuracy=accuracy,
        units=units,
    )
    design = controller.design
    known_names("profiles", stated, design.problem.model.parameters)
    _check_nlp(design)
    # `limits` and `constraints` change the problem on purpose, so the comparison leaves them out.
    plain = from_do_mpc(mpc, algebraic=algebraic).design if limits or constraints else design
    check_same_program(plain)
    all_profiles = {**converted_profiles(controller.supplier, design, stated), **design.problem.profiles}
    problem = design.problem.replace(constraints=_constraints(design), profiles=all_profiles)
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
    model = design.problem.model
    lower, upper = np.array([nlp.lower[nlp.u], nlp.upper[nlp.u]]) * nlp.scaling[nlp.u]
    input_bounds = np.array(whole_bounds(lower, upper, model.integer_mask, model.inputs))
    declared = np.array([design.problem.input_lower, design.problem.input_upper])[:, None, None]
    unsupported = {
        "an integer input that is scaled, or whose u0 is a fraction": not nlp.has_plain_integers,
        f"{nlp.extra_rows} rows added to nlp_cons by hand": nlp.extra_rows,
        "nl_cons_single_slack": has_soft_limits and nlp.single_slack,
        "input bounds edited by step": not np.allclose(input_bounds, declared, rtol=_SAME_BOUND, atol=0),
        "soft limits under open_loop, which do-mpc prices by scenario and a shared policy by the worst one": (
            has_soft_limits and nlp.leaves > 1 and not nlp.has_recourse
        ),
    }
    for feature, is_present in unsupported.items():
        if is_present:
            raise ValueError(
                f"a ControlProblem cannot hold {feature}; from_do_mpc certifies the design as it is"
            )
