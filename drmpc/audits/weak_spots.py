"""Where a certificate is weakest, and one record for each place that was audited."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Json
from drmpc.audits.evidence import each_step
from drmpc.control import Plan
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate

_ABOVE_FLOOR = 1.1  # A risk closer to the floor than this differs from it by chance.


class Spot(NamedTuple):
    """Where a certificate is weakest.

    Attributes:
        constraint: The row.
        step: The step.
        risk: The bound there.
        rank: Larger is weaker. It is the risk as a share of what is allowed, and then the lack of room.
        room: Standard deviations between the mean margin and the limit. None if the risk decided.
    """

    constraint: str
    step: int
    risk: float
    rank: tuple[float, float]
    room: float | None = None


def weak_spot(certificate: Certificate) -> Spot:
    """The highest risk as a share of what is allowed; or, if every risk is just the floor, the least room."""
    observed = np.concatenate(list(certificate.empirical.values()))[certificate.judged]
    if not observed.any() and certificate.holds and not _is_above_floor(certificate):
        return _least_room(certificate)
    risks = np.concatenate(list(certificate.risk.values()))[certificate.judged]
    shares = risks / each_step(certificate).allowed
    # From few samples many bounds are alike, and then the one that is violated most is the weakest.
    place = int(np.lexsort((-observed, -shares))[0])
    joint_share = certificate.joint / (certificate.max_joint_risk or np.inf)
    return _spot(certificate, place, rank=(max(float(shares[place]), joint_share), 0.0))


def _spot(certificate: Certificate, place: int, rank: tuple[float, float], room: float | None = None) -> Spot:
    """At this place among the judged figures."""
    figures = [(name, index) for name, steps in certificate.steps.items() for index in range(len(steps))]
    name, index = figures[certificate.judged[place]]
    return Spot(name, int(certificate.steps[name][index]), float(certificate.risk[name][index]), rank, room)


def _is_above_floor(certificate: Certificate) -> bool:
    """Both come from one table. The certificate's own floor may count on more samples than a far entry gets."""
    entries = replace(certificate.entries, planned=None)
    judged = certificate.listed[certificate.judged]
    risks = entries.bounds(certificate.ambiguity, judged, np.zeros(len(judged)), certificate.delta).risk
    return bool(
        risks.max() > _ABOVE_FLOOR * entries.floors(certificate.ambiguity, judged, certificate.delta).max()
    )


def _least_room(certificate: Certificate) -> Spot:
    summary = certificate.entries.summary
    with np.errstate(all="ignore"):
        rooms = np.nan_to_num(-summary.mean / summary.spread, posinf=np.inf)
    judged_rooms = rooms[certificate.listed[certificate.judged]]
    room = float(judged_rooms.min())
    return _spot(certificate, int(judged_rooms.argmin()), rank=(0.0, -room), room=room)


def state_row(plan: Plan, spot: Spot | None) -> dict[str, Json]:
    """A failed solve has None for its figures."""
    holds = plan.certificate is not None and plan.certificate.holds
    return {
        "status": plan.status.value,
        "holds": holds if plan.solved else None,
        "constraint": spot.constraint if spot else None,
        "step": spot.step if spot else None,
        "risk": spot.risk if spot else None,
        "x0": dict(zip(plan.problem.model.states.labels, plan.x.tolist(), strict=True)),
    }


def episode_rows(simulation: Simulation, constraint: str) -> list[dict[str, Json]]:
    """The episodes, from the one that goes furthest on this constraint."""
    margins = simulation.margins[:, :, simulation.rows.index(constraint)]
    peaks = margins.max(axis=1)
    violations = simulation.violated().sum(axis=1)
    failures = simulation.failed.sum(axis=1)
    return [
        {
            "episode": episode,
            "largest_margin": float(peaks[episode]),
            "step": int(margins[episode].argmax()) + 1,
            "violating_steps": int(violations[episode]),
            "failed_solves": int(failures[episode]),
            "x0": dict(zip(simulation.state_names, simulation.states[episode, 0].tolist(), strict=True)),
        }
        for episode in np.argsort(-peaks, kind="stable").tolist()
    ]
