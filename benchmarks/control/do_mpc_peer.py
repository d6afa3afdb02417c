"""The do-mpc controller and simulator that are equivalent to one of our designs.

    peer = controller(dr.ScenarioMPC(problem, uncertainty, scenarios=50), x0, tuned=True)
    u = peer.make_step(x)  # then check peer.solver_stats["success"]

The peer gets the same scenarios, costs and limits. do-mpc's tree has only constant parameters, so draws per
step become one parameter for each step, and the error of the initial state becomes a constant offset of the
state. Soft rows are not quite the same: do-mpc holds them at steps 0..H-1 and adds up every scenario's slack.
"""

import warnings

import casadi as ca
import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import do_mpc

QUIET = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": 0}
TUNED = {
    "ipopt.warm_start_init_point": "yes",
    "ipopt.mu_strategy": "adaptive",
    "ipopt.warm_start_bound_push": 1e-6,
    "ipopt.warm_start_mult_bound_push": 1e-6,
}


def _equations(model, peer, x, u, p, offset, substeps):
    """Give `peer` the model's equations on its state, which is the true one minus `offset`. Return z."""
    if peer.model_type == "discrete":
        peer.set_rhs("x", model.step_function(substeps)(x + offset, u, p) - offset)
        return ca.SX(0, 1)
    z = peer.set_variable("_z", "z", (model.algebraic.size, 1)) if model.algebraic.size else ca.SX(0, 1)
    peer.set_rhs("x", model.dynamics.f(x + offset, u, p, z))
    if model.algebraic.size:
        peer.set_alg("g", model.dynamics.g(x + offset, u, p, z))
    return z


def _peer_model(model, substeps):
    peer = do_mpc.model.Model(
        "discrete" if substeps or model.method in ("discrete", "exact") else "continuous"
    )
    return peer, peer.set_variable("_x", "x", (model.nx, 1)), peer.set_variable("_u", "u", (model.nu, 1))


class _Scenarios:
    """Our scenarios as do-mpc's parameters `drawn` and time-varying parameters `timed`."""

    def __init__(self, mpc):
        self.problem = mpc.problem
        self.draws = mpc.draws()
        model = self.problem.model
        draws = self.draws
        self.shifted = np.flatnonzero(draws.initial_state.any(axis=1)).tolist()
        self.profiled = [i for name in self.problem.profiles for i in range(model.np)[model.parameters[name]]]
        parts = [draws.initial_state[self.shifted], draws.constant, draws.per_step.reshape(-1, draws.count)]
        self.table = np.vstack([*parts, np.zeros(draws.count)])

    def timed(self, step):
        """(entry, H + 1): the profiles, and which step's draws apply."""
        horizon = self.problem.horizon
        selector = (
            np.eye(horizon)[:, [*range(horizon), -1]]
            if self.draws.per_step_index
            else np.zeros((1, horizon + 1))
        )
        return np.vstack([self.problem.parameters_at(step)[:, self.profiled].T, selector])

    def unpack(self, drawn, timed, selector=None):
        """The offset of the state and the model's parameters."""
        model = self.problem.model
        draws = self.draws
        first = len(self.shifted)
        offset = ca.SX.zeros(model.nx)
        p = ca.SX(model.nominal)
        entries = ca.vertsplit(drawn)
        for index, value in zip(self.shifted, entries, strict=False):
            offset[index] = value
        for index, value in zip(self.profiled, ca.vertsplit(timed), strict=False):
            p[index] = value
        for index, value in zip(draws.constant_index, entries[first:], strict=False):
            p[index] = value
        if draws.per_step_index:
            by_step = ca.reshape(drawn[first + len(draws.constant) : -1], len(draws.per_step_index), -1)
            p[list(draws.per_step_index)] = by_step @ (
                timed[len(self.profiled) :] if selector is None else selector
            )
        return offset, p


def controller(mpc, x0, *, tuned=False, substeps=None):
    """A ready do-mpc `MPC` for a `ScenarioMPC` with shared inputs or recourse.

    It uses do-mpc's own collocation, or with `substeps` our discretisation. `tuned` warm-starts IPOPT.
    """
    if mpc.policy == "feedback":
        raise ValueError("do-mpc has no feedback policy")
    problem = mpc.problem
    model = mpc.problem.model
    scenarios = _Scenarios(mpc)
    peer_model, x, u = _peer_model(model, substeps)
    drawn = peer_model.set_variable("_p", "drawn", (len(scenarios.table), 1))
    timed = peer_model.set_variable("_tvp", "timed", (len(scenarios.timed(0)), 1))
    offset, p = scenarios.unpack(drawn, timed)
    _equations(model, peer_model, x, u, p, offset, substeps)
    peer_model.setup()
    offset, p = scenarios.unpack(peer_model.p["drawn"], peer_model.tvp["timed"])
    z = peer_model.z["z"] if "z" in peer_model.z.keys() else 0  # noqa: SIM118
    point = (peer_model.x["x"] + offset, peer_model.u["u"], p, z, peer_model.u["u"])

    peer = do_mpc.controller.MPC(peer_model)
    peer.set_param(n_horizon=problem.horizon, t_step=model.dt, n_robust=int(mpc.scenarios > 1))
    peer.set_param(open_loop=mpc.policy == "shared", nlpsol_opts=QUIET | (TUNED if tuned else {}))
    peer.set_objective(lterm=problem.stage_function(*point), mterm=problem.terminal_function(*point))
    x0 = model.states.flatten("x0", x0)
    _set_inputs(peer, problem, x0)
    by_hand = _set_limits(peer, problem, scenarios, point)
    _set_parameters(peer, scenarios)
    peer.prepare_nlp()
    _add_rows(peer, mpc, scenarios, by_hand)
    peer.create_nlp()
    peer.x0 = x0
    peer.u0 = problem.initial_input
    if not isinstance(z, int):
        peer.z0 = model.dynamics.guess
    peer.set_initial_guess()
    return peer


