"""What the plant of a study takes for the parameters of functions that read the running controller.

A study has one value of each parameter for each step, whatever the episode. That holds for the entries which only
follow the clock. They are told from the others by running the functions through very different made-up episodes.
Those can miss a function that differs only in a narrow band of states, so a study also checks each plan.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Indices, Parameters, Values
from drmpc.adapters.dompc.following import Follower, History
from drmpc.adapters.dompc.notes import original
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.solution import NlpSolution, Outcome
from drmpc.adapters.dompc.stand_in import Step
from drmpc.control import Plan
from drmpc.modeling import ControlProblem
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

# The sizes of the values in each made-up episode. The far ones cross any threshold that a function may have.
_SIZES = (1.0, 1e9, -1e9)
_FIRST_STEPS = (1, 2, 3)  # An entry that repeats an input is recognised at these, and checked at all others.


class Trials:
    """The made-up episodes of one design."""

    def __init__(self, follower: Follower, design: DesignReader) -> None:
        self._follower = follower
        self._design = design
        self._version = b""
        self._latest: list[History] = []
        self._values: list[Array] = []
        self._inputs: list[Array] = []

    def at(self, step: int) -> tuple[Array, Array]:
        """The values of tvp and p, (episode, entry), and the inputs before, (episode, nu). NaN if a call fails."""
        with SYMBOLIC_LOCK:
            version = self._follower.version()
            if version != self._version:
                self._latest = [self._follower.start()] * len(_SIZES)
                self._values = [np.array([history.present for history in self._latest])]
                self._inputs = [np.tile(self._design.nlp.first_input, (len(_SIZES), 1))]
                self._version = version
            while len(self._values) <= step:
                self._advance()
            return self._values[step].copy(), self._inputs[step].copy()

    def _advance(self) -> None:
        rng = np.random.default_rng(len(self._values))
        values = np.full_like(self._values[0], np.nan)
        inputs = np.full_like(self._inputs[0], np.nan)
        if np.isfinite(self._values[-1]).all():
            steps = [
                self._made_up(history, size, rng) for history, size in zip(self._latest, _SIZES, strict=True)
            ]
            try:
                with np.errstate(all="ignore"):
                    self._latest = list(map(self._follower.after, self._latest, steps))
                values = np.array([history.present for history in self._latest])
                inputs = np.array([step.applied for step in steps])
            except Exception:
                # A function need not be defined for made-up values. Nothing is known of it then.
                self._latest = []
        self._values.append(values)
        self._inputs.append(inputs)

    def _made_up(self, history: History, size: float, rng: np.random.Generator) -> Step:
        nlp = self._design.nlp
        variables = size * rng.uniform(0.5, 1.0, len(nlp.scaling))
        multipliers = size * rng.uniform(0.5, 1.0, len(nlp.lower))
        unscaled = variables * nlp.scaling
        before = history.past.vectors["_u0"]
        given = nlp.given(
            unscaled[nlp.x[0, 0, -1]], before, history.values["tvp_fun"], history.values["p_fun"]
        )
        outcome = Outcome(size > 0, f"made up at {size}", int(rng.integers(100)), at_precision=True)
        named = {"lam_x0": multipliers[: len(variables)], "lam_g0": multipliers[len(variables) :]}
        u = unscaled[nlp.u[0, 0]]
        return Step(given, NlpSolution(variables, named, given, size, outcome), u, u, success=True)

    def echoes(self) -> dict[int, int]:
        """The entries that repeat an entry of the input before, with that entry."""
        values, inputs = map(np.vstack, zip(*map(self.at, _FIRST_STEPS), strict=True))
        is_same = (values[:, :, None] == inputs[:, None, :]).all(axis=0)
        return {int(entry): int(source) for entry, source in np.argwhere(is_same)}


@dataclass(frozen=True, eq=False)
class AssumedProfile:
    """A parameter as the function of time that the `trials` take it for.

    Attributes:
        place: Its entries among the model's parameters.
        echoes: The entries that repeat an input instead. Their value must not be used.
    """

    trials: Trials
    name: str
    place: slice
    dt: float
    echoes: Mapping[int, int]

    def __call__(self, time: float) -> Array:
        step = round(time / self.dt)
        values, inputs = self.trials.at(step)
        self.check(step, values, inputs, self.echoes)
        return values[0, self.place]

    def check(self, step: int, values: Array, inputs: Array, echoes: Mapping[int, int]) -> None:
        """Refuse the `values` (episode, entry) after these `inputs` (episode, nu) unless they are as assumed."""
        assumed = self.trials.at(step)[0][0]
        for entry in range(self.place.start, self.place.stop):
            expected = inputs[:, echoes[entry]] if entry in echoes else assumed[entry]
            if (values[:, entry] != expected).any():
                raise ValueError(
                    f"at step {step}, the design's {self.name!r} is no function of time alone, since its function "
                    "reads the running controller. A simulated plant needs a value of its own: pass "
                    f"true_profiles={{{self.name!r}: ...}} to from_do_mpc. The design keeps using its function"
                )


def assumed_names(problem: ControlProblem) -> list[str]:
    """The parameters whose profile rests on made-up episodes."""
    return [
        name for name, profile in problem.arguments["profiles"].items() if isinstance(profile, AssumedProfile)
    ]


def check_assumed(plan: Plan, names: list[str]) -> None:
    """Refuse a design's plan whose functions gave these parameters other values than a plant assumes."""
    own = original(plan)
    if not isinstance(own.memory, History):
        return
    for name in names:
        profile = own.problem.arguments["profiles"].get(name)
        if isinstance(profile, AssumedProfile):
            profile.check(own.step, own.memory.present[None], own.last_input[None], profile.trials.echoes())


