"""Builds each controller's loop, and checks that it fits the conditions of the study."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from drmpc._shared.checks import known_names
from drmpc.adapters.dompc.estimators import DoMpcEstimator
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.wrapping import unwrapped
from drmpc.control import BaseController, Controller, as_controller
from drmpc.control.controller import HOW_TO_WRAP
from drmpc.estimation.ekf import Estimator, ExtendedKalmanFilter
from drmpc.estimation.sensor import Sensor
from drmpc.estimation.state_error import PilotErrors
from drmpc.modeling import Model
from drmpc.modeling.drawn_names import check_not_drawn
from drmpc.studies.comparability import check_no_memory, check_one_plant
from drmpc.studies.conditions import Conditions
from drmpc.studies.episode_draws import EpisodeSampler
from drmpc.studies.forecasts import Forecast
from drmpc.studies.handover import told_forecasts
from drmpc.studies.loop import Loop
from drmpc.studies.observer import Observer, Sensing
from drmpc.studies.plant import Plant

MAX_VALUES = 500_000_000
PILOT_EPISODES = 50
_PILOT_SEED = 2**64  # Added to the study's seed, which takes it past any seed that a user would pick.


def named_controllers(controllers: Mapping[str, Controller] | Controller) -> dict[str, Controller]:
    """One controller, or a mapping of them, as a dict of the user's own objects."""
    if isinstance(controllers, Controller):
        return {"controller": controllers}
    if not isinstance(controllers, Mapping):
        found = type(controllers).__name__
        raise TypeError(f"controllers must map names to controllers, got {found}. {HOW_TO_WRAP}")
    if not controllers:
        raise ValueError("controllers is empty; give at least one, as in {'mpc': mpc}")
    for name in controllers:
        if not isinstance(name, str) or not name:
            raise TypeError(f"controllers: a name must be a non-empty string, got {name!r}")
    return dict(controllers)


def read_controllers(controllers: Mapping[str, Controller] | Controller) -> dict[str, BaseController]:
    """One controller, or a mapping of them, checked and by name."""
    named = named_controllers(controllers)
    return {name: as_controller(f"controllers[{name!r}]", controller) for name, controller in named.items()}


def assemble(controllers: Mapping[str, BaseController], conditions: Conditions) -> dict[str, Loop]:
    """The loop of each controller."""
    plants = {
        name: Plant(controller.problem, conditions.problem, conditions.plant)
        for name, controller in controllers.items()
    }
    _check_size(plants.values(), conditions.steps * conditions.episodes)
    loops = {name: _loop(controller, plants[name], conditions) for name, controller in controllers.items()}
    if callable(conditions.plant):
        check_no_memory(next(iter(loops.values())))
    if conditions.plant is None and conditions.problem is None:
        check_one_plant(loops)
    return {name: _with_pilot(loop, conditions) for name, loop in loops.items()}


def _loop(controller: BaseController, plant: Plant, conditions: Conditions) -> Loop:
    measured = conditions.measured
    sensor = None if measured is None else Sensor(plant.model, measured)
    if sensor is not None and conditions.estimator is None:
        _check_all_measured(controller, sensor)
    sampler = EpisodeSampler(plant.model, sensor, conditions)
    own_profiles = set(plant.problem.profiles) - controller.problem.imported_profiles
    check_not_drawn("the problem's known profiles", own_profiles, sampler.uncertainty)
    estimator = _matched(conditions.estimator, controller.problem.model)
    check_not_drawn("forecasts", conditions.forecasts, sampler.uncertainty)
    _check_forecasts(conditions.forecasts, [plant.model, controller.problem.model])
    forecasts = told_forecasts(controller, conditions.forecasts)
    return Loop(controller, plant, sampler, Sensing(sensor, estimator), conditions.on_failure, forecasts)


def _check_forecasts(forecasts: Mapping[str, Forecast], models: Collection[Model]) -> None:
    widths = [pair for model in models for pair in model.parameters.widths().items()]
    known_names("forecasts takes the model's parameters", forecasts, dict(widths))
    for name, width in widths:
        if name in forecasts and forecasts[name].values.shape[2] != width:
            size = forecasts[name].values.shape[2]
            raise ValueError(f"{name!r} has {width} entries in the model, but its forecast has {size}")