def _set_inputs(peer, problem, x0):
    """Bounds, rate costs, and the scaling of large quantities that do-mpc's manual asks for."""
    model = problem.model
    reach = np.nan_to_num(np.maximum(np.abs(problem.input_lower), np.abs(problem.input_upper)), posinf=1.0)
    scale = np.where(reach > 50, reach, 1.0)
    peer.scaling["_u", "u"], peer.scaling["_x", "x"] = scale, np.where(np.abs(x0) > 50, np.abs(x0), 1.0)
    peer.bounds["lower", "_u", "u"], peer.bounds["upper", "_u", "u"] = (
        problem.input_lower,
        problem.input_upper,
    )
    weights = model.inputs.flatten("rates", problem.arguments["input_rate_costs"], default=np.zeros(model.nu))
    peer.set_rterm(u=weights * scale**2)


def _set_limits(peer, problem, scenarios, point):
    """Plain limits become bounds and soft rows `nl_cons`. Return the other rows."""
    labels = problem.model.states.labels
    by_hand = []
    bounds = {"lower": np.full(len(labels), -np.inf), "upper": np.full(len(labels), np.inf)}
    for row, name in enumerate(problem.rows):
        label, side, value = problem.limits.get(name, (None, None, None))
        if np.isfinite(problem.penalties[row]):
            price = float(problem.penalties[row]) / scenarios.draws.count
            peer.set_nl_cons(f"row{row}", problem.row_function(*point)[row], 0, True, price)
        elif label in labels and labels.index(label) not in scenarios.shifted and problem.enforced[row].all():
            index = labels.index(label)
            bounds[side][index] = (max if side == "lower" else min)(value, bounds[side][index])
        else:
            by_hand.append(row)
    for side, values in bounds.items():
        peer.bounds[side, "_x", "x"] = peer.terminal_bounds[side, "x"] = values
    return by_hand


def _set_parameters(peer, scenarios):
    drawn = peer.get_p_template(scenarios.draws.count)
    timed = peer.get_tvp_template()
    drawn.master = ca.DM(scenarios.table.ravel(order="F"))

    def at_time(now):
        step = round(float(np.ravel(now)[0]) / scenarios.problem.model.dt)
        timed.master = ca.DM(scenarios.timed(step).ravel(order="F"))
        return timed

    peer.set_p_fun(lambda now: drawn)
    peer.set_tvp_fun(at_time)


def _add_rows(peer, mpc, scenarios, rows):
    """`nl_cons` hold at steps 0..H-1, so rows are added to the program itself, where ours hold."""
    problem = mpc.problem
    variables = peer.opt_x_unscaled
    given = peer.opt_p
    if not rows:
        return
    drawn = ca.SX.sym("drawn", len(scenarios.table))
    timed = ca.SX.sym("timed", len(scenarios.timed(0)))
    selector, (x, u, _, z), before = (
        ca.SX.sym("selector", problem.horizon),
        problem.model.symbols(),
        problem.model.symbols()[1],
    )
    offset, p = scenarios.unpack(drawn, timed, selector)
    margins = problem.row_function(x + offset, u, p, z, before)
    if z.numel() and ca.depends_on(margins[rows], z):
        raise ValueError("the peer takes no hard constraints on algebraic variables")
    function = ca.Function(
        "rows", [x, u, before, drawn, timed, selector], [ca.substitute(margins, z, ca.SX.zeros(z.shape))]
    )
    for scenario in range(mpc.scenarios):
        own = scenario if mpc.policy == "recourse" else 0
        states = [variables["_x", k, scenario if k else 0, -1] for k in range(problem.horizon + 1)]
        inputs = [given["_u_prev"]] + [variables["_u", k, own if k else 0] for k in range(problem.horizon)]
        values = given["_p", scenario]
        for entry, selected in enumerate(np.eye(problem.horizon)):
            for later in (0, 1):
                due = [r for r in rows if problem.enforced[r, entry] and problem.offsets[r] == later]
                if due:
                    step = entry + later
                    found = function(
                        states[step], inputs[entry + 1], inputs[entry], values, given["_tvp", step], selected
                    )
                    peer.nlp_cons.append(found[due])
                    peer.nlp_cons_lb.append(np.full((len(due), 1), -np.inf))
                    peer.nlp_cons_ub.append(np.zeros((len(due), 1)))


def simulator(model, x0, parameters=None):
    """A ready do-mpc `Simulator`.

    `parameters` maps the time to all the model's parameters, by default nominal.
    """
    peer_model, x, u = _peer_model(model, None)
    p = peer_model.set_variable("_p", "p", (model.np + 1, 1))
    _equations(model, peer_model, x, u, p[: model.np, :], 0, None)
    peer_model.setup()
    plant = do_mpc.simulator.Simulator(peer_model)
    plant.set_param(t_step=model.dt)
    template = plant.get_p_template()

    def at_time(now):
        template["p"] = np.append(
            model.nominal if parameters is None else parameters(float(np.ravel(now)[0])), 0.0
        )
        return template

    plant.set_p_fun(at_time)
    plant.setup()
    plant.x0 = model.states.flatten("x0", x0)
    plant.z0 = model.dynamics.guess if model.algebraic.size else plant.z0
    plant.set_initial_guess()
    return plant
