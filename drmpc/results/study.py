"""A study's data: one simulation per controller, on the same random numbers."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc.io.files import Location
from drmpc.results import storage
from drmpc.results.evidence import cost_by_blocks, mean_cost
from drmpc.results.settings import ControllerSettings, StudySettings
from drmpc.results.simulation import Simulation
from drmpc.risk.statistics.intervals import Interval


class StudyData(Mapping[str, Simulation]):
    """Maps each controller's name to its `Simulation`.

    Attributes:
        settings: How the study was run.
    """

    def __init__(self, simulations: Mapping[str, Simulation], settings: StudySettings) -> None:
        self._simulations = dict(simulations)
        self.settings = settings

    def __getitem__(self, name: str) -> Simulation:
        if name not in self._simulations:
            raise KeyError(f"controller: {unknown_name(name, self._simulations)}")
        return self._simulations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._simulations)

    def __len__(self) -> int:
        return len(self._simulations)

    def allowed(self, name: str, constraint: str) -> float | None:
        """The study's `max_risk`, else the controller's own, else the strictest of the other controllers'.

        Args:
            name: The controller.
            constraint: One of its `rows`.

        Returns:
            That risk, or None if nothing states one.
        """
        stated = _max_risk(self.settings, constraint) or _max_risk(self[name].settings, constraint)
        others = [_max_risk(simulation.settings, constraint) for simulation in self.values()]
        return stated or min(filter(None, others), default=None)

    def margin_unit(self, constraint: str) -> str:
        """The unit of a constraint's margin, or "" unless the controllers that state one agree.

        Args:
            constraint: Its name.
        """
        units = {simulation.unit(f"margin:{constraint}") for simulation in self.values()} - {""}
        return units.pop() if len(units) == 1 else ""

    def cost_difference(self, name: str, baseline: str, *, confidence: float = 0.95) -> Interval:
        """The mean cost of one controller minus that of another.

        It is paired over the episodes that both completed, and that are held out from both. A single long
        episode is paired by blocks, and its interval is approximate.

        Args:
            name: The controller.
            baseline: The one whose cost is subtracted.
            confidence: That of the interval.

        Raises:
            ValueError: If the two have different stage costs.
        """
        first = self[name]
        second = self[baseline]
        if first.cost_class != second.cost_class:
            raise ValueError(
                f"{name!r} and {baseline!r} have different stage costs. Judge both by one: simulate(problem=...)"
            )
        with np.errstate(invalid="ignore"):
            if first.by_blocks and second.by_blocks and first.episodes == 1:
                return cost_by_blocks(first.stage_costs[0] - second.stage_costs[0], confidence)
            return mean_cost(first.costs - second.costs, first.held_out & second.held_out, confidence)

    def save(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the study, all or nothing. `drmpc.load` reads it.

        Args:
            path: A folder, or a file that ends in .npz.
            overwrite: Whether a study that is there may be replaced.

        Returns:
            The file that was written.

        Raises:
            FileExistsError: If it exists, and `overwrite` is not set.
        """
        return storage.save(path, self._simulations, self.settings, overwrite)


def _max_risk(settings: StudySettings | ControllerSettings, constraint: str) -> float | None:
    return (settings.get("max_risk") or {}).get(constraint)
