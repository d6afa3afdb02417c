"""A study's data: one simulation per controller, on the same random numbers."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc.io.files import Location
from drmpc.results import storage
from drmpc.results.simulation import Simulation
from drmpc.risk.statistics import intervals


class StudyData(Mapping[str, Simulation]):
    """Maps each controller's name to its `Simulation`. `settings` records how the study was run."""

    def __init__(self, simulations: Mapping[str, Simulation], settings: dict[str, Any]) -> None:
        self._simulations, self.settings = dict(simulations), settings

    def __getitem__(self, name: str) -> Simulation:
        if name not in self._simulations:
            raise KeyError(f"controller: {unknown_name(name, self._simulations)}")
        return self._simulations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._simulations)

    def __len__(self) -> int:
        return len(self._simulations)

    def allowed(self, name: str, constraint: str) -> float | None:
        """The study's `max_risk`, else the controller's own, else the strictest of the other controllers'."""

        def of(settings: dict[str, Any]) -> float | None:
            risk = settings.get("max_risk")
            return risk.get(constraint) if isinstance(risk, dict) else risk

        others = [risk for simulation in self.values() if (risk := of(simulation.settings))]
        return of(self.settings) or of(self[name].settings) or min(others, default=None)

    def cost_difference(self, name: str, baseline: str, *, confidence: float = 0.95) -> intervals.Interval:
        """The mean cost of `name` minus that of `baseline`, paired over the episodes that both completed."""
        if self[name].cost_class != self[baseline].cost_class:
            raise ValueError(
                f"{name!r} and {baseline!r} have different stage costs. Judge both by one: simulate(problem=...)"
            )
        with np.errstate(invalid="ignore"):
            return intervals.mean(self[name].costs - self[baseline].costs, confidence)

    def save(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the study into a folder, or to a file that ends in .npz. `drmpc.load` reads it."""
        return storage.save(path, self._simulations, self.settings, overwrite)
