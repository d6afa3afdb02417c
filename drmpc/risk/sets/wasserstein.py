"""The ball in Wasserstein distance: mass may be moved, on a budget of distance."""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import GaussianKernel, Kernel
from drmpc.risk.losses.losses import FunctionLoss, Loss, Violation
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import HUGE, TINY, Samples, without_diverged
from drmpc.risk.search.loss_maximum import UNBOUNDED, find_peak
from drmpc.risk.sets.base import Bracket, Form, RadiusBall, centre_only
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.transport import (
    MOST_PAIRS,
    Moves,
    best_moves,
    best_targets,
    move_costs,
    transport_distance,
)
from drmpc.risk.sets.witness import Witness

_LEAST_CLEARANCE = 0.01  # In standard deviations; it keeps the limit off the largest sample at radius 0.
_GRID_DIMENSIONS = 4  # Beyond this a grid is too coarse to beat the bound by the steepest slope.
_MOST_CELLS = 20_000
_CELL_OVERLAP = 8 * np.finfo(float).eps
_LEAST_TARGETS = 8
_MOST_PRICINGS = 8  # Each adds one target for every sample.
_SLOPE_STEP = 1e-6  # Of a central difference, in standard deviations
# Lengths of a move uphill, in radii, as (shortest, longest, most): fine near 1, and coarse for a trace of mass.
_MOVES = ((1 / 16, 16, 65), (32, 1e6, 16))
_NO_SLOPE = "The loss has no bounded slope here, so the worst case may be infinite. Give a bounded support."


