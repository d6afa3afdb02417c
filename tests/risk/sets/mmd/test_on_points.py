"""The finite program against its literal form in cvxpy."""

import numpy as np
import pytest

import drmpc as dr
from benchmarks.risk import moment_programs
from drmpc.risk.sets.mmd import _active_set, on_points


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_agree_with_cvxpy(seed):
    arguments, literal = moment_programs.random_problem(seed, most=40)
    ours, (lower, upper) = dr.worst_case_expectation(**arguments), moment_programs.bracket(*literal)
    assert ours.gap <= 1e-5
    assert ours.upper >= lower - 1e-7
    assert ours.lower <= upper + 1e-7


def test_a_working_set_gives_the_answer_of_the_whole_program(monkeypatch):
    rng = np.random.default_rng(0)
    question = {
        "samples": rng.normal(size=(60, 3)),
        "ambiguity": dr.MMDBall(0.05),
        "safe": dr.Box(-2.5, 2.5),
        "support": rng.uniform(-4, 4, (3500, 3)),
    }
    in_parts = dr.worst_case_probability(**question)
    monkeypatch.setattr(on_points, "_WORKING_SET", 10_000)
    assert in_parts.upper == pytest.approx(dr.worst_case_probability(**question).upper, abs=1e-6)
    assert in_parts.gap < 1e-6


def test_cvxpy_takes_over_when_the_gap_is_not_closed(monkeypatch):
    monkeypatch.setattr(
        _active_set, "solve", lambda data, table, radius, gap, atoms, weights, seeds, *rest: (seeds, 1.0)
    )
    margins = moment_programs.normal_quantiles(100) - 2.5
    worst = dr.worst_case_probability(margins, dr.MMDBall(0.05, dr.GaussianKernel(0.7)), support=margins)
    assert (worst.lower, worst.upper) == pytest.approx((0.07588, 0.07588), abs=1e-5)


def test_equal_losses():
    assert dr.worst_case_probability([1.0, 2.0, 2.5], dr.MMDBall(0.1), support=[3.0]).lower == 1
