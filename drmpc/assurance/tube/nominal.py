"""The QP that steers the nominal state z.

    minimise    the problem's cost along x = z + e and u = v + K e, where e⁺ = (A + B K) e
    subject to  z⁺ = A z + B v + c,
                margins(z, v) + back-off ≤ 0 at each step,
                v leaves the reserve free; at the first step only the feedback that is applied,
                z ends in a set that is invariant under the largest back-offs.

The error enters only the cost and the first input's bounds, which it never narrows by more than the reserve. So the
last plan, moved on by a step, is always feasible.
"""

from functools import partial

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.assurance.tube.error import ErrorLoop, ErrorPath
from drmpc.assurance.tube.linear_plant import Affine
from drmpc.assurance.tube.terminal_set import invariant_set, steady_state, typical_sizes
from drmpc.control import Plan
from drmpc.control.scenario.mpc import ScenarioMPC
from drmpc.modeling import Constraint, ControlProblem, Model
from drmpc.modeling.expressions.symbols import Quantities, UserFunction

_RESERVE = "reserve for feedback"
_TERMINAL = "terminal set"


class NominalProgram:
    """The QP of one tube.

    Args:
        loop: The error's feedback, with the plant.
        largest_backoff: (row,).
        peaks: The largest sampled error of each state, (nx,).

    Attributes:
        steady_state: The centre of the terminal set.
        terminal_set: H and h of H z ≤ h.
        imposed: (row, H), the entries that an input can move, and that every solved plan therefore keeps.

    Raises:
        ValueError: If there is no steady state within the limits, or no invariant set around it.
    """

    def __init__(self, loop: ErrorLoop, largest_backoff: Array, peaks: Array) -> None:
        self._loop = loop
        self._problem = loop.plant.problem
        self._bounds = _input_limits(self._problem)
        self._reserved = np.abs(self._bounds.on_input) @ np.where(np.isinf(loop.reserve), 0.0, loop.reserve)

        margins = loop.plant.margins
        limits = Affine(
            np.vstack([margins.on_state, self._bounds.on_state]),
            np.vstack([margins.on_input, self._bounds.on_input]),
            np.concatenate([margins.offset + largest_backoff, self._bounds.offset + self._reserved]),
        )
        unit = typical_sizes(loop.plant.step, peaks)
        self.steady_state, rest = steady_state(loop.plant, limits, unit)
        normals = limits.on_state + limits.on_input @ loop.gain
        at_rest = limits(self.steady_state, rest)
        faces, room = invariant_set(loop.closed_loop, normals, -at_rest, unit[: len(peaks)])
        self.terminal_set = (faces, room + faces @ self.steady_state)

        self._mpc = ScenarioMPC(self._as_problem())
        self.imposed: Mask = self._mpc.problem.controllable[: len(self._problem.rows)]

    def solve(self, nominal: Array, path: ErrorPath, backoff: Array, previous: Plan | None) -> Plan:
        """The plan of (z, e) from a `nominal` state and the error's `path`, with a (row, H) back-off."""
        reserved = np.repeat(self._reserved[:, None], self._problem.horizon, axis=1)
        reserved[:, 0] = np.maximum(self._bounds.on_input @ path.feedback[0], 0)
        on_terminal_set = np.zeros((len(self.terminal_set[1]), self._problem.horizon))
        return self._mpc.plan(
            np.concatenate([nominal, path.errors[0]]),
            previous=previous,
            backoff=np.vstack([backoff, reserved, on_terminal_set]),
        )

    def ends_in_terminal_set(self, plan: Plan) -> bool:
        """A solved plan can miss it, since a face that no input moves is not imposed."""
        faces, offsets = self.terminal_set
        is_imposed = self._mpc.problem.controllable[-len(offsets) :, -1]
        excess = faces @ plan.states[-1, : len(self.steady_state)] - offsets
        return bool((is_imposed | (excess <= self._mpc.problem.tolerances[-len(offsets) :])).all())

    def _as_problem(self) -> ControlProblem:
        problem = self._problem
        model = problem.model
        loop = self._loop
        faces, offsets = self.terminal_set
        both = Model.discrete(
            lambda v: {"nominal": loop.plant.step(v.nominal, v.input), "error": loop.closed_loop @ v.error},
            states={"nominal": model.nx, "error": model.nx},
            inputs={"input": model.nu},
            dt=model.dt,
        )
        constraints: dict[str, Constraint | UserFunction] = {
            name: partial(self._row, index) for index, name in enumerate(problem.rows)
        }
        if len(self._reserved):
            constraints[self._own_name(_RESERVE)] = lambda v: self._bounds(v.nominal, v.input) <= 0
        constraints[self._own_name(_TERMINAL)] = Constraint(
            lambda v: faces @ v.nominal - offsets <= 0, terminal=True
        )
        return ControlProblem(
            both,
            horizon=problem.horizon,
            stage_cost=lambda v: self._at(
                problem.stage_function, v.nominal + v.error, v.input + loop.gain @ v.error
            ),
            terminal_cost=lambda v: self._at(
                problem.terminal_function, v.nominal + v.error, np.zeros(model.nu)
            ),
            constraints=constraints,
            input_bounds={"input": (problem.input_lower, problem.input_upper)},
        )

    def _row(self, index: int, v: Quantities) -> ca.SX:
        return self._at(self._problem.row_function, v.nominal, v.input)[index] <= 0

    def _at(self, function: ca.Function, x: ca.SX, u: ca.SX) -> ca.SX:
        """One of the problem's functions, which also take parameters, algebraic variables and the last input."""
        return function(x, u, self._problem.model.nominal, ca.SX(0, 1), u)

    def _own_name(self, name: str) -> str:
        """`name`, changed if the user has a constraint that is called so."""
        return self._own_name(f"{name}'") if name in self._problem.groups else name


def _input_limits(problem: ControlProblem) -> Affine:
    """The finite bounds on the inputs, as margins."""
    identity = np.eye(problem.model.nu)
    offset = np.concatenate([-problem.input_upper, problem.input_lower])
    is_finite = np.isfinite(offset)
    on_state = np.zeros((len(offset), problem.model.nx))
    return Affine(on_state[is_finite], np.vstack([identity, -identity])[is_finite], offset[is_finite])
