"""For each sample, the points  centre + Σ εⱼ generatorⱼ  with all |εⱼ| ≤ 1."""

from dataclasses import dataclass, replace

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array


@dataclass(frozen=True, eq=False)
class Zonotope:
    """The zonotopes of a batch of samples.

    Attributes:
        centre: (variable, sample).
        own: Generators, (variable, generator, sample). The first are the stretches of the per-step draws, whose ε
            all steps share.
        common: Generators that are the same for all samples, (variable, generator). A linear plant keeps its drifts
            here, at no cost for each sample.
        lasting: How many of the first `own` ones are never given up.
    """

    centre: Array
    own: Array
    common: Array
    lasting: int

    @classmethod
    def of(cls, centre: Array, boxes: list[Array], draws: int) -> "Zonotope":
        """The sum of boxes, each (variable, sample) half widths, with room for the stretches of so many `draws`."""
        room = np.zeros((len(centre), draws, centre.shape[1]))
        own = np.concatenate([room, *map(_along_axes, boxes)], axis=1)
        return cls(centre, own, np.zeros((len(centre), 0)), own.shape[1])

    def radii(self) -> Array:
        """The half widths of the enclosing boxes, (variable, sample)."""
        radii: Array = np.abs(self.own).sum(axis=1) + np.abs(self.common).sum(axis=1, keepdims=True)
        return radii

    def rows(self, variables: slice) -> "Zonotope":
        return replace(
            self, centre=self.centre[variables], own=self.own[variables], common=self.common[variables]
        )

    def with_draws(self, centre: Array, stretch: Array, drift: Array) -> "Zonotope":
        """With a step's draws as further variables. Each is (draw, sample), and `drift` has one sample."""
        draws = np.arange(len(centre))
        own = np.zeros((len(centre), *self.own.shape[1:]))
        own[draws, draws] = stretch
        drifts = _along_axes(np.concatenate([np.zeros((len(self.centre), 1)), drift]))[:, :, 0]
        longer = self._joined(
            Zonotope(centre, own, np.zeros((len(centre), self.common.shape[1])), self.lasting)
        )
        return replace(longer, common=np.hstack([longer.common, drifts]))

    def with_feedback(self, offset: Array, gain: Array, lower: Array, upper: Array) -> "Zonotope":
        """With clip(offset + gain · variables) as further variables.

        Over the range of its argument, the clip is its chord, give or take the gaps at the two bounds.
        """
        raw = self.mapped(offset[:, None] + gain @ self.centre, gain[:, :, None])
        radii = raw.radii()
        low = raw.centre - radii
        high = raw.centre + radii
        lower = lower[:, None]
        upper = upper[:, None]
        is_free = (low >= lower) & (high <= upper)
        if is_free.all():
            return self._joined(raw)

        points = np.array([low, high, np.clip(lower, low, high), np.clip(upper, low, high)])
        clipped = np.clip(points, lower, upper)
        chord = np.divide(clipped[1] - clipped[0], high - low, out=np.zeros_like(low), where=high > low)
        offsets = clipped - chord * (points - raw.centre)
        least = offsets.min(axis=0)
        most = offsets.max(axis=0)
        raw = raw._all_own()
        inputs = replace(raw, centre=(least + most) / 2, own=chord[:, None] * raw.own)
        gaps = np.where(is_free, 0.0, (most - least) / 2)
        return (
            self._all_own()._joined(inputs).with_remainder(np.concatenate([np.zeros_like(self.centre), gaps]))
        )

    def mapped(self, centre: Array, slopes: Array) -> "Zonotope":
        """The image under (result, variable, sample) `slopes`, around a new `centre`. One sample may stand for all."""
        if slopes.shape[2] == 1:
            matrix = slopes[:, :, 0]
            return Zonotope(
                centre, np.tensordot(matrix, self.own, axes=1), matrix @ self.common, self.lasting
            )
        own = _product(slopes, np.ascontiguousarray(self._all_own().own))
        return Zonotope(centre, own, np.zeros((len(centre), 0)), self.lasting)

    def with_remainder(self, remainder: Array, most: int | None = None) -> "Zonotope":
        """Plus a box of (variable, sample) half widths, which takes in the oldest generators beyond the `most`."""
        count = self.own.shape[1]
        kept_from = self.lasting if most is None else max(self.lasting, count - most)
        remainder = remainder + np.abs(self.own[:, self.lasting : kept_from]).sum(axis=1)
        if kept_from == self.lasting and not remainder.any():
            return self
        parts = [self.own[:, : self.lasting], self.own[:, kept_from:], _along_axes(remainder)]
        return replace(self, own=np.concatenate(parts, axis=1))

    def _joined(self, other: "Zonotope") -> "Zonotope":
        """The variables of both, whose generators have the same ε."""
        centre = np.concatenate([self.centre, other.centre])
        own = np.concatenate([self.own, other.own])
        return Zonotope(centre, own, np.concatenate([self.common, other.common]), self.lasting)

    def _all_own(self) -> "Zonotope":
        if not self.common.shape[1]:
            return self
        common = np.broadcast_to(self.common[:, :, None], (*self.common.shape, self.own.shape[2]))
        return replace(self, own=np.concatenate([self.own, common], axis=1), common=self.common[:, :0])


@jit
def _product(slopes: Array, generators: Array) -> Array:
    """Each sample's `slopes`, (result, variable, sample), times its `generators`. Most slopes of a plant are 0."""
    results, variables, samples = slopes.shape
    is_used = np.zeros((results, variables), np.bool_)
    for result in range(results):
        for variable in range(variables):
            for sample in range(samples):
                is_used[result, variable] |= slopes[result, variable, sample] != 0
    image = np.zeros((results, generators.shape[1], samples))
    for generator in range(generators.shape[1]):
        for result in range(results):
            total = image[result, generator]
            for variable in range(variables):
                if is_used[result, variable]:
                    slope = slopes[result, variable]
                    length = generators[variable, generator]
                    for sample in range(samples):
                        total[sample] += slope[sample] * length[sample]
    return image


def _along_axes(lengths: Array) -> Array:
    """A generator along each variable that has some length in the (variable, sample) `lengths`."""
    axes = np.flatnonzero(lengths.any(axis=1))
    generators = np.zeros((len(lengths), len(axes), lengths.shape[1]))
    generators[axes, np.arange(len(axes))] = lengths[axes]
    return generators
