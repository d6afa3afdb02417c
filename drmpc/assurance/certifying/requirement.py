"""Reads what a user asks of a problem's certificates."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from drmpc._shared import checks
from drmpc._shared.types import Json
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.description import text
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet

Setting = TypeVar("Setting")


def by_row(
    problem: ControlProblem, argument: str, value: Setting | Mapping[str, Setting]
) -> Setting | dict[str, Setting]:
    """A mapping by constraint as one by row; anything else unchanged. A vector constraint has several rows."""
    if not isinstance(value, Mapping):
        return value
    checks.known_names(argument, value, dict.fromkeys(problem.rows + problem.groups))
    return problem.by_row(value)


def read_requirement(
    problem: ControlProblem,
    uncertainty: Uncertainty,
    ambiguity: AmbiguitySet,
    max_risk: float | Mapping[str, float] | None,
    confidence: float | None,
    support: Box | Mapping[str, Box] | None = None,
    space: str | None = None,
    max_joint_risk: float | None = None,
) -> Requirement:
    """The checked arguments of a certificate, which are those of `CertifiedMPC`."""
    if not isinstance(uncertainty, Uncertainty):
        raise TypeError(f"uncertainty must be a dr.Uncertainty, got {type(uncertainty).__name__}")
    drawn = [*uncertainty.constant, *uncertainty.per_step]
    checks.known_names("uncertainty", drawn, problem.model.parameters)
    checks.known_names("initial_state", uncertainty.initial_state, problem.model.states)
    if not problem.enforced.any():
        raise ValueError("the problem has no constraint to certify; add one with constraints=")
    allowed = None if max_risk is None else by_row(problem, "max_risk", max_risk)
    supports = None if support is None else by_row(problem, "support", support)
    requirement = Requirement.read(
        problem.rows, ambiguity, allowed, confidence, supports, "plan", max_joint_risk
    )
    sizes = requirement.ambiguity.shift_sizes
    if sizes is not None:
        checks.known_names(
            "the sizes of a ShiftSet", sizes.names, [*problem.model.parameters, *problem.model.states]
        )
    return replace(requirement, space=read_space(space, requirement.ambiguity))


def read_space(space: str | None, ambiguity: AmbiguitySet) -> str:
    """Where the set sits: as the user said, or by default."""
    if space is None:
        return "draws" if ambiguity.composes else "margin"
    checks.known_names("space", [space], ["draws", "margin", "state"])
    if space == "draws" and not ambiguity.composes:
        raise ValueError(
            f'{ambiguity!r} on each draw says nothing of a margin that holds several. With space="draws" use a '
            "KLBall for drift or a TotalVariationBall for outliers"
        )
    return space


def recorded_settings(requirement: Requirement, uncertainty: Uncertainty) -> dict[str, Json]:
    """What the record of a study says of every controller that certifies its plans."""
    return {
        "max_risk": dict(requirement.allowed),
        "ambiguity": text(requirement.ambiguity),
        "uncertainty": text(uncertainty),
    }
