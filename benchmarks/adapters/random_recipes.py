"""Random do-mpc designs. Their relaxations are convex, so two solvers of one problem must agree on its optimum."""

import warnings
from typing import NamedTuple

import casadi as ca
import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import do_mpc

# For each feature, its choices with their weights. Plain ones weigh more, so that many designs can be converted.
_CHOICES = {
    "kind": {"discrete": 2, "continuous": 1},
    "symbols": {"SX": 3, "MX": 1},
    "shape": {(1, 1): 2, (2, 1): 2, (2, 2): 1},
    "horizon": {2: 1, 3: 2, 4: 1},
    "algebraic": {"none": 4, "in the cost": 2, "limited": 1},
    "limit": {
        "bound": 3,
        "terminal": 1,
        "hard": 1,
        "soft": 3,
        "soft on inputs": 1,
        "capped soft": 1,
        "inner": 1,
    },
    "tree": {"none": 4, "recourse": 2, "open loop": 1},
    "rate": {"weights": 6, "custom": 2, "by hand": 1},
    "scaled": {False: 1, True: 1},
    "tvp_fun": {
        "preview": 14,
        "table": 4,
        "held": 1,
        "u0": 1,
        "x0": 1,
        "t0": 1,
        "data": 1,
        "memory": 1,
        "plan": 1,
    },
    "p_fun": {"values": 12, "fresh": 2, "varying": 1, "u0": 1, "z0": 1},
    "integer": {"none": 17, "all": 1, "one beside the others": 2},
}
_STEP = 0.1
_BONMIN = {"print_level": 0, "sb": "yes", "bb_log_level": 0}
_LIMIT = 0.6  # The targets lie above it.


class Recipe(NamedTuple):
    seed: int
    kind: str
    symbols: str
    shape: tuple
    horizon: int
    algebraic: str
    limit: str
    tree: str
    rate: str
    scaled: bool
    tvp_fun: str
    p_fun: str
    integer: str


def draw_recipe(seed):
    rng = np.random.default_rng(seed)
    chosen = {}
    for feature, weights in _CHOICES.items():
        shares = np.array(list(weights.values())) / sum(weights.values())
        chosen[feature] = list(weights)[rng.choice(len(weights), p=shares)]
    if chosen["integer"] == "all" and chosen["shape"] == (2, 2):  # Bonmin would take minutes.
        chosen["shape"] = (2, 1)
    return Recipe(seed, **chosen)


def build(recipe):
    """A new MPC, ready for its first step. The same recipe gives the same one."""
    rng = np.random.default_rng([recipe.seed, 1])
    mpc = do_mpc.controller.MPC(_model(recipe, rng))
    mpc.set_param(n_horizon=recipe.horizon, t_step=_STEP, collocation_deg=3, store_full_solution=True)
    mpc.set_param(n_robust=int(recipe.tree != "none"), open_loop=recipe.tree == "open loop")
    mpc.set_param(cons_check_colloc_points=False)
    if recipe.integer == "none":
        mpc.settings.supress_ipopt_output()
    else:
        mpc.settings.nlpsol_opts = {"print_time": False, "bonmin": _BONMIN}
    _set_costs(mpc, recipe, rng)
    _set_limits(mpc, recipe, rng)
    if recipe.scaled:
        mpc.scaling["_x", "x"] = rng.uniform(0.2, 5, recipe.shape)
    if recipe.scaled and recipe.integer != "all":
        mpc.scaling["_u", "u"] = rng.uniform(0.5, 2, recipe.shape)
    mpc.set_tvp_fun(_tvp_fun(mpc, recipe.tvp_fun, rng))
    _set_p(mpc, recipe)
    mpc.prepare_nlp()
    if recipe.rate == "by hand":
        mpc.nlp_obj += ca.sumsqr(mpc.opt_x["_x", 2, 0, -1] - mpc.opt_x["_x", 1, 0, -1])
    mpc.create_nlp()
    mpc.x0 = rng.uniform(0.1, 0.5, mpc.model.n_x)
    mpc.set_initial_guess()
    return mpc


def _model(recipe, rng):
    model = do_mpc.model.Model(recipe.kind, recipe.symbols)
    x = model.set_variable("_x", "x", recipe.shape)
    u = model.set_variable("_u", "u", recipe.shape, input_type_integer=recipe.integer == "all")
    gain = model.set_variable("_p", "gain")
    model.set_variable("_tvp", "target")
    rows = recipe.shape[0]
    rate = ca.DM(rng.uniform(-0.5, 0.5, (rows, rows)) - np.eye(rows)) @ x + 3 * gain * u
    if recipe.integer == "one beside the others":
        rate += 1.5 * model.set_variable("_u", "boost", input_type_integer=True)
    if recipe.algebraic != "none":
        z = model.set_variable("_z", "z")
        model.set_alg("balance", 2 * z - x[0] - rng.choice([0.0, 0.2]) * u[0])
        rate -= 0.3 * z
    model.set_rhs("x", rate if recipe.kind == "continuous" else x + _STEP * rate)
    model.setup()
    return model


