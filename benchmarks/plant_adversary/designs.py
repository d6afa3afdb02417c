"""Builds a case's controller, as a user of drmpc would."""

import warnings

import numpy as np

import drmpc as dr
from benchmarks.plant_adversary.claims import CONFIDENCE, applied_plan
from benchmarks.plant_adversary.sources import MATRICES

INPUT_WEIGHT = 1e-3
TUBE_STEPS = 6
BLOCKS = ([1, 2], [2, 1], [3])


def forecast_name(case):
    return "w" if "drawn name" in case.labels["forecast"] else "load"


def make_model(plant):
    def equations(v):
        x = [v[name] for name in plant.states]
        d = v.w + v.c + v.load
        if plant.residual:
            return {"x": plant.equations(x, v.u, d, v.flow)[0], "flow": plant.residual(x, v.flow)}
        return dict(zip(plant.states, plant.equations(x, v.u, d), strict=True))

    names = {"states": plant.states, "inputs": ["u"], "parameters": {"w": 0.0, "c": 0.0, "load": 0.0}}
    if plant.residual:
        names["algebraic"] = {"flow": 0.5}
    if plant.dt:
        return dr.Model.continuous(equations, dt=plant.dt, **names, **plant.options)
    return dr.Model.discrete(equations, **names, **plant.options)


def tracking_cost(plant, x):
    return ((x - plant.target) / plant.limit) ** 2


def make_problem(case):
    plant = case.plant
    options = {}
    if case.cap is not None:
        options["constraints"] = {"cap": lambda v: v.u + v.x / plant.limit / 2 <= case.cap}
    if case.labels["forecast"].startswith("profile"):
        options["profiles"] = {forecast_name(case): case.forecast}
    if case.labels["moves"] == "blocks":
        options["blocks"] = BLOCKS[case.seed % len(BLOCKS)]
    return dr.ControlProblem(
        make_model(plant),
        case.horizon,
        stage_cost=lambda v: tracking_cost(plant, v.x) + INPUT_WEIGHT * v.u**2,
        terminal_cost=lambda v: tracking_cost(plant, v.x),
        state_bounds={"x": (None, plant.limit)},
        input_bounds={"u": plant.input_bounds},
        **options,
    )


def make_do_mpc(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It lists the extras that are not installed.
        import do_mpc

    plant = case.plant
    model = do_mpc.model.Model("continuous" if plant.dt else "discrete")
    x = [model.set_variable("_x", name) for name in plant.states]
    u = model.set_variable("_u", "u")
    values = np.array([0, -plant.noise, plant.noise])
    if case.source.kind in MATRICES:
        d = model.set_variable("_p", "M", shape=(2, 2))[0, 1]
        branches = {"M": [np.array([[0, value], [0, 0]]) for value in values]}
    else:
        d = model.set_variable("_p", "w")
        branches = {"w": values}
    for name, equation in zip(plant.states, plant.equations(x, u, d), strict=True):
        model.set_rhs(name, equation)
    model.setup()

    mpc = do_mpc.controller.MPC(model)
    n_robust = int(case.labels["policy"] == "do-mpc tree")
    mpc.set_param(n_horizon=case.horizon, t_step=plant.dt or 1.0, n_robust=n_robust, use_terminal_bounds=True)
    mpc.settings.supress_ipopt_output()
    cost = tracking_cost(plant, model.x["x"])
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(u=INPUT_WEIGHT)
    mpc.bounds["upper", "_x", "x"] = plant.limit
    mpc.bounds["lower", "_u", "u"] = plant.input_bounds[0]
    mpc.bounds["upper", "_u", "u"] = plant.input_bounds[1]
    template = mpc.get_p_template(len(values) if n_robust else 1)
    for name, branch in branches.items():
        for index in range(len(values) if n_robust else 1):
            template["_p", index, name] = branch[index]
    mpc.set_p_fun(lambda _: template)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # It calls NumPy on CasADi's values.
        mpc.setup()
    return dr.from_do_mpc(mpc)


def proportional(plant):
    """A law for states (nx, sample), which holds x a little under its limit."""
    gain = 0.8 if plant.reach == 1 else 0.3

    def law(x):
        return plant.steady_input + gain * (1 - 2 * plant.noise - x[:1] / plant.limit)

    return law


class PassThrough:
    def __init__(self, controller):
        self.problem = controller.problem
        self.controller = controller

    def plan(self, x, *, previous=None, parameters=None, backoff=None):
        return self.controller.plan(x, previous=previous, parameters=parameters, backoff=backoff)


class InputsOnly(PassThrough):
    """Makes a plan of its own from the other's inputs, and so drops all that the other knows of them."""

    def plan(self, x, *, previous=None, parameters=None, backoff=None):
        inner = self.controller.plan(x, parameters=parameters, backoff=backoff)
        given = {"previous": previous, "parameters": parameters, "backoff": backoff}
        if not inner.solved:
            return dr.Plan.create(self.problem, x, None, inner.status, **given)
        return dr.Plan.create(self.problem, x, inner.inputs, **given)


def make_policy(case, uncertainty):
    policy = case.labels["policy"]
    if policy.startswith("do-mpc"):
        return make_do_mpc(case)
    problem = make_problem(case)
    if policy == "nominal":
        return dr.ScenarioMPC(problem)
    if policy == "from_policy":
        return dr.from_policy(proportional(case.plant), problem, batched=True)
    scenarios = 80 if case.source.kind == "few records" else 3 + case.seed % 10
    options = {"policy": "feedback", "gain": "riccati"} if policy == "riccati" else {"policy": policy}
    return dr.ScenarioMPC(problem, uncertainty, scenarios=scenarios, seed=case.seed, **options)


def make_uncertainty(case):
    if case.source.kind in MATRICES:
        return case.source.matrix_uncertainty()
    return case.source.uncertainty(np.random.default_rng([case.seed, 1]))


def make_controller(case, uncertainty):
    labels = case.labels
    asked = case.allowed | {"ambiguity": case.ball.build(), "confidence": CONFIDENCE, "seed": case.seed}
    if labels["samples"] == "given":
        asked["samples"] = case.samples
    if labels["policy"] == "tube":
        return dr.TubeMPC(make_problem(case), uncertainty, steps=TUBE_STEPS, **asked)
    controller = make_policy(case, uncertainty)
    tighten = labels["tighten"] == "yes" and labels["policy"] != "from_policy"
    if labels["wrapper"] == "pass-through":
        controller = PassThrough(controller)
    elif labels["wrapper"] == "inputs only":
        controller = InputsOnly(controller)
    elif labels["wrapper"] == "nested":
        # With the same seed, the outer samples would be the inner ones unless drmpc keeps them apart.
        controller = dr.CertifiedMPC(controller, uncertainty, tighten=tighten, **asked)
    if case.ball.space:
        asked["space"] = case.ball.space
    if labels["scope"] != "default":
        asked["scope"] = labels["scope"]
    if case.time_limit:
        asked["time_limit"] = case.time_limit
    return dr.CertifiedMPC(controller, uncertainty, tighten=tighten, **asked)


def plan_at_clock(case, controller):
    """The plan at the case's clock. The state stays the same until then."""
    plan = None
    for time in range(case.clock + 1):
        parameters = None
        if case.labels["forecast"].startswith("argument"):
            parameters = {forecast_name(case): case.forecast[time:]}
        previous = plan and (applied_plan(plan) or plan)
        plan = controller.plan(case.plant.told(case.plant.x0), previous=previous, parameters=parameters)
    return plan
