"""Tries plants and costs at a few points, to see whether a study compares like with like."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.studies.loop import Loop

_POINTS = 4
# The points lie within this share of the first state and input, where the model is surely valid.
_NEAR = 0.05
_SAME_STEP = 1e-2  # Two discretisations of one plant may differ by this share of a step.
_ROUND_OFF = 1e-9  # Relative, between two ways to write the same function
_REPEATABLE = 1e-12  # Relative, between two calls of one function


class _Points(NamedTuple):
    x: Array  # (nx, point)
    u: Array  # (nu, point)
    p: Array  # (np,)


def _points(loop: Loop) -> _Points:
    """A few points around the first step of the first episode."""
    problem = loop.plant.problem
    drawn = loop.sampler.take(range(1))
    rng = np.random.default_rng(0)

    def around(centre: Array) -> Array:
        return centre + _NEAR * rng.uniform(size=(len(centre), _POINTS)) * np.where(centre, centre, 1.0)

    p = loop.sampler.first_parameters(problem)[:, 0]
    return _Points(around(drawn.x0), around(problem.initial_input[:, None]), p)


def check_no_memory(loop: Loop) -> None:
    """Episodes take turns in calling the function, so a state or a generator of its own would mix them up."""
    x = loop.sampler.starts[:, :1]
    u = loop.plant.problem.initial_input[:, None]
    p = _points(loop).p[:, None]
    first = loop.plant.step(x, u, p)
    again = loop.plant.step(x, u, p)
    if not np.allclose(first, again, rtol=_REPEATABLE, atol=0, equal_nan=True):
        raise ValueError(
            f"plant gave {first[:, 0]} and then {again[:, 0]} for the same arguments. Keep its memory in the "
            "state, and take its noise from the third argument, the drawn parameters"
        )


def check_one_plant(loops: Mapping[str, Loop]) -> None:
    """Each controller runs on its own model, which is fair only if those models agree."""
    first, *others = loops
    for name in others:
        if not _same_model(loops[first], loops[name]):
            raise ValueError(
                f"the controllers {first!r} and {name!r} have different models. Say which is true with plant="
            )


def _same_model(reference: Loop, other: Loop) -> bool:
    model = other.plant.model
    if model is reference.plant.model:
        return True
    x, u, p = _points(reference)
    if (model.nx, model.nu) != (len(x), len(u)) or model.delay != reference.plant.model.delay:
        return False
    expected = reference.plant.model.step(x, u, p)
    found = model.step(x, u, _points(other).p)
    allowed = _SAME_STEP * np.abs(expected - x).max(axis=1, keepdims=True) + _ROUND_OFF * np.abs(x)
    return not (np.abs(found - expected) > allowed).any()


def cost_classes(loops: Mapping[str, Loop]) -> dict[str, int]:
    """A number for each controller. Costs can be compared where the numbers are equal."""
    x, u, _ = _points(next(iter(loops.values())))
    costs = {
        name: loop.plant.problem.stage_cost(x, u, _points(loop).p, acting_input=u)
        for name, loop in loops.items()
    }
    classes = {}
    for name, own in costs.items():
        same = [np.allclose(own, other, rtol=_ROUND_OFF, atol=0, equal_nan=True) for other in costs.values()]
        classes[name] = same.index(True)
    return classes
