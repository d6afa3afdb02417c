"""The episodes of one controller, and what they show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import known_names, probability
from drmpc._shared.text import percent
from drmpc._shared.types import Array, Json, Mask
from drmpc.modeling.statement import Statement
from drmpc.results import evidence
from drmpc.results.accounts import AccountLog
from drmpc.results.records import STATUSES, VERDICTS, Codes, Records, has_failed
from drmpc.results.settings import ControllerSettings, Limit
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.certify import certify
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet, check_for_episodes
from drmpc.risk.statistics import blocks, intervals
from drmpc.risk.statistics.intervals import Interval

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """The episodes of one controller: `study[name]`. Every array has the episode first.

    An episode that diverged or was stopped has NaN states and infinite margins from then on, so its remaining
    steps count as violations. Intervals and certificates use only the episodes that are `held_out`.

    Attributes:
        name: The controller's name in the study.
        dt: The time of one step.
        state_names: The entries of the plant's state.
        input_names: The entries of the input.
        rows: The constraints, one per scalar limit. Those that hold only after their reach, as terminal ones do,
            are left out.
        tolerances: By row, the user's own: a margin above it is a violation.
        limits: For the rows that are plain bounds, [quantity, "lower" or "upper", value].
        input_bounds: For each input [lower, upper], with None for no bound.
        settings: The controller's, for the record.
        cost_class: Controllers with the same number have the same stage cost.
        reuses_records: Whether a recorded row serves more than once.
        states: The true states, (episode, step + 1, nx).
        inputs: The inputs that were applied, (episode, step, nu).
        margins: Those of the transition that starts at each step, (episode, step, row).
        stage_costs: (episode, step), without the terminal cost or soft penalties.
        statuses: How each solve ended, as a code, (episode, step). `to_frame` names them.
        times: The seconds spent in the controller, (episode, step).
        estimates: The states that the controller was given, (episode, step, nx). None if they were the true ones.
        planned_rows: The rows of the controller's own problem. The fields up to `horizon_backoff` go by them,
            and are None unless it certifies its plans.
        planned_offsets: For each of them, the step of a plan's first margin.
        verdicts: Each applied plan's verdict, as a code, (episode, step). `verdict_counts` names them.
        certified: The plans' own figure for each step, or NaN, (episode, step, row). `certified_risk` says
            what that bounds.
        backoffs: Each applied plan's back-off at the row's reach, (episode, step, row).
        horizon_risk: The certified risk, as a mean over the episode's plans, (episode, row, horizon).
        horizon_observed: Likewise, the share of the certificates' samples that violate.
        horizon_backoff: Likewise, the back-off.
        in_sample: Which episodes meet a recorded row that the controller planned or tightened with, (episode,).
            None if none does.
        dependence: Why the recorded rows cannot pass as independent samples, or "".
        warnings: Lesser doubts about the draws, which a certificate repeats.
        withheld: For each of `rows` that has no `certified_risk` although the controller certifies, the reason.
        decided_rows: Those of `rows` with nothing uncertain between the input and their margin.
        late_rows: The constraints that `rows` leaves out although they are not terminal.
        accounts: The figures of `account`, (episode, step, planned row, figure). None unless plans had an account.
        looks: At how many numbers of episodes the study might have been stopped, as an audit is. Intervals and
            certificates share their confidence among them, and so hold wherever it stopped.
        is_long_run: Whether the episodes are few and long, and no constant is drawn for them; see `by_blocks`.
        log_times: In a backtest, when each step begins, as numbers or `datetime64`. `step_times` reads them.
        timezone: That of the log, if it has one. `log_times` are then in UTC.
        statement: The equations, units, costs and constraints by which it was judged. None in older files.
        planned_statement: Those of the controller's own problem, if they read differently.
        has_function_plant: Whether a Python function took the place of the equations of `statement`.
        delays: By planned row, the steps from a plan to the outcome that its `certified_risk` speaks of.
        covers: Which shifts its set covers, in words, and the premises of the first episode's first certificate.
        design_notes: For a do-mpc design, sentences on what it does not enforce, and on its own loop.
        departures: If it violated more often than was certified, sentences on the premises that are seen to fail.

    Example:
        >>> model = dr.Model.discrete(lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0})
        >>> problem = dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)})
        >>> policy = dr.from_policy(lambda x: 0.5 + 0 * x, problem, batched=True)
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> runs = dr.simulate(policy, noise, x0=[0], steps=3, episodes=500)["controller"]
        >>> runs.violation_rate().upper < 0.01
        True
        >>> runs.certify(dr.KLBall(0.001), max_risk=0.05).holds
        True
    """

    name: str
    dt: float
    state_names: list[str]
    input_names: list[str]
    rows: list[str]
    tolerances: list[float]
    limits: dict[str, Limit]
    input_bounds: list[list[float | None]]
    settings: ControllerSettings
    cost_class: int
    reuses_records: bool
    states: Array
    inputs: Array
    margins: Array
    stage_costs: Array
    statuses: Codes
    times: Array
    estimates: Array | None = None
    planned_rows: list[str] = field(default_factory=list)
    planned_offsets: list[int] = field(default_factory=list)
    verdicts: Codes | None = None
    certified: Array | None = None
    backoffs: Array | None = None
    horizon_risk: Array | None = None
    horizon_observed: Array | None = None
    horizon_backoff: Array | None = None
    in_sample: Mask | None = None
    dependence: str = ""
    warnings: list[str] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    decided_rows: list[str] = field(default_factory=list)
    late_rows: list[str] = field(default_factory=list)
    accounts: Array | None = None
    looks: int = 1
    is_long_run: bool = False
    log_times: np.ndarray | None = None
    timezone: str = ""
    statement: Statement | None = None
    planned_statement: Statement | None = None
    has_function_plant: bool = False
    delays: dict[str, int] = field(default_factory=dict)
    covers: str = ""
    design_notes: list[str] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return self.inputs.shape[0]

    @property
    def steps(self) -> int:
        """The length of each episode."""
        return self.inputs.shape[1]

    @property
    def step_times(self) -> "pd.Index":
        """When each step begins. In a backtest these are the log's own times, which jump over its gaps."""
        import pandas as pd

        if self.log_times is None:
            return pd.Index(np.arange(self.steps) * self.dt)
        if self.timezone:
            return pd.DatetimeIndex(self.log_times, tz="UTC").tz_convert(self.timezone)
        return pd.Index(self.log_times)

    @property
    def time_unit(self) -> str:
        """That of `step_times`, or "" if the model states none or they are a log's."""
        return self.statement["time_unit"] if self.statement and self.log_times is None else ""

    def unit(self, name: str) -> str:
        """The unit that the model states, or "".

        Args:
            name: The label of a quantity, or "margin:<constraint>".
        """
        if self.statement is None:
            return ""
        units = {f"margin:{row}": unit for row, unit in self.statement["row_units"].items()}
        units |= {quantity["name"]: quantity["unit"] for quantity in self.statement["quantities"]}
        return units.get(name, "")

    @property
    def by_blocks(self) -> bool:
        """Whether its intervals are approximate: those of a long run, none of whose episodes is lost or in-sample."""
        return self.is_long_run and bool(self.completed.all() and self.held_out.all())

    @property
    def violations(self) -> Mask:
        """Where a margin is above its tolerance, (episode, step, row)."""
        return self.margins > np.array(self.tolerances)

    @property
    def failed(self) -> Mask:
        """Where the solve failed, even if its recovery was applied, (episode, step)."""
        return has_failed(self.statuses)

    @property
    def stranded(self) -> Mask:
        """The episodes in which a failed solve had no plan before it, or no input after it."""
        without_input = self.failed & np.isnan(self.inputs).any(axis=2)
        return np.asarray(self.failed[:, 0] | without_input.any(axis=1))

    @property
    def completed(self) -> Mask:
        """The episodes that neither diverged nor were stopped."""
        return np.asarray(np.isfinite(self.states[:, -1]).all(axis=1))

    @property
    def held_out(self) -> Mask:
        """The episodes that meet no recorded row that the controller planned or tightened with."""
        return np.ones(self.episodes, bool) if self.in_sample is None else ~self.in_sample

    @property
    def has_evidence(self) -> bool:
        """Whether enough episodes are `held_out` to bound a risk."""
        return evidence.suffice(self.held_out)

    @property
    def costs(self) -> Array:
        """The sum of each episode's stage costs. It is NaN for one that was not completed."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.stage_costs.sum(axis=1)

    @property
    def caveats(self) -> list[str]:
        """What a reader of its intervals and certificates should know about the recorded data."""
        return [*filter(None, [self.dependence]), *evidence.in_sample_caveats(self.held_out), *self.warnings]

    def at_each_look(self, confidence: float) -> float:
        """The confidence that a bound needs at each of the `looks`.

        Args:
            confidence: That which it is to have wherever the study stopped.
        """
        confidence = probability("confidence", confidence)
        return confidence if self.looks == 1 else 1 - (1 - confidence) / self.looks

    def _row(self, constraint: str) -> int:
        known_names("constraint", [constraint], self.rows)
        return self.rows.index(constraint)

    def violated(self, constraint: str | None = None) -> Mask:
        """Where a constraint was violated, (episode, step).

        Args:
            constraint: One of `rows`. By default any counts.
        """
        if constraint is None:
            return np.asarray(self.violations.any(axis=2))
        row = self._row(constraint)
        return self.margins[:, :, row] > self.tolerances[row]

    def violation_rate(
        self, constraint: str | None = None, *, confidence: float = 0.95, exact: bool = False
    ) -> Interval:
        """The share of steps with a violation. The interval holds however steps depend within an episode.

        A few long episodes get an approximate one instead, `by_blocks`.

        Args:
            constraint: One of `rows`. By default any counts.
            confidence: That of the interval.
            exact: Count episodes even then. One episode gives almost 0 to 1.

        Returns:
            The share in the held-out episodes. If they are too few, that in all, with the interval 0 to 1.
        """
        violated = self.violated(constraint)
        if exact or not self.by_blocks or not self.rows:
            return self._rate(intervals.mean_share, violated.mean(axis=1), confidence)
        margins = self.margins if constraint is None else self.margins[:, :, [self._row(constraint)]]
        return blocks.rate_by_blocks(
            violated.ravel(), evidence.closeness(margins), self.at_each_look(confidence)
        )

    def episode_rate(self, constraint: str | None = None, *, confidence: float = 0.95) -> Interval:
        """The share of episodes with at least one violation.

        Args:
            constraint: One of `rows`. By default any counts.
            confidence: That of the interval.

        Returns:
            The share of the held-out episodes. If they are too few, that of all, with the interval 0 to 1.
        """
        return self._rate(intervals.event_rate, np.asarray(self.violated(constraint).any(axis=1)), confidence)

    def _rate(
        self, estimate: Callable[[np.ndarray, float], Interval], by_episode: np.ndarray, confidence: float
    ) -> Interval:
        if self.has_evidence:
            return estimate(by_episode[self.held_out], self.at_each_look(confidence))
        return Interval(estimate(by_episode, confidence).value, 0.0, 1.0)

    def cost(self, *, confidence: float = 0.95) -> Interval:
        """The mean cost of the completed episodes. That of a single long one has an interval `by_blocks`.

        Args:
            confidence: That of the interval.

        Returns:
            The mean over the held-out episodes. If they are too few, that over all, with NaN for its ends.
        """
        if self.by_blocks and self.episodes == 1:
            return evidence.cost_by_blocks(self.stage_costs[0], self.at_each_look(confidence))
        return evidence.mean_cost(self.costs, self.held_out, self.at_each_look(confidence))

    def overshoots(self, constraint: str) -> Array:
        """The size of each violation, in the constraint's own units.

        Args:
            constraint: One of `rows`.
        """
        return self.margins[:, :, self._row(constraint)][self.violated(constraint)]

    def certified_risk(self, constraint: str) -> Array:
        """The bound on the probability that each step violates, (episode, step).

        It is the `first_step` figure of the plan that was applied one reach earlier, and before the reach that of
        the first plan. It is 1 where that input had no certificate, and once an episode is lost.

        Args:
            constraint: One of `rows`.

        Returns:
            NaN throughout if the controller certifies nothing, or if `withheld` says why its figures do not apply.
        """
        known_names("constraint", [constraint], self.rows)
        if self.certified is None or constraint in self.withheld or constraint not in self.planned_rows:
            return np.full(self.statuses.shape, np.nan)
        figures = self.certified[:, :, self.planned_rows.index(constraint)]
        lost = ~np.isfinite(self.states[:, 1:]).all(axis=2)
        return np.where(np.isnan(figures) | lost, 1.0, figures)

    @property
    def accounted_rows(self) -> list[str]:
        """The rows of which an `AdaptiveMPC` kept an account."""
        if self.accounts is None:
            return []
        is_kept = np.isfinite(self.accounts[..., 0]).any(axis=(0, 1))
        return [self.planned_rows[row] for row in np.flatnonzero(is_kept)]

    def account(self, constraint: str) -> AccountLog:
        """The back-off, the debt and the counts of an `AdaptiveMPC` at each step. Each episode starts a new account.

        Args:
            constraint: One of `accounted_rows`.
        """
        known_names("constraint with an account", [constraint], self.accounted_rows)
        assert self.accounts is not None
        figures = self.accounts[:, :, self.planned_rows.index(constraint)]
        return AccountLog(*np.moveaxis(figures, -1, 0))

    def verdict_counts(self) -> dict[str, int]:
        """How many plans ended with each verdict."""
        if self.verdicts is None:
            return {}
        codes, counts = np.unique(self.verdicts[self.verdicts > 0], return_counts=True)
        return {VERDICTS[code]: int(count) for code, count in zip(codes, counts, strict=True)}

    @property
    def worst_episode(self) -> int:
        """The episode with the most violating steps. Ties go to the one that came closest, or went furthest."""
        sizes = np.where(np.isfinite(self.margins), np.abs(self.margins), 0.0).max(axis=(0, 1))
        scaled_peaks = self.margins.max(axis=1) / np.where(sizes > 0, sizes, 1.0)
        highest_peaks = scaled_peaks.max(axis=1, initial=-np.inf)
        return int(np.lexsort((self.costs, highest_peaks, self.violated().sum(axis=1)))[-1])

    def certify(
        self,
        ambiguity: AmbiguitySet,
        *,
        max_risk: float | Mapping[str, float] | None = None,
        max_joint_risk: float | None = None,
        confidence: float | None = 0.95,
        support: Box | Mapping[str, Box] | None = None,
    ) -> Certificate:
        """The closed-loop certificate: the worst-case risk at each step, with one sample per held-out episode.

        Args:
            ambiguity: The shifts that are covered, such as `MMDBall(radius=0.01)`.
            max_risk: What is allowed at each step; one number, or one for each of `rows`.
            max_joint_risk: What is allowed of any violation in a whole episode. With it `max_risk` may be left out.
            confidence: The probability with which each bound holds. None centres the set on the samples.
            support: The interval in which a margin can lie; one for all, or by row.

        Raises:
            ValueError: If too few episodes are held out, or a confidence is asked of episodes that are not
                independent, or the set is a `ShiftSet`, or this is a backtest.
        """
        if self.log_times is not None:
            raise ValueError(
                "a backtest is one run, and a certificate needs many independent ones. Simulate episodes of "
                "fit.problem, or certify its margins as one long log with dr.certify_log"
            )
        check_for_episodes(ambiguity)
        held_out = self.held_out
        evidence.check_enough(held_out)
        if confidence is not None:
            evidence.check_independent(self.reuses_records, self.dependence)
        kept = self.margins if held_out.all() else self.margins[held_out]
        margins = {name: kept[:, :, row] - self.tolerances[row] for row, name in enumerate(self.rows)}
        for name in self.decided_rows:
            # A solver that holds a limit exactly does not pass it when the draws shift, but a mass at 0 would.
            margins[name] = np.where(margins[name] == 0, margins[name].min(axis=0), margins[name])
        certificate = certify(
            margins,
            ambiguity,
            max_risk=max_risk,
            max_joint_risk=max_joint_risk,
            confidence=None if confidence is None else self.at_each_look(confidence),
            support=support,
            scope="closed_loop",
        )
        as_asked = replace(certificate.requirement, confidence=confidence)
        return replace(certificate, requirement=as_asked).with_notes(*self.caveats)

    def to_frame(self) -> "pd.DataFrame":
        """One row per episode and step: the state at its start, the input, and the margins that followed."""
        import pandas as pd

        episode, step = np.divmod(np.arange(self.episodes * self.steps), self.steps)
        columns = {
            "episode": episode,
            "step": step,
            "time": self.step_times[step],
            "status": pd.Categorical.from_codes(self.statuses.ravel(), STATUSES),
            "violated": self.violated().ravel(),
            "cost": self.stage_costs.ravel(),
            "solve_time": self.times.ravel(),
        }
        if self.verdicts is not None:
            columns["verdict"] = pd.Categorical.from_codes(self.verdicts.ravel() - 1, VERDICTS[1:])
        quantities = [
            ("", self.state_names, self.states[:, :-1]),
            ("", self.input_names, self.inputs),
            ("margin:", self.rows, self.margins),
            ("certified:", self.planned_rows, self._certified_risks()),
            ("backoff:", self.planned_rows, self.backoffs),
        ]
        for prefix, names, values in quantities:
            if values is None:
                continue
            for index, name in enumerate(names):
                label = prefix + name
                is_taken = label in columns or label == "controller"
                columns[f"quantity:{label}" if is_taken else label] = values[..., index].ravel()
        for row in self.accounted_rows:
            log = self.account(row)
            columns[f"adaptive_backoff:{row}"] = log.backoff.ravel()
            columns[f"debt:{row}"] = log.debt.ravel()
        return pd.DataFrame(columns)

    def _certified_risks(self) -> Array | None:
        """`certified_risk` by planned row, and NaN for one that is not judged."""
        if self.certified is None:
            return None
        risks = np.full_like(self.certified, np.nan)
        for index, row in enumerate(self.planned_rows):
            if row in self.rows:
                risks[:, :, index] = self.certified_risk(row)
        return risks

    def parts(self) -> tuple[dict[str, Json], dict[str, np.ndarray]]:
        """The fields that are plain JSON values, and those that are arrays. Those that are None are left out."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        plain = {name: value for name, value in values.items() if name not in arrays}
        return plain, arrays

    def __repr__(self) -> str:
        return (
            f"Simulation({self.name!r}, {self.episodes} episodes of {self.steps} steps, "
            f"{percent(self.violated().mean())} of steps violate, {self.failed.sum()} failed solves)"
        )


def records_of(simulation: Simulation) -> Records:
    """The arrays that running its episodes gave."""
    return Records(*(vars(simulation)[name] for name in Records._fields))
