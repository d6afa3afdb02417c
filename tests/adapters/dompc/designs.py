"""Small do-mpc designs of our own, one option for each trap."""

import itertools
import warnings

import casadi as ca
import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import do_mpc

X0 = np.array([78.0, 1.0])
DT = 0.1


def oven_model(symbols="SX", kind="continuous"):
    """An oven that wants to be hotter than its limit of 80."""
    model = do_mpc.model.Model(kind, symbols)
    temperature = model.set_variable("_x", "T")
    heat = model.set_variable("_x", "heat")
    power = model.set_variable("_u", "power")
    gain = model.set_variable("_p", "gain")
    model.set_variable("_tvp", "target")
    rates = {"T": 10 * gain * heat + 2 * power - 0.002 * temperature**2, "heat": 5 * (power - heat)}
    for name, state in (("T", temperature), ("heat", heat)):
        rhs = rates[name] if kind == "continuous" else state + DT * rates[name]
        model.set_rhs(name, rhs, process_noise=name == "heat")
    model.set_expression("excess", temperature - 20)
    model.setup()
    return model


def start(model, **settings):
    mpc = do_mpc.controller.MPC(model)
    mpc.set_param(**{"n_horizon": 6, "t_step": DT} | settings)
    mpc.settings.supress_ipopt_output()
    return mpc


def oven(edit=None, *, symbols="SX", kind="continuous", limit=80.0, finish=None, **settings):
    """`edit(mpc)` runs before set-up, and `finish(mpc)` between `prepare_nlp` and `create_nlp`."""
    model = oven_model(symbols, kind)
    mpc = start(model, **settings)
    error = (model.x["T"] - model.tvp["target"]) ** 2
    mpc.set_objective(lterm=error, mterm=error)
    mpc.set_rterm(power=3.0)
    mpc.scaling["_x", "T"], mpc.scaling["_u", "power"] = 100, 2
    mpc.bounds["lower", "_u", "power"], mpc.bounds["upper", "_u", "power"] = -6, 6
    mpc.bounds["upper", "_x", "T"] = limit
    mpc.set_uncertainty_values(gain=np.array([1.0, 1.1, 0.9]))
    template = mpc.get_tvp_template()

    def target(now):
        for ahead in range(mpc.settings.n_horizon + 1):
            template["_tvp", ahead, "target"] = 82 + 0.1 * (now + ahead * DT)
        return template

    mpc.set_tvp_fun(target)
    if edit:
        edit(mpc)
    mpc.prepare_nlp()
    if finish:
        finish(mpc)
    mpc.create_nlp()
    mpc.x0 = X0
    mpc.set_initial_guess()
    return mpc


def hot(**options):
    """An edit that adds the limit of 80 as an nl_cons."""
    return lambda mpc: mpc.set_nl_cons("hot", mpc.model.aux["excess"], ub=60, **options)


def drain(kind="continuous", symbols="SX", *, lowest_flow=0.0):
    """Two tanks as a DAE: the square of the outflow is the level."""
    model = do_mpc.model.Model(kind, symbols)
    level = model.set_variable("_x", "level", (2, 1))
    flow = model.set_variable("_z", "flow", (2, 1))
    rate = ca.vertcat(model.set_variable("_u", "pump"), flow[0]) - flow
    model.set_rhs("level", rate if kind == "continuous" else level + DT * rate)
    model.set_alg("outflow", flow**2 - level)
    model.setup()
    mpc = start(model)
    cost = (model.x["level", 1] - 3) ** 2
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(pump=0.01)
    mpc.bounds["lower", "_z", "flow"], mpc.bounds["upper", "_z", "flow"] = lowest_flow, [1.1, np.inf]
    mpc.bounds["upper", "_x", "level"] = [np.inf, 4]
    mpc.setup()
    return mpc


def simulator(model, x0, gain=1.0):
    plant = do_mpc.simulator.Simulator(model)
    plant.set_param(t_step=DT)
    if model.n_z and model.model_type == "continuous":
        plant.set_param(integration_tool="idas")
    p = model.p(gain)
    tvp = plant.get_tvp_template()
    plant.set_p_fun(lambda now: p)
    plant.set_tvp_fun(lambda now: tvp)
    plant.setup()
    plant.x0 = np.array(x0, dtype=float)
    plant.z0 = np.ones(model.n_z)
    plant.set_initial_guess()
    return plant


def linear_design(integer=False, edit=None):
    if integer:
        model = do_mpc.model.Model("discrete")
        x = model.set_variable("_x", "x")
        model.set_rhs("x", 0.9 * x + model.set_variable("_u", "u", input_type_integer=True))
        model.setup()
    else:
        model = do_mpc.model.LinearModel("discrete")
        model.set_variable("_x", "x"), model.set_variable("_u", "u")
        model.setup(np.array([[0.9]]), np.array([[1.0]]))
    mpc = start(model, n_horizon=3)
    mpc.set_objective(lterm=(model.x["x"] - 2.4) ** 2, mterm=(model.x["x"] - 2.4) ** 2)
    if integer:
        mpc.settings.nlpsol_opts.clear()
    mpc.set_rterm(u=0.0)
    mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = 0, 3
    if edit:
        edit(mpc)
    mpc.setup()
    return mpc


def by_hand(mpc):
    mpc.nlp_cons.append(mpc.opt_x["_u", 0, 0])
    mpc.nlp_cons_lb.append(np.array([-np.inf]))
    mpc.nlp_cons_ub.append(np.array([0.5]))


def drifting(source):
    """An edit that installs a p_fun with a memory."""

    def edit(mpc):
        template = mpc.get_p_template(1)
        calls = []
        generator = (1 + 0.01 * k for k in itertools.count(1))

        def counting(now):
            calls.append(now)
            return fill(1 + 0.01 * len(calls))

        def fill(value):
            template["_p", 0, "gain"] = value
            return template

        functions = {
            "list": counting,
            "generator": lambda now: fill(next(generator)),
            "random": lambda now: fill(1 + 0.1 * np.random.rand()),  # noqa: NPY002
        }
        mpc.set_p_fun(functions[source])

    return edit
