"""A closed-loop risk is a mean over the starts. This looks for a single start whose own risk is too high."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from drmpc._shared.text import percent
from drmpc.audits.trials import Trials
from drmpc.control import BaseController
from drmpc.results.simulation import Simulation
from drmpc.risk.statistics.intervals import event_rate

_SUSPECTS = 3  # Starts that are tried again
_EPISODES = 30  # From each: enough to show a risk of a third, at a tenth of the audit's own time
_CONFIDENCE = 0.95
_AVERAGED = "That risk is a mean over the starts, and a single start may have more."


def start_words(start: Mapping[str, float]) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in start.items())


def caveats(design: BaseController, simulation: Simulation, trials: Trials, *, search: bool) -> list[str]:
    """What the mean over the starts hides. With `search`, the starts that violated furthest are run afresh."""
    starts = simulation.states[:, 0]
    if (starts == starts[0]).all():
        return []
    suspects = _suspects(simulation)
    if not search or not suspects:
        return [_AVERAGED]
    repeated = np.repeat(starts[suspects], _EPISODES, axis=0)
    conditions = replace(trials.audited, x0=repeated, episodes=len(repeated), seed=trials.fresh.seed)
    again = trials.run({"design": design}, conditions)["design"]
    violations = again.violations.reshape(len(suspects), _EPISODES, again.steps, -1)
    allowed = np.array([trials.requirement.allowed[row] for row in again.rows])
    excess = violations.mean(axis=1) - allowed
    suspect, step, row = np.unravel_index(excess.argmax(), excess.shape)
    rate = event_rate(violations[suspect, :, step, row], 1 - (1 - _CONFIDENCE) / excess.size)
    if rate.lower <= allowed[row]:
        return [_AVERAGED]
    start = dict(zip(simulation.state_names, starts[suspects[suspect]].tolist(), strict=True))
    return [
        f"That risk is a mean over the starts, and some have too much: from {start_words(start)}, "
        f"{percent(rate.value)} of {_EPISODES} fresh episodes violate {again.rows[row]!r} at step {step + 1}. "
        "An audit without steps judges each state on its own."
    ]


def _suspects(simulation: Simulation) -> list[int]:
    """Violating episodes: first the one that goes furthest on each constraint, then the next ones."""
    peaks = simulation.margins.max(axis=1) - simulation.tolerances
    ranks = np.argsort(-peaks, axis=0, kind="stable")[:_SUSPECTS]
    violating = ranks[np.take_along_axis(peaks, ranks, axis=0) > 0]
    return list(dict.fromkeys(violating.tolist()))[:_SUSPECTS]
