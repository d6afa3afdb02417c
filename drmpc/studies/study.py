"""The result of `simulate`: one simulation per controller, on the same random numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array
from drmpc.control import Plan
from drmpc.io.files import Location
from drmpc.reporting import overview, study_fragment, study_report, study_text
from drmpc.results import storage, summary
from drmpc.results.findings import Finding, findings
from drmpc.results.settings import StudySettings
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.studies.loop import Loop

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Replay:
    """One episode run again: the result of `Study.replay`.

    Attributes:
        episode: Its number.
        states: The true states, (step + 1, nx).
        inputs: The inputs that were applied, (step, nu).
        margins: Those of the transition that starts at each step, (step, row).
        plans: The plan of each step that was run, with its certificate if it has one. A failed one holds the
            `recovery` that was applied.
    """

    episode: int
    states: Array
    inputs: Array
    margins: Array
    plans: list[Plan]


class Study(StudyData):
    """Maps each controller's name to its `Simulation`. `simulate` and `load` make it. Print it for the verdict.

    Args:
        simulations: By controller.
        settings: How the study was run.
        loops: What can run its episodes again. A loaded or pickled study has none.

    Attributes:
        settings: How the study was run, in plain JSON values.

    Example:
        >>> model = dr.Model.discrete(lambda v: {"x": v.x + v.u}, states=["x"], inputs=["u"])
        >>> problem = dr.ControlProblem(model, 1, stage_cost=lambda v: v.x**2)
        >>> slow = dr.from_policy(lambda x: -0.5 * x, problem)
        >>> fast = dr.from_policy(lambda x: -x, problem)
        >>> study = dr.simulate({"slow": slow, "fast": fast}, x0=[2], steps=2)
        >>> study.cost_difference("slow", "fast").value
        1.0
        >>> study.replay("slow").states.ravel().tolist()
        [2.0, 1.0, 0.5]
    """

    def __init__(
        self,
        simulations: Mapping[str, Simulation],
        settings: StudySettings,
        loops: Mapping[str, Loop] | None = None,
    ) -> None:
        super().__init__(simulations, settings)
        self._loops = loops

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_loops": None}

    def findings(self, *, confidence: float = 0.95) -> list[Finding]:
        """The verdict on each controller, in plain words.

        Args:
            confidence: That of the intervals by which it is judged.
        """
        return findings(self, confidence)

    def to_frame(self, by: str = "controller", *, confidence: float = 0.95) -> "pd.DataFrame":
        """A tidy table.

        Args:
            by: What a row stands for: "controller", "constraint", "episode", "step", or the "account" of an
                `AdaptiveMPC` for one constraint.
            confidence: That of the intervals in the first two.
        """
        import pandas as pd

        known_names("by", [by], ("controller", "constraint", "episode", "step", "account"))
        if by == "controller":
            return pd.DataFrame(summary.controller_rows(self, confidence))
        if by == "constraint":
            return pd.DataFrame(summary.constraint_rows(self, confidence))
        if by == "account":
            return pd.DataFrame(summary.account_rows(self))
        if by == "episode":
            frames = {name: pd.DataFrame(_episode_columns(simulation)) for name, simulation in self.items()}
        else:
            frames = {name: simulation.to_frame() for name, simulation in self.items()}
        return pd.concat(frames, names=["controller"]).reset_index(level=0).reset_index(drop=True)

    def replay(self, name: str, episode: int | None = None) -> Replay:
        """Run one episode again, and keep its plans.

        Args:
            name: The controller.
            episode: Its number. By default the worst.

        Raises:
            ValueError: If there is no such episode, or the study was loaded and so has no controllers.
        """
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
        records, _ = self._loops[name].run(range(episode, episode + 1), plans)
        return Replay(episode, records.states[0], records.inputs[0], records.margins[0], plans)

    def report(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the report, one self-contained HTML file.

        Args:
            path: The file.
            overwrite: Whether it may be replaced.

        Raises:
            FileExistsError: If it exists, and `overwrite` is not set.
        """
        return study_report(self, path, overwrite=overwrite)

    def plot(self) -> "Figure":
        """A Matplotlib figure of the trajectories against their limits, and of the risk."""
        return overview(self)

    def __repr__(self) -> str:
        return study_text(self)

    def _repr_html_(self) -> str:
        return study_fragment(self)


def load(path: Location) -> Study:
    """A study that `Study.save` or `simulate(out=...)` wrote. No code is run.

    Args:
        path: Its folder, or its .npz file.

    Raises:
        FileNotFoundError: If there is no study, or only an unfinished one.
        ValueError: If the file is no study, is damaged, or was written by a later drmpc.
    """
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
