"""A `tvp_fun` and `p_fun` that read the running controller, as a pure function of an episode's history.

Each call gets new copies of the functions, which read a stand-in for the MPC. So episodes cannot mix.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.forecasts import CALLING, checked, is_constant
from drmpc.adapters.dompc.foreign import flat, is_do_mpc
from drmpc.adapters.dompc.isolation import Generators
from drmpc.adapters.dompc.nlp import Nlp
from drmpc.adapters.dompc.rebinding import Functions, attached, detached, running_parts
from drmpc.adapters.dompc.references import References, is_running
from drmpc.adapters.dompc.stand_in import RUNNING_NAMES, Blueprint, Past, Step
from drmpc.adapters.pickling import pack, unpack
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

if TYPE_CHECKING:
    from do_mpc.controller import MPC

_WAY_FORWARD = (
    "Keep your make_step loop and certify it with watch_do_mpc, or give the design a function of time alone and "
    "pass the values as plan(x, parameters=...)"
)


@dataclass(frozen=True, eq=False)
class History:
    """An episode up to the solve of one step.

    Attributes:
        past: The MPC before that step.
        values: What each function gave at that step.
        functions: The functions after their call, with any memory of theirs.
        generators: The random generators after it.
        origin: The user's functions as they were when the episode last took them.
        has_memory: Whether a call has changed the functions.
        given: The nonlinear program's parameter vector at that step, once a plan is made.
    """

    past: Past
    values: dict[str, Array]
    functions: bytes
    generators: Generators
    origin: bytes
    has_memory: bool = False
    given: Array | None = None

    @property
    def present(self) -> Array:
        """The tvp of that step, followed by the first combination of p."""
        return np.concatenate([self.values["tvp_fun"][0], self.values["p_fun"][0]])


def _functions(mpc: "MPC") -> Functions:
    return {"tvp_fun": mpc.tvp_fun, "p_fun": mpc.p_fun}


def reads_running_state(mpc: "MPC") -> bool:
    """Whether the user's functions can read anything that a `make_step` changes."""
    found = References(function for function in _functions(mpc).values() if not is_constant(function))
    holds_part = any(id(part) in found.objects for part in running_parts(mpc).values() if part is not mpc)
    running = [value for value in found.objects.values() if is_running(value)]
    holds_log = any(is_do_mpc(value, "Data") for value in running)
    return holds_part or holds_log or bool(running and found.attributes & RUNNING_NAMES)


class Follower:
    """Calls the functions of one MPC."""

    def __init__(self, mpc: "MPC", nlp: Nlp) -> None:
        self._mpc: MPC | None = mpc
        self._functions = _functions(mpc)
        self._shapes = {"tvp_fun": nlp.tvp.shape, "p_fun": nlp.p.shape}
        with SYMBOLIC_LOCK, CALLING:
            self._blueprint = Blueprint(mpc, nlp)
            saved = self._copied(mpc)
            self._unused = History(self._blueprint.start, {}, saved, Generators(), saved)

    def _copied(self, mpc: "MPC") -> bytes:
        try:
            saved = detached(self._functions, mpc)
            copies = attached(saved, self._blueprint.stand_in(self._blueprint.start))
        except Exception as error:
            raise ValueError(
                f"tvp_fun or p_fun reads the running MPC, so each episode needs a copy of it, which cannot be "
                f"made ({error}). {_WAY_FORWARD}"
            ) from error
        reached = References(copies.values()).objects
        if any(id(part) in reached for part in running_parts(mpc).values()):
            raise ValueError(
                "tvp_fun or p_fun reaches the running MPC through a global of an imported module or class, "
                f"which cannot be copied. Hand it the MPC in a closure or an attribute. Or else: {_WAY_FORWARD}"
            )
        return saved

    def start(self) -> History:
        """The history of step 0."""
        return self._next(self._unused)

    def after(self, history: History, step: Step) -> History:
        """The history of the step that follows `step`, which was planned from `history`."""
        with SYMBOLIC_LOCK:
            return self._next(replace(history, past=self._blueprint.after(history.past, step)))

    def version(self) -> bytes:
        """The user's functions as they are now. It changes when the user updates a forecast that they hold."""
        with SYMBOLIC_LOCK, CALLING:
            return self._unused.origin if self._mpc is None else detached(self._functions, self._mpc)

    def _next(self, before: History) -> History:
        """Call the episode's functions, or the user's if those have been updated since."""
        with SYMBOLIC_LOCK, CALLING:
            version = self.version()
            if self._mpc is None or version == before.origin:
                return self._called(before)
            updated = self._called(replace(before, functions=version, origin=version))
            has_stepped = not np.array_equal(
                flat(self._mpc.t0), flat(self._blueprint.start.attributes["_t0"])
            )
            if not has_stepped and not before.has_memory:
                return updated
            kept = self._called(before)
        if all(np.array_equal(updated.values[name], values) for name, values in kept.values.items()):
            return kept
        cause = "your own make_step has run" if has_stepped else "it has a memory of this episode"
        raise ValueError(
            f"something that tvp_fun or p_fun holds has changed, and {cause}, so an update cannot be told from "
            "its memory. Give from_do_mpc an MPC of its own, and pass updates as plan(x, parameters=...)"
        )

    def _called(self, before: History) -> History:
        mpc = self._blueprint.stand_in(before.past)
        functions = attached(before.functions, mpc)
        untouched = _state(mpc)
        traceless = detached(functions, mpc, with_templates=False)
        generators = copy(before.generators)
        with generators.in_use():
            values = {name: self._value(name, functions, mpc, len(before.past.rows)) for name in functions}
        if not np.array_equal(_state(mpc), untouched, equal_nan=True):
            raise ValueError(
                f"tvp_fun or p_fun changes the MPC, and only reading it is supported. {_WAY_FORWARD}"
            )
        has_memory = before.has_memory or detached(functions, mpc, with_templates=False) != traceless
        after = detached(functions, mpc)
        return replace(before, values=values, functions=after, generators=generators, has_memory=has_memory)

    def _value(self, name: str, functions: Functions, mpc: "MPC", step: int) -> Array:
        try:
            values = flat(functions[name](mpc.t0[0]))
        except (AttributeError, KeyError) as error:
            raise ValueError(
                f"{name} needs more than the controller's states, inputs, solution and log at step {step} "
                f"({error}). {_WAY_FORWARD}"
            ) from error
        return checked(name, step, values, self._shapes[name])

    def __reduce__(self) -> tuple[object, ...]:
        """Another process gets the functions as they are now, and none of the user's objects."""
        with SYMBOLIC_LOCK, CALLING:
            first = self.start()
            unused = replace(self._unused, functions=first.origin, origin=first.origin)
            state: dict[str, object] = vars(self) | {"_mpc": None, "_functions": {}, "_unused": unused}
            try:
                return _unpickled, (pack(state),)
            except Exception as error:
                raise TypeError(
                    f"tvp_fun or p_fun reads the running MPC, whose model cannot be sent to another process "
                    f"({error}). Use workers=1, or a model of SX symbols"
                ) from error


def _unpickled(saved: bytes) -> Follower:
    follower = object.__new__(Follower)
    with SYMBOLIC_LOCK:
        vars(follower).update(unpack(saved))
    return follower


def _state(mpc: "MPC") -> Array:
    """What a function could change that has a say in the solve."""
    return np.concatenate([flat(part) for part in (mpc.t0, mpc.x0, mpc.u0, mpc.opt_x_num)])
