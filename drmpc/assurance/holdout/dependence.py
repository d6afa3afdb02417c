"""Applies the one test of independence to recorded data."""

from collections.abc import Iterator

from drmpc.modeling import Uncertainty
from drmpc.modeling.uncertainty import SCENARIO, STEP
from drmpc.risk.statistics.independence import row_dependence


def check_independent(uncertainty: Uncertainty) -> tuple[str, ...]:
    """A warning for each recorded table of scenarios whose rows are plainly not independent.

    Raises:
        ValueError: If those of a flat series are not. Drawn one by one, they would add up to far too little.
    """
    if complaint := next(_complaints(uncertainty, STEP), None):
        raise ValueError(complaint)
    return tuple(_complaints(uncertainty, SCENARIO))


def _complaints(uncertainty: Uncertainty, kind: str) -> Iterator[str]:
    for (group, name), data in uncertainty.tables.get(kind, {}).items():
        if evidence := row_dependence(data.reshape(len(data), -1)):
            yield (
                f"In {group}[{name!r}], {evidence}, but the bounds assume independent rows. Model the series "
                "as a state and pass its innovations, or cut it into long trajectories; if the rows are "
                "merely grouped, shuffle them."
            )
