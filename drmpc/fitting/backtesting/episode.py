"""A later log as the conditions of a study, and what that study says of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control import BaseController
from drmpc.fitting.backtesting import change
from drmpc.fitting.backtesting.foresight import Ahead, from_row, lead_sentences, logged_forecasts
from drmpc.fitting.backtesting.overlap import FittedRows
from drmpc.fitting.process.process import innovation_name
from drmpc.fitting.replay import Replay, Run
from drmpc.fitting.whiteness import Whiteness, steered_columns
from drmpc.modeling import Model, Uncertainty
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.recorded import STEP
from drmpc.results.settings import Backtest
from drmpc.studies.conditions import Conditions
from drmpc.studies.forecasts import Forecast
from drmpc.studies.replayed_log import ReplayedLog

if TYPE_CHECKING:
    import pandas as pd

_LEAST_COMPARED = 100  # Steps. Fewer say next to nothing of a period's tails.
_WHITE = "The later innovations are still white, as certificates assume."
_NOT_WHITE = "The later innovations are no longer white. {}. Fit again on a log that holds this period."
_IF_NOT_WHITE = " The later innovations are not white, so a step's risk may be above its certificate."


@dataclass(frozen=True, eq=False)
class LogEpisode:
    """The steps of a log that a backtest replays.

    Attributes:
        replay: What is frozen of the fit.
        held_out: Its innovations, by parameter name.
        run: The fit, run over the log.
        forecasts: The log's known parameters, by its rows.
        is_fitted: The rows that the fit has had.
        rows: Those that are replayed.
    """

    replay: Replay
    held_out: Mapping[str, Array]
    run: Run
    forecasts: Mapping[str, Forecast]
    is_fitted: Mask
    rows: Indices

    @classmethod
    def of(
        cls,
        replay: Replay,
        held_out: Mapping[str, Array],
        fitted: FittedRows,
        frame: "pd.DataFrame",
        ahead: Ahead | None,
    ) -> "LogEpisode":
        run = replay.run(frame)
        forecasts = logged_forecasts(replay, run, frame, ahead)
        is_whole = run.filtered.is_whole.copy()
        for forecast in forecasts.values():
            is_whole &= np.isfinite(forecast.values[0]).all(axis=1)
        if not is_whole.any():
            raise ValueError(
                f"the log has no step to replay. Each needs its own row and the {replay.process.longest_lag} before it "
                "without a gap, and an observer must settle before that"
            )
        is_fitted = fitted.within(run)
        rows = np.flatnonzero(is_whole & ~is_fitted)
        if not len(rows):
            hint = " If it is one, whose times only start anew, pass time=False." if run.is_timed else ""
            raise ValueError(
                "the fit has had every row of this log, and its controllers would look better on them than they "
                f"are. Replay a later log.{hint}"
            )
        return cls(replay, held_out, run, forecasts, is_fitted, rows)

    @property
    def innovations(self) -> dict[str, Array]:
        """Those of the replayed steps, by parameter name."""
        found = self.run.filtered.innovations
        return {innovation_name(label): values[self.rows] for label, values in found.items()}

    @property
    def _after_gaps(self) -> Indices:
        return np.flatnonzero(np.diff(self.rows) > 1) + 1

    @property
    def _first_row(self) -> int:
        """Where the clock of profiles starts: at the log's first row, or after the fitted ones that it begins with."""
        return int(np.flatnonzero(self.is_fitted[: self.rows[0]]).max(initial=-1)) + 1

    def conditions(self, x0: Array) -> Conditions:
        """With the user's own first state."""
        added = self.run.filtered.added(slice(None))[self.rows]
        resumed = {step: added[step] for step in self._after_gaps.tolist()}
        log = ReplayedLog(self.rows - self._first_row, resumed, *_plain_times(self._times))
        # With the fit's own rows before them, the controllers' rows are found there, and not by chance in the log.
        both = {name: np.concatenate([self.held_out[name], one]) for name, one in self.innovations.items()}
        total = len(next(iter(both.values())))
        return Conditions(
            uncertainty=Uncertainty(per_step=both),
            rows={STEP: np.arange(total - len(self.rows), total)},
            x0=np.concatenate([x0, added[0]]),
            steps=len(self.rows),
            episodes=1,
            seed=0,
            problem=self.replay.problem,
            forecasts=from_row(self.forecasts, self.replay, self.run, self._first_row),
            log=log,
        )

    @property
    def _times(self) -> "pd.Index":
        import pandas as pd

        index = self.run.index
        if isinstance(index, pd.RangeIndex):
            return pd.Index(self.rows * self.replay.problem.model.dt)
        return index[self.rows]

    def description(self, controllers: Mapping[str, BaseController], notes: list[str]) -> Backtest:
        """`notes` are those of reading the log."""
        times = self._times
        described: Backtest = {
            "span": f"{len(self.rows):,} steps from {times[0]} to {times[-1]}",
            "notes": self._on_rows() + notes,
            "change": [f"Under {_LEAST_COMPARED} steps are too few to compare with the fitted period."],
            "coverage": {},
            "leads": lead_sentences(self.forecasts),
            "added": [state.name for state in self.replay.process.states],
            "innovations": {},
        }
        if len(self.rows) < _LEAST_COMPARED:
            return described
        later = self.innovations
        shifts = [change.shift_sentences(name, self.held_out[name], later[name]) for name in later]
        coverage = {name: change.coverage_sentence(one, later) for name, one in controllers.items()}
        dependence = self._dependence()
        doubt = _IF_NOT_WHITE if dependence else ""
        described["change"] = [*shifts, _NOT_WHITE.format(dependence) if dependence else _WHITE]
        described["coverage"] = {name: sentence + doubt for name, sentence in coverage.items() if sentence}
        described["innovations"] = {name: change.compared(self.held_out[name], later[name]) for name in later}
        return described

    def _on_rows(self) -> list[str]:
        sentences = []
        fitted = int((self.is_fitted & self.run.filtered.is_whole).sum())
        if fitted:
            sentences.append(f"{fitted:,} steps are left out, since the fit has had them.")
        skipped = int((~self.is_fitted[self.rows[0] : self.rows[-1] + 1]).sum()) - len(self.rows)
        if skipped:
            sentences.append(
                f"{skipped:,} steps are skipped and count for nothing: gaps, and the rows after each that tell the "
                "disturbances' memory again. The plant stands still meanwhile."
            )
        if self.run.is_timed and self.run.series.clock[self.rows[0]] < self.replay.clock.rows:
            sentences.append(
                "Some steps lie before the end of the fitted log, so the fit had seen their future."
            )
        return sentences

    def _dependence(self) -> str:
        """What shows that the replayed innovations are not white, or ""."""
        table = self.run.table
        is_replayed = np.isin(np.arange(table.length), self.rows)
        known = {label: table.columns[label] for label in self.replay.process.means if label in table}
        known = {
            label: values for label, values in known.items() if label not in self.replay.process.channels
        }
        steered = steered_columns(self.replay.source, table)
        return Whiteness(Uncertainty(per_step=self.innovations), is_replayed, known, steered).evidence


