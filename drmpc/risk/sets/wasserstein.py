"""The ball in Wasserstein distance: mass may be moved, on a budget of distance."""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss, FunctionRegion, Loss, Violation
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import DIVERGED, Samples
from drmpc.risk.search.loss_maximum import UNBOUNDED, find_peak
from drmpc.risk.sets.base import Bracket, RadiusBall, Witness
from drmpc.risk.sets.transport import MOST_PAIRS, best_moves, transport_distance


@dataclass(frozen=True)
class WassersteinBall(RadiusBall):
    """All P that a transport plan reaches from the centre with (E ‖move‖^order)^(1/order) ≤ `radius`.

    The order is 1 or 2 and the norm is Euclidean. With `relative`, the radius counts standard deviations of
    the samples, so that one value suits constraints in unlike units.
    """

    order: int = 1
    _: KW_ONLY
    relative: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, got {self.order!r}")

    @property
    def scale_free(self) -> bool:
        return self.relative

    def fit(self, samples: Samples) -> "WassersteinBall":
        if not self.relative:
            return self
        weights = samples.weights * (np.abs(samples.points) < DIVERGED).all(axis=1)
        spread = (
            Samples(samples.points[weights > 0], weights[weights > 0] / weights.sum()).spread
            if weights.any()
            else 0.0
        )
        return replace(self, radius=self.radius * float(np.linalg.norm(spread)), relative=False)

    def clearance(self, spread: Array, risk: Array) -> Array:
        return 2 * self.radius * (spread if self.relative else 1) / risk ** (1 / self.order) + 0.01 * spread

    def distance(self, reference: Samples, shifted: Samples) -> float:
        length = transport_distance(reference, shifted, self.order)
        return length / float(np.linalg.norm(reference.spread)) if self.relative else length

    def cvar(self, samples: Samples, risk: float, support: Support) -> Bracket | None:
        """The whole budget goes into moving the worst share `risk` outwards."""
        fitted, (points, weights) = self.fit(samples), samples.merged()
        move = fitted.radius / risk ** (1 / self.order)
        if not isinstance(support, Box) or points[-1, 0] + move > support.upper[0]:
            return None
        moved = np.clip(np.cumsum(weights) - (1 - risk), 0, weights)
        return Bracket(
            samples.cvar(risk) + move, _partly_moved(Samples(points, weights), points + move, moved), fitted
        )

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        fitted = self.fit(samples)
        if isinstance(loss, Violation):
            return fitted._solve_violation(samples, loss, support)
        if fitted.radius == 0:
            return Bracket(float(samples.weights @ loss(samples.points)), samples, fitted)
        if not isinstance(support, Box):
            targets = np.concatenate([samples.merged().points, support])
            return Bracket(*fitted._move_to(samples, loss, targets[None]), fitted)
        assert isinstance(loss, FunctionLoss)
        return fitted._solve_function(samples, loss, support)

    def _solve_violation(self, samples: Samples, loss: Violation, support: Support) -> Bracket:
        """Move the samples that are nearest to the unsafe set, until the budget is spent."""
        budget = self.radius**self.order

        def costs(points: Array) -> tuple[Array, Array]:
            distances, exits = _exits(points, loss, support)
            return np.where(loss(points) > 0, 0.0, distances**self.order), exits

        least, exits = costs(samples.points)
        order = np.argsort(least)
        last = np.count_nonzero(np.cumsum(samples.weights[order] * least[order]) <= budget)
        # F = (1 − cost / reach)₊ gains at most budget / reach, whatever the centre.
        reach = min(float(least[order[min(int(last), len(order) - 1)]]), 1e300)
        witness = Witness.constant(1.0)
        if budget == 0 or least.min() == np.inf:
            witness = Witness(loss, 0.0, lambda: 1.0)
        elif last < len(order) and reach > 0:
            witness = Witness(lambda x: np.maximum(1 - costs(x)[0] / reach, 0), budget / reach, lambda: 1.0)

        lengths = np.linalg.norm(exits - samples.points, axis=1)[order] ** self.order
        usable = ((loss(exits) > 0) & (loss(samples.points) == 0))[order]
        weights, moved = samples.weights[order] * usable, np.zeros(len(order))
        needed = weights * lengths
        left = np.clip(budget - (np.cumsum(needed) - needed), 0, needed)
        moved[order] = weights * np.divide(left, needed, out=np.ones(len(order)), where=needed > 0)
        return Bracket(
            witness.bound(samples), _partly_moved(samples, exits, moved * (budget > 0)), self, witness
        )

    def _move_to(self, samples: Samples, loss: Loss, targets: Array) -> tuple[float, Samples]:
        """The exact worst case if each sample can go only to its `targets`, (n or 1, m, d)."""
        if len(samples.points) * targets.shape[1] > MOST_PAIRS:
            raise ValueError(
                f"a WassersteinBall is limited to {MOST_PAIRS:,} pairs of a sample and a support point, got "
                f"{len(samples.points):,} samples and {targets.shape[1]:,} points; use fewer, or a dr.Box"
            )
        gains = loss(targets.reshape(-1, samples.dimension)).reshape(targets.shape[:2])
        squared = sum(
            (targets[:, :, axis] - samples.points[:, axis, None]) ** 2 for axis in range(samples.dimension)
        )
        upper, near, far, share = best_moves(
            gains, np.asarray(squared) ** (self.order / 2), samples.weights, self.radius**self.order
        )
        rows = np.arange(len(near)) % len(targets)
        ends = [Samples(targets[rows, choice], samples.weights) for choice in (near, far)]
        return upper, ends[0].mixed(ends[1], share).merged()

    def _solve_function(self, samples: Samples, loss: FunctionLoss, support: Box) -> Bracket:
        points, dimension = samples.points, samples.dimension
        peak, values = find_peak(loss, samples, support), loss(points)
        room = max(MOST_PAIRS // (4 * dimension * len(points)), 8)
        # No move gains more than the steepest slope allows.
        steepest = float(np.linalg.norm(loss.envelope(support)[1]))
        upper = min(peak.upper, float(samples.weights @ values) + steepest * self.radius)
        grid = np.empty((0, dimension))
        if support.bounded and dimension <= 4:
            cells = max(int(min(room, 20_000) ** (1 / dimension)), 1)
            half = (support.upper - support.lower) / (2 * cells)
            grid = support.lower + half * (2 * np.indices([cells] * dimension).reshape(dimension, -1).T + 1)
            highest, value, slope = loss.linear_bound(grid, half)
            gaps = sum(
                np.maximum(np.abs(grid[:, a] - points[:, a, None]) - half[a], 0) ** 2
                for a in range(dimension)
            )
            gains = np.minimum(highest, value + np.abs(slope) @ half)[None]
            if np.isfinite(gains).all():
                upper = min(
                    upper,
                    best_moves(
                        gains, np.asarray(gaps) ** (self.order / 2), samples.weights, self.radius**self.order
                    )[0],
                )

        steps = 1e-6 * np.diag(samples.scales)
        uphill = (
            np.stack([loss(support.clip(points + s)) - loss(support.clip(points - s)) for s in steps], 1)
            / samples.scales
        )
        uphill /= np.linalg.norm(uphill, axis=1, keepdims=True) + 1e-300
        lengths = self.radius * np.concatenate(
            [[0, 1], np.geomspace(1 / 16, 16, min(room // 2, 65)), np.geomspace(32, 1e6, min(room // 2, 16))]
        )
        shared = np.concatenate([peak.point[None], grid])
        targets = np.concatenate(
            [
                support.clip(points[:, None] + lengths[:, None] * uphill[:, None]),
                np.broadcast_to(shared, (len(points), *shared.shape)),
            ],
            axis=1,
        )
        note = "" if upper < np.inf else peak.note(loss)
        if note == UNBOUNDED:
            note = "The loss has no bounded slope here, so the worst case may be infinite. Give a bounded support."
        return Bracket(float(upper), self._move_to(samples, loss, targets)[1], self, note=note)


def _exits(points: Array, loss: Violation, support: Support) -> tuple[Array, Array]:
    if not isinstance(support, Box):
        from scipy.spatial import KDTree

        unsafe = np.concatenate([support, points])
        unsafe = unsafe[loss(unsafe) > 0]
        if not len(unsafe):
            return np.full(len(points), np.inf), points
        distances, nearest = KDTree(unsafe).query(points)
        return distances, unsafe[nearest]
    exits = loss.region.exits(points, support)
    if exits is None:
        assert isinstance(loss.region, FunctionRegion)
        raise ValueError(
            "WassersteinBall cannot be combined with a function as safe set: the distance to its boundary is "
            "unknown. Give a Box, Polytope or Ellipsoid, or pass the margins themselves as samples"
        )
    return exits


def _partly_moved(samples: Samples, targets: Array, moved: Array) -> Samples:
    weights = np.concatenate([samples.weights - moved, moved])
    return Samples(np.concatenate([samples.points, targets])[weights > 0], weights[weights > 0])
