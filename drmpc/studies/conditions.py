"""What all controllers of a study meet, and what they are judged by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from drmpc._shared.checks import count, probability, unknown_name
from drmpc._shared.types import Array, Indices, Values
from drmpc.assurance.certifying.fit_allowance import Move
from drmpc.control import Plan
from drmpc.estimation.ekf import Estimator
from drmpc.modeling import ControlProblem, Model, Uncertainty
from drmpc.studies.forecasts import Forecast
from drmpc.studies.plant import PlantFunction
from drmpc.studies.replayed_log import ReplayedLog
from drmpc.studies.starts import Starts

MAX_STEPS = 10_000_000
FAILURE_RULES = ("recover", "follow", "hold", "stop")
FailureRule = str | Callable[[Array, Plan], Values]


class LoopOptions(TypedDict, total=False):
    """The arguments of `simulate` that say how the loop is closed."""

    plant: Model | PlantFunction | None
    problem: ControlProblem | None
    measure: Mapping[str, object] | None
    estimator: Estimator | None
    on_failure: FailureRule


class RunOptions(LoopOptions, total=False):
    """Those, and the ones that say how the work is done."""

    workers: int | None
    progress: bool | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditions:
    """The checked arguments of `simulate` of the same names.

    Attributes:
        rows: By kind of table, the only recorded rows of `uncertainty` that episodes may meet. By default all.
        log: In a backtest, the log that its one episode follows.
        move: How the plant's innovations are off those of a fit. By default they are not.
    """

    uncertainty: Uncertainty
    x0: Starts
    steps: int
    episodes: int
    seed: int
    plant: Model | PlantFunction | None = None
    problem: ControlProblem | None = None
    measure: Mapping[str, object] | None = None
    estimator: Estimator | None = None
    on_failure: FailureRule = "recover"
    max_risk: float | Mapping[str, float] | None = None
    max_joint_risk: float | None = None
    forecasts: Mapping[str, Forecast] = field(default_factory=dict)
    rows: Mapping[str, Indices] = field(default_factory=dict)
    log: ReplayedLog | None = None
    move: Move | None = None

    def __post_init__(self) -> None:
        # As Python's own integers, which JSON can hold and which do not overflow
        object.__setattr__(self, "steps", count("steps", self.steps, most=MAX_STEPS))
        object.__setattr__(self, "episodes", count("episodes", self.episodes))
        object.__setattr__(self, "seed", count("seed", self.seed, least=0))
        if self.max_joint_risk is not None:
            object.__setattr__(self, "max_joint_risk", probability("max_joint_risk", self.max_joint_risk))
        if not isinstance(self.uncertainty, Uncertainty):
            found = type(self.uncertainty).__name__
            raise TypeError(f"uncertainty must be a drmpc.Uncertainty or None, got {found}")
        if not isinstance(self.problem, ControlProblem | None):
            raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(self.problem).__name__}")
        if not callable(self.on_failure) and self.on_failure not in FAILURE_RULES:
            hint = unknown_name(self.on_failure, FAILURE_RULES)
            raise ValueError(f"on_failure must be a function or a rule: {hint}")
        if self.estimator is None:
            return
        if not callable(getattr(self.estimator, "start", None)):
            raise TypeError(f"estimator must have a method start(x0), got {type(self.estimator).__name__}")
        if self.forecasts:
            raise ValueError(
                "an estimator is not told of an episode's own forecasts, so its estimate and its covariance would be "
                "wrong. Run one study for each forecast, as a profile of the problem"
            )
        if self.measured is None:
            raise ValueError("an estimator needs measurements: pass measure={name: noise}")

    @property
    def measured(self) -> Mapping[str, object] | None:
        """`measure`, or else the one that the user's estimator may carry."""
        return getattr(self.estimator, "measure", None) if self.measure is None else self.measure

    @property
    def drawn_from(self) -> Uncertainty:
        """`uncertainty` with only its `rows`."""
        return self.uncertainty.take(self.rows) if self.rows else self.uncertainty
