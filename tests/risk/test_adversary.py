"""A quick part of `python -m benchmarks.adversary`."""

import numpy as np
import pytest

from benchmarks.adversary.attack import attack
from benchmarks.adversary.cases import FAMILIES, FUNCTIONS, make_case
from benchmarks.adversary.sets import Distribution, Mmd, Term


def quick_seeds():
    """For each set and function, the first small case with no confidence, on the line or a finite support."""
    seeds = {}
    for case in map(make_case, range(1500)):
        finite = case.extra is not None
        small = 7 <= len(case.samples.points) <= 20
        searching = case.function in ("quantile", "cvar") and case.family not in (
            "gaussian",
            "wasserstein",
            "kl",
        )
        slow = searching or case.family == "custom"
        plain = case.labels["dimension"] == 1 and case.labels["shape"] in ("normal", "uniform", "skewed")
        if small and "confidence" not in case.options and (finite or (plain and not slow)):
            seeds.setdefault(f"{case.family}, {case.function}, {'finite' if finite else 'line'}", case.seed)
    return seeds


SEEDS = quick_seeds()


def test_every_set_and_function_is_attacked():
    sets, functions, _ = zip(*(name.split(", ") for name in SEEDS), strict=True)
    assert (set(sets), set(functions)) == (set(FAMILIES), set(FUNCTIONS))


@pytest.mark.parametrize("name", SEEDS)
def test_no_member_of_the_set_exceeds_upper(name):
    assert attack(SEEDS[name]).faults == []


@pytest.mark.parametrize("family", ["gaussian", "matern 1.5", "wasserstein", "total variation", "moments"])
def test_a_bound_that_is_slightly_too_low_is_caught(family):
    outcome = attack(
        SEEDS[f"{family}, expectation, finite"], lambda upper, empirical: upper - 0.01 * (upper - empirical)
    )
    assert any("attains" in fault for fault in outcome.faults)


def test_the_adversary_finds_the_closed_form_for_two_points():
    ball = Mmd(0.1, (Term(1.0, "gaussian", 1.0),))
    centre = Distribution(np.zeros((1, 1)), np.ones(1))
    found = ball.best(centre, np.array([[0.0], [1.0]]), lambda x: x[:, 0], None)
    assert found.weights @ found.points[:, 0] == pytest.approx(0.1 / np.sqrt(2 - 2 * np.exp(-0.5)), rel=1e-3)
