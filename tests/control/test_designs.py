import importlib

import pytest

import drmpc as dr


@pytest.mark.parametrize("name", ["reactor", "masses", "building", "cart_pole", "vehicle", "motor"])
def test_each_design_runs_without_a_failed_solve(name):
    design = importlib.import_module(f"controllers.{name}")
    study = dr.simulate(
        design.controllers, design.uncertainty, x0=design.x0, steps=2, episodes=1, progress=False
    )
    assert [study[controller].failed.sum() for controller in design.controllers] == [0, 0, 0]
