"""Calls a user's policy with the arguments that it names, and reads what it returns."""

import inspect
from collections.abc import Mapping, Sequence

import numpy as np

from drmpc._shared.checks import as_array
from drmpc._shared.types import Array
from drmpc.adapters.policy_memory import UserPolicy
from drmpc.modeling import ControlProblem
from drmpc.modeling.expressions.layout import spread

_EXTRAS = frozenset({"t", "parameters", "backoff"})
_RESULT = "the policy's result"
# Two calls at one state may differ by this much, as those of a warm-started solver do.
_REPEATABLE_ABSOLUTE = 1e-7
_REPEATABLE_RELATIVE = 1e-5


class PolicyCaller:
    """Calls policies that have the signature of `example`.

    Attributes:
        wanted: The arguments that they name, among `t`, `parameters` and `backoff`.
    """

    def __init__(self, example: UserPolicy, problem: ControlProblem, batched: bool) -> None:
        self.wanted = _extra_arguments(example)
        self._problem = problem
        self._batched = batched

    def extras(self, step: int, known: Array, backoff: Array) -> dict[str, object]:
        """The keyword arguments at this step, from `known` (np,) and `backoff` (row, H). Arrays are copies."""
        model = self._problem.model
        extras: dict[str, object] = {}
        if "t" in self.wanted:
            extras["t"] = step * model.dt
        if "parameters" in self.wanted:
            values = known.copy()
            # [()] turns the value of a scalar parameter into a number.
            extras["parameters"] = {
                name: values[place].squeeze()[()] for name, place in model.parameters.items()
            }
        if "backoff" in self.wanted:
            extras["backoff"] = dict(
                zip(self._problem.rows, _from_reach(self._problem, backoff), strict=True)
            )
        return extras

    def inputs(self, policies: Sequence[UserPolicy], x: Array, extras: Mapping[str, object]) -> Array:
        """The saturated inputs (nu, n), from one policy for each state (nx, n). What is not finite gives NaN."""
        problem = self._problem
        alive = np.flatnonzero(np.isfinite(x).all(axis=0))
        u = np.full((problem.model.nu, x.shape[1]), np.nan)
        if not len(alive):
            return u
        if self._batched:
            values = self._all_at_once(policies[0], x[:, alive], extras)
        else:
            values = self._one_by_one([policies[index] for index in alive.tolist()], x.T[alive], extras)
        u[:, alive] = np.where(np.isfinite(values), values, np.nan)
        saturated = np.clip(u, problem.input_lower[:, None], problem.input_upper[:, None])
        return problem.whole_inputs(_RESULT, saturated.T).T

    def check_no_memory(self, policy: UserPolicy, x: Array, u: Array, extras: Mapping[str, object]) -> None:
        """One integrator shared by all samples would give a certificate for no real controller."""
        again = self.inputs([policy], x[:, None], extras)[:, 0]
        if (np.abs(again - u) > _REPEATABLE_ABSOLUTE + _REPEATABLE_RELATIVE * np.abs(u)).any():
            raise ValueError(
                f"the policy gave {u} and then {again} for the same state, so it has a memory. "
                "Pass a function that builds it, and factory=True"
            )

    def _all_at_once(self, policy: UserPolicy, x: Array, extras: Mapping[str, object]) -> Array:
        size = self._problem.model.nu
        count = x.shape[1]
        values = as_array(_RESULT, policy(x, **extras))
        is_flat_single_input = size == 1 and values.shape == (count,)
        if values.shape != (size, count) and not is_flat_single_input:
            raise ValueError(f"a batched policy must return shape {size, count}, got {values.shape}")
        return values

    def _one_by_one(
        self, policies: Sequence[UserPolicy], states: Array, extras: Mapping[str, object]
    ) -> Array:
        size = self._problem.model.nu
        values = np.empty((size, len(states)))
        for column, (policy, state) in enumerate(zip(policies, states, strict=True)):
            result = policy(state, **extras)
            # This runs for each sample and step, so the usual results skip the checks.
            if isinstance(result, float) and size == 1:
                values[0, column] = result
            elif isinstance(result, np.ndarray) and result.shape == (size,):
                values[:, column] = result
            else:
                values[:, column] = self._flattened(result)
        return values

    def _flattened(self, result: object) -> Array:
        inputs = self._problem.model.inputs
        if isinstance(result, Mapping):
            return inputs.flatten(_RESULT, result)
        if result is not None:
            values = as_array(_RESULT, inputs.in_order(_RESULT, result))
            if values.size == inputs.size:
                shape = inputs.shape(*inputs) if len(inputs) == 1 else inputs.size
                return spread(_RESULT, values, shape)
        raise ValueError(f"the policy must return a value for {', '.join(inputs.labels)}, got {result!r}")


def _extra_arguments(policy: UserPolicy) -> frozenset[str]:
    try:
        names = list(inspect.signature(policy).parameters)
    except (TypeError, ValueError):  # Compiled functions have no signature.
        return frozenset()
    if not names:
        raise TypeError("function takes no state. If it builds the policy, pass factory=True")
    return _EXTRAS.intersection(names[1:])


def _from_reach(problem: ControlProblem, backoff: Array) -> Array:
    """A copy in which steps that no input can move have the back-off of the first that one can.

    A policy usually reads a row's first back-off, and tightening leaves those steps at 0.
    """
    at_reach = backoff[np.arange(len(backoff)), problem.lags]
    return np.where(problem.controllable | (backoff != 0), backoff, at_reach[:, None])
