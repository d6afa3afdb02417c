"""A log's known parameters, and how far ahead the controllers of a backtest are told of each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc.fitting.process.signals import CLOCK
from drmpc.fitting.replay import Replay, Run
from drmpc.fitting.table import Table
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.problem import MAX_HORIZON
from drmpc.studies.forecasts import Forecast

if TYPE_CHECKING:
    import pandas as pd

# By parameter, a number of steps; or the columns in which each row holds its forecasts for the next steps
Ahead = Mapping[str, int | Sequence[str]]


def logged_forecasts(
    replay: Replay, run: Run, frame: "pd.DataFrame", ahead: Ahead | None
) -> dict[str, Forecast]:
    """The parameters that the log holds, by its rows.

    Unless `ahead` says otherwise, those that the fit took as known in advance, and those with a profile, are told
    over the whole horizon. Any other is a measurement, of which only the present value is known.
    """
    problem = replay.problem
    layout = problem.model.parameters
    forecasts = {}
    for name, place in layout.items():
        labels = layout.labels[place]
        was_known = any(label in replay.process.means for label in labels)
        if was_known and name not in problem.profiles:
            run.table.require(labels, "the fitted log had it")
        if all(label in run.table for label in labels):
            values = np.column_stack([run.table.columns[label] for label in labels])
            is_foreseen = was_known or name in problem.profiles
            forecasts[name] = Forecast(values[None], lead=MAX_HORIZON if is_foreseen else 0)

    stated = by_name("ahead", ahead)
    known_names("ahead takes the logged parameters", stated, forecasts)
    for name, given in stated.items():
        forecasts[name] = _as_stated(replay, frame, name, forecasts[name], given)
    return forecasts


def _as_stated(
    replay: Replay, frame: "pd.DataFrame", name: str, forecast: Forecast, given: object
) -> Forecast:
    argument = f"ahead[{name!r}]"
    if not isinstance(given, str | list | tuple):
        return replace(forecast, lead=min(count(argument, given, least=0), MAX_HORIZON))
    columns = [given] if isinstance(given, str) else list(given)
    if forecast.values.shape[2] > 1 or not columns or not all(isinstance(one, str) for one in columns):
        raise ValueError(
            f"{argument} must be a number of steps, or for a parameter with one entry the names of the columns that "
            f"hold its forecasts, got {given!r}"
        )
    table = Table.of(frame, replay.source.model, columns)
    table.require(columns, f"{argument} names it")
    issued = np.column_stack([table.columns[column] for column in columns])
    return Forecast(forecast.values, lead=0, issued=issued[None, :, :, None])


def from_row(forecasts: Mapping[str, Forecast], replay: Replay, run: Run, first: int) -> dict[str, Forecast]:
    """The forecasts on a clock that starts at the row `first`, and with them the count that the cycles follow."""
    moved = {}
    for name, forecast in forecasts.items():
        issued = None if forecast.issued is None else forecast.issued[:, first:]
        moved[name] = Forecast(forecast.values[:, first:], forecast.lead, issued)
    if replay.process.periods:
        counts = run.series.clock[0] + np.arange(first, run.table.length + MAX_HORIZON, dtype=float)
        moved[CLOCK] = Forecast(counts[None, :, None])
    return moved


def lead_sentences(forecasts: Mapping[str, Forecast]) -> list[str]:
    """What the controllers knew of each."""
    sentences = []
    for name, forecast in forecasts.items():
        if forecast.issued is not None:
            extent = f"at each step, and its forecasts of that time for the next {forecast.issued.shape[2]}"
        elif forecast.lead == MAX_HORIZON:
            extent = "over their whole horizon, as something that is known in advance"
        else:
            extent = (
                f"at each step and for the next {forecast.lead}" if forecast.lead else "at each step only"
            )
        sentences.append(f"The controllers are told the logged value of {name} {extent}.")
    return sentences
