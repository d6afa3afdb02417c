import importlib

import pytest

import drmpc as dr


@pytest.mark.parametrize(
    "name", ["reactor", "masses", "building", "cart_pole", "vehicle", "motor", "unicycle"]
)
def test_each_design_runs_without_a_failed_solve(name):
    design = importlib.import_module(f"controllers.{name}")
    study = dr.simulate(
        design.controllers, design.uncertainty, x0=design.x0, steps=2, episodes=1, progress=False
    )
    assert [study[controller].failed.sum() for controller in design.controllers] == [0, 0, 0]


def test_the_heat_pump_runs_on_its_thermometer_and_tightening_keeps_the_room_warmer():
    design = importlib.import_module("controllers.heat_pump")
    study = dr.simulate(
        design.controllers, design.uncertainty, x0=design.x0, steps=24, estimator=design.estimator, episodes=1
    )
    assert set(study["tightened"].inputs.ravel()) == {0, 1}
    assert not study["tightened"].violations.any()
    assert study["tightened"].states[0, 12:, 0].min() > study["nominal"].states[0, 12:, 0].min()