def _set_costs(mpc, recipe, rng):
    model = mpc.model
    u = model.u["u"]
    terminal = ca.sumsqr(ca.DM(rng.uniform(0.5, 2, recipe.shape)) * (model.x["x"] - model.tvp["target"]))
    stage = terminal + 0.1 * ca.sumsqr(u)
    if recipe.algebraic == "in the cost":
        stage += 3 * (model.z["z"] - 0.2) ** 2
    if recipe.integer == "one beside the others":
        stage += 0.05 * model.u["boost"]
    mpc.set_objective(lterm=stage, mterm=terminal)
    if recipe.rate == "custom":
        mpc.set_rterm(0.2 * ca.sumsqr(u - mpc.u_prev["u"]))
    else:
        mpc.set_rterm(u=rng.uniform(0.05, 0.5, recipe.shape))


def _set_limits(mpc, recipe, rng):
    x = mpc.model.x["x"]
    u = mpc.model.u["u"]
    mpc.bounds["lower", "_u", "u"] = -2
    most = rng.uniform(0.5, 2, recipe.shape)
    # Bonmin needs whole ones.
    mpc.bounds["upper", "_u", "u"] = np.ceil(most) if recipe.integer == "all" else most
    if recipe.integer == "one beside the others":
        mpc.bounds["lower", "_u", "boost"] = 0
        mpc.bounds["upper", "_u", "boost"] = 1
    soft = {"soft_constraint": True, "penalty_term_cons": rng.uniform(0.1, 1.5)}
    if recipe.algebraic == "limited":
        mpc.bounds["upper", "_z", "z"] = 0.32
    if recipe.limit in ("bound", "terminal"):
        mpc.bounds["upper", "_x", "x"] = _LIMIT + rng.uniform(0, 0.2, recipe.shape)
    if recipe.limit == "terminal":
        mpc.terminal_bounds["upper", "x"] = _LIMIT - 0.1
    if recipe.limit in ("hard", "inner"):
        mpc.set_nl_cons("cap", ca.vec(x + 0.1 * u), ub=_LIMIT)
        mpc.set_param(nl_cons_check_colloc_points=recipe.limit == "inner")
    if recipe.limit == "soft":
        mpc.set_nl_cons("cap", ca.vec(x), ub=_LIMIT, **soft)
    if recipe.limit == "soft on inputs":
        mpc.set_nl_cons("cap", x[0] + mpc.model.p["gain"] * u[0], ub=_LIMIT, **soft)
    if recipe.limit == "capped soft":
        mpc.set_nl_cons("cap", x[0], ub=_LIMIT, maximum_violation=0.1, **soft)


def _tvp_fun(mpc, kind, rng):
    template = mpc.get_tvp_template()
    table = rng.uniform(0.7, 1.3, 20)
    total = 0.0

    def preview(now):
        for ahead in range(mpc.settings.n_horizon + 1):
            template["_tvp", ahead, "target"] = 1 + 0.3 * np.sin(3 * (now + ahead * _STEP))
        return template

    def from_table(now):
        first = round(float(np.ravel(now)[0]) / _STEP)
        template["_tvp", :, "target"] = list(table[first : first + mpc.settings.n_horizon + 1])
        return template

    def integrated(now):
        nonlocal total
        if len(mpc.data["_x"]):
            total += 0.3 * (0.4 - mpc.data["_x", "x"][-1, 0])
        return 0.8 + total

    def held(value):
        def tvp_fun(now):
            template["_tvp", :, "target"] = float(value(now))
            return template

        return tvp_fun

    values = {
        "held": lambda now: 1 - 0.6 * (np.ravel(now)[0] > 2.5 * _STEP),
        "u0": lambda now: 1 - 0.5 * mpc.u0["u"][0],
        "x0": lambda now: mpc.x0["x"][0] + 0.1,
        "t0": lambda now: 1 - 2 * mpc.t0[0],
        "data": lambda now: 1 - 0.3 * mpc.data["_u"].sum() - 0.1 * mpc.data["_tvp"].sum(),
        "memory": integrated,
        "plan": lambda now: (
            0.1 + mpc.data.prediction(("_x", "x"))[0, -1, 0] if mpc.flags["initial_run"] else 1
        ),
    }
    return {"preview": preview, "table": from_table}.get(kind) or held(values[kind])


def _set_p(mpc, recipe):
    gains = np.array([1.0] if recipe.tree == "none" else [1.0, 1.3])
    if recipe.p_fun == "values":
        mpc.set_uncertainty_values(gain=gains)
        return

    def planned_input():
        return float(mpc.opt_x_num["_u", 1, 0][0]) if mpc.flags["setup"] else 0.0

    factor = {
        "fresh": lambda now: 1.0,
        "varying": lambda now: 1 + 0.3 * (np.ravel(now)[0] > 2.5 * _STEP),
        "u0": lambda now: 1 + 0.2 * float(mpc.u0["u"][0]),
        "z0": lambda now: 1 + float(ca.sum1(mpc.z0.cat)) + 0.1 * planned_input(),
    }[recipe.p_fun]

    def p_fun(now):
        template = mpc.get_p_template(len(gains))
        template["_p", :, "gain"] = list(factor(now) * gains)
        return template

    mpc.get_p_template(len(gains))
    mpc.set_p_fun(p_fun)
