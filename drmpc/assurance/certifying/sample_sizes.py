"""How many samples are drawn. No proof rests on these numbers, as long as no sample has a say in them."""

import math
from dataclasses import dataclass

from drmpc._shared import checks
from drmpc.assurance.holdout.holdout import most_samples
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.certificates.sequential import Looks, can_stream

_USUAL = 5_000  # They place a risk of 5% within half a point.
_FEW = 2_000  # For a tightened plan, whose entries are either far from their limits or need many more anyway
_FEW_PART = 4  # Of a fixed number of samples, one in so many follows the quantiles.
_PRECISE = 30_000  # Where the certificate can draw more, the error of these is most of the slack.
_FIRST_SHARE = 0.5  # Of δ, for the first table
_FIRST_SHARE_TIGHTENED = 0.1  # There it only has to decide the entries that are far away.
_FIRST_LOOK = 6_000
_GROWTH = 2  # From one look to the next
_LEAST_LOOKS = 4
_USUAL_LOOKS = 3  # So many decide most tightened plans.
_HURRIED = (16_000, 8_000, 4_000, 2_000, 1_000, 500, 250, 100)  # What a time limit may leave
_MOST_STREAMED = 10**11  # Days of work
_LEAST_CALIBRATION = 10_000
# They place a quantile of Student's t with 3 degrees to 0.01 standard deviations.
_MOST_CALIBRATION = 1_000_000

# For a small risk: how many violations the samples should hold at that risk
_TUNING_VIOLATIONS = 60
_FIRST_LOOK_VIOLATIONS = 6  # With none seen, so many certify.
_LAST_LOOK_VIOLATIONS = 150
_CALIBRATION_VIOLATIONS = 100  # With fewer, fresh samples do better.

# In margins and draws
_CHUNK_VALUES = 1_000_000  # Larger chunks are no faster.
_CALIBRATION_VALUES = 12_000_000  # About a third of a second of work
_TABLE_VALUES = 20_000_000  # 160 MB


@dataclass(frozen=True)
class SampleSizes:
    """Each is less if recorded rows run out.

    Attributes:
        usual: The samples of a rule's trials, and of the figures that are computed on first use.
        first: Those of a certificate's first table.
        precise: Those on which the default rule searches, if there are `few`.
        looks: What follows the first table, if anything does.
        chunk: As many as stream through at once.
        expected_looks: The samples after the first table for which a time limit should leave room.
        few: Those on which the default rule follows its quantiles from plan to plan, if it does.
    """

    usual: int
    first: int
    precise: int
    looks: Looks | None
    chunk: int
    expected_looks: int = 0
    few: int | None = None

    @property
    def is_sequential(self) -> bool:
        """Whether more samples can follow the first table."""
        return self.looks is not None

    def marked(self, entries: MarginTable) -> MarginTable:
        """The table, with how many samples may follow it."""
        if self.looks is None:
            return entries
        return entries.standing_for(self.first + self.looks.sizes[-1], _MOST_STREAMED)

    @classmethod
    def choose(
        cls,
        problem: ControlProblem,
        uncertainty: Uncertainty,
        requirement: Requirement,
        samples: int | None,
        *,
        tightened: bool,
    ) -> "SampleSizes":
        """The sizes for a user's `samples`.

        Raises:
            ValueError: If those cannot stream, and are too many to hold.
        """
        values = _values_per_step(problem, uncertainty) * problem.horizon
        chunk = max(_CHUNK_VALUES // values, _FEW)
        largest_table = max(_TABLE_VALUES // values, _USUAL)
        streams = can_stream(requirement) and not uncertainty.row_counts
        showing = math.ceil(_TUNING_VIOLATIONS / requirement.least_allowed)
        precise = min(max(_PRECISE, showing), largest_table)
        if samples is None and streams:
            looks = Looks(_growing(requirement), chunk, _FIRST_SHARE_TIGHTENED if tightened else _FIRST_SHARE)
            if tightened:
                return cls(_USUAL, _FEW, precise, looks, chunk, looks.sizes[_USUAL_LOOKS - 1], _FEW)
            return cls(_USUAL, _USUAL, precise, looks, chunk)
        if samples is None:
            samples = min(max(_USUAL, showing), largest_table, most_samples(problem))
        checks.count("samples", samples, most=_MOST_STREAMED if streams else most_samples(problem))
        if streams and samples > largest_table:
            rest = samples - _USUAL
            return cls(_USUAL, _USUAL, precise, Looks((rest,), chunk, first_share=0.0), chunk, rest, _USUAL)
        few = samples // _FEW_PART if streams and samples >= _USUAL else None
        return cls(samples, samples, samples, None, chunk, few=few)


def hurried_sizes(problem: ControlProblem, uncertainty: Uncertainty, sizes: SampleSizes) -> list[int]:
    """The fixed numbers of samples that can take the place of `sizes` when time is short, the most first."""
    largest_table = _TABLE_VALUES // (_values_per_step(problem, uncertainty) * problem.horizon)
    most = min(sizes.first + sizes.expected_looks, largest_table, *uncertainty.row_counts.values())
    return [size for size in _HURRIED if size < most]


def _growing(requirement: Requirement) -> tuple[int, ...]:
    risk = requirement.least_allowed
    sizes = [max(_FIRST_LOOK, math.ceil(_FIRST_LOOK_VIOLATIONS / risk))]
    while len(sizes) < _LEAST_LOOKS or sizes[-1] * risk < _LAST_LOOK_VIOLATIONS:
        sizes.append(_GROWTH * sizes[-1])
    return tuple(sizes)


def calibration_size(
    problem: ControlProblem, uncertainty: Uncertainty, requirement: Requirement, steps: int
) -> int | None:
    """The samples of a calibration over `steps` steps, or None if as many as fit would be too few."""
    size = min(_CALIBRATION_VALUES // (steps * _values_per_step(problem, uncertainty)), _MOST_CALIBRATION)
    needed = 0 if uncertainty.row_counts else _CALIBRATION_VIOLATIONS / requirement.least_allowed
    return size if size >= max(needed, _LEAST_CALIBRATION) else None


def _values_per_step(problem: ControlProblem, uncertainty: Uncertainty) -> int:
    """The margins and draws that one sample holds at each step."""
    return len(problem.rows) + sum(map(problem.model.parameters.width, uncertainty.per_step))
