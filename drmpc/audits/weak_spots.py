"""The operating range as states to start from, and one record for each place that was audited."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.control import Plan
from drmpc.modeling.expressions.layout import Layout
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.losses.regions import Box

_STATES = 100
_ABOVE_FLOOR = 1.1  # A risk closer to the floor than this differs from it by chance.


def sampler(x0: Any, layout: Layout) -> Any:
    """`x0` for `simulate`. Starts are drawn at random, which makes the episodes samples of one distribution."""
    if isinstance(x0, Box):
        _check_bounded(x0)
        return lambda rng: rng.uniform(x0.lower, x0.upper)
    rows = _rows(x0, layout)
    return x0 if rows is None else lambda rng: rows[rng.integers(len(rows))]


def spread_over(x0: Any, layout: Layout, count: int | None, seed: int) -> list[Array]:
    """States that cover the range. Those of a box are a Latin hypercube and, while they are few, its corners."""
    rng = np.random.default_rng(seed)
    if callable(x0):
        states = [x0(rng) for _ in range(count or _STATES)]
    elif isinstance(x0, Box):
        _check_bounded(x0)
        total, varying = count or _STATES, np.flatnonzero(x0.upper > x0.lower)
        corners = 2 ** len(varying) if 2 ** len(varying) <= total // 2 else 0
        inner = total - corners
        shares = np.zeros((total, len(x0.lower)))
        for bit, axis in enumerate(varying):
            shares[:corners, axis] = np.arange(corners) >> min(bit, 62) & 1
            shares[corners:, axis] = (rng.permutation(inner) + rng.random(inner)) / inner
        states = list(x0.lower + shares * (x0.upper - x0.lower))
    else:
        rows = _rows(x0, layout)
        states = [x0] if rows is None else list(rows)
        if count not in (None, len(states)):
            raise ValueError(
                f"{count} states need a range as x0, a dr.Box or a function, but it has {len(states)}"
            )
    return [layout.flatten("x0", state) for state in states]


def _check_bounded(box: Box) -> None:
    if not box.bounded:
        raise ValueError(f"x0 must be a bounded box, got {box!r}")


def _rows(x0: Any, layout: Layout) -> Array | None:
    """Several states as rows, or None for anything else. do-mpc's column vector is one state."""
    if callable(x0) or isinstance(x0, Mapping):
        return None
    if hasattr(x0, "iterrows"):
        x0 = [layout.in_order("x0", row) for _, row in x0.iterrows()]
    array = finite_array("x0", layout.in_order("x0", x0))
    if not array.size:
        raise ValueError("x0 is empty")
    return array if array.ndim == 2 and array.shape != (layout.size, 1) else None


class Spot(NamedTuple):
    """Where a certificate is weakest. A larger `rank` is weaker. `room` is None if the risk decided it."""

    constraint: str
    step: int
    risk: float
    rank: tuple[float, float]
    room: float | None = None  # Standard deviations between the mean and the limit


def weak_spot(certificate: Certificate) -> Spot:
    """The highest risk as a share of what is allowed; or, if every risk is just the floor, the least room."""
    name, step, risk = certificate.worst
    seen = any(shares.any() for shares in certificate.empirical.values())
    if seen or not certificate.holds or risk > _ABOVE_FLOOR * certificate.floor:
        return Spot(name, step, risk, (risk / certificate.allowed[name], 0.0))
    summary, judged = certificate.entries.summary, certificate.judged
    with np.errstate(all="ignore"):
        rooms = np.nan_to_num(-summary.mean / summary.spread, posinf=np.inf)[certificate.listed[judged]]
    labels = [(name, index) for name, steps in certificate.steps.items() for index in range(len(steps))]
    (name, index), room = labels[judged[rooms.argmin()]], float(rooms.min())
    return Spot(
        name, int(certificate.steps[name][index]), float(certificate.risk[name][index]), (0.0, -room), room
    )


def state_row(plan: Plan, spot: Spot | None) -> dict[str, Any]:
    """A failed solve has None for its figures."""
    name, step, risk = spot[:3] if spot else (None, None, None)
    return {
        "status": plan.status.value,
        "holds": plan.certificate is not None and plan.certificate.holds if plan.solved else None,
        "constraint": name,
        "step": step,
        "risk": risk,
        "x0": dict(zip(plan.problem.model.states.labels, plan.x.tolist(), strict=True)),
    }


def episode_rows(simulation: Simulation, constraint: str) -> list[dict[str, Any]]:
    """The episodes, from the one that goes furthest on this constraint."""
    margins = simulation.margins[:, :, simulation.rows.index(constraint)]
    peaks, violations, failures = (
        margins.max(axis=1),
        simulation.violated().sum(axis=1),
        simulation.failed.sum(axis=1),
    )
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
