"""The result of `simulate`: one simulation per controller, on the same random numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from drmpc._shared.checks import count, unknown_name
from drmpc._shared.types import Array
from drmpc.control import Plan
from drmpc.io.files import Location
from drmpc.reporting import overview, study_fragment, study_report, study_text
from drmpc.results import storage, summary
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.studies.loop import Loop

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Replay:
    """One episode run again, with the plan and certificate of every step."""

    episode: int
    states: Array
    inputs: Array
    margins: Array
    plans: list[Plan]


class Study(StudyData):
    """Maps each controller's name to its `Simulation`. `settings` records how the study was run."""

    def __init__(
        self,
        simulations: Mapping[str, Simulation],
        settings: dict[str, Any],
        loops: Mapping[str, Loop] | None = None,
    ) -> None:
        super().__init__(simulations, settings)
        self._loops = loops

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loops": None}

    def findings(self, *, confidence: float = 0.95) -> list[summary.Finding]:
        """The verdict on each controller, in plain words."""
        return summary.findings(self, confidence)

    def to_frame(self, by: str = "controller", *, confidence: float = 0.95) -> "pd.DataFrame":
        """A tidy table with one row per "controller", "constraint", "episode" or "step"."""
        import pandas as pd

        if by == "controller":
            return pd.DataFrame(summary.controller_rows(self, confidence))
        if by == "constraint":
            return pd.DataFrame(summary.constraint_rows(self, confidence))
        if by not in ("episode", "step"):
            raise ValueError(f"by: {unknown_name(by, ('controller', 'constraint', 'episode', 'step'))}")
        frames = {
            name: simulation.to_frame() if by == "step" else pd.DataFrame(_episode_columns(simulation))
            for name, simulation in self.items()
        }
        return pd.concat(frames, names=["controller"]).reset_index(level=0).reset_index(drop=True)

    def replay(self, name: str, episode: int | None = None) -> Replay:
        """Run one episode again, by default the worst, and keep its plans."""
        simulation = self[name]
        if self._loops is None:
            raise ValueError(
                "a saved study holds no controllers. Call simulate again with out= its folder: that loads the "
                "episodes without running them, and the result can replay"
            )
        episode = simulation.worst_episode if episode is None else count("episode", episode, least=0)
        if episode >= simulation.episodes:
            raise ValueError(f"episode must be below {simulation.episodes}, got {episode}")
        plans: list[Plan] = []
        records = self._loops[name].run(range(episode, episode + 1), plans)
        return Replay(episode, records["states"][0], records["inputs"][0], records["margins"][0], plans)

    def report(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the report, one self-contained HTML file."""
        return study_report(self, path, overwrite=overwrite)

    def plot(self) -> Any:
        """A Matplotlib figure of the trajectories against their limits, and of the risk."""
        return overview(self)

    def __repr__(self) -> str:
        return study_text(self)

    def _repr_html_(self) -> str:
        return study_fragment(self)


def load(path: Location) -> Study:
    """A study that `Study.save` or `simulate(out=...)` wrote. No code is run."""
    return Study(*storage.load(path))


def _episode_columns(simulation: Simulation) -> dict[str, np.ndarray]:
    columns = {
        "episode": np.arange(simulation.episodes),
        "cost": simulation.costs,
        "violating_steps": simulation.violated().sum(axis=1),
        "failed_solves": simulation.failed.sum(axis=1),
        "completed": simulation.completed,
    }
    peaks = simulation.margins.max(axis=1)
    return columns | {f"margin:{name}": peaks[:, row] for row, name in enumerate(simulation.rows)}
