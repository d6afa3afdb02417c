"""The constraints that a design declares, and where its program really enforces them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.checks import as_array, known_names
from drmpc._shared.types import Array
from drmpc.adapters.dompc.model import Variables, flat, part
from drmpc.adapters.dompc.nlp import Indices, Nlp
from drmpc.modeling import Constraint, ControlProblem, Model
from drmpc.modeling.expressions.layout import entry_labels, spread
from drmpc.modeling.expressions.symbols import UserFunction

_SIGNS = {"lower": -1.0, "upper": 1.0}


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
    source: tuple[str, str, int, int] = field(default=("", "", 0, 1), repr=False)  # Key, name, entry, size
    terminal: float = field(default=np.inf, repr=False)  # The declared terminal bound of the same state.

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

    def renamed(self, suffix: str) -> "Limit":
        return replace(self, name=self.name.replace(self.group, self.group + suffix, 1))

    def constraint(self, tolerance: float | None) -> Constraint:
        """The same limit for a `ControlProblem`."""
        side: dict[str, Any] = {self.side: self.value}
        return Constraint(self.function, **side, soft=self.penalty, steps=self.judged, tolerance=tolerance)

    def move(self, bounds: Array, backoff: Array) -> None:
        """Back the program's bounds on this side off from the limit. A positive back-off never relaxes them."""
        for step in self.judged:
            if (amount := backoff[step - self.offset]) and step in self.places:
                new, places = (self.value - self.sign * amount) / self.scale, self.places[step]
                tighter = self.sign * bounds[places] < self.sign * new
                keep = tighter & (amount > 0 or self.value != self.declared)
                bounds[places] = np.where(keep, bounds[places], new)


def find_limits(
    mpc: Any, program: Nlp, variables: Variables, model: Model, values: Mapping[str, Any]
) -> list[Limit]:
    """Every finite limit. `values` gives the real limit by name, where the design has another or none."""
    declared = [*_bounds(mpc, program, variables, model), *_nonlinear(mpc, program, variables, model)]
    taken = {limit.name for limit in declared if limit.kind == "bound" and np.isfinite(limit.value)}
    candidates: list[Limit] = []
    for limit in declared:
        if limit.kind == "nl_cons" and limit.name in taken:
            limit = limit.renamed("_nl_cons")
        candidates += [limit, *_edited(program, limit)]
    known_names("limits", values, names_of(candidates))
    found = []
    for limit in candidates:
        value = by_entry("limits", values, limit)
        if np.isfinite(value := limit.value if value is None else value):
            found.append(_with_steps(program, replace(limit, value=value)))
    return found


def names_of(limits: list[Limit]) -> dict[str, None]:
    """The names of the limits and of their vectors, in order."""
    return dict.fromkeys(name for limit in limits for name in (limit.group, limit.name))


def by_entry(argument: str, values: Mapping[str, Any], limit: Limit) -> float | None:
    """The number that a mapping gives this limit, under its own name or its vector's."""
    name, entry, size = (limit.name, 0, 1) if limit.name in values else (limit.group, *limit.source[2:])
    if name not in values:
        return None
    label = f"{argument}[{name!r}]"
    if np.isnan(array := as_array(label, values[name])).any():
        raise ValueError(f"{label} must be a number, got {values[name]!r}")
    return float(spread(label, array, size)[entry])


def _actual(program: Nlp, limit: Limit) -> dict[int, float]:
    """By step, the loosest value that the program has for this quantity, as an upper bound."""
    bounds = program.upper if limit.sign > 0 else program.lower
    steps = limit.places.items() if limit.penalty != 0 else ()
    return {step: (limit.sign * bounds[places]).max() * limit.scale for step, places in steps if len(places)}


def _with_steps(program: Nlp, limit: Limit) -> Limit:
    level = limit.sign * limit.value + 1e-12 * abs(limit.value)
    enforced = tuple(step for step, value in _actual(program, limit).items() if value <= level)
    # A limit is judged even where the design lets go of it, except at the last state.
    steps = range(limit.offset, limit.offset + program.horizon)
    judged = limit.judged or tuple(k for k in steps if k < max(program.horizon, 2) or k in enforced)
    if limit.judged:
        enforced = tuple(step for step in enforced if step in judged)
    kind = limit.kind if np.isfinite(limit.declared) else "added"
    return replace(limit, kind=kind, enforced=enforced, judged=judged, penalty=limit.penalty or None)


def _edited(program: Nlp, limit: Limit) -> Iterator[Limit]:
    """One more limit for each other value that the same quantity has at some steps."""
    actual, others = _actual(program, limit), defaultdict(list)
    if limit.source[0] == "_x" and np.isfinite(limit.terminal):  # One set after set-up is not in the program.
        actual[program.horizon] = min(actual[program.horizon], limit.sign * limit.terminal)
    for step, level in actual.items():
        value = float(f"{limit.sign * level:.15g}")
        if step >= limit.offset and np.isfinite(value) and not np.isclose(value, limit.declared, 1e-12, 0):
            others[value].append(step)
    for value, steps in others.items():
        last = steps == [program.horizon]
        suffix, kind = ("_terminal", "terminal bound") if last else (f"_at_{steps[0]}", "step bound")
        yield replace(limit.renamed(suffix), kind=kind, value=value, declared=value, judged=tuple(steps))


def _offsets(model: Model, function: UserFunction) -> list[int]:
    """For each entry, 0 if it involves an input and 1 if it is a function of the state alone."""
    return ControlProblem(model, 1, constraints={"probe": Constraint(function, upper=0)}).offsets.tolist()


def _bounds(mpc: Any, program: Nlp, variables: Variables, model: Model) -> Iterator[Limit]:
    horizon = program.horizon
    for kind in ("x", "z"):
        for name, place in variables.layouts[kind].items():
            offsets = _offsets(model, itemgetter(name)) if kind == "z" else [1] * (place.stop - place.start)
            for side, short in (("lower", "lb"), ("upper", "ub")):
                stage, terminal = getattr(mpc, f"_{kind}_{short}"), getattr(mpc, f"_x_terminal_{short}")
                values = flat(stage)[place]
                for entry, label in enumerate(entry_labels(f"{name}_{side}", len(values))):
                    index = place.start + entry
                    if kind == "x":
                        at = program.x[..., index]
                        places = {k: at[k, : program.counts[k], -1] for k in range(1, horizon + 1)}
                    else:
                        at = program.z[..., index]
                        places = {k: at[k, : program.counts[k + 1], 0] for k in range(horizon)}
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
                        source=(f"_{kind}", variables.original[name], entry, len(values)),
                        terminal=flat(terminal)[index] if kind == "x" else np.inf,
                    )


def _nonlinear(mpc: Any, program: Nlp, variables: Variables, model: Model) -> Iterator[Limit]:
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
                source=("nl_cons", name, entry, size),
            )
