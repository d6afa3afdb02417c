"""The true plant of a closed loop, and the problem by which its path is judged."""

import inspect
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import as_array
from drmpc._shared.types import Array
from drmpc.modeling import ControlProblem, Model
from drmpc.modeling.conversions import is_same_dt

PlantFunction = Callable[..., ArrayLike]  # (x, u) or (x, u, parameters) -> the next state


class Plant:
    """Steps and judges episodes.

    Args:
        problem: The controller's.
        judge: The costs and constraints to judge by, if they are not those of `problem`.
        given: None for the controller's own model, another `Model`, or a function.

    Attributes:
        problem: The costs and constraints, on the plant's model.
        is_function: Whether a Python function takes the place of that model's equations.
        is_integrated: Whether those are integrated numerically.
        is_designed: Whether that model is the controller's own.
        seen: Where each of the controller's states is among the plant's.
        judged: The rows of `problem` that a closed loop has to meet.
    """

    def __init__(
        self, problem: ControlProblem, judge: ControlProblem | None, given: Model | PlantFunction | None
    ) -> None:
        self._function: PlantFunction | None = None
        self.problem = judge or problem
        if isinstance(given, Model):
            self.problem = _moved(self.problem, given)
        elif callable(given):
            self._function = given
            self._takes_parameters = _takes_parameters(given)
        elif given is not None:
            raise TypeError(f"plant must be a drmpc.Model or a function (x, u), got {type(given).__name__}")
        self.is_function = self._function is not None
        self.model = self.problem.model
        self.is_integrated = not self.is_function and self.model.method in ("rk4", "implicit")
        designed = problem.model
        _check_fit(self.model, designed)
        self.is_designed = self.model is designed
        self.seen = [self.model.states.labels.index(label) for label in designed.states.labels]
        # A limit that starts only after its reach is a device of the planner: no applied input has to meet it.
        entries = np.arange(self.problem.horizon)
        up_to_reach = entries <= self.problem.lags[:, None]
        self.judged = np.flatnonzero((self.problem.enforced & up_to_reach).any(axis=1))

    @property
    def late_rows(self) -> list[str]:
        """The rows that are not `judged` although they hold before the last step of a plan."""
        is_late = np.asarray(self.problem.enforced[:, :-1].any(axis=1))
        is_late[self.judged] = False
        return [self.problem.rows[row] for row in np.flatnonzero(is_late)]

    def step(self, x: Array, u: Array, p: Array) -> Array:
        """The next states, (nx, n), under the inputs `u` that act, free of the controller's integration error."""
        if self._function is not None:
            points = zip(x.T, u.T, p.T, strict=True)
            with np.errstate(all="ignore"):
                return np.column_stack([self._call(self._function, *point) for point in points])
        return self.model.true_step(x, u, p)

    def _call(self, function: PlantFunction, x: Array, u: Array, p: Array) -> Array:
        arguments: list[object] = [x.copy(), u.copy()]
        if self._takes_parameters:
            places = self.model.parameters.items()
            arguments.append({name: p[at].copy() if p[at].size > 1 else p[at.start] for name, at in places})
        try:
            result = as_array("the result of plant", function(*arguments)).ravel()
        except ArithmeticError:  # Python's floats overflow with an error where NumPy's give infinity.
            return np.full(len(x), np.nan)
        if result.size != len(x):
            raise ValueError(f"plant must return the {len(x)} entries of the next state, got {result.size}")
        return result

    def judge(self, x: Array, u: Array, x_next: Array, p: Array, p_next: Array) -> tuple[Array, Array]:
        """The margins (row, step, n) and costs (step, n) of steps from `x` to `x_next`. All are (entry, step, n).

        From the step at which an episode was lost, margins are +inf and costs NaN.
        """
        problem = self.problem
        shape = u.shape[1:]
        u_before = _columns(inputs_before(problem, u))
        acting = _columns(inputs_acting(problem, u))
        start = _columns(x)
        end = _columns(x_next)
        u = _columns(u)
        p = _columns(p)

        lost = ~np.isfinite(end).all(axis=0)
        margins = problem.margins(start, u, end, p, _columns(p_next), u_before, acting)[self.judged]
        margins = np.where(lost, np.inf, margins)
        costs = np.where(lost, np.nan, problem.stage_cost(start, u, p, u_before, acting))
        return margins.reshape(len(margins), *shape), costs.reshape(shape)


def inputs_before(problem: ControlProblem, u: Array) -> Array:
    """For the inputs `u`, (nu, step, n), those of the step before."""
    first = np.broadcast_to(problem.initial_input[:, None, None], u[:, :1].shape)
    return np.concatenate([first, u[:, :-1]], axis=1)


def inputs_acting(problem: ControlProblem, u: Array) -> Array:
    """For the commanded inputs `u`, (nu, step, n), those that act in each step."""
    return problem.model.dead_time.acting_along(problem.initial_transit, u)


def _columns(paths: Array) -> Array:
    """(entry, step, n) as one column for each step of each episode."""
    entries, steps, count = paths.shape
    return paths.reshape(entries, steps * count)


def _check_fit(plant: Model, designed: Model) -> None:
    if not is_same_dt(plant.dt, designed.dt):
        raise ValueError(f"the plant's dt is {plant.dt:g}, but the controller's is {designed.dt:g}")
    if plant.inputs.labels != designed.inputs.labels:
        raise ValueError(
            f"the plant's inputs are {list(plant.inputs.labels)}, but the controller's are "
            f"{list(designed.inputs.labels)}; give them the same names and order"
        )
    if missing := [label for label in designed.states.labels if label not in plant.states.labels]:
        raise ValueError(f"the plant lacks the controller's states {missing}; it may only have more")


def _moved(problem: ControlProblem, plant: Model) -> ControlProblem:
    """The same costs and constraints, read from the plant's own states, outputs and parameters."""
    given = problem.arguments["profiles"]
    profiles = {name: profile for name, profile in given.items() if name in plant.parameters}
    try:
        return problem.replace(model=plant, profiles=profiles)
    except (ValueError, AttributeError, KeyError) as error:
        raise ValueError(
            f"plant must have every quantity that the costs and constraints use: {error}"
        ) from error


def _takes_parameters(function: PlantFunction) -> bool:
    required = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    ]
    takes_any_number = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in required)
    if len(required) > 3 or (len(required) < 2 and not takes_any_number):
        raise TypeError(
            "plant must be a function of (x, u) or (x, u, parameters) that returns the next state"
        )
    return len(required) != 2