class EchoProblem(ControlProblem):
    """A problem some of whose parameters are the input before. Closed loops are judged with that input."""

    entries: Indices
    sources: Indices

    def _echoed(self, x: Values, u: Values, p: Values | None) -> Array:
        _, inputs, parameters = self.model.batch(x, u, p)
        shape = np.broadcast_shapes(inputs.shape[1:], parameters.shape[1:])
        columns = np.broadcast_to(parameters.T, (*shape, len(parameters))).copy()
        columns[..., self.entries] = inputs.T[..., self.sources]
        return columns.T

    def margins(
        self,
        x: Values,
        u: Values,
        x_next: Values,
        p: Values | None = None,
        p_next: Values | None = None,
        last_input: Values | None = None,
        acting_input: Values | None = None,
    ) -> Array:
        before = self.initial_input if last_input is None else last_input
        following = self._echoed(x_next, u, p if p_next is None else p_next)
        return super().margins(x, u, x_next, self._echoed(x, before, p), following, last_input, acting_input)

    def stage_cost(
        self,
        x: Values,
        u: Values,
        p: Values | None = None,
        last_input: Values | None = None,
        acting_input: Values | None = None,
    ) -> Array:
        before = self.initial_input if last_input is None else last_input
        return super().stage_cost(x, u, self._echoed(x, before, p), last_input, acting_input)


def followed_problems(
    follower: Follower, design: DesignReader, true_profiles: Parameters
) -> tuple[ControlProblem, ControlProblem]:
    """The design's problem with a profile for each parameter: that of its plans, and that of closed loops."""
    trials = Trials(follower, design)
    problem = design.problem
    model = problem.model
    layouts = design.variables.layouts
    names = [name for name in (*layouts["tvp"], *layouts["p"]) if name not in true_profiles]
    stated = problem.replace(profiles=true_profiles).profiles if true_profiles else {}

    def assumed(names: list[str], echoes: Mapping[int, int]) -> dict[str, AssumedProfile]:
        return {
            name: AssumedProfile(trials, name, model.parameters[name], model.dt, echoes) for name in names
        }

    strict = problem.with_imported_profiles({**assumed(names, {}), **stated})

    names = [name for name in names if name not in problem.profiles]
    entries = np.arange(model.np)
    free = {entry for name in names for entry in entries[model.parameters[name]]} - design.in_dynamics
    echoes = {entry: source for entry, source in trials.echoes().items() if entry in free}
    if not echoes:
        return strict, strict
    # A copy by `replace` is a plain problem. It takes its profiles from `arguments`, which stay the strict ones.
    lenient = FrozenDict({**strict.profiles, **assumed(names, echoes)})
    echoing = object.__new__(EchoProblem)
    vars(echoing).update(vars(strict), profiles=lenient)
    vars(echoing).update(entries=np.array(list(echoes)), sources=np.array(list(echoes.values())))
    return strict, echoing
