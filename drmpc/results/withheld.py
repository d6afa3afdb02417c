"""Why a study may give no certified risk: each is a premise of the closed-loop bound that fails."""

from collections.abc import Mapping

LASTING_DRAW = "the loop keeps meeting the same uncertain constant or recorded trajectory"
STATE_ERROR = "the state has an error that no filter's covariance describes"
APPROXIMATE_FILTER = (
    "a filter's covariance describes its error only for a linear plant with normal noise that does not shift"
)
UNSEEN_MEMORY = "the log's disturbances have a memory that the controller's model lacks"
LATE_FORECAST = "a parameter acts on it that the controller did not know far enough ahead"
OTHER_CONSTRAINT = "the controller certified another constraint than the one that is judged"


def sentences(reasons: Mapping[str, str]) -> list[str]:
    """One for each reason, with the rows that `reasons` maps to it, and then the way forward."""
    lines = []
    for reason in dict.fromkeys(reasons.values()):
        rows = ", ".join(f"“{row}”" for row in reasons if reasons[row] == reason)
        lines.append(f"No certified risk is given for {rows}, because {reason}.")
    if lines:
        lines.append("Its plans' verdicts do not bound the loop; certify whole episodes, as dr.audit does.")
    return lines
