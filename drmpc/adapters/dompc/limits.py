"""The constraints that a design declares, and where its program really enforces them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import casadi as ca
import numpy as np

from drmpc._checks import Array, as_array, known_names
from drmpc.adapters.dompc.model import Variables, flat, part
from drmpc.adapters.dompc.program import Indices, Program
from drmpc.modeling import Constraint, ControlProblem, Model
from drmpc.modeling.layout import entry_labels, spread
from drmpc.modeling.symbols import UserFunction

_SIGNS = {"lower": -1.0, "upper": 1.0}
_NOWHERE = np.empty(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Limit:
    """One scalar constraint. The design enforces it at the steps `enforced`; it is certified at `judged`."""

    name: str
    kind: str  # "bound", "terminal bound", "step bound", "nl_cons" or "added"
    side: str
    value: float
    enforced: tuple[int, ...] = ()
    judged: tuple[int, ...] = ()
    penalty: float | None = None  # None for a hard constraint.
    maximum_violation: float = np.inf
    declared: float = field(default=np.inf, repr=False)  # The design's own value.
    function: UserFunction = field(default=itemgetter(""), repr=False)
    offset: int = field(default=1, repr=False)
    scale: float = field(default=1.0, repr=False)
    places: Mapping[int, Indices] = field(default_factory=dict, repr=False)  # Step -> the program's bounds.
    # The bounds that change with the declaration, and its (do-mpc key, name, entry, size).
    everywhere: Indices = field(default_factory=_NOWHERE.copy, repr=False)
    source: tuple[str, str, int, int] = field(default=("", "", 0, 1), repr=False)
    own_terminal: bool = field(default=False, repr=False)  # The terminal bound repeats the declaration.

    @property
    def sign(self) -> float:
        return _SIGNS[self.side]

    @property
    def group(self) -> str:
        """The name without the index of a vector's entry."""
        return self.name.rpartition("[")[0] if self.source[3] > 1 else self.name

    @property
    def round_off(self) -> float:
        """How far a solve may end past the limit: IPOPT relaxes a scaled bound by 1e-8, or by that share."""
        return min(2e-8 * max(self.scale, abs(self.value)), 1e-3 * abs(self.value) or np.inf)

    def constraint(self, tolerance: float | None) -> Constraint:
        """The same limit for a `ControlProblem`."""
        side: dict[str, Any] = {self.side: self.value}
        return Constraint(self.function, **side, soft=self.penalty, steps=self.judged, tolerance=tolerance)

    def move(self, lower: Array, upper: Array, places: Indices, backoff: float) -> None:
        """Back these bounds of the program off from the limit. A positive back-off never relaxes them."""
        bounds, new = upper if self.sign > 0 else lower, (self.value - self.sign * backoff) / self.scale
        keep = (self.sign * bounds[places] < self.sign * new) & (backoff > 0 or self.value != self.declared)
        bounds[places] = np.where(keep, bounds[places], new)


def find_limits(
    mpc: Any, program: Program, variables: Variables, model: Model, values: Mapping[str, Any]
) -> list[Limit]:
    """Every finite limit. `values` gives the real limit by name, where the design has another or none."""
    declared = [*_bounds(mpc, program, variables, model), *_nonlinear(mpc, program, variables, model)]
    taken = {limit.name for limit in declared if limit.kind == "bound" and np.isfinite(limit.value)}
    named: dict[str, Limit] = {}
    for limit in declared:
        if limit.kind == "nl_cons" and limit.name in taken:
            limit = replace(limit, name=limit.name.replace(limit.group, f"{limit.group}_nl_cons", 1))
        named[limit.name] = limit
    known_names("limits", values, dict.fromkeys(n for one in named.values() for n in (one.group, one.name)))
    found: list[Limit] = []
    for limit in named.values():
        value = by_entry("limits", values, limit)
        found += _as_enforced(program, limit if value is None else replace(limit, value=value))
    return found


def by_entry(argument: str, values: Mapping[str, Any], limit: Limit) -> float | None:
    """The number that a mapping gives this limit, under its own name or its vector's."""
    name, entry, size = (limit.name, 0, 1) if limit.name in values else (limit.group, *limit.source[2:])
    if name not in values:
        return None
    label = f"{argument}[{name!r}]"
    if np.isnan(array := as_array(label, values[name])).any():
        raise ValueError(f"{label} must be a number, got {values[name]!r}")
    return float(spread(label, array, size)[entry])


