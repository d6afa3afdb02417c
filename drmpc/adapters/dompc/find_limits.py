"""The constraints that a design declares, and where its nonlinear program really enforces them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from operator import itemgetter
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import known_names
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Indices
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.limits import Limit, Source, names_of, value_for
from drmpc.adapters.dompc.model import ARGUMENTS, Variables, part
from drmpc.adapters.dompc.nlp import Nlp
from drmpc.modeling import Constraint, ControlProblem, Model
from drmpc.modeling.expressions.layout import entry_labels
from drmpc.modeling.expressions.symbols import UserFunction

if TYPE_CHECKING:
    from do_mpc.controller import MPC

_SAME_VALUE = 1e-12  # The relative error that scaling a bound and scaling it back may leave
_CLEAN_DIGITS = 15  # Rounding to these removes that error from a value that the user typed.
_NO_SLACK = {"penalty": np.nan, "ub": np.inf}


def find_limits(
    mpc: "MPC", nlp: Nlp, variables: Variables, model: Model, real_values: Mapping[str, ArrayLike]
) -> list[Limit]:
    """Every finite limit. `real_values` gives the real limit by name, where the design has another or none."""
    bounds = [*_state_bounds(mpc, nlp, variables), *_algebraic_bounds(mpc, nlp, variables, model)]
    taken = {limit.name for limit in bounds if np.isfinite(limit.value)}
    nonlinear = [
        limit.renamed("_nl_cons") if limit.name in taken else limit
        for limit in _nl_cons(mpc, nlp, variables, model)
    ]
    candidates: list[Limit] = []
    for limit in bounds + nonlinear:
        candidates += [limit, *_edited_by_step(nlp, limit)]
    known_names("limits", real_values, names_of(candidates))
    found = []
    for limit in candidates:
        real_value = value_for(limit, "limits", real_values)
        if real_value is not None:
            limit = replace(limit, value=real_value)
        if np.isfinite(limit.value):
            found.append(limit)
    probes = {limit.name: Constraint(limit.function, upper=0) for limit in found}
    reaches = ControlProblem(model, nlp.horizon, constraints=probes).reach
    return [_with_steps(nlp, limit, reach) for limit, reach in zip(found, reaches, strict=True)]


def step_suffix(steps: list[int], horizon: int) -> str:
    """The end of the name of a limit that has its own value at these steps."""
    return "_terminal" if steps == [horizon] else f"_at_{steps[0]}"


def _levels(nlp: Nlp, limit: Limit) -> dict[int, Array]:
    """By step, the bounds that the program's branches have on this quantity, times the limit's sign."""
    if limit.penalty == 0:  # Its slack is free.
        return {}
    bounds = nlp.upper if limit.side == "upper" else nlp.lower
    return {
        step: limit.sign * bounds[places] * limit.scale
        for step, places in limit.places.items()
        if len(places)
    }


def _with_steps(nlp: Nlp, limit: Limit, reach: int) -> Limit:
    loosest = limit.sign * limit.value + _SAME_VALUE * abs(limit.value)
    enforced = tuple(step for step, levels in _levels(nlp, limit).items() if levels.max() <= loosest)
    if limit.source.key == "nl_cons":
        enforced = tuple(step for step in enforced if step - limit.offset not in range(nlp.partly_checked))
    watched: tuple[int, ...] = ()
    if limit.judged:
        judged = limit.judged
        enforced = tuple(step for step in enforced if step in judged)
    else:
        # A limit is judged even where the design lets go of it. The last state is only watched then, since a
        # later plan will look after it, unless it is the one that the applied input decides.
        steps = range(limit.offset, limit.offset + nlp.horizon)
        judged = tuple(step for step in steps if step < nlp.horizon or step == reach or step in enforced)
        watched = tuple(step for step in steps if step not in judged)
    kind = limit.kind if np.isfinite(limit.declared) else "added"
    penalty = limit.penalty or None
    return replace(limit, kind=kind, enforced=enforced, judged=judged, watched=watched, penalty=penalty)


def _edited_by_step(nlp: Nlp, limit: Limit) -> Iterator[Limit]:
    """One more limit for each other value that the same quantity has at some steps, on any branch."""
    levels = {step: by_branch.min() for step, by_branch in _levels(nlp, limit).items()}
    if np.isfinite(limit.terminal):  # One that was set after set-up is not in the program.
        levels[nlp.horizon] = min(levels[nlp.horizon], limit.sign * limit.terminal)
    steps_by_value = defaultdict(list)
    for step, level in levels.items():
        value = float(f"{limit.sign * level:.{_CLEAN_DIGITS}g}")
        is_declared = np.isclose(value, limit.declared, rtol=_SAME_VALUE, atol=0)
        if step >= limit.offset and np.isfinite(value) and not is_declared:
            steps_by_value[value].append(step)
    for value, steps in steps_by_value.items():
        kind = "terminal bound" if steps == [nlp.horizon] else "step bound"
        named = limit.renamed(step_suffix(steps, nlp.horizon))
        yield replace(named, kind=kind, value=value, declared=value, judged=tuple(steps))


def _offsets(model: Model, function: UserFunction) -> list[int]:
    """For each entry, 0 if it involves an input and 1 if it is a function of the state alone."""
    return ControlProblem(model, 1, constraints={"probe": Constraint(function, upper=0)}).offsets.tolist()


def _state_bounds(mpc: "MPC", nlp: Nlp, variables: Variables) -> Iterator[Limit]:
    sides = {"lower": flat(mpc._x_lb), "upper": flat(mpc._x_ub)}
    terminal = {"lower": flat(mpc._x_terminal_lb), "upper": flat(mpc._x_terminal_ub)}
    steps = range(1, nlp.horizon + 1)
    at_instants = {step: nlp.x[step, : nlp.node_counts[step], -1] for step in steps}
    for name, place in variables.layouts["x"].items():
        for limit in _bounds(nlp, variables, "x", name, sides, at_instants):
            yield replace(limit, terminal=terminal[limit.side][place][limit.source.entry])


def _algebraic_bounds(mpc: "MPC", nlp: Nlp, variables: Variables, model: Model) -> Iterator[Limit]:
    sides = {"lower": flat(mpc._z_lb), "upper": flat(mpc._z_ub)}
    at_instants = {step: nlp.z[step, : nlp.node_counts[step + 1], 0] for step in range(nlp.horizon)}
    for name in variables.layouts["z"]:
        offsets = _offsets(model, itemgetter(name))
        for limit in _bounds(nlp, variables, "z", name, sides, at_instants):
            yield replace(limit, offset=offsets[limit.source.entry])


def _bounds(
    nlp: Nlp,
    variables: Variables,
    kind: str,
    name: str,
    sides: Mapping[str, Array],
    at_instants: Mapping[int, Indices],
) -> Iterator[Limit]:
    """The bounds on one variable. `at_instants` has the (node, entry) places of its kind, by step."""
    layout = variables.layouts[kind]
    size = layout.width(name)
    first_point = (nlp.x if kind == "x" else nlp.z)[0, 0, 0]
    for side, values in sides.items():
        for entry, label in enumerate(entry_labels(f"{name}_{side}", size)):
            index = layout[name].start + entry
            yield Limit(
                name=label,
                kind="bound",
                side=side,
                value=float(values[index]),
                declared=float(values[index]),
                function=part(itemgetter(name), entry),
                offset=1,
                scale=nlp.scaling[first_point[index]],
                places=FrozenDict({step: places[:, index] for step, places in at_instants.items()}),
                source=Source(f"_{kind}", variables.original[name], entry, layout.shape(name)),
            )


def _nl_cons(mpc: "MPC", nlp: Nlp, variables: Variables, model: Model) -> Iterator[Limit]:
    slacks = {slack["slack_name"]: slack for slack in mpc.slack_vars_list}
    all_columns = _columns(mpc)
    for declared in mpc.nl_cons_list[1:]:  # The first is do-mpc's placeholder.
        name = declared["expr_name"]
        size = declared["expr"].numel()
        shape = size if declared["expr"].is_vector() else declared["expr"].shape
        function = variables.bind(ca.Function("limit", mpc.model[ARGUMENTS], [declared["expr"]]))
        columns = all_columns.get(name, {})  # One that was set after prepare_nlp() has no rows.
        slack = slacks.get(name, _NO_SLACK)
        values = np.full(size, flat(declared["ub"]))
        penalties = np.full(size, flat(slack["penalty"]))
        most_violations = np.full(size, flat(slack["ub"]))
        offsets = _offsets(model, function)
        for entry in declared["expr"].sparsity().find():  # The zeros of a sparse expression limit nothing.
            offset = offsets[entry]
            yield Limit(
                name=entry_labels(name, size)[entry],
                kind="nl_cons",
                side="upper",
                value=float(values[entry]),
                penalty=None if np.isnan(penalties[entry]) else float(penalties[entry]),
                maximum_violation=float(most_violations[entry]),
                declared=float(values[entry]),
                function=part(function, entry),
                offset=offset,
                places=FrozenDict(_row_places(nlp, columns[entry], offset) if columns else {}),
                source=Source("nl_cons", name, entry, shape),
            )


def _columns(mpc: "MPC") -> dict[str, dict[int, int]]:
    """By name and entry, the position among the nl_cons of one step. A sparse expression's zeros have none."""
    positions = count()
    return {
        name: {entry: next(positions) for entry in mpc._nl_cons[name].sparsity().find()}
        for name in mpc._nl_cons.keys()  # noqa: SIM118 (a structure)
    }


def _row_places(nlp: Nlp, column: int, offset: int) -> dict[int, Indices]:
    """By step, the places of one entry of the nl_cons among the program's bounds."""
    if nlp.checks_collocation_points and offset:
        # The last row of an interval is then at the state that ends it.
        return {step + 1: rows[:, -1:, column].ravel() for step, rows in enumerate(nlp.rows)}
    return {step: rows[..., column].ravel() for step, rows in enumerate(nlp.rows)}
