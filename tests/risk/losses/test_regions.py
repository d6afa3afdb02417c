"""Regions keep their own data, and their exits agree with a literal projection."""

import cvxpy as cp
import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.losses.samples import read_samples


def test_a_region_does_not_follow_the_array_that_it_was_built_from():
    matrix = np.eye(2)
    regions = [dr.Polytope(matrix, [1.0, 1.0]), dr.Ellipsoid([0.0, 0.0], matrix)]
    matrix *= 100
    assert [region.margin(np.array([[1.0, 0.0]]))[0] for region in regions] == [0, 0]
    assert regions[1].shape[0, 0] == 1


def test_regions_cannot_be_edited():
    ellipsoid = dr.Ellipsoid([0.0], [[1.0]])
    for array in (ellipsoid.shape, ellipsoid.center, dr.Polytope([[1.0]], [0.0]).b, dr.Box(0, 1).upper):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2.0
    with pytest.raises(AttributeError, match="cannot be changed"):
        ellipsoid.shape = np.eye(1)


def test_the_way_out_of_a_half_space_slides_along_the_walls_of_the_support():
    normal = np.array([1.0, -2.0, 0.5])
    support = dr.Box([-1, -1, -np.inf], [0.6, np.inf, np.inf])
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (4, 3))
    region = dr.Polytope([normal], [4.0])
    distances, exits = region.exits(points, support)
    y = cp.Variable(3)
    for point, distance in zip(points, distances, strict=True):
        nearest = cp.Problem(cp.Minimize(cp.norm(y - point)), [normal @ y >= 4, y[:2] >= -1, y[0] <= 0.6])
        assert distance == pytest.approx(nearest.solve(), abs=1e-6)
    assert (region.margin(exits) > 0).all()
    assert support.contains(exits).all()


def test_the_way_out_of_an_ellipse_is_its_nearest_boundary_point():
    angles = np.linspace(0, 2 * np.pi, 20_001)
    boundary = np.column_stack([3 * np.cos(angles), np.sin(angles)])
    points = np.array([[0.0, 0.0], [1.0, 0.0], [2.9, 0.0], [-1.0, 0.5]])
    region = dr.Ellipsoid([0.0, 0.0], np.diag([9.0, 1.0]))
    distances, exits = region.exits(points, dr.Box())
    assert distances == pytest.approx(
        np.linalg.norm(points[:, None] - boundary, axis=2).min(axis=1), abs=1e-6
    )
    assert (region.margin(exits) > 0).all()


def test_weights_whose_sum_overflows_keep_their_shares():
    assert read_samples([0.0, 1.0], [1.5e308, 0.5e308]).weights == pytest.approx([0.75, 0.25])
