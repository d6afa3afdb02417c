"""Checks the arguments of a study and builds each controller's loop."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Controller
from drmpc.estimation.sensor import Sensor
from drmpc.estimation.state_error import PilotErrors
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.studies.actors import FAILURE_RULES, FailureRule
from drmpc.studies.episode_draws import EpisodeSampler
from drmpc.studies.loop import Loop, Observer
from drmpc.studies.plant import Plant

MAX_VALUES = 500_000_000
PILOT_EPISODES = 50
_WRAP = "Wrap a function with drmpc.from_policy, and a do-mpc design with drmpc.from_do_mpc"
_SAME = 1e-2  # Two discretisations of one plant may differ by this share of a step.


def named_controllers(controllers: Any) -> dict[str, Controller]:
    """One controller, or a mapping of them, as a dict."""
    if isinstance(controllers, Controller):
        return {"controller": controllers}
    if not isinstance(controllers, Mapping):
        raise TypeError(
            f"controllers must map names to controllers, got {type(controllers).__name__}. {_WRAP}"
        )
    if not controllers:
        raise ValueError("controllers is empty; give at least one, as in {'mpc': mpc}")
    for name, controller in controllers.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"controllers: a name must be a non-empty string, got {name!r}")
        if not isinstance(controller, Controller):
            raise TypeError(
                f"controllers[{name!r}] must have .problem and .plan, got {type(controller).__name__}. {_WRAP}"
            )
    return dict(controllers)


def assemble(
    controllers: dict[str, Controller],
    uncertainty: Any,
    *,
    x0: Any,
    plant: Any,
    problem: Any,
    measure: Any,
    estimator: Any,
    on_failure: FailureRule,
    **sizes: int,
) -> dict[str, Loop]:
    """The loop of each controller. `sizes` are the steps, episodes and seed."""
    if not isinstance(uncertainty, Uncertainty | None):
        raise TypeError(f"uncertainty must be a drmpc.Uncertainty or None, got {type(uncertainty).__name__}")
    if not isinstance(problem, ControlProblem | None):
        raise TypeError(f"problem must be a drmpc.ControlProblem, got {type(problem).__name__}")
    if not callable(on_failure) and on_failure not in FAILURE_RULES:
        raise ValueError(
            f"on_failure must be a function or a rule: {unknown_name(on_failure, FAILURE_RULES)}"
        )
    if estimator is not None and not callable(getattr(estimator, "start", None)):
        raise TypeError(f"estimator must have a method start(x0), got {type(estimator).__name__}")
    measure = getattr(estimator, "measure", None) if measure is None else measure
    if estimator is not None and measure is None:
        raise ValueError("an estimator needs measurements: pass measure={name: noise}")
    plants = {name: Plant(controller.problem, problem, plant) for name, controller in controllers.items()}
    _check_size(plants, sizes["steps"] * sizes["episodes"])
    loops = {}
    for name, controller in controllers.items():
        model = plants[name].model
        sensor = None if measure is None else Sensor(model, measure)
        if sensor is not None and estimator is None:
            _check_all_measured(controller, sensor)
        sampler = EpisodeSampler(model, uncertainty or Uncertainty(), sensor, x0, **sizes)
        _check_drawn(plants[name].problem, sampler.uncertainty, controller.problem.imported_profiles)
        loops[name] = Loop(controller, plants[name], sampler, estimator, on_failure)
    if callable(plant):
        _check_no_memory(next(iter(loops.values())))
    if plant is None and problem is None:
        _check_one_plant(loops)
    return {name: _with_pilot(loop) for name, loop in loops.items()}


def _check_size(plants: dict[str, Plant], steps: int) -> None:
    width = sum(2 * p.model.nx + p.model.nu + 3 * len(p.problem.rows) + 2 for p in plants.values())
    if steps * width > MAX_VALUES:
        raise ValueError(
            f"episodes × steps is limited to {MAX_VALUES // width:,} for these controllers, got {steps:,}. "
            "Split the study and give each part its own seed"
        )


def _check_all_measured(controller: Controller, sensor: Sensor) -> None:
    if missing := [name for name in controller.problem.model.states if name not in sensor.layout]:
        raise ValueError(
            f"measure leaves out the states {missing}. Add them (0 is no noise), or pass an estimator"
        )


def _check_drawn(problem: ControlProblem, uncertainty: Uncertainty, allowed: frozenset[str]) -> None:
    if both := sorted({*uncertainty.constant, *uncertainty.per_step} & (set(problem.profiles) - allowed)):
        raise ValueError(
            f"the uncertainty draws {both}, which would replace the problem's known profile. Use two "
            "parameters, a forecast and its error, and add them in the model"
        )


def _probe(loop: Loop) -> tuple[Array, Array, Array]:
    """A few points (x, u, p) around the first step, at which to compare plants and costs."""
    problem, sampler = loop.plant.problem, loop.sampler
    drawn, rng = sampler.take(range(1)), np.random.default_rng(0)
    p = sampler.parameters(drawn, problem.parameters_at(0, sampler.steps))[:, 0, 0]
    x = drawn.x0 + 0.05 * rng.uniform(size=(len(drawn.x0), 4)) * np.where(drawn.x0, drawn.x0, 1.0)
    u = problem.initial_input[:, None]
    return x, u + 0.05 * rng.uniform(size=(len(u), 4)) * np.where(u, u, 1.0), p


def _check_no_memory(loop: Loop) -> None:
    """Episodes take turns in calling the function, so a state or a generator of its own would mix them up."""
    x, u, p = loop.sampler.starts[:, :1], loop.plant.problem.initial_input[:, None], _probe(loop)[2][:, None]
    first, again = (loop.plant.step(x, u, p, None) for _ in range(2))
    if not np.allclose(first, again, rtol=1e-12, atol=0, equal_nan=True):
        raise ValueError(
            f"plant gave {first[:, 0]} and then {again[:, 0]} for the same arguments. Keep its memory in the "
            "state, and take its noise from the third argument, the drawn parameters"
        )


def _check_one_plant(loops: dict[str, Loop]) -> None:
    """Each controller runs on its own model, which is fair only if those models agree."""
    (first, reference), *others = loops.items()
    x, u, p = _probe(reference)
    for name, loop in others:
        model = loop.plant.model
        if model is reference.plant.model:
            continue
        if (model.nx, model.nu) == (len(x), len(u)):
            own, expected = model.step(x, u, _probe(loop)[2]), reference.plant.model.step(x, u, p)
            allowed = _SAME * np.abs(expected - x).max(axis=1, keepdims=True) + 1e-9 * np.abs(x)
            if not (np.abs(own - expected) > allowed).any():
                continue
        raise ValueError(
            f"the controllers {first!r} and {name!r} have different models. Say which is true with plant="
        )


def cost_classes(loops: dict[str, Loop]) -> dict[str, int]:
    """A number for each controller. Costs can be compared where the numbers are equal."""
    x, u, _ = _probe(next(iter(loops.values())))
    costs = [loop.plant.problem.stage_cost(x, u, _probe(loop)[2]) for loop in loops.values()]
    same = [[np.allclose(a, b, rtol=1e-9, atol=0, equal_nan=True) for b in costs] for a in costs]
    return {name: row.index(True) for name, row in zip(loops, same, strict=True)}


def _with_pilot(loop: Loop) -> Loop:
    """Measure the estimate's error in trial episodes, if a certificate needs it and no covariance is given.

    The trials run on the controller's own uncertainty, so that it learns nothing of the true shift.
    """
    controller: Any = loop.controller
    real = loop.sampler
    if real.sensor is None or not isinstance(controller, CertifiedMPC):
        return loop
    drawn, u = real.take(range(1)), loop.plant.problem.initial_input[:, None]
    p = real.parameters(drawn, loop.plant.problem.parameters_at(0, real.steps))[:, 0]
    if Observer(loop, drawn).look(0, drawn.x0, u, p, np.arange(1))[1]:
        return loop
    starts = real.starts[:, np.arange(PILOT_EPISODES) % real.episodes].T
    sizes = {"steps": real.steps, "episodes": PILOT_EPISODES, "seed": real.seed + 2**64}
    trial = replace(
        loop, sampler=EpisodeSampler(real.model, controller.uncertainty, real.sensor, starts, **sizes)
    )
    records = replace(trial, controller=getattr(controller, "controller", controller)).run(
        range(PILOT_EPISODES)
    )
    return replace(loop, pilot=PilotErrors(records["states"][:, :-1, loop.plant.seen] - records["estimates"]))
