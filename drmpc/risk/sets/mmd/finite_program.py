"""The kernel moment problem on a few thousand candidate points, set up for the active-set solver."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples, difference
from drmpc.risk.sets.mmd import _active_set
from drmpc.risk.sets.mmd.dual_function import ROUNDING, Expansion

MOST_ATOMS = 2500  # The solver keeps a dense factor of this size.

_LEAST_SEEDS = 8
_SEEDS_PER_CLUSTER = 3  # k(x, x) / ‖μ̂‖² is about the number of groups of samples that the kernel tells apart.
_COLD_NOVELTY = 0.02  # A cold start skips a seed of whose feature less than this share is new.

# The solver aims a little inside the ball, so that its answer passes a check that allows for round-off.
_INSIDE_SHARE = 1e-9  # Of the squared radius
_INSIDE_ROUNDINGS = 50
_LEAST_SQUARED_RADIUS = 1e-12  # As a share of ‖μ̂‖². A smaller one is lost in rounding.


class Atoms(NamedTuple):
    """Weights on some candidates, and the factor 1/t that turns their embedding less μ̂ into the dual function.

    A `gain` of 0 marks a cold start.
    """

    chosen: Indices
    weights: Array
    gain: float = 0.0

    def renumbered(self) -> "Atoms":
        """The same atoms, for candidates that begin with them."""
        return self._replace(chosen=np.arange(len(self.chosen)))


class FarAtom(NamedTuple):
    """Mass spread thinly where the kernel sees no sample. It is the candidate after the last point."""

    loss: float
    norm: float = 0.0  # Of its embedding, squared


NO_FAR_ATOM = FarAtom(-np.inf)


@dataclass(frozen=True)
class Ball:
    """An MMD ball around weighted points. `norm` is ‖μ̂‖², the squared norm of their embedding."""

    kernel: Kernel
    centre: Samples
    radius: float
    norm: float

    def embedding(self, points: Array) -> Array:
        """μ̂ at each point."""
        return self.kernel.expand(points, *self.centre)

    def seeds(self) -> Atoms:
        """A cold start, for candidates that begin with the centre's points."""
        count = len(self.centre.points)
        peak = self.kernel.diagonal(self.centre.points[:1])[0]
        wanted = max(_LEAST_SEEDS, _SEEDS_PER_CLUSTER * peak / self.norm)
        chosen = np.linspace(0, count - 1, int(min(wanted, count, MOST_ATOMS - 1))).astype(np.int64)
        return Atoms(chosen, self.centre.weights[chosen])

    def dual(self, atoms: Samples, gain: float, scales: Array) -> Expansion:
        """f = gain · (embedding of `atoms` − μ̂)."""
        centres, net = difference(atoms, self.centre)
        return Expansion(self.kernel, centres, gain * net, scales)


class FiniteProgram:
    """The program on `points`, at which μ̂ is `embedding`.

    The first solve begins at `start`. Each later one goes on from the last answer and its factor, so similar
    losses cost few steps. One thread at a time may use it.
    """

    def __init__(
        self, ball: Ball, points: Array, embedding: Array, start: Atoms, far: FarAtom = NO_FAR_ATOM
    ) -> None:
        self._far_loss = far.loss
        self._candidates, self._table = _candidates(ball, points, embedding, far)
        inside = ball.radius**2 * (1 - _INSIDE_SHARE) - _INSIDE_ROUNDINGS * ROUNDING * ball.norm
        self._radius = math.sqrt(max(inside, _LEAST_SQUARED_RADIUS * ball.norm))

        capacity = min(len(points) + 2, MOST_ATOMS)  # With room for the far atom, and for one that enters
        self._size = len(start.chosen)
        self._chosen = np.empty(capacity, np.int64)
        self._weights = np.empty(capacity)
        self._chosen[: self._size] = start.chosen
        self._weights[: self._size] = start.weights
        self._novelty = 0.0 if start.gain else _COLD_NOVELTY
        self._factor = np.empty((capacity, capacity))
        self._factored = 0

    def solve(self, losses: Array, gap: float) -> Atoms:
        """The best weights, to the share `gap` of the losses' range.

        The caller must check the answer. At a tiny radius it can lie outside the ball.
        """
        least = losses.min()
        span = max(losses.max(), self._far_loss) - least or 1.0
        self._candidates.loss[:] = (np.append(losses, self._far_loss) - least) / span
        size, step = _active_set.solve(
            self._candidates,
            self._table,
            self._radius,
            gap,
            self._chosen,
            self._weights,
            self._size,
            self._novelty,
            self._factor,
            self._factored,
        )
        self._size = size
        self._novelty = 0.0
        self._factored = size - 1
        weights = self._weights[:size]
        # t is 0 if the atoms did not reach the ball. Any positive gain gives a true bound.
        return Atoms(self._chosen[:size].copy(), weights / weights.sum(), span / (step or self._radius))


def _candidates(
    ball: Ball, points: Array, embedding: Array, far: FarAtom
) -> tuple[_active_set.Candidates, Array]:
    """The solver's data, with the losses still to be filled in, and the kernel's table."""
    count = len(points)
    table = ball.kernel.table(points.shape[1])
    if table is None:  # The solver cannot evaluate such a kernel, so it gets every row.
        rows = np.ravel(ball.kernel.matrix(points, points))
        start = np.arange(count) * count
        table = np.empty((0, _evaluate.AXES))
    else:
        rows = np.empty(count * count)
        start = np.full(count, -1)
    candidates = _active_set.Candidates(
        rows=rows,
        start=start,
        columns=_evaluate.by_axis(points),
        embedding=np.append(embedding, 0.0),
        loss=np.empty(count + 1),
        sample_norm=ball.norm,
        far_norm=far.norm,
    )
    return candidates, table
