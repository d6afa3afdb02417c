"""A user's own loop on a real plant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Parameters, Values
from drmpc.control import Controller, Plan, Status, as_controller
from drmpc.fitting.process.periods import Period
from drmpc.fitting.process.signals import CLOCK
from drmpc.fitting.replay import Replay, Run
from drmpc.fitting.tracker import Tracker
from drmpc.modeling.expressions.layout import Layout

_SAME_READING = 0.2  # Of a disturbance's usual change in a step. It allows for a log that is rounded.
# In turns. A cycle that is this far off leaves a third of its amplitude as an error.
_MOST_PHASE_ERROR = 0.05


class FittedLoop:
    """Runs a controller of `fit.problem` on a real plant. It keeps the added states, the clock and the last plan.

    `fit.start` makes one.

    Args:
        replay: What is frozen of the fit.
        periods: Those of its cycles.
        controller: As in `DisturbanceFit.start`.
        run: The fit, run over the latest log.

    Attributes:
        measured: The names that `plan` needs, with their sizes.
    """

    def __init__(self, replay: Replay, periods: Sequence[Period], controller: Controller, run: Run) -> None:
        self._controller = as_controller("controller", controller)
        self._problem = self._controller.problem
        model = self._problem.model
        fitted = replay.problem.model
        if (model.states.labels, model.parameters.labels) != (fitted.states.labels, fitted.parameters.labels):
            raise ValueError("the controller is not one of this fit: build it on fit.problem")
        self._replay = replay
        self._periods = periods
        self._tracker = Tracker(replay)
        self.measured: Mapping[str, int] = FrozenDict(replay.source.measured)

        if periods and not run.is_timed:
            raise ValueError("the cycles need the time: give the fitted log and this one a column 'time'")
        self._is_timed = run.is_timed
        self._due = float(run.series.clock[-1]) + 1
        self._last = self._last_step(run)
        self._check_first = partial(_check_same_as_logged, self._tracker.layout, run)

    def _last_step(self, run: Run) -> Plan:
        """The log's last row, as the plan that was applied there."""
        problem = self._problem
        model = problem.model
        process = self._replay.process
        x = np.concatenate([run.reading.states[:, -1], run.filtered.added(slice(-1, None))[0]])
        if model.dead_time.size or self._replay.source.needs_states:
            run.table.require(model.inputs.labels, "the first step follows from the latest inputs")
        commands = run.table.stacked(model.inputs, problem.initial_input)
        in_transit = model.dead_time.transit_along(
            problem.initial_transit, commands[:, -model.dead_time.size - 1 :, None]
        )
        p = run.table.stacked(model.parameters, problem.parameters_at(0, 1)[0])[:, -1]
        if process.periods:
            p[model.parameters[CLOCK]] = run.series.clock[-1]
        if not self._replay.source.needs_states:
            x[: self._replay.source.model.nx] = 0.0
        is_short = run.filtered.is_whole.sum() < process.longest_average
        if is_short or not np.isfinite(np.concatenate([x, commands[:, -1], in_transit[:, -2, 0], p])).all():
            raise ValueError(
                "the log is too short, or has a gap too near its end, to tell the added states. They look back "
                f"{process.longest_lag} steps without a gap, and about {process.longest_average} in all; an observer "
                "must settle before that"
            )
        known = np.tile(p, (problem.horizon + 1, 1))
        plan = Plan.create(problem, x, None, status=Status.FAILED, known=known, step=-1)
        return replace(plan, in_transit=in_transit[:, -2, 0]).applied(commands[:, -1])

    def plan(self, measured: Values, *, time: object = None, parameters: Parameters | None = None) -> Plan:
        """The plan for the step that begins now. Call it once in every step, from the one after the log's last row.

        If the solve fails, its `recovery` is returned. The loop takes `plan.u` as applied, unless told by `applied`.

        Args:
            measured: By name, the readings now. A logged disturbance is that of the step that has just ended.
            time: The time now, as the logs have it. It is needed if they have times.
            parameters: The known values from now on, as in `Controller.plan`.

        Raises:
            ValueError: If a step was missed, a reading or a known quantity is missing, or the phase of a cycle is no
                longer known. The loop is then as it was before the call.
        """
        self._check_time(time)
        last = self._last
        given = self._with_clock(parameters or {})
        p_next = self._problem.parameters_at(last.step + 1, 1, given)[0]
        readings = self._tracker.layout.flatten("measured", measured)
        if last.step < 0:
            self._check_first(readings)
        if not last.solved and last.applied_input is None:
            raise ValueError(
                "the last solve failed and had no recovery: say with applied(u) what was applied"
            )
        x = self._tracker.advance(last.x, last.acting_input, last.parameters[0], p_next, readings)
        plan = self._controller.plan(x, previous=last, parameters=given or None)
        self._last = plan if plan.solved or plan.recovery is None else plan.recovery
        self._due += 1
        return self._last

    def applied(self, u: Values) -> None:
        """Record that another input than the last plan's was applied.

        Args:
            u: That input, as a flat array or a mapping by name.
        """
        self._last = self._last.applied(u)

    def _check_time(self, time: object) -> None:
        clock = self._replay.clock
        if self._is_timed and time is None:
            raise ValueError(
                f"pass time=, so that no step is missed. The next is due at {clock.time(self._due)}"
            )
        if not self._is_timed and time is not None:
            raise ValueError("the logs have no times that time= could be checked against: leave it out")
        if self._is_timed:
            clock.check_due(time, self._due)
        for period in self._periods:
            if abs(self._due - clock.rows / 2) * period.error / period.steps**2 > _MOST_PHASE_ERROR:
                raise ValueError(
                    f"the period of {clock.describe(period.steps)} was estimated, and by now its phase is unknown. "
                    "Fit again on a recent log, or state the exact period in cycles="
                )

    def _with_clock(self, parameters: Parameters) -> Parameters:
        layout = self._problem.model.parameters
        needed = [
            name for name, place in layout.items() if set(layout.labels[place]) & set(self._replay.needed)
        ]
        missing = [name for name in needed if name not in parameters and name not in self._problem.profiles]
        if missing:
            raise ValueError(
                f"the fitted model reads {missing}: pass their values from now on in parameters="
            )
        if CLOCK in parameters:
            raise ValueError(f"parameters: {CLOCK} follows from time=")
        clock = {CLOCK: self._due + np.arange(self._problem.horizon + 1)} if self._periods else {}
        return {**parameters, **clock}


def _check_same_as_logged(layout: Layout, run: Run, readings: Array) -> None:
    """The first readings hold the disturbances of the log's last row, so a mistake in their timing shows."""
    for label, reading in zip(layout.labels, readings.tolist(), strict=True):
        if label in run.reading.values:
            values = run.reading.values[label]
            if abs(reading - values[-1]) > _SAME_READING * np.nanmean(
                np.abs(np.diff(values, prepend=values[0]))
            ):
                raise ValueError(
                    f"measured[{label!r}] is {reading:g}, but the log's last row has {values[-1]:g}. Both are the "
                    "value in the step that has just ended"
                )
