"""The kernel moment problem on a finite support, for any kernel, with a checked duality gap.

    maximise  E_P loss    subject to   ‖μ_P − μ̂‖ ≤ ε,   P on the points

Whatever weights α and gain g ≥ 0 a solver returns, f = g (μ_α − μ̂) gives every P in the ball

    E_P loss  ≤  max (loss − f) + E_P f  ≤  max (loss − f) + ⟨f, μ̂⟩ + ε ‖f‖.

That is the upper bound. The lower one is the mean under α, mixed with the samples until it is in the ball.
Both are computed here from the kernel alone, so no solver is taken on trust.
"""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples, shrink
from drmpc.risk.search.conic import pivoted_factor, solve_conic
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.mmd.dual_function import ROUNDING
from drmpc.risk.sets.mmd.finite_program import MOST_ATOMS, Atoms, Ball, FiniteProgram
from drmpc.risk.sets.witness import Witness

MOST_PAIRS = 2e11  # Samples × support points

_GAP = 3e-8  # What the solver aims for, as a share of the loss's range
_ACCEPTED_GAP = 3e-6  # Above it the conic program takes over.

_WORKING_SET = 3000  # More points than this are taken in by turns.
_MOST_TURNS = 200
_WORST_ADDED = 500  # The most violated points, which join the working set
_DRAWN_ADDED = 1000  # Those cluster, so this many of the other violated points join too.

_FACTOR_ERROR = 1e-14  # Of the conic program's features, as a share of ‖μ̂‖²
_LEAST_CONIC_RADIUS = 1e-6  # As a share of ‖μ̂‖. The conic solver cannot resolve a smaller one.


class _Checked(NamedTuple):
    """What a solver's answer proves and attains."""

    upper: float
    lower: float
    distribution: Samples  # In the ball. It attains `lower`.
    excess: Array  # loss − f at every point
    atoms: Atoms
    norm: float  # ‖f‖


def solve_finite(
    kernel: Kernel, samples: Samples, points: Array, losses: Array, radius: float, slack: float
) -> tuple[float, Samples, Witness]:
    """The program on `points`, which begin with the samples: its bound, distribution and witness."""
    count = len(samples.points)
    if count * len(points) > MOST_PAIRS:
        raise ValueError(
            f"a finite support is limited to {MOST_PAIRS:.0e} pairs of a sample and a point, got {count:,} "
            f"samples and {len(points):,} points; give a dr.Box as support"
        )
    span = np.ptp(losses)
    if span == 0:
        return float(losses[0]), samples, Witness.constant(losses[0])

    program = _Program(kernel, samples, points, losses, radius + slack)
    answers = [program.by_active_set()]
    if answers[0].upper - answers[0].lower > _ACCEPTED_GAP * span and len(points) <= _WORKING_SET:
        answers += program.by_conic_solver()
    primal = max(answers, key=lambda answer: answer.lower)
    dual = min(answers, key=lambda answer: answer.upper)
    upper = checked_upper(dual.upper, primal.lower, scale=span)
    return upper, primal.distribution, program.witness(dual, radius)


