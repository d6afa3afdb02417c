"""Chooses the inputs of one step: within the tube, in a new tube, or by plain MPC.

The tube's back-offs bound the risk as seen from the start of a run. Given the present error the risk can be far
higher. So the nominal state also makes room for what that error will add to each margin, plus the back-off of a
margin at its reach. This moves z and leaves e alone, so the run's certificate is untouched.
"""

from dataclasses import dataclass, replace

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array
from drmpc.assurance.tube.error import ErrorLoop, ErrorPath
from drmpc.assurance.tube.nominal import NominalProgram
from drmpc.control import Plan, Status
from drmpc.control.plan import clock
from drmpc.control.scenario.mpc import ScenarioMPC
from drmpc.modeling import Policy

_SHARES = (1.0, 0.5, 0.0)  # Of a back-off that may not fit, in the order in which they are tried
_SAME_INPUT = 1e-9  # An applied input within this share of the planned one is that input.
_GIVEN_TOO_LARGE = "the given back-off does not fit in the tube"
_WITHOUT_GIVEN = "the tube goes on without the given back-off"


@dataclass(frozen=True)
class Memory:
    """What a plan hands to the next step.

    Attributes:
        elapsed: The steps of the run before this one, restarts included.
        nominal_plan: The QP's plan, whose clock is the tube's age. None outside a tube.
        is_short: Whether a part of the back-off did not fit.
    """

    elapsed: int
    nominal_plan: Plan | None
    is_short: bool = False


