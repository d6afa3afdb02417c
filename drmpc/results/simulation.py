"""The episodes of one controller, and what they show."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.certify import certify
from drmpc.risk.statistics import intervals
from drmpc.risk.statistics.intervals import Interval

if TYPE_CHECKING:
    import pandas as pd

# Stored studies hold indices into these two, so entries may only be appended.
STATUSES = ("not run", "solved", "feasible", "infeasible", "out of budget", "failed")
VERDICTS = ("", "met", "exceeded", "floor", "infeasible", "no effect", "out of rounds", "no plan", "expired")
Records = dict[str, np.ndarray]  # The episode axis is first.
_FIRST_FAILURE = STATUSES.index("infeasible")


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """Every array has the episode first and the step second.

    An episode that diverged or was stopped has NaN states and infinite margins from then on, so its remaining
    steps count as violations.
    """

    name: str
    dt: float
    state_names: list[str]
    input_names: list[str]
    rows: list[str]  # The constraints, one per scalar limit. Terminal constraints are left out.
    tolerances: list[float]  # The user's own: a margin above its row's is a violation.
    limits: dict[str, list[Any]]  # Row -> [quantity, "lower" or "upper", value], for plain bounds.
    input_bounds: list[list[float | None]]
    settings: dict[str, Any]  # The controller's, for the record.
    cost_class: int  # Controllers with the same number have the same stage cost.
    reuses_records: bool
    states: Array  # (episode, step + 1, nx)
    inputs: Array  # (episode, step, nu)
    margins: Array  # (episode, step, row), of the transition that starts at that step
    stage_costs: Array
    statuses: np.ndarray  # Indices into STATUSES.
    times: Array  # Seconds spent in the controller.
    estimates: Array | None = None  # The states that the controller was given, where those differ.
    # The rest exists for controllers that certify their plans. Its rows are `planned_rows`.
    planned_rows: list[str] = field(default_factory=list)
    planned_offsets: list[int] = field(default_factory=list)
    verdicts: np.ndarray | None = None  # Indices into VERDICTS.
    certified: Array | None = None  # (episode, step, row): the certified risk of the step that was applied
    backoffs: Array | None = None  # Likewise.
    horizon_risk: Array | None = None  # (episode, row, horizon): the mean over the episode's plans
    horizon_observed: Array | None = None  # Likewise, on the certificates' samples.
    horizon_backoff: Array | None = None

    @property
    def episodes(self) -> int:
        return self.inputs.shape[0]

    @property
    def steps(self) -> int:
        return self.inputs.shape[1]

    @property
    def violations(self) -> np.ndarray:
        """(episode, step, row)"""
        return self.margins > np.array(self.tolerances)

    @property
    def failed(self) -> np.ndarray:
        """(episode, step): where the controller gave no plan."""
        return self.statuses >= _FIRST_FAILURE

    @property
    def stranded(self) -> np.ndarray:
        """(episode,): those in which a failed solve had no plan before it, or no input after it."""
        return self.failed[:, 0] | ((self.failed & np.isnan(self.inputs).any(axis=2)).sum(axis=1) > 0)

    @property
    def completed(self) -> np.ndarray:
        """(episode,): those that neither diverged nor were stopped."""
        return np.asarray(np.isfinite(self.states[:, -1]).all(axis=1))

    @property
    def costs(self) -> Array:
        """(episode,): the sum of the stage costs. It is NaN for an episode that was not completed."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.stage_costs.sum(axis=1)

    def _columns(self, constraint: str | None) -> Any:
        if constraint is None:
            return slice(None)
        known_names("constraint", [constraint], self.rows)
        return [self.rows.index(constraint)]

    def violated(self, constraint: str | None = None) -> np.ndarray:
        """(episode, step): where this constraint was violated, or by default any."""
        columns = self._columns(constraint)
        return (self.margins[:, :, columns] > np.array(self.tolerances)[columns]).any(axis=2)

    def violation_rate(self, constraint: str | None = None, *, confidence: float = 0.95) -> Interval:
        """The share of steps with a violation. The interval holds however steps depend within an episode."""
        return intervals.mean_share(self.violated(constraint).mean(axis=1), confidence)

    def episode_rate(self, constraint: str | None = None, *, confidence: float = 0.95) -> Interval:
        """The share of episodes with at least one violation."""
        return intervals.event_rate(self.violated(constraint).sum(axis=1) > 0, confidence)

    def cost(self, *, confidence: float = 0.95) -> Interval:
        """The mean cost of the completed episodes."""
        return intervals.mean(self.costs, confidence)

    def overshoots(self, constraint: str) -> Array:
        """The size of each violation, in the constraint's own units."""
        return self.margins[:, :, self._columns(constraint)[0]][self.violated(constraint)]

    def certified_risk(self, constraint: str) -> Array:
        """(episode, step): the first-step risk that each applied plan was certified for, or NaN."""
        self._columns(constraint)
        if self.certified is None or constraint not in self.planned_rows:
            return np.full(self.failed.shape, np.nan)
        return self.certified[:, :, self.planned_rows.index(constraint)]

    def verdict_counts(self) -> dict[str, int]:
        """How many plans ended with each verdict."""
        counts = np.bincount([] if self.verdicts is None else self.verdicts.ravel(), minlength=len(VERDICTS))
        return {
            verdict: int(count) for verdict, count in zip(VERDICTS, counts, strict=True) if verdict and count
        }

    @property
    def worst_episode(self) -> int:
        """The episode with the most violating steps. Ties go to the one that came closest, or went furthest."""
        finite = np.where(np.isfinite(self.margins), np.abs(self.margins), 0.0).max(axis=(0, 1))
        peaks = (self.margins.max(axis=1) / np.where(finite > 0, finite, 1.0)).max(axis=1, initial=-np.inf)
        return int(np.lexsort((self.costs, peaks, self.violated().sum(axis=1)))[-1])

    def certify(
        self, ambiguity: Any, *, max_risk: float, confidence: float | None = 0.95, **options: Any
    ) -> Certificate:
        """The closed-loop certificate: the worst-case risk at each step, with one sample per episode."""
        if self.reuses_records and confidence is not None:
            raise ValueError(
                "these episodes share recorded rows, so they are no independent samples and no confidence can "
                "be stated. Run no more episodes than the records cover, or pass confidence=None"
            )
        margins = {name: self.margins[:, :, row] - self.tolerances[row] for row, name in enumerate(self.rows)}
        return certify(
            margins, ambiguity, max_risk=max_risk, confidence=confidence, scope="closed_loop", **options
        )

    def to_frame(self) -> "pd.DataFrame":
        """One row per episode and step: the state at its start, the input, and the margins that followed."""
        import pandas as pd

        episode, step = np.divmod(np.arange(self.episodes * self.steps), self.steps)
        columns: dict[str, Any] = {"episode": episode, "step": step, "time": step * self.dt}
        columns["status"] = pd.Categorical.from_codes(self.statuses.ravel(), STATUSES)
        columns |= {"violated": self.violated().ravel(), "cost": self.stage_costs.ravel()}
        columns["solve_time"] = self.times.ravel()
        if self.verdicts is not None:
            columns["verdict"] = pd.Categorical.from_codes(self.verdicts.ravel() - 1, VERDICTS[1:])
        parts = [
            ("{}", self.state_names, self.states[:, :-1]),
            ("{}", self.input_names, self.inputs),
            ("margin:{}", self.rows, self.margins),
            ("certified:{}", self.planned_rows, self.certified),
            ("backoff:{}", self.planned_rows, self.backoffs),
        ]
        for pattern, names, values in parts:
            for index, name in enumerate(names if values is not None else ()):
                label = pattern.format(name)
                assert values is not None
                columns[f"quantity:{label}" if label in (*columns, "controller") else label] = values[
                    ..., index
                ].ravel()
        return pd.DataFrame(columns)

    def parts(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The fields that are plain JSON values, and those that are arrays."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        arrays = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
        return {
            key: value for key, value in values.items() if key not in arrays and value is not None
        }, arrays

    def __repr__(self) -> str:
        return (
            f"Simulation({self.name!r}, {self.episodes} episodes of {self.steps} steps, "
            f"{self.violated().mean():.2%} of steps violate, {self.failed.sum()} failed solves)"
        )
