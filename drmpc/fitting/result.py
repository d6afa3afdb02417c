"""What `fit_disturbances` returns."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from drmpc._shared.frozen import Frozen
from drmpc._shared.text import LINE_WIDTH
from drmpc._shared.types import Array, Values
from drmpc.control import Controller
from drmpc.fitting.backtesting.episode import LogEpisode, check_same_fit
from drmpc.fitting.backtesting.foresight import Ahead
from drmpc.fitting.backtesting.overlap import FittedRows
from drmpc.fitting.estimator import InnovationsEstimator
from drmpc.fitting.loop import FittedLoop
from drmpc.fitting.process.periods import Period
from drmpc.fitting.replay import Replay, Stretch
from drmpc.fitting.text import channel_lines
from drmpc.fitting.whiteness import Whiteness
from drmpc.io.files import Location
from drmpc.io.logs.options import LogOptions
from drmpc.io.logs.read import read_log
from drmpc.io.logs.sources import Log
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.studies.conditions import FailureRule
from drmpc.studies.setup import read_controllers
from drmpc.studies.simulate import run_study
from drmpc.studies.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DisturbanceFit(Frozen):
    """A problem with fitted disturbances, and the innovations that certify it. `fit_disturbances` makes one.

    It prints what was found, and whether the innovations are white.

    Args:
        own_problem: The problem that was given.
        replay: What is frozen of the fit.
        periods: Those of its cycles.
        uncertainty: The held-out innovations.
        whiteness: Their test.
        notes: What reading did to the log.
        fitted_rows: What tells the log's rows from those of another.

    Attributes:
        problem: The problem with the added states, which come after the user's own and are 0 at rest.
        first_time: The time of its step 0, which is the step after the log's last row.
        uncertainty: The held-out innovations, as independent draws for each step. They had no part in the fit.
            It carries the error of the fit, for which certificates pay.
        own_problem: As given, like `whiteness` and `notes`.
        added: The names of the added states.
        known: The labels of the logged parameters that `problem` needs values for.
        cycles: The periods of its cycles, in the unit of the model's dt.
        estimator: With `measure`, what turns the readings into the state of `problem`. Otherwise None.
        mean_error: The standard error of the fitted mean at a typical step, in standard deviations of the
            innovations, with room for a term that the log is too short to show. Of several disturbances, the largest.
        spread_error: Likewise that of the fitted spread, as a share of it.
    """

    def __init__(
        self,
        own_problem: ControlProblem,
        replay: Replay,
        periods: Sequence[Period],
        uncertainty: Uncertainty,
        whiteness: Whiteness,
        notes: Sequence[str],
        fitted_rows: FittedRows,
    ) -> None:
        assert uncertainty.fit_error is not None
        mean_errors, spread_errors = uncertainty.fit_error.typical
        deviations = [values.std() for values in whiteness.innovations.values()]
        self.problem = replay.problem
        self.first_time = replay.clock.time(replay.clock.rows)
        self.uncertainty = uncertainty
        self.own_problem = own_problem
        self.whiteness = whiteness
        self.notes = tuple(notes)
        self.added = tuple(state.name for state in replay.process.states)
        self.known = tuple(replay.needed)
        self.cycles = tuple(period.steps * own_problem.model.dt for period in periods)
        self.estimator = None if replay.source.replaced else InnovationsEstimator(replay)
        self.mean_error = float(np.max(mean_errors / deviations))
        self.spread_error = float(spread_errors.max())
        self._replay = replay
        self._periods = tuple(periods)
        self._fitted_rows = fitted_rows
        self._freeze()

    def __repr__(self) -> str:
        replay = self._replay
        clock = replay.clock
        lines = [
            f"Fitted to {clock.rows:,} rows: {', '.join(replay.source.labels)}, {replay.source.description}."
        ]
        for label, channel in replay.process.channels.items():
            lines += channel_lines(label, channel, clock)
        lines.append(
            f"Added states: {len(self.added)}. At a typical step the standard error of the mean is "
            f"{self.mean_error:.2g} standard deviations, and that of the spread {self.spread_error:.1%}."
        )
        if self.cycles:
            lines.append(f"Step 0 of the problem is at {self.first_time}. On a real plant, use fit.start.")
        wrapped = [textwrap.fill(line, LINE_WIDTH, subsequent_indent="  ") for line in (*lines, *self.notes)]
        return "\n".join([*wrapped, str(self.whiteness)])

    def plot(self) -> "Figure":
        """The held-out innovations, and the correlations of their values and of their sizes."""
        return self.whiteness.plot()

    def at_rest(self, x: Values) -> Array:
        """A state of `problem` whose added states are at rest, to start a simulation from.

        Args:
            x: The user's own state, as a flat array or a mapping by name.
        """
        return np.concatenate([self.own_problem.model.states.flatten("x", x), np.zeros(len(self.added))])

    def start(self, controller: Controller, log: Log, **options: Unpack[LogOptions]) -> FittedLoop:
        """Begin to control a real plant, at the step after the last row of its log.

        Args:
            controller: One that was built on `problem`.
            log: The plant's latest rows, with the columns of the fitted log. That log itself will do, if it ends now.
            **options: Those of `read_log`.

        Raises:
            ValueError: If the log lacks a column, or is too short to tell the added states.
        """
        return FittedLoop(self._replay, self._periods, controller, self._replay.run(read_log(log, **options)))

    def backtest(
        self,
        controllers: Mapping[str, Controller] | Controller,
        log: Log,
        *,
        x0: Values,
        ahead: Ahead | None = None,
        on_failure: FailureRule = "recover",
        max_risk: float | Mapping[str, float] | None = None,
        workers: int | None = None,
        out: Location | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
        origin: Mapping[str, object] | None = None,
        **options: Unpack[LogOptions],
    ) -> Study:
        """Replay a later log in closed loop: `problem` meets its disturbances in their order, and judges each step.

        The study has one episode. It leaves out the log's gaps, in which the plant stands still, and any rows that
        the fit has had.

        Args:
            controllers: A mapping by name, or one controller. Each is built on `problem` or on `own_problem`.
            log: With the columns and the step of the fitted log. Without times, it is taken to follow that one.
            x0: The user's own state at the first step.
            ahead: By logged parameter, for how many steps ahead the controllers are told its values; or the columns
                in which each row holds its forecasts for the next steps. By default they are told the whole horizon
                of what the fit took as known or has a profile, and the present value of any other.
            on_failure: As in `simulate`.
            max_risk: The violation rate that the verdict allows. By default that of the certified controllers.
            workers: As in `simulate`. Each controller runs on one.
            out: A folder to which each controller's run is written as it ends. The same call resumes.
            overwrite: Whether another study in `out` may be replaced.
            progress: As in `simulate`.
            origin: As in `simulate`.
            **options: Those of `read_log`.

        Raises:
            TypeError: If a controller cannot plan, or takes no `parameters` although the log has some of its own.
            ValueError: If the log lacks a column, has another step, or has no row that the fit has not had; or if a
                controller is built on another fit.
            FileExistsError: If `out` holds another study.

        Example:
            >>> model = dr.Model.discrete(lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0})
            >>> problem = dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)})
            >>> w = np.random.default_rng(0).normal(size=900)
            >>> fit = dr.fit_disturbances(problem, {"w": w[:400]}, names=["w"], memory=0, cycles=[], spread=[])
            >>> study = fit.backtest(dr.from_policy(lambda x: 0.0, problem), {"w": w[400:]}, x0=[0])
            >>> rate = study["controller"].violation_rate()
            >>> print(rate.value == np.mean(w[400:] > 1), rate.is_approximate)
            True True
        """
        named = read_controllers(controllers)
        check_same_fit(named, self._replay)
        own_x0 = self.own_problem.model.states.flatten("x0, which has no added states,", x0)
        frame = read_log(log, **options)
        episode = LogEpisode.of(self._replay, self.whiteness.innovations, self._fitted_rows, frame, ahead)
        conditions = replace(episode.conditions(own_x0), on_failure=on_failure, max_risk=max_risk)
        description = episode.description(named, list(frame.attrs["notes"]))
        return run_study(
            named,
            conditions,
            workers=workers,
            progress=progress,
            folder=None if out is None else Path(out),
            overwrite=overwrite,
            origin={**(origin or {}), "backtest": description},
        )

    def stretches(self, log: Log, **options: Unpack[LogOptions]) -> list[Stretch]:
        """Another log as `problem` sees it, with nothing fitted anew: one `Stretch` between each two gaps.

        Args:
            log: With the columns and the step of the fitted log. Without times, it is taken to follow that one.
            **options: Those of `read_log`.

        Raises:
            ValueError: If it lacks a column or has another step, or has no times and its cycles are out of phase.
        """
        return self._replay.stretches(read_log(log, **options))