def _matched(estimator: Estimator | None, model: Model) -> Estimator | None:
    """The estimator as a controller with this model needs it. Of a user's own, no model is known."""
    if isinstance(estimator, DoMpcEstimator):
        return estimator.for_model(model)
    if isinstance(estimator, ExtendedKalmanFilter):
        _check_same_form(estimator.model, model)
    return estimator


def _check_same_form(filtered: Model, model: Model) -> None:
    for kind, own, wanted in (
        ("states", filtered.states.labels, model.states.labels),
        ("inputs", filtered.inputs.labels, model.inputs.labels),
    ):
        if own != wanted and set(own) == set(wanted):
            raise ValueError(
                f"the filter's {kind} are {list(own)}, but the controller's {list(wanted)}. "
                "Give both models the same order"
            )
    if "discrete" not in (filtered.method, model.method) and not np.isclose(filtered.dt, model.dt, atol=0):
        raise ValueError(f"the filter's dt is {filtered.dt:g}, but the controller's is {model.dt:g}")


def _check_size(plants: Collection[Plant], steps: int) -> None:
    width = sum(_values_per_step(plant) for plant in plants)
    if steps * width > MAX_VALUES:
        raise ValueError(
            f"episodes × steps is limited to {MAX_VALUES // width:,} for these controllers, got {steps:,}. "
            "Split the study and give each part its own seed"
        )


def _values_per_step(plant: Plant) -> int:
    """The state and its estimate, the input, each row's margin, risk and back-off, the cost and the time."""
    return 2 * plant.model.nx + plant.model.nu + 3 * len(plant.problem.rows) + 2


def _check_all_measured(controller: BaseController, sensor: Sensor) -> None:
    if missing := [name for name in controller.problem.model.states if name not in sensor.layout]:
        raise ValueError(
            f"measure leaves out the states {missing}. Add them (0 is no noise), or pass an estimator"
        )


def _with_pilot(loop: Loop, conditions: Conditions) -> Loop:
    """Measure the estimate's error in trial episodes, if a certificate needs it and no covariance is given.

    The trials run on the controller's own uncertainty, so that it learns nothing of the true shift.
    """
    controller = unwrapped(loop.controller)
    if loop.sensing.sensor is None or not isinstance(controller, CertifiedMPC) or _states_covariance(loop):
        return loop
    repeated = np.arange(PILOT_EPISODES) % conditions.episodes
    forecasts = {name: Forecast(one.values[repeated]) for name, one in conditions.forecasts.items()}
    trials = replace(
        conditions,
        uncertainty=controller.uncertainty,
        rows={},
        move=None,
        x0=loop.sampler.starts[:, repeated].T,
        forecasts=forecasts,
        episodes=PILOT_EPISODES,
        seed=conditions.seed + _PILOT_SEED,
    )
    sampler = EpisodeSampler(loop.plant.model, loop.sensing.sensor, trials)
    uncertified = as_controller("controller", controller.controller)
    told = told_forecasts(controller, forecasts)
    trial = replace(loop, controller=uncertified, sampler=sampler, forecasts=told, is_pilot=True)
    records, _ = trial.run(range(PILOT_EPISODES))
    assert records.estimates is not None
    pilot = PilotErrors(records.states[:, :-1, loop.plant.seen] - records.estimates)
    pilot_data = (sampler.rows_met(),) if controller.tighten else ()
    return replace(loop, sensing=replace(loop.sensing, pilot=pilot), pilot_data=pilot_data)


def _states_covariance(loop: Loop) -> bool:
    """Whether the estimator gives a covariance, as seen at the first step."""
    problem = loop.plant.problem
    drawn = loop.sampler.take(range(1))
    u = problem.initial_input[:, None]
    acting = problem.initial_acting[:, None]
    p = loop.sampler.first_parameters(problem)
    _, errors = Observer(loop.sensing, loop.plant, drawn).look(0, drawn.x0, u, acting, p, np.arange(1))
    return bool(errors)