@symbolic
def check_same_fit(controllers: Mapping[str, BaseController], replay: Replay) -> None:
    """Another fit's added states and innovations have the same names as this one's, and mean something else."""
    innovations = set(map(innovation_name, replay.process.channels))
    for name, controller in controllers.items():
        model = controller.problem.model
        is_fitted = model is not replay.problem.model and not innovations.isdisjoint(model.parameters)
        if is_fitted and _equations(model) != _equations(replay.problem.model):
            raise ValueError(
                f"the controller {name!r} is built on another fit, whose added states mean something else. Backtest "
                "it with that fit: both meet the same disturbances"
            )


def _equations(model: Model) -> list[str]:
    dynamics = model.dynamics
    return [one.serialize() for one in (dynamics.f, dynamics.g, dynamics.increment) if one is not None]


def _plain_times(times: "pd.Index") -> tuple[np.ndarray, str]:
    """As an array that can be stored, and the name of its time zone."""
    import pandas as pd

    if isinstance(times, pd.DatetimeIndex) and times.tz is not None:
        zone = str(times.tz)
        try:
            times.tz_convert(zone)
        except (KeyError, ValueError):  # Such as one of dateutil's, whose name is a path
            zone = "UTC"
        return times.tz_convert(None).to_numpy(), zone
    return times.to_numpy(), ""
