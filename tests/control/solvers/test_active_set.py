"""The compiled QP solver, against DAQP and against the optimality conditions."""

import daqp
import numpy as np
import pytest

from drmpc._shared.structs import bound
from drmpc.control.solvers.compiled import affine
from drmpc.control.solvers.compiled.outcomes import NOT_CONVEX, PROPOSED
from drmpc.control.solvers.compiled.screened import ScreenedQP


def solved(hessian, gradient, matrix, limit, reach, penalties=None, unit=None):
    """The QP with matrix @ d <= limit and |d| <= reach, after its solve."""
    rows, size = matrix.shape
    qp = ScreenedQP(size, rows, 1)
    program = affine.AffineQP(qp=qp, slopes=matrix, hessian=hessian, present=-limit, is_definite=True)
    qp.members = 1
    qp.penalties = np.full(rows, np.inf) if penalties is None else penalties
    qp.tolerances = np.zeros(rows)
    qp.softness = np.ones(rows)
    qp.worst = bound(affine.fill_worst, program)
    qp.gather = bound(affine.gather, program)
    box = np.stack([-reach, reach, np.ones(size) if unit is None else unit])
    return affine.step(program, gradient, box, np.ones(rows), np.ones(1)), qp, qp.d[:size]


def random_program(seed):
    """Its sizes lie on both sides of whole vectors, and some of its rows are copies or sums of others."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 2, 7, 8, 9, 16, 17, 33, 40]))
    root = rng.normal(size=(size, size))
    matrix = rng.normal(size=(rng.integers(3, 3 * size + 4), size))
    inside = rng.uniform(-0.5, 0.5, size)
    limit = matrix @ inside + rng.uniform(0, 1, len(matrix))
    mixing = rng.integers(0, 2, (3, len(matrix))) * (np.arange(len(matrix)) < 2)
    hessian = root @ root.T + 0.1 * np.eye(size)
    gradient = 10 * rng.normal(size=size)
    reach = rng.choice([0.5, np.inf], size)
    return hessian, gradient, np.vstack([matrix, mixing @ matrix]), np.r_[limit, mixing @ limit], reach


def by_daqp(hessian, gradient, matrix, limit, reach):
    lower = np.r_[-reach, np.full(len(limit), -np.inf)]
    x, _, flag, _ = daqp.solve(hessian, gradient, matrix, np.r_[reach, limit], lower, primal_tol=1e-10)
    assert flag == 1
    return x


@pytest.mark.parametrize("seed", range(40))
def test_it_finds_the_minimiser_of_daqp_in_any_units(seed):
    hessian, gradient, matrix, limit, reach = program = random_program(seed)
    unit = 10 ** np.random.default_rng(seed).uniform(-9, 9, len(gradient))
    in_units = (
        1e12 * hessian / np.outer(unit, unit),
        1e12 * gradient / unit,
        matrix / unit,
        limit,
        reach * unit,
    )
    outcome, qp, d = solved(*in_units, unit=unit)
    assert (outcome, qp.remaining) == (PROPOSED, 0)
    assert d / unit == pytest.approx(by_daqp(*program), abs=1e-7)
    # The multipliers balance the gradient, but at an active bound.
    slope = (
        hessian @ (d / unit)
        + gradient
        + qp.multipliers[: qp.actives] @ matrix[qp.active_keys[: qp.actives]] / 1e12
    )
    assert slope[np.abs(d) < reach * unit] == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("seed", range(10))
def test_a_nearly_linear_cost_meets_equations_to_the_last_digits(seed):
    """Each equation is two rows, between which round-off could leave no room."""
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(4, 12))
    limit = matrix @ rng.uniform(-0.5, 0.5, 12) + 2e-12
    rows = (np.vstack([matrix, -matrix]), np.r_[limit, 4e-12 - limit])
    _, qp, d = solved(1e-9 * np.eye(12), rng.normal(size=12), *rows, np.ones(12))
    assert qp.remaining == 0
    assert matrix @ d == pytest.approx(limit, abs=1e-10)
    assert np.count_nonzero(np.abs(d) == 1) == 12 - 4


@pytest.mark.parametrize("seed", range(10))
def test_soft_rows_at_a_high_price_are_met_and_at_a_low_one_are_not(seed):
    hessian, gradient, matrix, limit, reach = program = random_program(seed)
    _, _, dear = solved(*program, penalties=np.full(len(limit), 1e4))
    _, _, cheap = solved(*program, penalties=np.full(len(limit), 1e-9))
    assert dear == pytest.approx(by_daqp(*program), abs=1e-6)
    assert cheap == pytest.approx(by_daqp(hessian, gradient, matrix, limit + 1e6, reach), abs=1e-5)


def test_rows_in_conflict_share_the_least_violation():
    matrix = np.array([[1.0, 0], [-1, 0], [0, 1]])
    outcome, qp, d = solved(np.eye(2), np.ones(2), matrix, np.array([1.0, -2, 5]), np.full(2, np.inf))
    assert outcome == PROPOSED
    assert (qp.remaining, d[0]) == pytest.approx((0.5, 1.5))
    assert sorted(qp.active_keys[: qp.actives]) == [0, 1]


def test_a_saddle_is_refused():
    assert solved(np.diag([1.0, -1]), np.ones(2), np.eye(2), np.ones(2), np.ones(2))[0] == NOT_CONVEX