@dataclass(frozen=True)
class WassersteinBall(RadiusBall):
    """All P that a transport plan reaches from the centre with (E ‖move‖^order)^(1/order) ≤ `radius`.

    Attributes:
        radius: In the units of the samples. The norm is Euclidean.
        order: 1 for the mean move, or 2 for its root mean square.
        relative: Whether the radius counts standard deviations of the samples, so that one value suits
            constraints in unlike units.

    Example:
        >>> round(dr.worst_case_probability([-2.0, -1.0], dr.WassersteinBall(0.1)).upper, 6)
        0.1
    """

    order: int = 1
    _: KW_ONLY
    relative: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, got {self.order!r}")

    @property
    def follows_offsets(self) -> bool:
        return True

    @property
    def scale_free(self) -> bool:
        return self.relative

    def fit(self, samples: Samples) -> "WassersteinBall":
        if not self.relative:
            return self
        finite = without_diverged(samples)
        spread = 0.0 if finite is None else float(np.linalg.norm(finite.spread))
        return replace(self, radius=self.radius * spread, relative=False)

    def clearance(self, spread: Array, risk: Array) -> Array:
        radius = self.radius * spread if self.relative else self.radius
        return 2 * radius / risk ** (1 / self.order) + _LEAST_CLEARANCE * spread

    def distance(self, reference: Samples, shifted: Samples) -> float:
        length = transport_distance(reference, shifted, self.order)
        if not self.relative:
            return length
        if not reference.spread.any():
            raise ValueError(
                "a relative radius counts standard deviations, but the reference samples, or a resample of them, "
                "are all equal; leave out relative=True"
            )
        return length / float(np.linalg.norm(reference.spread))

    def enclosing_ball(self, samples: Samples) -> tuple[Kernel, float]:
        kernel = GaussianKernel("per_axis").fit(samples)
        assert isinstance(kernel, GaussianKernel)
        # The feature map has the Lipschitz constant 1 / bandwidth.
        return kernel, self.fit(samples).radius / float(np.min(np.asarray(kernel.bandwidth)))

    def dual_form(self, forms: DualForms[Form]) -> Form:
        return forms.wasserstein(self.radius, self.order)

    def cvar(self, samples: Samples, risk: float, support: Support) -> Bracket | None:
        # The whole budget goes into moving the worst share `risk` outwards.
        fitted = self.fit(samples)
        ordered = samples.merged()
        move = fitted.radius / risk ** (1 / self.order)
        if not isinstance(support, Box) or ordered.points[-1, 0] + move > support.upper[0]:
            return None
        moved = np.clip(np.cumsum(ordered.weights) - (1 - risk), 0, ordered.weights)
        distribution = _partly_moved(ordered, ordered.points + move, moved)
        return Bracket(samples.cvar(risk) + move, distribution, fitted)

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        fitted = self.fit(samples)
        if isinstance(loss, Violation):
            return fitted._solve_violation(samples, loss, support)
        if fitted.is_point:
            return centre_only(fitted, samples, loss, slack)
        if not isinstance(support, Box):
            targets = np.concatenate([samples.merged().points, support])
            return fitted._move_to(samples, loss, targets[None])
        if not isinstance(loss, FunctionLoss):
            raise TypeError(f"on a Box, a WassersteinBall needs the loss that it was given, got {loss!r}")
        return fitted._solve_function(samples, loss, support)

    @property
    def _budget(self) -> float:
        """The mean of ‖move‖^order that may be spent."""
        return self.radius**self.order

    def _solve_violation(self, samples: Samples, loss: Violation, support: Support) -> Bracket:
        """Move the samples that are nearest to the unsafe set, until the budget is spent.

        With c(x) the cost of making x unsafe, F = (1 − c / reach)₊ gains at most budget / reach, whatever the
        centre. The best reach is the cost of the sample at which the budget runs out.
        """
        budget = self._budget

        def exit_costs(points: Array) -> tuple[Array, Array]:
            distances, exits = _exits(points, loss, support)
            return np.where(loss(points) > 0, 0.0, distances**self.order), exits

        costs, exits = exit_costs(samples.points)
        order = np.argsort(costs)
        affordable = int(np.count_nonzero(np.cumsum(samples.weights[order] * costs[order]) <= budget))
        reach = min(float(costs[order[min(affordable, len(order) - 1)]]), HUGE)
        if budget == 0 or costs.min() == np.inf:
            witness = Witness(loss, 0.0, lambda: 1.0)
        elif affordable < len(order) and reach > 0:
            witness = Witness(
                lambda points: np.maximum(1 - exit_costs(points)[0] / reach, 0), budget / reach, lambda: 1.0
            )
        else:
            witness = Witness.constant(1.0)

        usable = (loss(exits) > 0) & (loss(samples.points) == 0) & (budget > 0)
        weights = (samples.weights * usable)[order]
        needed = weights * np.linalg.norm(exits - samples.points, axis=1)[order] ** self.order
        granted = np.clip(budget - (np.cumsum(needed) - needed), 0, needed)
        moved = np.zeros(len(order))
        moved[order] = weights * np.divide(granted, needed, out=np.ones(len(order)), where=needed > 0)
        return Bracket(witness.bound(samples), _partly_moved(samples, exits, moved), self, witness)

    def _move_to(self, samples: Samples, loss: Loss, targets: Array) -> Bracket:
        """The exact worst case if each sample can go only to its `targets`, (n or 1, m, d)."""
        moves = self._best_moves(samples, loss, targets)
        rows = np.arange(len(samples.points)) % len(targets)
        near = Samples(targets[rows, moves.near], samples.weights)
        far = Samples(targets[rows, moves.far], samples.weights)
        return Bracket(moves.upper, near.mixed(far, moves.far_share).merged(), self)

    def _best_moves(self, samples: Samples, loss: Loss, targets: Array) -> Moves:
        if len(samples.points) * targets.shape[1] > MOST_PAIRS:
            raise ValueError(
                f"a WassersteinBall is limited to {MOST_PAIRS:,} pairs of a sample and a support point, got "
                f"{len(samples.points):,} samples and {targets.shape[1]:,} points; use fewer, or a dr.Box"
            )
        gains = loss(targets.reshape(-1, samples.dimension)).reshape(targets.shape[:2])
        costs = move_costs(samples.points, targets, self.order)
        return best_moves(gains, costs, samples.weights, self._budget)

    def _solve_function(self, samples: Samples, loss: FunctionLoss, support: Box) -> Bracket:
        """The least of three bounds: the peak of the loss, its steepest slope, and moves between grid cells."""
        peak = find_peak(loss, samples, support)
        steepest = float(np.linalg.norm(loss.envelope(support)[1]))
        upper = min(peak.upper, float(samples.weights @ loss(samples.points)) + steepest * self.radius)

        # Targets for each sample, such that the few arrays of all their coordinates fit into memory
        room = max(MOST_PAIRS // (4 * samples.points.size), _LEAST_TARGETS)
        targets = [self._uphill_targets(samples, loss, support, room)]
        targets.append(np.broadcast_to(peak.point, (len(samples.points), 1, samples.dimension)))
        if support.bounded and samples.dimension <= _GRID_DIMENSIONS:
            centres, half = _grid(support, min(room, _MOST_CELLS))
            upper = min(upper, self._bound_on_cells(samples, loss, centres, half))
            targets.append(self._best_of(centres, samples, loss, np.hstack(targets)))

        note = "" if upper < np.inf else peak.note(loss)
        distribution = self._move_to(samples, loss, np.hstack(targets)).distribution
        return Bracket(float(upper), distribution, self, note=_NO_SLOPE if note == UNBOUNDED else note)

    def _best_of(self, shared: Array, samples: Samples, loss: Loss, own: Array) -> Array:
        """(n, k, d): those of the (m, d) `shared` points that each sample may prefer to its `own` targets.

        These are the best at the price of a move that the targets so far give, until that finds no new one.
        """
        gains = loss(shared)[None]
        costs = move_costs(samples.points, shared[None], self.order)
        chosen = np.empty((len(own), 0), np.int64)
        for _ in range(_MOST_PRICINGS):
            price = self._best_moves(samples, loss, np.hstack([own, shared[chosen]])).price
            best = best_targets(gains, costs, price)[:, None]
            if (chosen == best).any(axis=1).all():
                break
            chosen = np.hstack([chosen, best])
        return shared[chosen]

    def _bound_on_cells(self, samples: Samples, loss: FunctionLoss, centres: Array, half: Array) -> float:
        """A move to a cell gains the most that the loss can be there, and costs the way to its nearest point."""
        # Round-off must leave no sliver outside the cells, since the loss may jump right on an end.
        overlap = _CELL_OVERLAP * (np.abs(centres).max(axis=0) + half)
        gains = _highest_on_cells(loss, centres, half + overlap)
        if not np.isfinite(gains).all():  # The loss may be undefined just outside the support.
            gains = _highest_on_cells(loss, centres, half)
        if not np.isfinite(gains).all():
            return np.inf
        costs = move_costs(samples.points, centres[None], self.order, half)
        return best_moves(gains[None], costs, samples.weights, self._budget).upper

    def _uphill_targets(self, samples: Samples, loss: Loss, support: Box, room: int) -> Array:
        """(n, m, d) points along each sample's direction of steepest ascent."""
        points = samples.points
        rises = [
            loss(support.clip(points + step)) - loss(support.clip(points - step))
            for step in _SLOPE_STEP * np.diag(samples.scales)
        ]
        uphill = np.stack(rises, axis=1) / samples.scales
        uphill /= np.linalg.norm(uphill, axis=1, keepdims=True) + TINY
        ranges = [np.geomspace(shortest, longest, min(room // 2, most)) for shortest, longest, most in _MOVES]
        lengths = self.radius * np.concatenate([[0, 1], *ranges])
        return support.clip(points[:, None] + lengths[:, None] * uphill[:, None])


def _grid(box: Box, most: int) -> tuple[Array, Array]:
    """The centres of at `most` so many equal cells that fill the box, and half their sides."""
    dimension = box.lower.size
    cells = max(int(most ** (1 / dimension)), 1)
    half = (box.upper - box.lower) / (2 * cells)
    indices = np.indices([cells] * dimension).reshape(dimension, -1).T
    return box.lower + half * (2 * indices + 1), half


def _highest_on_cells(loss: FunctionLoss, centres: Array, half: Array) -> Array:
    highest, value, slope = loss.linear_bound(centres, half)
    return np.minimum(highest, value + np.abs(slope) @ half)


def _exits(points: Array, loss: Violation, support: Support) -> tuple[Array, Array]:
    """For each point, a lower bound on its distance to the unsafe part of the support, and a point there."""
    if not isinstance(support, Box):
        from scipy.spatial import KDTree

        outcomes = np.concatenate([support, points])
        unsafe = outcomes[loss(outcomes) > 0]
        if not len(unsafe):
            return np.full(len(points), np.inf), points
        distances, nearest = KDTree(unsafe).query(points)
        return distances, unsafe[nearest]
    exits = loss.region.exits(points, support)
    if exits is None:
        raise ValueError(
            "WassersteinBall cannot be combined with a function as safe set: the distance to its boundary is "
            "unknown. Give a Box, Polytope or Ellipsoid, or pass the margins themselves as samples"
        )
    return exits


def _partly_moved(samples: Samples, targets: Array, moved: Array) -> Samples:
    """The samples, after each has sent the mass `moved` to its target."""
    weights = np.concatenate([samples.weights - moved, moved])
    return Samples(np.concatenate([samples.points, targets])[weights > 0], weights[weights > 0])
