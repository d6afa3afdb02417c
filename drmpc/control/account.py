"""What an `AdaptiveMPC` has seen so far. It is plain data; `assurance/adaptive/` keeps it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from drmpc._shared.text import columns, percent
from drmpc._shared.types import Array

# With the step on which the debt passes it, they add up to the 18 of the theorem in docs/guarantees.md.
# That is 2.5% of 720 steps, a month of hours.
MOST_CREDIT = 5.0  # The debt never falls under minus this, so calm times cannot be saved up for a burst.
ALARM_DEBT = 12.0  # Past this debt, the back-off doubles with each miss.


class Prediction(NamedTuple):
    """What a plan foresaw of one margin, at its reach.

    Attributes:
        margin: The controller's prediction.
        backoff: The distance that it was asked to keep.
        in_alarm: Whether the debt was past `ALARM_DEBT` then.
    """

    margin: float
    backoff: float
    in_alarm: bool


class ErrorHistory(NamedTuple):
    """The errors of one row's predictions, in a size that does not grow.

    Attributes:
        recent: The latest errors other than 0, oldest first.
        tail: For each node of a grid, the weight of the standardised errors above it. The first is that of all.
        centre: The middle of the next error's distribution.
        spread: Its mean absolute deviation.
        largest: The largest size that an error has had.
        calm_steps: For how many steps the error has been 0.
    """

    recent: Array
    tail: Array
    centre: float = 0.0
    spread: float = 0.0
    largest: float = 0.0
    calm_steps: int = 0


class RowAccount(NamedTuple):
    """The account of one row: `plan.account[name]`. It covers the steps up to the plan's state.

    The error of a step is its margin, less the one that was predicted a reach earlier.

    Attributes:
        max_risk: The share of steps that may violate.
        lag: How many further steps pass before the input that is applied can move the row.
        errors: What the back-off is learnt from.
        pending: The predictions that await their step, oldest first. None stands for a step that has none.
        backoff: What this plan was asked to keep from the limit. `plan.backoff` has what it was given.
        steps: The steps that were judged.
        violations: Those that violated, by the states that `plan` was given.
        misses: Those whose error was above their back-off.
        unkept: Those whose back-off the applied input did not keep, or that had no plan.
        unkept_violations: The violations among them. The bound leaves them out.
        surges: The violations by an error of more than twice those that had set off the alarm or kept it up.
        debt: The misses that were charged, less `max_risk` for each step. It is at least -5, and past 12 it is an
            alarm.
        peak: The largest error that was charged in this alarm, or 0 outside one.
        charged_share: The share of the latest misses that were charged.
        idle_steps: For how many steps the limit has been neither active nor violated.
        reserve: By how many spreads of the error the back-off widens along the horizon. It rises when the input is
            too weak to win back its distance, and a violation follows.
        breach_steps: For how many steps in a row there have been `unkept_violations`.
    """

    max_risk: float
    lag: int
    errors: ErrorHistory
    pending: tuple[Prediction | None, ...]
    backoff: float = 0.0
    steps: int = 0
    violations: int = 0
    misses: int = 0
    unkept: int = 0
    unkept_violations: int = 0
    surges: int = 0
    debt: float = 0.0
    peak: float = 0.0
    charged_share: float = 1.0
    idle_steps: int = 0
    reserve: float = 0.0
    breach_steps: int = 0

    @property
    def apart(self) -> int:
        """The violations that `bound` leaves out: `unkept_violations` and `surges`."""
        return self.unkept_violations + self.surges

    def bound(self, steps: int | None = None) -> float:
        """The most violations that any window can hold, besides those that are counted `apart`.

        Args:
            steps: The window's length. By default all steps so far.
        """
        length = self.steps if steps is None else steps
        return self.max_risk * length + MOST_CREDIT + ALARM_DEBT + 1 + self.lag


@dataclass(frozen=True, eq=False, repr=False)
class Account(Mapping[str, RowAccount]):
    """What an `AdaptiveMPC` has seen so far: `plan.account`. It maps each row's name to its `RowAccount`.

    Attributes:
        rows: That mapping.
        step: The clock of the plan that it was made with. None if what follows that plan cannot be judged.
        planned_input: The input that its latest predictions assume, (nu,). None if the plan has none.
        skipped: The steps that were not judged, because the state after them was not seen.
    """

    rows: Mapping[str, RowAccount]
    step: int | None = None
    planned_input: Array | None = None
    skipped: int = 0

    def __getitem__(self, name: str) -> RowAccount:
        return self.rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        lines = [["row", "allowed", "steps", "violations", "bound", "apart", "misses", "debt", "back-off"]]
        for name, row in self.rows.items():
            counts = (row.steps, row.violations, int(row.bound()), row.apart, row.misses)
            figures = (*(f"{count:,}" for count in counts), f"{row.debt:.1f}", f"{row.backoff:.4g}")
            lines.append([name, percent(row.max_risk), *figures])
        gaps = [f"Skipped steps, which are in no count: {self.skipped:,}."] if self.skipped else []
        return "\n".join([*columns(lines, labels=1), *gaps])
