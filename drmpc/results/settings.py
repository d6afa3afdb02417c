"""What a study says about how it was run. All of it is plain JSON."""

from typing import Any, NotRequired, TypedDict

from drmpc._shared.types import Json

# Studies that differ in any entry must not be mixed. The keys are shown to the user.
Identity = dict[str, Json]
# [quantity, "lower" or "upper", value]. JSON has no tuples, and a list has no type for each place.
Limit = list[Any]


class ControllerSettings(TypedDict):
    """What a study reads of a controller's record. Each kind of controller adds entries of its own.

    Attributes:
        type: The name of its class.
        horizon: The steps of a plan.
        blocks: The lengths of its move blocks, if it has any.
        max_risk: By row, the risk that its certificates allow.
        ambiguity: The set of its certificates, as text.
        space: Where that set sits, unless that is on each margin.
        uncertainty: What it samples, as text.
        confidence: That of its certificates, if they have one.
        state_error: Where its certificates get the error of a measured state: "covariance", "trial episodes"
            or "none".
    """

    type: str
    horizon: int
    blocks: NotRequired[list[int]]
    max_risk: NotRequired[dict[str, float]]
    ambiguity: NotRequired[str]
    space: NotRequired[str]
    uncertainty: NotRequired[str]
    confidence: NotRequired[float]
    state_error: NotRequired[str]


class Innovations(TypedDict):
    """One disturbance's innovations in a backtest, in the mean and standard deviation of the fit's.

    Attributes:
        fitted: Some quantiles of the fit's held-out ones.
        later: The same quantiles of the replayed ones.
        steps: The middles of the windows that the run is cut into.
        means: The mean in each window.
        spreads: The standard deviation in each.
    """

    fitted: list[float]
    later: list[float]
    steps: list[int]
    means: list[float]
    spreads: list[float]


class Backtest(TypedDict):
    """What a backtest says of its log.

    Attributes:
        span: Its steps and times, in words.
        notes: Sentences on the rows that were not replayed, and on how the log was read.
        change: Sentences on how far it lies from the fitted period.
        coverage: By controller, a sentence on whether its ambiguity set covers that.
        leads: Sentences on what the controllers knew ahead.
        added: The names of the states that the fit added.
        innovations: By parameter name. Empty if the run is too short to compare.
    """

    span: str
    notes: list[str]
    change: list[str]
    coverage: dict[str, str]
    leads: list[str]
    added: list[str]
    innovations: dict[str, Innovations]


class StudySettings(TypedDict):
    """The arguments of `simulate`, with objects as text. Its `origin` may add further entries.

    Attributes:
        steps: The length of each episode.
        episodes: Their number.
        seed: What fixed the draws.
        plant: The true plant. None for each controller's own model.
        measure: What was measured, with its noise.
        estimator: What turned the readings into a state.
        on_failure: The rule for a failed solve.
        x0: The first states.
        uncertainty: The true uncertainty.
        max_risk: By row, the violation rate that the verdict allows. None leaves it to the controllers.
        forecasts: The parameters for which episodes have values of their own.
        max_joint_risk: The share of episodes with any violation that the verdict allows, if one was given.
        versions: Those of Python and the packages.
        identity: What tells this study from another in the same folder.
        command: The command line that ran it.
        design: The name, SHA-256 and options of the design file.
        backtest: Only in a study that replays a log.
    """

    steps: int
    episodes: int
    seed: int
    plant: str | None
    measure: str | None
    estimator: str | None
    on_failure: str
    x0: str
    uncertainty: str
    max_risk: dict[str, float] | None
    forecasts: NotRequired[list[str]]
    max_joint_risk: NotRequired[float | None]
    versions: dict[str, str]
    identity: Identity
    command: NotRequired[list[str]]
    design: NotRequired[dict[str, Json]]
    backtest: NotRequired[Backtest]