class _Program:
    def __init__(self, kernel: Kernel, samples: Samples, points: Array, losses: Array, radius: float) -> None:
        self.kernel = kernel
        self.samples = samples
        self.points = points
        self.losses = losses
        self.own = slice(len(samples.points))  # The samples among the points
        self.embedding = kernel.expand(points, *samples)
        self.ball = Ball(kernel, samples, radius, float(samples.weights @ self.embedding[self.own]))

    def check(self, atoms: Atoms) -> _Checked:
        samples = self.samples
        radius = self.ball.radius
        found = Samples(self.points[atoms.chosen], atoms.weights)
        shift = self.kernel.expand(self.points, *found) - self.embedding  # μ_α − μ̂
        rounding = ROUNDING * (self._mean_length(found) + self._mean_length(samples)) ** 2
        at_centre = float(samples.weights @ shift[self.own])
        at_atoms = float(atoms.weights @ shift[atoms.chosen])
        distance = math.sqrt(max(at_atoms - at_centre, 0) + rounding)  # A square, up to round-off

        excess = self.losses - atoms.gain * (shift - rounding)
        upper = excess.max() + atoms.gain * (at_centre + radius * distance)
        upper = min(upper, self.losses.max())  # The bound that f = 0 gives

        share = min(radius / distance, 1.0)
        moved = share * atoms.weights @ self.losses[atoms.chosen]
        stayed = (1 - share) * samples.weights @ self.losses[self.own]
        distribution = shrink(samples, found, distance, radius)
        return _Checked(upper, float(moved + stayed), distribution, excess, atoms, atoms.gain * distance)

    def _mean_length(self, distribution: Samples) -> float:
        """E ‖φ‖, with which rounding errors scale."""
        return float(distribution.weights @ np.sqrt(self.kernel.diagonal(distribution.points)))

    def by_active_set(self) -> _Checked:
        """Solve on a working set of the points, until no other point has a larger excess."""
        rng = np.random.default_rng(0)
        atoms = self.ball.seeds()
        working = np.arange(len(self.points))
        if len(working) > _WORKING_SET:
            working = _next_working_set(atoms.chosen, rng.permutation(len(working)), rng)
            atoms = atoms.renumbered()
        tolerance = _GAP * np.ptp(self.losses)
        for _ in range(_MOST_TURNS):
            program = FiniteProgram(self.ball, self.points[working], self.embedding[working], atoms)
            atoms = program.solve(self.losses[working], _GAP)
            answer = self.check(atoms._replace(chosen=working[atoms.chosen]))
            violated = np.flatnonzero(answer.excess > answer.excess[working].max() + tolerance)
            if not len(violated) or len(atoms.chosen) == MOST_ATOMS:
                break
            ranked = violated[np.argsort(-answer.excess[violated])]
            working = _next_working_set(answer.atoms.chosen, ranked, rng)
            atoms = atoms.renumbered()
        return answer

    def by_conic_solver(self) -> list[_Checked]:
        """A second opinion from cvxpy, on explicit features. The list is empty if that fails."""
        points = self.points
        norm = self.ball.norm

        def column(j: int) -> Array:
            return self.kernel.matrix(points[j : j + 1], points)[0]

        features = pivoted_factor(column, self.kernel.diagonal(points), _FACTOR_ERROR * norm, len(points))
        features = features / math.sqrt(norm)
        radius = max(self.ball.radius / math.sqrt(norm), _LEAST_CONIC_RADIUS)
        span = np.ptp(self.losses)
        losses = (self.losses - self.losses.min()) / span
        answer = solve_conic(features, losses, self.samples.weights @ features[self.own], radius)
        if answer is None:
            return []
        weights, multipliers = answer
        chosen = np.flatnonzero(weights > 0)
        gain = span * float(np.linalg.norm(multipliers)) / (radius * norm)  # ‖f‖ / ε, in the original units
        return [self.check(Atoms(chosen, weights[chosen], gain))]

    def witness(self, answer: _Checked, radius: float) -> Witness:
        """max (loss − f) + f, priced for a ball of `radius`."""
        if answer.upper >= self.losses.max():
            return Witness.constant(self.losses.max())
        atoms = answer.atoms
        offset = answer.excess.max()

        def function(where: Array) -> Array:
            of_atoms = self.kernel.expand(where, self.points[atoms.chosen], atoms.weights)
            return offset + atoms.gain * (of_atoms - self.ball.embedding(where))

        return Witness(function, radius * answer.norm, lambda: float(function(self.points).max()))


def _next_working_set(kept: Indices, ranked: Indices, rng: np.random.Generator) -> Indices:
    """The atoms, then the first of the `ranked` points, then a draw from the rest."""
    ranked = ranked[~np.isin(ranked, kept)]
    drawn = rng.permutation(ranked[_WORST_ADDED:])[:_DRAWN_ADDED]
    return np.concatenate([kept, ranked[:_WORST_ADDED], drawn])
