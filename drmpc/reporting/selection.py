"""Which constraints and quantities of a large plant are worth a panel."""

import numpy as np

from drmpc.reporting.plots import PLANNED_RISK, OverHorizon
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData

MOST_PANELS = 6  # Of a larger plant, the quantities nearest to their limits are drawn.
_ROUND_OFF = 1e-11


def is_long_run(study: StudyData) -> bool:
    """Whether its episodes are few and long, so that time says more than they do."""
    return any(simulation.is_long_run for simulation in study.values())


def has_rates_by_step(study: StudyData) -> bool:
    """Whether a rate over time is a line of shares. Of one step it is a dot, and of one short run only 0 or 1."""
    return is_long_run(study) or min(study.settings["steps"], study.settings["episodes"]) > 1


def has_certified_risk(study: StudyData) -> bool:
    """Whether any controller has one for any constraint."""
    return any(not np.isnan(run.certified_risk(row)).all() for run in study.values() for row in run.rows)


def has_any_risk(study: StudyData) -> bool:
    """Whether anything was violated or certified. A line along 0 would pass for a risk of 0."""
    return has_certified_risk(study) or any(simulation.violated().any() for simulation in study.values())


def has_many_times(study: StudyData) -> bool:
    """Whether the times of the steps make a curve."""
    return any(np.count_nonzero(simulation.times > 0) > 1 for simulation in study.values())


def compares_costs(study: StudyData) -> bool:
    """Whether several controllers have a cost, and it means the same for all."""
    completed = sum(simulation.completed.any() for simulation in study.values())
    return bool(completed > 1) and len({simulation.cost_class for simulation in study.values()}) == 1


def constraints_by_risk(study: StudyData) -> list[str]:
    """The constraints, those that were violated most first, then those that came closest."""
    ranks: dict[str, tuple[float, float]] = {}
    for simulation in study.values():
        for row in simulation.rows:
            rank = (simulation.violated(row).mean(), _closeness(simulation, row))
            ranks[row] = max(ranks.get(row, rank), rank)
    return sorted(ranks, key=lambda row: ranks[row], reverse=True)


def _closeness(simulation: Simulation, row: str) -> float:
    """The largest margin in units of the margins' range, so that unlike quantities compare."""
    margins = simulation.margins[:, :, simulation.rows.index(row)]
    finite = margins[np.isfinite(margins)]
    if not len(finite):
        return 0.0
    return finite.max() / (np.ptp(finite) or 1.0)


def over_horizon(study: StudyData, pick: OverHorizon, least_steps: int = 2) -> list[str]:
    """The most critical constraints that have a figure above 0 in the picked array, and so many steps to draw."""
    found = set()
    for simulation in study.values():
        values = pick(simulation)
        if values is not None:
            nonzero = (values > _ROUND_OFF).any(axis=(0, 2))
            nonzero &= np.isfinite(values).any(axis=0).sum(axis=1) >= least_steps
            found |= {simulation.planned_rows[index] for index in np.flatnonzero(nonzero)}
    return [row for row in constraints_by_risk(study) if row in found][:MOST_PANELS]


def accounted_constraints(study: StudyData) -> list[str]:
    """The most critical constraints from which an account has asked for a back-off."""
    found = set()
    for simulation in study.values():
        found |= {row for row in simulation.accounted_rows if (simulation.account(row).backoff > 0).any()}
    return [row for row in constraints_by_risk(study) if row in found]


def risky_constraints(study: StudyData) -> list[str]:
    """Those that were violated or had a certified risk; failing that, the one that came closest."""
    risky = set(over_horizon(study, PLANNED_RISK, least_steps=1))
    for simulation in study.values():
        risky |= {row for row in simulation.rows if simulation.violated(row).any()}
    ranked = constraints_by_risk(study)
    return [row for row in ranked if row in risky] or ranked[:1]


def shared_quantities(study: StudyData) -> list[str]:
    """Those that every controller has: the constrained ones, then other states and inputs."""
    first = next(iter(study.values()))
    drawable = _drawable(first)
    limited = {row: quantity for row, (quantity, _, _) in first.limits.items() if quantity in drawable}
    room = MOST_PANELS - 1  # One panel is kept for an input.
    wanted = [limited.get(row, f"margin:{row}") for row in constraints_by_risk(study)[:room]]
    added = study.settings["backtest"]["added"] if "backtest" in study.settings else []
    wanted += [name for name in first.state_names if name not in added][: room - len(set(wanted))]
    wanted += first.input_names
    shared = set.intersection(*map(_drawable, study.values()))
    return [name for name in dict.fromkeys(wanted) if name in shared][:MOST_PANELS]


def _drawable(simulation: Simulation) -> set[str]:
    return {*simulation.state_names, *simulation.input_names, *(f"margin:{row}" for row in simulation.rows)}
