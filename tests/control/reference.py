"""The scenario program written out literally for IPOPT. It shares no code with the solvers."""

import casadi as ca
import numpy as np


def literal_plan(mpc, plan):
    """The optimal cost and mean inputs for the state, scenarios, back-off and discretisation of `plan`."""
    problem = mpc.problem
    model = mpc.problem.model
    draws = mpc.draws(plan.step)
    opti = ca.Opti()
    step = model.step_function(plan.substeps)
    horizon = problem.horizon
    unit = np.nan_to_num(problem.input_upper - problem.input_lower, posinf=1.0)
    common = ca.diag(unit) @ opti.variable(model.nu, horizon)
    slack = opti.variable(len(problem.rows), horizon)
    cost = 0
    mean_inputs = 0
    soft = np.isfinite(problem.penalties)
    # Feedback acts on the distance from the mean state, and an equality holds each input within its block.
    means = opti.variable(model.nx, horizon)
    opti.set_initial(means, plan.states[:-1].T)
    mean_states = 0
    held = np.flatnonzero(np.diff(problem.block_of_step) == 0) + 1
    for k in held.tolist():
        opti.subject_to(common[:, k] == common[:, k - 1])
    for scenario in range(draws.count):
        own = mpc.policy == "recourse"
        slack = opti.variable(*slack.shape) if own else slack
        x = plan.x + draws.initial_state[:, scenario]
        before = plan.last_input
        inputs = []
        states = []
        for k in range(horizon):
            p, p_next = (draws.parameters(plan.parameters[at], k)[:, scenario] for at in (k, k + 1))
            u = unit * opti.variable(model.nu) if own and k else common[:, k]
            if mpc.policy == "feedback" and k:
                gain = plan.policy.gain
                u = u + ca.DM(gain if gain.ndim == 2 else gain[k]) @ (x - means[:, k])
            if own and k in held:
                opti.subject_to(u == before)
            states.append(x)
            following = opti.variable(model.nx)
            opti.set_initial(following, plan.x)
            opti.subject_to(
                [following == step(x, u, p), opti.bounded(problem.input_lower, u, problem.input_upper)]
            )
            ends = (
                problem.row_function(x, u, p, [], before),
                problem.row_function(following, u, p_next, [], u),
            )
            for row in np.flatnonzero(problem.enforced[:, k] & problem.controllable[:, k]).tolist():
                margin = ends[problem.offsets[row]][row] + plan.backoff[problem.rows[row]][k]
                if soft[row]:
                    opti.subject_to([margin <= slack[row, k], slack[row, k] >= 0])
                    cost += problem.penalties[row] * slack[row, k] / draws.count
                elif isinstance(margin, ca.MX):
                    opti.subject_to(margin <= 0)
            cost += problem.stage_function(x, u, p, [], before) / draws.count
            x = following
            before = u
            inputs = [*inputs, u]
        cost += problem.terminal_function(x, u, p_next, [], u) / draws.count
        mean_inputs += ca.horzcat(*inputs).T / draws.count
        mean_states += ca.horzcat(*states) / draws.count
    opti.subject_to(ca.vec(means - mean_states) == 0)
    opti.minimize(cost)
    options = {"print_level": 0, "sb": "yes", "tol": 1e-10, "bound_relax_factor": 0}
    opti.solver("ipopt", {"print_time": False, "detect_simple_bounds": False}, options)
    solution = opti.solve()
    return solution.value(cost), solution.value(mean_inputs).reshape(horizon, -1)


def assert_optimal(mpc, plan):
    problem = mpc.problem
    cost, inputs = literal_plan(mpc, plan)
    unit = np.nan_to_num(problem.input_upper - problem.input_lower, posinf=1.0)
    np.testing.assert_allclose(plan.cost, cost, rtol=1e-6)
    np.testing.assert_allclose(plan.inputs / unit, inputs / unit, atol=1e-4)