class Steering:
    """Makes the plans of one tube, without their certificates.

    Args:
        loop: The error's feedback, with the plant.
        program: The nominal QP.
        backoff: (row, age).
    """

    def __init__(self, loop: ErrorLoop, program: NominalProgram, backoff: Array) -> None:
        problem = loop.plant.problem
        self._problem = problem
        self._loop = loop
        self._program = program
        self._backoff = backoff
        reach = problem.lags[:, None]
        self._is_reach = np.arange(problem.horizon) == reach
        self._backoff_at_reach = np.take_along_axis(backoff, np.minimum(reach, backoff.shape[1] - 1), axis=1)
        self._plain: Cache[None, ScenarioMPC] = Cache(1)  # Most runs never need it.

    def plan(self, x: Array, previous: Plan | None, given: Array) -> Plan:
        """The plan from `x`. Its `memory`, and that of its recovery, is a `Memory`.

        A `given` back-off, (row, H), is added in full to the tube's own, or else the plan fails.
        """
        step, last_input = clock(self._problem, previous)
        memory = _memory_if_followed(previous, last_input)
        elapsed = 0 if memory is None else memory.elapsed + 1
        blank = Plan.create(self._problem, x, None, Status.FAILED, step=step, last_input=last_input)

        if memory is not None and memory.nominal_plan is not None:
            continued = self._continued(blank, elapsed, memory.nominal_plan, given)
            if continued is not None:
                return continued
            # Whether a tube goes on must depend on the error alone, so a given back-off never ends one.
            unhindered = None
            if given.any():
                unhindered = self._continued(blank, elapsed, memory.nominal_plan, np.zeros_like(given))
            if unhindered is not None:
                recovery = replace(unhindered, status=Status.RECOVERY, message=_WITHOUT_GIVEN)
                failed = replace(blank, status=Status.INFEASIBLE, message=_GIVEN_TOO_LARGE)
                return replace(failed, memory=Memory(elapsed, None), recovery=recovery)
        started = self._started(blank, elapsed, given)
        if started.solved:
            return started
        plain = self._plain_plan(x, previous, elapsed, given)
        if previous is None and plain.solved:
            # The run's certificate needs a first plan in the tube, so the lack of one must not pass unseen.
            return replace(started, recovery=plain)
        return plain

    def _continued(self, blank: Plan, elapsed: int, earlier: Plan, given: Array) -> Plan | None:
        """The next plan of the tube that `earlier` belongs to, or None if that tube ends here."""
        nominal = self._loop.plant.step(earlier.x[: len(blank.x)], earlier.u)
        error = blank.x - nominal
        if not self._loop.goes_on(error):
            return None
        path = self._loop.path(error)
        own = self._backoffs_from(earlier.step + 1)
        extra = np.maximum(path.margins + self._backoff_at_reach - own, 0) * self._problem.controllable

        at_reach = extra * self._is_reach
        tried: list[Array] = []
        for added in (extra, *(share * at_reach for share in _SHARES)):
            if tried and np.array_equal(added, tried[-1]):
                continue
            tried.append(added)
            backoff = own + added + given
            inner = self._program.solve(nominal, path, backoff, earlier)
            if inner.solved:
                memory = Memory(elapsed, inner, is_short=bool((added < at_reach).any()))
                return self._in_tube(blank, inner, path, backoff, memory)
        return None

    def _started(self, blank: Plan, elapsed: int, given: Array) -> Plan:
        """The first plan of a new tube, which may have failed. With no error, its input has the whole range."""
        path = self._loop.path(np.zeros_like(blank.x))
        backoff = self._backoffs_from(0) + given
        inner = self._program.solve(blank.x, path, backoff, None)
        failed = replace(
            blank, backoff=self._by_row(backoff), solver=inner.solver, memory=Memory(elapsed, None)
        )
        if not inner.solved:
            return replace(failed, status=inner.status, message=inner.message)
        if not self._program.ends_in_terminal_set(inner):
            message = "a state that no input moves is outside the terminal set at the end of the horizon"
            return replace(failed, status=Status.INFEASIBLE, message=message)
        return self._in_tube(blank, inner, path, backoff, Memory(elapsed, inner))

    def _in_tube(self, blank: Plan, inner: Plan, path: ErrorPath, backoff: Array, memory: Memory) -> Plan:
        problem = self._problem
        inputs = np.clip(inner.inputs + path.feedback, problem.input_lower, problem.input_upper)
        return replace(
            blank,
            status=inner.status,
            policy=Policy(inputs),
            backoff=self._by_row(backoff),
            states=inner.states[:, : problem.model.nx] + path.errors,
            cost=inner.cost,
            margins=None if inner.margins is None else inner.margins[: len(problem.rows)],
            message=inner.message,
            scope="first_step",
            iterations=inner.iterations,
            solver=inner.solver,
            memory=memory,
        )

    def _plain_plan(self, x: Array, previous: Plan | None, elapsed: int, given: Array) -> Plan:
        """Plain MPC, with as much as fits of the back-off at each row's reach."""
        mpc = self._plain.get(None, lambda: ScenarioMPC(self._problem))
        backoff = self._backoff_at_reach * self._problem.controllable
        failures = []
        for share in _SHARES:
            plan = mpc.plan(x, previous=previous, backoff=share * backoff + given)
            if plan.solved:
                return replace(plan, scope="first_step", memory=Memory(elapsed, None, is_short=share < 1))
            failures.append(plan)
        # With no back-off, the plan that violates least would run right on every limit that it can still keep.
        recovery = failures[0].recovery
        memory = Memory(elapsed, None)
        if recovery is not None:
            recovery = replace(recovery, scope="first_step", memory=memory)
        return replace(failures[-1], scope="first_step", memory=memory, recovery=recovery)

    def _backoffs_from(self, age: int) -> Array:
        ages = np.minimum(age + np.arange(self._problem.horizon), self._backoff.shape[1] - 1)
        return self._backoff[:, ages]

    def _by_row(self, backoff: Array) -> dict[str, Array]:
        return dict(zip(self._problem.rows, backoff, strict=True))


def _memory_if_followed(previous: Plan | None, applied: Array) -> Memory | None:
    """What `previous` hands on, if it is a tube's plan and its input was applied."""
    if previous is None or not previous.solved or not isinstance(previous.memory, Memory):
        return None
    is_followed = previous.applied_input is None or np.allclose(applied, previous.u, rtol=_SAME_INPUT, atol=0)
    return previous.memory if is_followed else None