def _as_enforced(program: Program, limit: Limit) -> Iterator[Limit]:
    """The limit with its steps, then one more for each other value that the program has at some steps."""
    bounds = limit.sign * (program.upper if limit.sign > 0 else program.lower) * limit.scale
    actual = {step: bounds[places].max() for step, places in limit.places.items() if len(places)}
    if limit.penalty == 0:
        actual, limit = {}, replace(limit, penalty=None)
    first, last = limit.offset, limit.offset + program.horizon - 1
    if np.isfinite(limit.value):
        enforced = [k for k, v in actual.items() if v <= limit.sign * limit.value + 1e-12 * abs(limit.value)]
        # A limit that is declared is judged even where the design lets go of it, except at the last state.
        judged = [k for k in range(first, last + 1) if k < max(program.horizon, 2) or k in enforced]
        kind = limit.kind if np.isfinite(limit.declared) else "added"
        yield replace(limit, kind=kind, enforced=tuple(enforced), judged=tuple(judged))
    others: dict[float, list[int]] = {}
    for step, value in actual.items():
        if (
            step >= first
            and np.isfinite(value)
            and not np.isclose(value, limit.sign * limit.declared, 1e-12, 0)
        ):
            others.setdefault(float(f"{limit.sign * value:.15g}"), []).append(step)
    for value, steps in others.items():
        terminal = steps == [program.horizon] and limit.source[0] == "_x"
        suffix = "_terminal" if terminal else f"_at_{steps[0]}"
        yield replace(
            limit,
            name=limit.name.replace(limit.group, limit.group + suffix, 1),
            kind="terminal bound" if terminal else "step bound",
            value=value,
            declared=value,
            enforced=tuple(steps),
            judged=tuple(steps),
            everywhere=limit.places[program.horizon] if terminal else _NOWHERE,
        )


def _offsets(model: Model, function: UserFunction) -> list[int]:
    """For each entry, 0 if it involves an input and 1 if it is a function of the state alone."""
    return ControlProblem(model, 1, constraints={"probe": Constraint(function, upper=0)}).offsets.tolist()


def _bounds(mpc: Any, program: Program, variables: Variables, model: Model) -> Iterator[Limit]:
    horizon, between = program.horizon, program.settings["cons_check_colloc_points"]
    for kind in ("x", "z"):
        for name, place in variables.layouts[kind].items():
            offsets = _offsets(model, itemgetter(name)) if kind == "z" else [1] * (place.stop - place.start)
            for side, short in (("lower", "lb"), ("upper", "ub")):
                stage, terminal = getattr(mpc, f"_{kind}_{short}"), getattr(mpc, f"_x_terminal_{short}")
                values = flat(stage)[place]
                for entry, label in enumerate(entry_labels(f"{name}_{side}", len(values))):
                    index, repeated = place.start + entry, False
                    if kind == "x":
                        at = program.x[..., index]
                        places = {k: at[k, : program.counts[k], -1] for k in range(1, horizon + 1)}
                        everywhere = (at[1:-1] if between else at[1:-1, :, -1]).ravel()
                        repeated = np.isfinite(values[entry]) and flat(terminal)[index] == values[entry]
                        if repeated or terminal is stage:
                            everywhere = np.r_[everywhere, at[-1, :, -1]]
                    else:
                        at = program.z[..., index]
                        places = {k: at[k, : program.counts[k + 1], 0] for k in range(horizon)}
                        everywhere = (at if between else at[..., 0]).ravel()
                    yield Limit(
                        label,
                        "bound",
                        side,
                        float(values[entry]),
                        declared=float(values[entry]),
                        function=part(itemgetter(name), entry),
                        offset=offsets[entry],
                        scale=program.scaling[at.flat[0]],
                        places=places,
                        everywhere=everywhere,
                        source=(f"_{kind}", variables.original[name], entry, len(values)),
                        own_terminal=repeated and terminal is not stage,
                    )


def _nonlinear(mpc: Any, program: Program, variables: Variables, model: Model) -> Iterator[Limit]:
    slacks = {slack["slack_name"]: slack for slack in mpc.slack_vars_list}
    between = program.settings["nl_cons_check_colloc_points"]
    for given in mpc.nl_cons_list[1:]:
        name, size = given["expr_name"], given["expr"].numel()
        function = variables.bind(ca.Function("limit", mpc.model["x", "u", "z", "tvp", "p"], [given["expr"]]))
        # One that was set after prepare_nlp() has no rows.
        columns = mpc._nl_cons.f[name] if name in mpc._nl_cons.keys() else None  # noqa: SIM118
        slack = slacks.get(name, {"penalty": np.nan, "ub": np.inf})
        values, penalties, most = (
            np.full(size, flat(v)) for v in (given["ub"], slack["penalty"], slack["ub"])
        )
        for entry, offset in enumerate(_offsets(model, function)):
            rows = [step[..., columns[entry]] for step in program.rows] if columns else []
            ending = between and offset  # Then the rows of an interval reach to the state at its end.
            places = {k + bool(ending): (at[:, -1:] if ending else at).ravel() for k, at in enumerate(rows)}
            yield Limit(
                entry_labels(name, size)[entry],
                "nl_cons",
                "upper",
                float(values[entry]),
                penalty=None if np.isnan(penalties[entry]) else float(penalties[entry]),
                maximum_violation=float(most[entry]),
                declared=float(values[entry]),
                function=part(function, entry),
                offset=offset,
                places=places,
                everywhere=np.concatenate([_NOWHERE, *(at.ravel() for at in rows)]),
                source=("nl_cons", name, entry, size),
            )
