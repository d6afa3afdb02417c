"""The true plant of a closed loop, and the problem by which its path is judged."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from drmpc._shared.checks import as_array
from drmpc._shared.types import Array
from drmpc.modeling import ControlProblem, Model

_FAIR_PART = 1e-4


class Plant:
    """`given` is None for the controller's own model, another `Model`, or a function (x, u[, parameters])."""

    def __init__(self, problem: ControlProblem, judge: ControlProblem | None, given: Any) -> None:
        self.function: Callable[..., Any] | None = None
        self.problem = judge or problem
        if isinstance(given, Model):
            self.problem = _moved(self.problem, given)
        elif callable(given):
            self.function, self._takes_parameters = given, _takes_parameters(given)
        elif given is not None:
            raise TypeError(f"plant must be a drmpc.Model or a function (x, u), got {type(given).__name__}")
        self.model, designed = self.problem.model, problem.model
        self.is_designed = self.function is None and self.model is designed
        if not np.isclose(self.model.dt, designed.dt, rtol=1e-9, atol=0):
            raise ValueError(f"the plant's dt is {self.model.dt:g}, but the controller's is {designed.dt:g}")
        if self.model.inputs.labels != designed.inputs.labels:
            raise ValueError(
                f"the plant's inputs are {list(self.model.inputs.labels)}, but the controller's are "
                f"{list(designed.inputs.labels)}; give them the same names and order"
            )
        if missing := [label for label in designed.states.labels if label not in self.model.states.labels]:
            raise ValueError(f"the plant lacks the controller's states {missing}; it may only have more")
        self.seen = [self.model.states.labels.index(label) for label in designed.states.labels]
        # A terminal constraint is a device of the planner: the closed loop never has to meet it.
        enforced = self.problem.enforced
        self.judged = np.flatnonzero(enforced[:, : max(1, self.problem.horizon - 1)].any(axis=1))

    def step(self, x: Array, u: Array, p: Array, substeps: np.ndarray | None) -> Array:
        """The next states, (nx, n). With each plan's `substeps`, an undisturbed plant follows it exactly."""
        if self.function is not None:
            with np.errstate(all="ignore"):
                return np.column_stack([self._call(*point) for point in zip(x.T, u.T, p.T, strict=True)])
        if substeps is None or not self.is_designed:
            return self.model.step(x, u, p)
        result = np.empty_like(x)
        for count in set(substeps.tolist()):
            same = substeps == count
            result[:, same] = self.model.step(x[:, same], u[:, same], p[:, same], substeps=count)
        return result

    def _call(self, x: Array, u: Array, p: Array) -> Array:
        assert self.function is not None
        arguments: list[Any] = [x.copy(), u.copy()]
        if self._takes_parameters:
            parts = self.model.parameters.items()
            arguments.append({name: p[at].copy() if p[at].size > 1 else p[at.start] for name, at in parts})
        try:
            result = as_array("the result of plant", self.function(*arguments)).ravel()
        except ArithmeticError:  # Python's floats overflow with an error where NumPy's give infinity.
            return np.full(len(x), np.nan)
        if result.size != len(x):
            raise ValueError(f"plant must return the {len(x)} entries of the next state, got {result.size}")
        return result

    def judge(self, x: Array, u: Array, p: Array, p_next: Array) -> tuple[Array, Array]:
        """The margins (row, step, n) and costs (step, n) of paths `x` (nx, step + 1, n) and `u` (nu, step, n).

        From the step at which an episode was lost, margins are +inf and costs NaN.
        """
        problem, shape = self.problem, u.shape[1:]
        first = np.broadcast_to(problem.initial_input[:, None, None], u[:, :1].shape)
        before = np.concatenate([first, u[:, :-1]], axis=1)
        start, end, u, p, p_next, before = (
            part.reshape(len(part), u[0].size) for part in (x[:, :-1], x[:, 1:], u, p, p_next, before)
        )
        lost = ~np.isfinite(end).all(axis=0)
        margins = np.where(lost, np.inf, problem.margins(start, u, end, p, p_next, before)[self.judged])
        costs = np.where(lost, np.nan, problem.stage_cost(start, u, p, before))
        return margins.reshape(len(margins), *shape), costs.reshape(shape)

    def drop_round_off(
        self, margins: Array, true: tuple[Array, Array], told: tuple[Array, Array], u: Array
    ) -> None:
        """Set to 0 the margins by which a solver ended a hair over an active limit.

        The default tolerance alone would hide real risk at a large limit with a small spread. So a margin within
        it still counts where it is a fair part of the difference that the `true` (x, p) made to the `told` ones.
        """
        problem = self.problem
        tolerances = np.where(problem.tolerance_given, 0.0, problem.tolerances)[self.judged, None]
        doubtful = (margins > 0) & (margins <= tolerances[:, :, None])
        if not (at := doubtful.any(axis=0)).any():
            return
        u, points = u[:, at], [(x[:, at], p[:, at]) for x, p in (true, told)]
        real, foreseen = (
            problem.margins(x, u, self.model.step(x, u, p), p, p, u)[self.judged] for x, p in points
        )
        effect, found = np.abs(real - foreseen), margins[:, at]
        caused = (effect > _FAIR_PART * tolerances) & (found > _FAIR_PART * effect)
        margins[:, at] = np.where(doubtful[:, at] & ~caused, 0.0, found)


def _moved(problem: ControlProblem, plant: Model) -> ControlProblem:
    """The same costs and constraints, read from the plant's own states, outputs and parameters."""
    profiles = {k: v for k, v in problem.arguments["profiles"].items() if k in plant.parameters}
    try:
        return problem.replace(model=plant, profiles=profiles)
    except (ValueError, AttributeError, KeyError) as error:
        raise ValueError(
            f"plant must have every quantity that the costs and constraints use: {error}"
        ) from error


def _takes_parameters(function: Callable[..., Any]) -> bool:
    required = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    ]
    if len(required) > 3 or (len(required) < 2 and all(p.kind is not p.VAR_POSITIONAL for p in required)):
        raise TypeError(
            "plant must be a function of (x, u) or (x, u, parameters) that returns the next state"
        )
    return len(required) != 2
